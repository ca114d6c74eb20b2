"""Real server processes for tests."""

import time
from pathlib import Path

import psutil

import farcall
from farcall.launcher import ServerProcess
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import StatusRequest

PLUGIN = Path(__file__).with_name("plugin.py")


class Server(ServerProcess):
    """`farcall serve` with these flags, on a free loopback port unless one is given."""

    def __init__(self, token=None, **flags):
        super().__init__({"port": 0, "plugin": PLUGIN, "drain_time": 0, **flags}, token)
        self.token = token
        self.port = int(self.address.rpartition(":")[2])

    def connect(self, **options):
        return farcall.connect(self.address, self.token, **options)

    def status(self):
        return call_once(self.address, Credentials(self.token, None), "Status", StatusRequest(), 10)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return outcome
