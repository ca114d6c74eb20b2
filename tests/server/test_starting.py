"""`farcall serve`, `farcall status` and `farcall.launch`."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import typer

import farcall
from farcall_cli.serve import _parse_size
from farcall_server.server import _listening_sockets
from tests.support.servers import Server, wait_until
from tests.support.workbench import holding

ADD_ONE = holding(1)
FARCALL = [sys.executable, "-m", "farcall_cli"]


def test_launch_takes_flags_and_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("FARCALL_MAX_SESSIONS", "nonsense")
    before = set(psutil.Process().children(recursive=True))
    session = farcall.launch(target=["llvm", "llvm -num-cores=1"], shared_memory=False)
    assert session.address.startswith("127.0.0.1:")
    assert not session.shares_memory
    vm = session.load(ADD_ONE, "llvm:1")
    assert (vm(1), vm.targets[0].get_attr("num-cores")) == (2, 1)
    with pytest.raises(farcall.PermissionDenied):
        farcall.connect(session.address)
    farcall.connect(session.address, session.token).close()
    started = set(psutil.Process().children(recursive=True)) - before
    assert list(tmp_path.glob("farcall-*"))
    del session, vm
    wait_until(lambda: not any(os.path.exists(f"/proc/{p.pid}/exe") for p in started))
    assert not list(tmp_path.glob("farcall-*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_sesions": 1}, "--max-sesions"),
        ({"publish_token": "secret"}, "use publish_token_file"),
        ({"max_sessions": 0}, "--max-sessions is above 0"),
        ({"max_call_time": "inf"}, "--max-call-time is below 2"),
        ({"max_store_size": "lots"}, "not a size"),
        ({"plugin": "no_such_module"}, "cannot import the plugin no_such_module"),
    ],
)
@pytest.mark.slow
def test_launch_says_why_it_could_not(flags, message):
    with pytest.raises(farcall.InvalidArgument, match=message):
        farcall.launch(**flags)


@pytest.mark.slow
def test_a_taken_port_is_one_line(server, tmp_path):
    flags = ["serve", f"--port={server.port}", f"--store={tmp_path}"]
    done = subprocess.run([*FARCALL, *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"farcall: cannot listen on {server.address}: Address already in use\n"


def test_a_size_is_read_whole_or_refused():
    sizes = {"7": 7, "2b": 2, "500MB": 500 * 10**6, "1.5 GiB": 3 << 29, "4k": 4000, ".5Ki": 512}
    sizes |= {str(4e9): 4 * 10**9, str(10**9 / 3): 333_333_333}
    assert {text: _parse_size(text) for text in sizes} == sizes
    for text in ("1,5GB", "10,000,000,000", "10.000", "1e9", "1GB 2", "-1", "1 000", "8Mbit", ""):
        with pytest.raises(typer.BadParameter, match=re.escape(repr(text))):
            _parse_size(text)


@pytest.mark.slow
def test_a_client_can_wait_for_a_server_that_is_starting():
    with socket.socket() as unused, ThreadPoolExecutor(1) as pool:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        for options in ({"timeout": 1000}, {"timeout": 0.1, "wait": True}):
            with pytest.raises(farcall.Unavailable, match="cannot reach"):
                farcall.connect(address, **options)
        waiting = pool.submit(farcall.connect, address, timeout=60, wait=True)
        unused.close()
        with Server(port=address.rpartition(":")[2]), waiting.result() as session:
            assert session.load(ADD_ONE)(1) == 2


def test_a_host_is_refused_if_it_is_unknown_or_one_of_its_addresses_is_taken(server, monkeypatch):
    def look_up(host, *_):
        if host == "unknown":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, 0, 0, "", (ip, 0)) for ip in ("127.0.0.2", "127.0.0.1")]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for host, reason in (("unknown", "not known"), ("twofold", "already in use")):
        with pytest.raises(farcall.Unavailable, match=f"cannot listen on {host}.*{reason}"):
            _listening_sockets(host, server.port)


@pytest.mark.slow
def test_settings_from_variables_and_status(tmp_path):
    environment = os.environ | {
        "FARCALL_PORT": "0",
        "FARCALL_TOKEN": "from-a-variable",
        "FARCALL_TARGET": "llvm -num-cores=1 llvm",
        "FARCALL_MAX_SESSION_MEMORY": "1 GiB",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "XDG_DATA_HOME": str(tmp_path / "data"),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*FARCALL, "serve"], env=environment, **pipes) as process:
        try:
            address = process.stdout.readline().removeprefix("listening on ").strip()
            with farcall.connect(address, "from-a-variable") as session:
                with pytest.raises(farcall.ResourceExhausted, match="1,073,741,824"):
                    session.empty(2**30)
                session.load(ADD_ONE)(1)
                status = [*FARCALL, "status", "--server", address]
                shown = subprocess.check_output(status, env=environment, text=True)
                report = json.loads(subprocess.check_output([*status, "--json"], env=environment))
        finally:
            process.terminate()
        log = process.stderr.read()
    assert "Target llvm:1" in shown
    assert " unix " in shown
    assert [each["calls"] for each in report["sessions"]] == ["1"]
    assert (tmp_path / "cache/farcall/store/blobs" / ADD_ONE.digest).exists()
    assert "session opened" in log
    assert "from-a-variable" not in log + shown
    assert process.returncode == 0
