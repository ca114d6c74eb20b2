"""Real proxies on loopback, in front of a test's own server."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest

from tests.support.servers import wait_until

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log log; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{port} http2; {location} }}
}}
"""


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _running(name, arguments, port):
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip(f"{name} is not installed")
    with subprocess.Popen([program, *arguments]) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def nginx(folder, location):
    """A reverse proxy, which ends HTTP/2 and opens its own connections."""
    port = _free_port()
    (folder / "nginx.conf").write_text(_NGINX.format(port=port, location=location))
    return _running("nginx", ["-p", folder, "-c", "nginx.conf"], port)


def tinyproxy(folder, server_port):
    """A forward proxy, which tunnels to one port for ann:pw and notes it in `folder`/log."""
    port = _free_port()
    (folder / "tinyproxy.conf").write_text(
        f"Listen 127.0.0.1\nPort {port}\nConnectPort {server_port}\nBasicAuth ann pw\n"
        f'LogFile "{folder}/log"\nLogLevel Connect\n'
    )
    return _running("tinyproxy", ["-d", "-c", folder / "tinyproxy.conf"], port)


class GrpcProxy(grpc.GenericRpcHandler):
    """A gRPC server with default settings, which passes every call on."""

    def __init__(self, target):
        self.methods = []
        self._channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        def forward(requests, context):
            self.methods.append(details.method.rpartition("/")[2])
            replies = self._channel.stream_stream(details.method)(requests)
            context.add_callback(replies.cancel)
            with suppress(grpc.RpcError):
                yield from replies
            context.set_code(replies.code())

        return grpc.stream_stream_rpc_method_handler(forward)

    def close(self):
        self._server.stop(None).wait()
        self._channel.close()
