"""A client and a server in two network namespaces, joined by a cable and by nothing else."""

import secrets
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

from tests.support.servers import PLUGIN

pytestmark = pytest.mark.slow

TOKEN = secrets.token_hex()
SERVER, CLIENT = "192.0.2.1", "192.0.2.2"
PRELUDE = f"""
import subprocess, time, numpy as np, farcall
from tests.support.workbench import WORKBENCH
session = farcall.connect("{SERVER}:9090", "{TOKEN}")
vm, large = session.load(WORKBENCH), np.arange(1 << 21)
"""


def start(stack, *command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **pipes, **options))
    return process, process.stdout.readline()


def inside(holder, *command):
    return ["nsenter", f"--net=/proc/{holder.pid}/ns/net", *command]


@pytest.fixture
def run_client():
    """Runs a program on the far side of the cable. Each namespace lasts as long as its holder."""
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        pytest.skip("needs iproute2 and util-linux")
    with ExitStack() as stack:
        hold = ["unshare", "--net", "sh", "-c", "echo up; exec cat"]
        (server, is_up), (client, _) = start(stack, *hold), start(stack, *hold)
        cable = f"ip link add cable type veth peer name cable netns {client.pid}"
        if not is_up or subprocess.call(inside(server, *cable.split())):
            pytest.skip("this machine allows no network namespaces")
        for holder, address in ((server, SERVER), (client, CLIENT)):
            steps = f"ip address add {address}/24 dev cable && ip link set cable up"
            subprocess.run(inside(holder, "sh", "-c", steps), check=True)
        serve = [sys.executable, "-m", "farcall_cli", "serve", "--private", f"--host={SERVER}"]
        serve += ["--port=9090", "--direct-port=9091", f"--plugin={PLUGIN}", "--drain-time=0"]
        _, line = start(stack, *inside(server, "env", f"FARCALL_TOKEN={TOKEN}", *serve))
        assert line.startswith("listening")

        def run(program, before="true"):
            subprocess.run(inside(client, "sh", "-c", before), check=True)
            command = inside(client, sys.executable, "-c", PRELUDE + textwrap.dedent(program))
            subprocess.run(command, check=True, cwd=PLUGIN.parents[2], timeout=120)

        yield run


def test_another_host_gets_tcp_and_outlasts_a_pulled_cable(run_client):
    run_client("""
        assert session.transport == "tcp"
        assert np.array_equal(vm(large), large + 1)
        subprocess.run("ip link set cable down".split(), check=True)
        counts, echo = [vm["test.count"].submit("key") for _ in range(50)], vm.submit(large)
        time.sleep(1)
        assert not counts[0].done()
        subprocess.run("ip link set cable up".split(), check=True)
        assert [future.result() for future in counts] == list(range(1, 51))
        assert np.array_equal(echo.result(), large + 1)
        assert session.transport == "tcp"
    """)


def test_a_firewall_leaves_the_session_on_grpc(run_client):
    run_client(
        """
        assert np.array_equal(vm(large), large + 1)
        assert session.transport == "grpc"
        """,
        before="ip rule add dport 9091 prohibit",
    )
