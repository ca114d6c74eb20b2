"""Users' suites, each run by a pytest of its own."""

import os
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import trustme

from tests.support.servers import PLUGIN, Server

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ECHO = """
import farcall, pathlib

def test_echo(farcall_server, farcall_session):
    assert farcall_session.load(farcall.assemble("function main(x)\\n Ret r0"))(7) == 7
    pathlib.Path("address").write_text(farcall_server.address)
"""


@pytest.fixture
def run_suite(tmp_path):
    def run(tests, *flags, **variables):
        (tmp_path / "test_theirs.py").write_text(tests)
        plugin = PROJECT["entry-points"]["pytest11"]["farcall"]
        command = [sys.executable, "-m", "pytest", "-p", plugin, "-q", *flags]
        plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        environment = os.environ | plain | variables
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_suite_without_the_fixtures_imports_nothing_of_ours(run_suite):
    assert "1 passed" in run_suite("""
import psutil, sys

def test_imports():
    assert "pytest_farcall" in sys.modules
    assert not [name for name in sys.modules if name.startswith(("farcall", "numpy", "grpc"))]
    assert not psutil.Process().children()
""")


@pytest.mark.slow
def test_one_private_server_and_a_fresh_session_for_each_test(run_suite, tmp_path, closed_port):
    (tmp_path / "conftest.py").write_text(f"""
import pytest

@pytest.fixture(scope="session")
def farcall_server_options():
    return {{"plugin": {str(PLUGIN)!r}, "target": "llvm -num-cores=1"}}
""")
    tests = """
import farcall, numpy, pathlib, psutil, pytest
seen = []

def test_first(farcall_session):
    seen.extend([farcall_session, farcall_session.put(numpy.ones(2))])
    assert farcall_session.address.startswith("127.0.0.1:")
    assert farcall_session.targets[0].get_attr("num-cores") == 1

def test_second(farcall_server, farcall_session):
    first, tensor = seen
    assert farcall_session is not first and farcall_session.address == first.address
    with pytest.raises(farcall.Error, match="closed"):
        tensor.numpy()
    with pytest.raises(farcall.PermissionDenied):
        farcall_server.connect(token=None)
    assert farcall_server.token not in repr(farcall_server)
    (server,) = psutil.Process().children()
    pathlib.Path("pid").write_text(str(server.pid))
"""
    # A variable that is set for the command line must not send tests to that server.
    assert "2 passed" in run_suite(tests, FARCALL_SERVER=closed_port)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_a_running_server_by_flags_or_by_settings(run_suite, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    both = tmp_path / "both.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(both)
    (tmp_path / "token").write_text("sesame\n")
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nfarcall_image = unused\nfarcall_tls_ca = ca.pem\n"
        "farcall_client_cert = both.pem\nfarcall_client_key = both.pem"
    )
    with Server("sesame", tls_cert=both, tls_key=both, tls_client_ca=tmp_path / "ca.pem") as server:
        flag = f"--farcall-server=localhost:{server.port}"
        assert "1 passed" in run_suite(ECHO, flag, "--farcall-token-file=token")
        assert (tmp_path / "address").read_text() == f"localhost:{server.port}"
        assert "1 passed" in run_suite(ECHO, flag, FARCALL_TOKEN="sesame")


def test_a_server_that_cannot_be_had_is_an_error_of_one_line(run_suite):
    output = run_suite(ECHO, "--farcall-server=localhost:1", "--farcall-image=farcall")
    assert re.search(r"_\nfarcall_server: name a running server or an image.*\n=", output)
    assert "1 error" in output


@pytest.mark.slow
def test_the_manuals_example(run_suite):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)
    assert "2 passed" in run_suite("\n".join(blocks))


@pytest.mark.docker
@pytest.mark.skipif("FARCALL_TEST_IMAGE" not in os.environ, reason="`make test-docker` runs it")
def test_a_docker_image(run_suite):
    in_container = """
def test_container(farcall_server):
    from farcall.containers import engine
    with engine() as docker:
        assert farcall_server.address in [server.address for server in docker.servers()]
"""
    flag = f"--farcall-image={os.environ['FARCALL_TEST_IMAGE']}"
    assert "2 passed" in run_suite(ECHO + in_container, flag)
