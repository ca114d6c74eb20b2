"""The manual's examples run, and what it names exists."""

import inspect
import re
from pathlib import Path

import onnx
import pytest

from farcall_cli.serve import serve
from tests.support.onnx_models import dense_layer, random_floats
from tests.support.scripts import run_cell

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    namespace = {}
    for block in blocks:
        run_cell(block, namespace)


def test_the_readmes_example(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense_layer(random_floats(4, 2)), "model.onnx")
    run_examples("README.md")
    assert capsys.readouterr().out == "[1. 0.]\n"


@pytest.mark.slow
def test_the_examples_of_sessions():
    run_examples("docs/sessions.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_flag_of_the_server_is_explained():
    manual = "".join(page.read_text() for page in PAGES)
    flags = [name.replace("_", "-") for name in inspect.signature(serve).parameters]
    assert [f for f in flags if not re.search(f"--(no-)?{f}", manual)] == ["private"]
