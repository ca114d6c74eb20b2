"""The commands in docs/http.md give what it says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.scripts import run_cell
from tests.support.served import remove_models

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/http.md").read_text()
# A command goes on over indented lines.
COMMANDS = [
    command
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.S)
    for command in re.findall(r"^\$ (.*\n(?: .*\n)*)((?:(?!\$ ).*\n)*)", block, re.M)
]


@pytest.fixture(scope="module")
def run(server, http):
    def here(text):
        return text.replace("localhost:8000", http.address).replace(
            "localhost:9090", server.address
        )

    def run(command):
        if not shutil.which(program := command.split()[0]):
            pytest.skip(f"{program} is not installed")
        words = ["sh", "-c", f"no_proxy=127.0.0.1 {here(command)}"]
        return subprocess.run(words, capture_output=True, text=True, cwd=ROOT, timeout=60)

    namespace = {}
    with server.connect() as session:
        remove_models(session)
        for block in re.findall(r"```python\n(.*?)```", PAGE, re.S):
            run_cell(here(block), namespace)
        assert namespace["y"].tolist() == [2, 4]
        yield run
        remove_models(session)


@pytest.mark.parametrize(("command", "output"), COMMANDS, ids=range(len(COMMANDS)))
def test_a_command(run, command, output):
    assert run(command).stdout.strip() == output.strip() != ""


@pytest.mark.slow
def test_the_node_client_reports_an_error(run):
    done = run("node examples/stream.mjs http://localhost:8000/v2/models/count {}")
    assert done.returncode and "missing: n" in done.stderr
