"""The `farcall` command, run in this process, which saves a second of imports each time."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from farcall_cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*words):
    with (
        mock.patch.object(sys, "argv", ["farcall", *map(str, words)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Outcome(ending.value.code or 0, out.getvalue(), err.getvalue())


def succeeds(*words):
    outcome = command(*words)
    assert outcome.status == 0, outcome.err
    return outcome.out


def fails(*words):
    """The one line of a command that must fail."""
    outcome = command(*words)
    assert outcome.status != 0 and outcome.out == ""
    (line,) = outcome.err.splitlines()
    assert line.startswith("farcall: ")
    return line
