"""Real server processes for tests."""

import os
import subprocess
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import farcall
from farcall.launcher import ServerProcess
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import DescribeRequest, StatusRequest
from farcall_server.in_worker.sandbox import landlock

PLUGIN = Path(__file__).with_name("plugin.py")
TRANSPORTS = ["grpc", "unix", "tcp"]
try:
    CAN_CONFINE = landlock.version() > 0
except OSError:
    CAN_CONFINE = False
# With a plugin a server confines only when asked, and tests are to meet what users meet.
SANDBOX = os.environ.get("FARCALL_SANDBOX", "require" if CAN_CONFINE else "auto")


class Server(ServerProcess):
    """`farcall serve` with these flags, on a free loopback port unless one is given."""

    def __init__(self, token=None, **flags):
        defaults = {"port": 0, "plugin": PLUGIN, "drain_time": 0, "sandbox": SANDBOX}
        super().__init__(defaults | flags, token)
        self.token = token
        self.port = int(self.address.rpartition(":")[2])

    def connect(self, **options):
        return farcall.connect(self.address, self.token, **options)

    def status(self):
        return self._call("Status", StatusRequest())

    def describe(self):
        return self._call("Describe", DescribeRequest())

    def _call(self, method, request):
        return call_once(self.address, Credentials(self.token, None), method, request, 10)

    def status_of(self, vm):
        """The status of the session that the workbench `vm` is loaded in."""
        pid = vm["test.pid"]()
        return next(session for session in self.status().sessions if session.worker_pid == pid)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def starting_with(prepare):
    """A context in which each new process calls `prepare` before its program starts."""
    return mock.patch("subprocess.Popen", partial(subprocess.Popen, preexec_fn=prepare))


def own_lane(session):
    """The lane that a remote session's own calls take."""
    connection = session._client.connection
    return connection._direct or connection._front


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return outcome


def is_healthy(address, credentials=None):
    with (credentials or Credentials(None, None)).open_channel(address) as channel:
        answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=10)
    return answer.status == HealthCheckResponse.SERVING
