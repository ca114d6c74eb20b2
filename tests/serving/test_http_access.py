"""Who may use the HTTP port, and how large and slow a request may be."""

import gzip
import json
import socket
import ssl

import numpy as np
import psutil
import pytest
import trustme

import farcall
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import DescribeRequest
from farcall_server.http.origins import Origins
from farcall_server.http.refusals import Refusal
from farcall_server.settings import Settings
from tests.support.http_client import Http
from tests.support.served import identity
from tests.support.servers import Server, wait_until

MIB = 1 << 20
BEARER = {"Authorization": "Bearer secret"}
PAGE = "https://app.test"
HEAD = b"POST /v2/models/echo/generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"


@pytest.mark.parametrize(
    ("flags", "headers", "is_allowed"),
    [
        ({}, {"Host": "[::1]:80"}, True),
        ({}, {"Host": "localhost:80", "Origin": "http://localhost:80"}, True),
        ({}, {"Host": "localhost:80", "Origin": "http://localhost:81"}, False),
        ({}, {"Host": "localhost", "Origin": "null"}, False),
        ({}, {"Host": "localhost", "Sec-Fetch-Site": "cross-site"}, False),
        ({}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, True),
        ({}, {"Host": "page.test"}, False),
        ({}, {"Host": "page.test", "Origin": "http://page.test"}, False),
        ({"token": "t"}, {"Host": "page.test", "Origin": "http://page.test"}, True),
        ({"insecure": True}, {"Host": "service"}, True),
        ({"insecure": True}, {"Host": "page.test", "Origin": "http://page.test"}, False),
        ({"allowed_origins": ["HTTPS://App.test:443/"]}, {"Origin": PAGE}, True),
        ({"allowed_origins": [PAGE]}, {"Host": "app.test"}, True),
        ({"allowed_origins": [PAGE]}, {"Origin": f"{PAGE}.other.test"}, False),
        ({"allowed_origins": [PAGE]}, {"Origin": "http://app.test"}, False),
        ({"allowed_origins": ["*"]}, {"Origin": PAGE}, True),
    ],
)
def test_which_pages_are_allowed(flags, headers, is_allowed):
    origins = Origins(Settings(**flags))
    if is_allowed:
        origins.check(headers)
    else:
        with pytest.raises(Refusal):
            origins.check(headers)


@pytest.mark.parametrize("origin", ["app.test", f"{PAGE}/page", "https://*.test", "http://a:b"])
def test_a_flag_that_is_no_origin_is_refused(origin):
    with pytest.raises(farcall.InvalidArgument, match="--allow-origin takes"):
        Origins(Settings(allowed_origins=(origin,)))


def test_by_default_no_other_page_is_allowed(http):
    for method in ("GET", "POST", "OPTIONS"):
        answer = http.ask(method, "/v2", None, {"Origin": PAGE})
        assert answer.status == 403 and "--allow-origin" in answer.body["error"]
        assert "Access-Control-Allow-Origin" not in answer.headers


@farcall.script
def blocks(n):
    for _ in range(n):
        yield np.zeros(100_000)


@pytest.fixture(scope="module")
def guarded():
    flags = {"keepalive": 0.3, "max_session_memory": 200 * MIB, "allow_origin": [PAGE]}
    with Server("secret", http_port=0, **flags) as server:
        with server.connect() as session:
            session.publish("echo", identity)
            session.publish("blocks", blocks)
        server.http = Http(server)
        yield server


def read_to_the_end(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


@pytest.mark.slow
class TestGuarded:
    def test_all_but_health_wants_the_token(self, guarded):
        for path in ("/v2", "/v2/models/echo", "/v2/models/echo/ready", "/v2/models/stats", "/x"):
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "\xff"}):
                assert guarded.http.get(path, headers).status == 401
        assert guarded.http.call("echo", {"x": 1}).headers["WWW-Authenticate"] == "Bearer"
        assert guarded.http.call("echo", {"x": 1}, headers=BEARER).body == {"output0": 1}
        assert guarded.http.get("/v2/health/ready").status == 200

    def test_an_allowed_page_may_ask_first_and_read_errors(self, guarded):
        asking = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization"}
        answer = guarded.http.ask("OPTIONS", "/v2/models/echo/generate", None, asking)
        assert answer.status == 204
        assert answer.headers["Access-Control-Allow-Headers"] == "authorization"
        for action, token in (("generate", {}), ("generate", BEARER), ("generate_stream", BEARER)):
            answer = guarded.http.call("echo", {"x": 1}, action, {"Origin": PAGE, **token})
            assert answer.headers["Access-Control-Allow-Origin"] == PAGE

    def test_a_large_body_is_refused_before_it_is_sent(self, guarded):
        for size, first in ((201 * MIB, b"HTTP/1.1 413"), (2, b"HTTP/1.1 100 Continue")):
            with guarded.http.connect() as connection:
                connection.sendall(HEAD + b"Expect: 100-continue\r\n")
                connection.sendall(b"Content-Length: %d\r\n\r\n" % size)
                assert connection.recv(MIB).startswith(first)

    def test_the_limit_is_on_the_decompressed_body(self, guarded):
        headers = {"Content-Encoding": "gzip", **BEARER}
        body = gzip.compress(bytes(201 * MIB), 1)
        assert guarded.http.call("echo", body, headers=headers).status == 413
        assert guarded.http.call("echo", b"not gzip", headers=headers).status == 400

    def test_json_that_outgrows_the_memory_limit_fails_alone(self, guarded):
        body = b'{"x": [%b0]}' % (b"[]," * (10 * MIB))
        assert guarded.http.call("echo", body, headers=BEARER).status == 429
        small = guarded.http.call("echo", {"x": [1] * 9000}, headers=BEARER)
        assert small.body == {"output0": [1] * 9000}

    @pytest.mark.parametrize(
        ("start", "answer"),
        [(b"", b""), (HEAD + b"X: ", b""), (HEAD + b"Content-Length: 9999\r\n\r\n", b"408")],
    )
    def test_slow_senders_are_dropped(self, guarded, start, answer):
        def drip():
            try:
                return [connection.recv(MIB)]
            except BlockingIOError:
                connection.send(b"x" * bool(start))
            except ConnectionResetError:
                return [b""]

        with guarded.http.connect() as connection:
            connection.sendall(start)
            connection.setblocking(False)
            assert wait_until(drip)[0][9:12] == answer

    def test_a_reader_that_stalls_is_dropped_and_its_work_stops(self, guarded):
        with guarded.http.open("POST", "/v2/models/blocks/generate_stream", {"n": 10**9}, BEARER):
            wait_until(lambda: not any(model.queued_calls for model in guarded.status().models))

    def test_so_is_one_that_leaves_small_answers_unread(self, guarded):
        def is_open():
            sockets = psutil.Process(guarded.process.pid).net_connections()
            return any(each.raddr == connection.getsockname() for each in sockets)

        body = json.dumps({"x": "x" * 4000}).encode()
        request = HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        with guarded.http.connect() as connection:
            wait_until(is_open)
            connection.settimeout(1)
            with pytest.raises(OSError):
                while True:
                    connection.sendall(request)
            wait_until(lambda: not is_open())

    def test_what_is_not_http_gets_json(self, guarded):
        with guarded.http.connect() as connection:
            connection.sendall(b"\x16\x03\x01 hello\r\n\r\n")
            head, _, body = read_to_the_end(connection).partition(b"\r\n\r\n")
        assert b" 400 " in head and "bad HTTP" in json.loads(body)["error"]


@pytest.mark.slow
def test_tls_and_client_certificates(tmp_path):
    authority = trustme.CA()
    ca, ours, theirs = (tmp_path / name for name in ("ca", "server", "client"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(theirs)
    with Server(http_port=0, tls_cert=ours, tls_key=ours, tls_client_ca=ca) as server:
        credentials = Credentials(None, farcall.TLS(ca, theirs, theirs))
        address = f"localhost:{server.port}"
        port = call_once(address, credentials, "Describe", DescribeRequest(), 10).http_port
        tls = ssl.create_default_context(cafile=ca)
        for context in (None, tls):
            with pytest.raises(OSError):
                Http(port=port, tls=context).get("/v2")
        tls.load_cert_chain(theirs)
        assert Http(port=port, tls=tls).get("/v2").body["name"] == "farcall"


@pytest.mark.slow
def test_a_port_that_is_taken_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(farcall.Error, match=f"cannot listen on 127.0.0.1:{port}"):
            Server(http_port=port)


@pytest.mark.slow
def test_a_stream_outlasts_sigterm_and_new_calls_are_refused():
    with Server(http_port=0, drain_time=60) as server:
        with server.connect() as session:
            session.publish("blocks", blocks)
        http = Http(server)
        with http.open("POST", "/v2/models/blocks/generate_stream", {"n": 60}) as response:
            server.process.terminate()
            wait_until(lambda: http.get("/v2/health/ready").status == 400)
            assert http.call("blocks", {"n": 1}, "generate_stream").status == 503
            assert response.read().count(b"data: ") == 60
        assert server.process.wait(30) == 0
