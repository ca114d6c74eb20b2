"""The programs in tests/programs. Each lists its calls and their outcomes in comments."""

import re
from pathlib import Path

from farcall_vm.formats.fasm.literals import ValueReader
from farcall_vm.formats.fasm.tokens import Tokens

PROGRAMS = sorted((Path(__file__).parents[1] / "programs").glob("*.fasm"))
FACTORIAL = PROGRAMS[0].with_stem("factorial")
FROZEN = Path(__file__).parents[1] / "formats" / "frozen"


def literal(text):
    return ValueReader(Tokens(text)).read()


def calls(path):
    """Each call's arguments, "gives" or "fails", and the result or words of the error."""
    found = re.findall(r"^# call: (.*) (gives|fails) (.*)$", path.read_text(), re.MULTILINE)
    assert found
    return [(literal(args), verb, literal(outcome)) for args, verb, outcome in found]
