"""Each operation on each pair of types, at the values where they differ."""

import itertools
import math
import random

import numpy as np
import pytest

from farcall_vm.kernels.library import LIBRARY
from tests.support.native import Trio, assert_identical
from tests.support.scripts import run_cell

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split()  # noqa: SIM905
INTEGERS = [0, 1, -1, 2, -3, 7, 63, 64, 127, -128, 255, 300, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-320, 255.9, 2.0**31, 2.0**63, 1e300, 1e-60]
FLOATS += [math.inf, -math.inf, math.nan]
OPERATORS = "+ - * / // % ** << >> & | ^ == != < <= > >=".split()  # noqa: SIM905
UFUNCS = [k for k in LIBRARY.values() if k.elementwise and not k.is_operator]
BINARY = [f"a {symbol} b" for symbol in OPERATORS] * 3
BINARY += [f"np.{k.name}(a, b)" for k in UFUNCS if k.elementwise.nin == 2]
BINARY += ["np.where(a, a, b)", "np.clip(a, b, 5)", "np.clip(a, None, b)", "min(a, b)", "max(a, b)"]
BINARY += ["math.fmod(a, b)", "math.atan2(a, b)", "math.copysign(a, b)", "divmod(a, b)"]
UNARY = [f"np.{k.name}(a)" for k in UFUNCS if k.elementwise.nin == 1]
UNARY += ["-a", "+a", "~a", "abs(a)", "not a", "int(a)", "float(a)", "round(a)", "a.item()"]
UNARY += [
    "a ** 2",
    "a ** 3",
    "a ** 0",
    "a ** -1",
    "a ** 0.5",
    "a ** 2.0",
    "2 ** a",
    "a // 3",
    "a % -3",
]
UNARY += [f"math.{name}(a)" for name in ("sqrt", "floor", "exp", "log", "log2", "sin", "isnan")]
UNARY += [form.format(d) for d in DTYPES for form in ("a.astype(np.{})", "np.{}(a)")]
UNARY += [f"stored(a, np.{dtype})" for dtype in DTYPES]
IN_PLACE = [f"updated(a, b) # {symbol}" for symbol in OPERATORS[:12]]
KINDS = [*DTYPES, *(f"{dtype}[]" for dtype in DTYPES), *["Python bool", "int", "float"] * 2]
PROGRAM = """
import math

def stored(a, dtype):
    out = np.zeros(np.shape(a), dtype) if np.ndim(a) else np.zeros(2, dtype)
    out[:] = a
    out[-1] = out[-1] if np.ndim(a) else a
    return out

def updated(a, b):
    a {symbol}= b
    return a

def f(a, b):
    for _ in range(1):
        result = {expression}
    return result
"""


def values(kind, rng):
    if kind in ("Python bool", "int", "float"):
        return {"int": [*INTEGERS, 2**64], "float": FLOATS}.get(kind, [False, True])
    dtype = np.dtype(kind.removesuffix("[]"))
    with np.errstate(all="ignore"):
        numbers = np.array(FLOATS if dtype.kind == "f" else INTEGERS).astype(dtype)
    if not kind.endswith("[]"):
        return list(numbers)
    modest = numbers[(numbers >= 0) & (numbers < 100)]
    return [np.array(rng.choices(pool, k=67), dtype) for pool in (numbers, numbers, modest)]


def assert_rounded_alike(found, expected):
    """numpy itself has several routines for these, and chooses by the strides."""
    if getattr(expected, "dtype", np.dtype(int)).kind != "f":
        return assert_identical(found, expected)
    assert type(found) is type(expected)
    np.testing.assert_allclose(found, expected, 4 * np.finfo(expected.dtype).eps, strict=True)


def compare(expression, kinds, rng):
    """Says whether native code did it for any of the values."""
    expression, _, symbol = expression.partition(" # ")
    if ".astype" in expression and kinds[0] in ("Python bool", "int", "float"):
        return False  # A script takes a Python number for a tensor here, where Python raises.
    trio = Trio(run_cell(PROGRAM.format(expression=expression, symbol=symbol or "+"))["f"])
    pairs = list(itertools.product(*(values(kind, rng) for kind in kinds)))
    rounds = any(word in expression + symbol for word in ("**", "power", "arctan2"))
    native = False
    for a, b in rng.sample(pairs, min(len(pairs), 60)):
        is_exponent = "**" in expression + symbol or "<<" in expression + symbol
        if is_exponent and any(
            type(x) is int and abs(x) > 300 for x in (b, "2 **" in expression and a)
        ):
            continue
        try:
            left = trio.check(a, b, same=assert_rounded_alike if rounds else assert_identical)
        except BaseException as error:
            error.add_note(f"{expression} {symbol} for {a!r}, {b!r}")
            raise
        native |= left == []
    return native


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.timeout(600)
def test_operations_agree_with_python_and_numpy(seeds):
    native = 0
    for rng in map(random.Random, seeds):
        if rng.random() < 0.35:
            native += compare(rng.choice(UNARY), [rng.choice(KINDS), "Python bool"], rng)
        else:
            native += compare(rng.choice(BINARY + IN_PLACE), rng.choices(KINDS, k=2), rng)
    assert native > 0.55 * len(seeds)
