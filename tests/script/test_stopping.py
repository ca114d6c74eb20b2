"""A timeout or a cancel ends any form, and damaged bytecode ends only in an error."""

import contextlib
import random
import re
import sys
import threading
from collections import Counter
from functools import cache

import numpy as np
import pytest

import farcall
from farcall import script
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, Timeout
from farcall_vm.formats.fasm import assemble
from farcall_vm.kernels.library import LIBRARY
from tests.script import more_forms, subclass_forms  # noqa: F401
from tests.script.forms import FORMS
from tests.support.native import compiling_everything, machine_for
from tests.support.scripts import run_cell

CELL = """
import itertools
from collections import defaultdict
class Spinner:
    def __init__(self):
        self.count = 0
    def spin(self):
        while True:
            self.count += 1
    __str__ = __bool__ = spin
    def __lt__(self, other):
        return self.spin()
def endless():
    while True:
        try:
            yield 1
        except BaseException:
            print("caught")
def silent():
    while True:
        pass
    yield
"""
ENDLESS = [
    "while True: pass",
    "with np.errstate(all='raise'): Spinner().spin()",
    "try: 1 / 0\n  except ZeroDivisionError as e: Spinner().spin()",
    "try: return 1\n  finally: Spinner().spin()",
    "sorted([Spinner(), Spinner()])",
    "any([Spinner()])",
    "'%s' % Spinner()",
    "defaultdict(Spinner().spin)[0]",
    "d = {1: 0}\n  while d:\n   for k, v in d.items(): d[k] = v + 1",
    "for _ in endless(): pass",
    "sum(map(abs, endless()))",
    "next(silent(), None)",
    "0 in itertools.cycle([1])",
]


@pytest.mark.parametrize("text", ENDLESS)
def test_no_form_outlasts_or_sees_a_timeout_or_a_cancel(text, monkeypatch):
    guarded = (
        f"def f():\n print(end='in')\n try:\n  {text}\n"
        " except BaseException: print('caught')\n finally: print('finally')"
    )
    said, started = [], threading.Event()
    monkeypatch.setattr(sys.stdout, "write", lambda text: (said.append(text), started.set()))
    with farcall.local() as session:
        remote = session.load(script(run_cell(CELL + guarded)["f"]))
        future = remote.submit()
        assert started.wait(60)
        assert future.cancel()
        with pytest.raises(Timeout):
            remote.options(timeout=0.04)()
        assert session.load(script(lambda: 1))() == 1  # So both have really ended.
    assert set(said) == {"in"}


OPERATORS = [name for name in LIBRARY if name.startswith(("op.", "vm.", "str.", "heapq."))]
CONSTANTS = ["0", "-1", "2", "none", "true", "()", "(1, 0)", '"state"', '"args"', '"%s"']


@cache
def listing(function):
    return re.sub(r" +# \d+\n|.*source \".*\n", "\n", script(function).text())


def mutant(choose, functions):
    text = listing(choose.choice(functions))
    for _ in range(choose.choice([1, 2, 4])):
        pattern, choices = choose.choice(
            [
                *[(r"(?<=[\[ ])r\d+(?=[\],])", None)] * 2,
                (r"\bc\d+(?=,)", None),
                (r"\bL\d+(?!:)\b", None),
                (r"(?m)^    [A-Z].*\n", [""]),
                (r"(?<=\d = ).*", CONSTANTS),
                (r"(?<=Invoke )[\w.]+", OPERATORS),
            ]
        )
        if found := list(re.finditer(pattern, text)):
            old = choose.choice(found)
            near = found[max(found.index(old) - 3, 0) :][:4]  # These are likelier to be set.
            new = choose.choice(choices or [each[0] for each in near])
            text = f"{text[: old.start()]}{new}{text[old.end() :]}"
            if new in OPERATORS and f"packed {new}\n" not in text:
                text += f"packed {new}\n"
    return text


def ending(seed, functions):
    """Any exception that is not farcall's own escapes."""
    try:
        machine = machine_for(assemble(mutant(random.Random(seed), functions)), memory=16 << 20)
    except Error:
        return "refused"
    context = CallContext()
    timer = threading.Timer(0.2, context.stop, [Timeout("stopped")])
    timer.start()
    try:
        with compiling_everything() if seed % 4 == 0 else contextlib.nullcontext():
            machine.invoke("", (np.array([1.0, -2.0, 3.0]), 3), context=context)
    except Error:
        return "failed"
    finally:
        timer.cancel()
    return "finished"


@pytest.mark.slow
def test_a_damaged_form_is_refused_fails_or_finishes():
    endings = Counter(ending(seed, FORMS[::5]) for seed in range(100))
    assert min(endings[each] for each in ("refused", "failed", "finished")) > 5, endings
