"""The last release's client against this server, and this client against its server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import PLUGIN

pytestmark = pytest.mark.slow

RELEASE = "cc2b6a7"
ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/support/released_program.py"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python finds the release, installed from the history."""
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*install, installed, source], check=True)
    variables = os.environ | {"PYTHONPATH": str(installed)}
    where = "import farcall, farcall_server as s; print(farcall.__file__, s.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], env=variables, text=True)
    assert found.count(str(installed)) == 2
    return variables


@pytest.mark.parametrize("shared_memory", ["shared", "apart"])
@pytest.mark.parametrize("older", ["client", "server"])
def test_a_released_program_works_across_versions(released, older, shared_memory):
    serve = [sys.executable, "-m", "farcall_cli", "serve", "--private", "--port=0"]
    with subprocess.Popen(
        [*serve, f"--plugin={PLUGIN}", "--drain-time=0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=released if older == "server" else None,
    ) as server:
        address = server.stdout.readline().split()[-1]
        variables = released if older == "client" else None
        subprocess.run([sys.executable, PROGRAM, address, shared_memory], env=variables, check=True)
        status = [sys.executable, "-m", "farcall_cli", "status", f"--server={address}"]
        assert "doubled" in subprocess.check_output(status, env=variables, text=True)
