"""Damaged bytecode, with compiling forced, ends as it does in the translation."""

import random
import re
import threading
from collections import Counter
from functools import cache

import numpy as np
import pytest

from farcall_vm.context import CallContext
from farcall_vm.errors import Error, ResourceExhausted, Timeout
from farcall_vm.formats.fasm import assemble
from farcall_vm.native.rules import RULES
from farcall_vm.script.decorator import script
from tests.support.native import compiling_everything, machine_for, names
from tests.support.scripts import run_cell

LOOPS = [
    "for i in range(n):\n  v[i] = v[i - 1] + k",
    "for i in range(1, n):\n  m[i, 1:] = m[i - 1, :-1] * 2",
    "for i in reversed(range(n)):\n  k = k + m[i, :i] @ v[:i]",
    "for row in m:\n  v[::-1] = row[:n] - v",
    "while k > 1:\n  k = k // 2 if k % 2 else k - n",
    "for i in range(2):\n  m = np.where(m > v, m.T, k)",
    "for i in range(2):\n  v = m[i:, ::2].sum(axis=1)[None, :].astype(np.int8)",
    "for i in range(n):\n  a, b = m.shape\n  k = max(a, i) << b",
    "for i in range(2):\n  m = np.zeros((n, i + 1)).reshape(-1, n)\n  m[m < k] = 1",
    "for i in range(2):\n  v = m @ v\n  v[i:k:2] += len(v)",
    "for i in range(2):\n  v = np.flip(v)[m[i] % n - 1]\n  k = v.argmax()",
    "for i in range(2):\n  a = [k, i]\n  v = np.array(a) * np.full(2, n)",
    "for i in range(2):\n  m = (m[:, None] @ m.swapaxes(0, 1))[:, 0] % 3",
    "for i in range(2):\n  m[m > k] = m[m > k][::-1] * i\n  v = v[v < n]",
    "for i in range(2):\n  v = np.repeat(m.T, n, 0).reshape(n, -1)[i]\n  k = n**i",
    "for i in range(2):\n  z = np.zeros(n, complex)\n  z[:] = v * 1j\n  v = (z * z).real",
    "v = np.outer(v, v)[k % n] * 2 + m.max(0)",
]
CONSTANTS = [0, 1, 1, 2, 3, 4, 5, -1, -2, -5, 64, 255, 2**40, 2**62, 2**63 - 1, -(2**63)]
CONSTANTS += [0.5, "nan", "none", "true", "()", "(1, 0)", "(2, -1)", '"%x"', "dtype uint8"]
KERNELS = sorted(RULES)
OPERATORS = [name for name in KERNELS if name.startswith("op.")]


@cache
def listing(loop):
    text = script(run_cell(f"def f(n, k, v, m):\n {loop}\n return k, v, m")["f"]).text()
    return re.sub(r" *#.*|.*source \".*\n", "", text)


def mutant(rng):
    text = listing(rng.choice(LOOPS))
    for _ in range(rng.choice([1, 1, 2, 3])):
        pattern, choices = rng.choice(
            [
                (r"\br\d+", None),
                (r"(?<=[\[ ])r\d+(?=[\],])", None),
                (r"\bc\d+(?=,)", None),
                (r"\bL\d+(?!:)\b", None),
                (r"(?m)^    [A-Z].*\n", None),
                (r"(?m)^    [A-Z].*\n", [""]),
                (r"(?<=\d = ).*", CONSTANTS),
                (r"(?<=\d = ).*", CONSTANTS),
                (r"(?<=Invoke )[\w.]+", KERNELS),
                (r"(?<=Invoke )[\w.]+", OPERATORS),
            ]
        )
        if found := list(re.finditer(pattern, text)):
            old = rng.choice(found)
            others = [c for c in choices or [each[0] for each in found] if c != old[0]]
            new = rng.choice(others or [""])
            text = f"{text[: old.start()]}{new}{text[old.end() :]}"
            if new in KERNELS and f"packed {new}\n" not in text:
                text += f"packed {new}\n"
    return text


def outcome(machine, seconds, spans):
    args = 4, 7, np.arange(4.0), np.arange(16).reshape(4, 4)
    context = CallContext(spans.append)
    timer = threading.Timer(seconds, context.stop, [Timeout("stopped")])
    timer.start()
    try:
        return machine.invoke("", args, context=context)
    except Error as error:
        return error
    finally:
        timer.cancel()


def assert_alike(found, expected):
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)
    elif isinstance(expected, np.ndarray | np.generic | int | float | range | slice):
        assert repr(found) == repr(expected)
    elif isinstance(expected, Error):
        assert re.sub("0x[0-9a-f]+", "", str(found)) == re.sub("0x[0-9a-f]+", "", str(expected))


def last_stage(seed):
    text, spans = mutant(random.Random(seed)), []
    try:
        executable = assemble(text)
        machine = machine_for(executable, memory=16 << 20)
    except Error:
        return "refused"
    expected = outcome(machine_for(executable, jit=False), 0.02, [])
    may_be_endless = isinstance(expected, Timeout | ResourceExhausted)
    try:
        with compiling_everything():
            found = outcome(machine, 0.1 if may_be_endless else 60, spans)
        if not (may_be_endless or isinstance(found, ResourceExhausted)):
            assert_alike(found, expected)
    except BaseException as error:
        error.add_note(f"seed {seed}:\n{text}")
        raise
    return "native" if names(spans, "native") else "translated"


@pytest.mark.parametrize(
    "seeds",
    [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
@pytest.mark.timeout(600)
def test_a_mutant_ends_as_it_does_in_the_translation(seeds):
    stages = Counter(map(last_stage, seeds))
    assert min(stages["refused"], stages["native"]) > len(seeds) / 8, stages
