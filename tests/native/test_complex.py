"""Complex numbers in native code, at the values and sizes where numpy's routines differ."""

import itertools
import math
import random

import numpy as np
import pytest

from tests.native.test_operations import BINARY, IN_PLACE, PROGRAM, UNARY
from tests.support.native import Trio, assert_native, looped
from tests.support.scripts import run_cell

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

PARTS = [0.0, -0.0, 1.0, -2.5, 1e-320, 1e-30, 1e30, 1e300, math.inf, -math.inf, math.nan]
ODD = [complex(*pair) for pair in itertools.product(PARTS, repeat=2)]
COMPLEX = ["complex128[]", "complex128[]", "complex64[]", "complex128", "complex64", "complex"]
REAL = [
    "float64[]",
    "float32[]",
    "int64[]",
    "int8[]",
    "bool[]",
    "float64",
    "float32",
    "int",
    "float",
]
OWN = [
    "a.real",
    "a.imag",
    "a.real * a.imag",
    "abs(a)",
    "a ** 2",
    "a * (2j * np.pi)",
    "a * (1j / 0)",
]
OWN += ["a.astype(np.complex64)", "np.complex128(a)", "stored(a, np.complex64)", "np.exp(a)"]
OWN += ["abs(np.flip(a))", "np.flip(a) * a", "np.flip(a) / a", "a / b", "a / -0.3"]


def value(kind, size, rng):
    numbers = [complex(rng.gauss(0, 3), rng.gauss(0, 3)) for _ in range(size)]
    numbers = np.array([rng.choice(ODD) if rng.random() < 0.2 else z for z in numbers])
    with np.errstate(all="ignore"):
        numbers = (numbers if "complex" in kind else numbers.real).astype(kind.removesuffix("[]"))
    if kind.endswith("[]"):
        return numbers
    return numbers[0].item() if kind in ("complex", "int", "float") else numbers[0]


def compare(rng):
    """Says whether native code did it."""
    if rng.random() < 0.45:
        expression, kinds = rng.choice(rng.choice([UNARY, OWN])), [rng.choice(COMPLEX), "int"]
    else:
        usual = ["a + b", "a - b", "a * b", "a / b", "a ** b", "np.multiply(a, b)"]
        expression = rng.choice(rng.choice([BINARY + IN_PLACE, usual, usual]))
        kinds = rng.sample([rng.choice(COMPLEX), rng.choice(COMPLEX + REAL)], 2)
    expression, _, symbol = expression.partition(" # ")
    if kinds[0] == "complex" and expression.startswith(("a.astype", "a.item")):
        return False  # A script takes a Python number for a tensor here, where Python raises.
    if "uint" in expression:
        return False  # What numpy makes of a negative number there depends on the strides.
    trio = Trio(run_cell(PROGRAM.format(expression=expression, symbol=symbol or "+"))["f"])
    native = False
    for size in rng.sample([1, 1, 2, 7, 1025], 4) * 3:
        args = [value(kind, size, rng) for kind in kinds]
        try:
            native |= trio.check(*args) == []
        except BaseException as error:
            error.add_note(f"{expression} {symbol} for {args!r}")
            raise
    return native


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_operations_agree_with_numpy_to_the_bit(seeds):
    assert sum(compare(random.Random(seed)) for seed in seeds) >= 0.35 * len(seeds)


@pytest.mark.parametrize(
    "body",
    [
        "m = abs(a) < 2\na[m] = a[m] ** 2 + b[m]",
        "r = np.exp(-2j * np.pi * a.real * i / 7) * b",
        "a[1:] = a[:-1] * b[1:]\na[:, ::-1] += a",
        "for z in b[0, :3]:\n    r = z * a if abs(z) < 1 else -a\n    a[0, 0] = z",
        "a.imag[:] = b.real\nr = a[1, 2], a[1, 2].imag, np.where(a.real > 0, a, 1j)",
        "r = a @ b.T, a[0] @ b[0], a[:5, :5] @ b[:5, 0]",
    ],
)
@pytest.mark.parametrize("shape", [(7, 9), (301, 203)], ids=["on one thread", "on several threads"])
def test_complex_code_is_native_and_gives_what_numpy_gives(body, shape):
    a, b = np.random.default_rng(0).normal(size=(2, *shape, 2)).view(complex)[..., 0]
    assert_native(looped(body), a, b, target="llvm -num-cores=3")


VIEWS = ["{}[:4, :4]", "{}[1:5, 1:5]", "{}[:8:2, 1:9:2]", "{}[3::-1, :4]", "{}[:4, 3::-1]"]
LINES = ["{}[0, :8]", "{}[0, 1:]", "{}[:8, 0]", "{}[:8, 1]", "{}[1, :0:-1]", "{}[2, :1]"]
WRITES = ["{0} *= {1}", "np.multiply({1}, {2}, out={0})", "{0} = {1} * {2}", "{0} **= 2"]
WRITES += ["np.square({1}, out={0})", "np.abs({1}, out={0}.real)", "r = {1}[:1] * abs({2})"]


@pytest.mark.slow
def test_products_round_as_numpy_s_in_every_layout():
    native = 0
    for seed in range(40):
        rng = random.Random(seed)
        views = rng.choices(rng.choice([VIEWS, LINES]), k=3)
        body = rng.choice(WRITES).format(*(view.format(rng.choice("ab")) for view in views))
        a, b = np.random.default_rng(seed).normal(size=(2, 9, 9, 2)).view(complex)[..., 0]
        native += Trio(looped(body)).check(a, b) == []
    assert native > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exponent", "is_native"),
    [("i + 1", False), ("i - 2", False), ("i / 2", False), ("i + 3", True), ("i + 0.25", True)],
)
def test_a_varying_exponent_takes_numpy_s_short_cuts(exponent, is_native):
    left = Trio(looped(f"r = a ** ({exponent})")).check(np.array(ODD), 0)
    assert (left == []) is is_native
    Trio(looped(f"r = a ** ({exponent})")).check(np.array([*PARTS, *np.linspace(1, 9, 99)]), 0)


def test_a_write_under_a_mask_that_overlaps_through_a_cast():
    trio = Trio(looped("a[b] = a.real[:-1]"))
    assert trio.check(np.arange(6) + 1j, np.arange(6) > 0) is not None
