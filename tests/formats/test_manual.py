import re
from pathlib import Path

import farcall

PAGE = (Path(__file__).parents[2] / "docs" / "executables.md").read_text(encoding="utf-8")


def example(language):
    (text,) = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


def test_the_text_example_runs():
    assert farcall.assemble(example("fasm"))(6) == 720


def test_the_builder_example_runs():
    exec(example("python"), names := {})
    assert names["builder"].build()(6) == 720
