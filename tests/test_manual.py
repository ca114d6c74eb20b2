"""The manual's examples run, and what it names exists."""

import re
from pathlib import Path

from tests.support.scripts import run_cell

ROOT = Path(__file__).parent.parent


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    namespace = {}
    for block in blocks:
        run_cell(block, namespace)


def test_the_readmes_example(capsys):
    run_examples("README.md")
    assert capsys.readouterr().out == "[1. 0.]\n"


def test_the_examples_of_sessions():
    run_examples("docs/sessions.md")
