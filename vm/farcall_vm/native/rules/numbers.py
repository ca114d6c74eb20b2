"""Python's own numbers, and conversions. Where Python would raise or grow, a check fails."""

import functools
from typing import Any

import numpy as np

from farcall_vm.native import elements
from farcall_vm.native.ir import GREATEST, LEAST, Word, double
from farcall_vm.native.path import Path
from farcall_vm.native.rules.table import fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    HALVES,
    PYTHON_KINDS,
    SORTS,
    Array,
    Group,
    Known,
    Scalar,
    Unsupported,
    Value,
)

_EXACT = 2**53  # Up to this, an integer is a float too.
_MAX_EXPONENT = 64
_TESTS = {
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "slt",
    np.less_equal: "sle",
    np.greater: "sgt",
    np.greater_equal: "sge",
}
_CHECKED = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
COMPARISONS = frozenset(_TESTS)


def number(path: Path, value: Value) -> Scalar:
    """A number, or what a 0-d array holds."""
    if isinstance(value, Array) and not value.shape:
        pointer = path.code.pointer(value.address)
        return Scalar(value.kind, elements.read(path.code, pointer, value.kind))
    if not isinstance(value, Scalar):
        raise refusal(value)
    return value


def index(path: Path, value: Value) -> Word:
    if not (isinstance(value, Scalar) and SORTS[value.kind] in "iu"):
        raise refusal(value)
    return convert(path, value, int).word


def _limits(kind: Any) -> tuple[int, int]:
    return (0, 1) if SORTS[kind] == "b" else (int(np.iinfo(kind).min), int(np.iinfo(kind).max))


def _require_between(path: Path, value: Scalar, least: int, greatest: int) -> None:
    code, (low, high) = path.code, _limits(value.kind)
    if isinstance(value.word, int):
        path.require(int(least <= value.word <= greatest))
    elif low < least or high > greatest:
        word = elements.cast(code, value.kind, value.word, int)
        above = code.compare("sge", word, max(least, low))
        path.require(above, code.compare("sle", word, min(greatest, GREATEST)))


def float_limits(kind: type) -> tuple[float, float]:
    """The floats strictly between these fit the integer kind once they are truncated."""
    least, greatest = _limits(kind)
    return float(least - 1), float(greatest + 1)


def convert(path: Path, value: Scalar, kind: type) -> Scalar:
    """Checked to change no integer, so that every way in which numpy might convert agrees."""
    code, source, word = path.code, value.kind, value.word
    if SORTS[source] == "f" and SORTS[kind] in "iu":
        wide, (below, above) = elements.cast(code, source, word, float), float_limits(kind)
        tests = (f"ogt double {wide}, {double(below)}", f"olt double {wide}, {double(above)}")
        path.require(*(code.pure(f"fcmp {test}") for test in tests))
    elif SORTS[source] in "iu" and SORTS[kind] in "iu":
        _require_between(path, value, *_limits(kind))
    elif SORTS[source] in "iu" and SORTS[kind] in "fc":
        _require_between(path, value, -_EXACT, _EXACT)
    return Scalar(kind, elements.cast(code, source, word, kind))


def as_float(path: Path, value: Value) -> Scalar:
    """As Python's `float` rounds."""
    value = number(path, value)
    return Scalar(float, elements.cast(path.code, value.kind, value.word, float))


def operate(path: Path, ufunc: np.ufunc, *operands: Scalar) -> Scalar:
    """Python's operator that the ufunc stands for."""
    kinds = {operand.kind for operand in operands}
    if float in kinds or ufunc is np.divide:
        return _on_floats(path, ufunc, *operands)
    if kinds == {bool} and ufunc in _BITWISE:
        return elements.compute(path.code, ufunc, operands, bool)
    if kinds == {bool} and ufunc is np.invert:
        raise refusal(*operands)
    words = [convert(path, operand, int).word for operand in operands]
    if ufunc in _TESTS:
        return Scalar(bool, path.code.compare(_TESTS[ufunc], *words))
    return Scalar(int, _on_integers(path, ufunc, *words))


def _on_integers(path: Path, ufunc: np.ufunc, a: Word, b: Word = 0) -> Word:
    code = path.code
    if ufunc in _CHECKED:
        return path.exact(_CHECKED[ufunc], a, b)
    if ufunc is np.negative:
        return path.exact("sub", 0, a)
    if ufunc is np.absolute:
        return code.greatest(a, path.exact("sub", 0, a))
    if ufunc is np.power:
        if isinstance(b, str):
            return _on_integers(path, np.left_shift, 1, b) if a == 2 else _power(path, a, b)
        return functools.reduce(functools.partial(path.exact, "mul"), [1, *[a] * exponent(b)])
    if ufunc in (np.floor_divide, np.remainder):
        fits = code.any(code.compare("ne", b, -1), code.compare("ne", a, LEAST))
        path.require(code.compare("ne", b, 0), fits)
        if isinstance(a, int) and isinstance(b, int):
            return a // b if ufunc is np.floor_divide else a % b
    elif ufunc in (np.left_shift, np.right_shift):
        path.require(code.compare("sge", b, 0))
    if ufunc is np.left_shift:
        path.require(code.compare("slt", b, 63))
        return path.exact("mul", a, 1 << b if isinstance(b, int) else code.pure(f"shl i64 1, {b}"))
    return elements.compute(code, ufunc, [Scalar(int, w) for w in (a, b)[: ufunc.nin]], int).word


def _power(path: Path, base: Word, count: Word) -> Word:
    code = path.code
    path.require(code.compare("ult", count, _MAX_EXPONENT))
    product = code.table([("i64", 1)])
    with code.loop(0, count):
        code.store(product, path.exact("mul", code.load(product), base))
    return code.load(product)


def exponent(word: Word) -> int:
    if not (isinstance(word, int) and 0 <= word <= _MAX_EXPONENT):
        raise Unsupported("an integer's exponent varies, or is negative or large")
    return word


def _on_floats(path: Path, ufunc: np.ufunc, *operands: Scalar) -> Scalar:
    code = path.code
    if ufunc in (*_BITWISE, np.invert, np.left_shift, np.right_shift):
        raise refusal(*operands)
    # Python compares and divides integers without rounding them first.
    if ufunc in _TESTS or all(operand.kind is not float for operand in operands):
        floats = [convert(path, operand, float) for operand in operands]
    else:
        floats = [as_float(path, operand) for operand in operands]
    if ufunc is np.power:
        return _libm("pow", path, *floats)
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        path.require(elements.truth(code, float, floats[1].word))
    result = elements.compute(code, ufunc, floats, bool if ufunc in _TESTS else float)
    return _finite(path, result) if ufunc in (np.floor_divide, np.remainder) else result


def on_complex(path: Path, ufunc: np.ufunc, z: Value, *others: Value) -> Scalar:
    """Only `abs`. For other operators, Python and numpy's numbers have formulas of their own."""
    if not (ufunc is np.absolute and isinstance(z, Scalar) and z.kind is not np.complex64):
        raise refusal(z, *others)
    length = _libm("hypot", path, *elements.halves(path.code, z.kind, z.word))
    return Scalar(HALVES[z.kind], length.word)


def _finite(path: Path, value: Scalar) -> Scalar:
    path.require(elements.compute(path.code, np.isfinite, [value], bool).word)
    return value


def _libm(name: str, path: Path, *operands: Value) -> Scalar:
    """Python calls the same function, and raises only where that gives no finite number."""
    words = [("double", as_float(path, operand).word) for operand in operands]
    return _finite(path, Scalar(float, path.code.call("double", name, *words)))


for _name in "acos asin atan cos cosh erf exp expm1 log1p sin sinh tan tanh".split():  # noqa: SIM905
    rule(f"math.{_name}")(lambda path, x, *, name=_name: _libm(name, path, x))
for _name in ("atan2", "fmod", "pow"):
    rule(f"math.{_name}")(lambda path, x, y, *, name=_name: _libm(name, path, x, y))
for _name in ("log2", "log10"):
    rule(f"math.{_name}")(lambda path, x, *, name=_name: _libm(name, path, x))


@rule("math.log")
def _log(path: Path, x: Value, base: Value | None = None) -> Scalar:
    if not is_none(base):
        raise Unsupported("it has a base")
    return _libm("log", path, x)


def _of_floats(ufunc: np.ufunc, kind: type, path: Path, *operands: Value) -> Scalar:
    return elements.compute(path.code, ufunc, [as_float(path, x) for x in operands], kind)


for _name in ("isnan", "isinf", "isfinite"):
    rule(f"math.{_name}")(functools.partial(_of_floats, getattr(np, _name), bool))
for _name in ("fabs", "copysign"):
    rule(f"math.{_name}")(functools.partial(_of_floats, getattr(np, _name), float))


@rule("math.sqrt")
def _sqrt(path: Path, x: Value) -> Scalar:
    path.require(path.code.pure(f"fcmp uge double {as_float(path, x).word}, 0.0"))
    return _of_floats(np.sqrt, float, path, x)


def _whole(ufunc: np.ufunc, path: Path, x: Value, digits: Value | None = None) -> Scalar:
    if not (isinstance(x, Scalar) and x.kind in (int, float, np.float64) and is_none(digits)):
        raise refusal(x)
    return x if x.kind is int else convert(path, _of_floats(ufunc, float, path, x), int)


for _name in ("floor", "ceil", "trunc"):
    rule(f"math.{_name}")(functools.partial(_whole, getattr(np, _name)))
rule("op.round")(functools.partial(_whole, np.rint))
rule("op.float")(as_float)
rule("op.int")(lambda path, x: convert(path, number(path, x), int))


@rule("op.item")
def _item(path: Path, tensor: Value, position: Value | None = None) -> Scalar:
    value = number(path, tensor)
    if value.kind in PYTHON_KINDS or not is_none(position):
        raise refusal(tensor)
    return convert(path, value, {"b": bool, "f": float}.get(SORTS[value.kind], int))


@rule("op.divmod")
def _divmod(path: Path, a: Value, b: Value) -> Group:
    if not (isinstance(a, Scalar) and isinstance(b, Scalar) and a.kind is b.kind is int):
        raise refusal(a, b)
    return Group(tuple, tuple(operate(path, f, a, b) for f in (np.floor_divide, np.remainder)))


@rule("op.bool")
def truth(path: Path, x: Value) -> Scalar:
    if isinstance(x, Known) and isinstance(x.value, str | None):
        return Scalar(bool, int(bool(fixed(x))))
    if isinstance(x, Group) and x.kind in (tuple, list):
        return Scalar(bool, int(bool(x.items)))
    return convert(path, number(path, x), bool)


rule("op.not")(lambda path, x: Scalar(bool, path.code.negate(truth(path, x).word)))
