"""Python's operators and numeric built-ins, which keep Python numbers apart from tensors."""

import math
import operator
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.kernels.declaring import Function, Sharing, value_kernel

# Making a larger Python integer in one step could not be interrupted for a long time.
MAX_INTEGER_BITS = 1 << 20


def _check_bits(bits: float) -> None:
    if bits > MAX_INTEGER_BITS:
        raise ResourceExhausted(f"an integer would pass the limit of {MAX_INTEGER_BITS} bits")


def _check_power(a: Any, b: Any) -> None:
    if isinstance(a, int) and isinstance(b, int) and abs(a) > 1:
        _check_bits((a.bit_length() - 1) * b)


def _check_shift(a: Any, b: Any) -> None:
    if isinstance(a, int) and isinstance(b, int) and a:
        _check_bits(b)


def _check_not_formatting(a: Any, b: Any) -> None:
    if type(a) is not int and isinstance(a, (str, bytes)):
        raise InvalidArgument("% does not format strings here; use an f-string")


def _check_not_map(a: Any, b: Any) -> None:
    if isinstance(a, dict):
        raise InvalidArgument("maps cannot be merged")


_CHECKS = {
    "pow": _check_power,
    "lshift": _check_shift,
    "mod": _check_not_formatting,
    "or": _check_not_map,
}
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "matmul": "@",
    "and": "&",
    "xor": "^",
    "rshift": ">>",
    "iadd": "+=",
    "isub": "-=",
    "imul": "*=",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}


def _binary(name: str, check: Function | None, shares: Sharing, writes: int | None = None) -> None:
    function = getattr(operator, f"__{name}__")

    def checked(a: Any, b: Any) -> Any:
        assert check is not None
        check(a, b)
        return function(a, b)

    syntax = None if check or name not in _SYMBOLS else f"{{0}} {_SYMBOLS[name]} {{1}}"
    declare = value_kernel(
        f"op.{name}", lambda a, b: ..., shares=shares, writes=writes, syntax=syntax
    )
    declare(checked if check else function)


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
for _name in _ARITHMETIC.split():
    # + and * also join and repeat sequences.
    _shares: Sharing = "holder" if _name in ("add", "mul") else "new"
    _binary(_name, _CHECKS.get(_name), _shares)
    _binary(f"i{_name}", _CHECKS.get(_name), _shares, writes=0)

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _binary(_name, None, "new")

# Below this, new memory costs less than the checks for reusing old.
_REUSE_BYTES = 1 << 16


def _overwriting(name: str) -> None:
    """`a op b`, in the memory of `a` where the result would have its dtype, shape and layout."""
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")

    def over(a: Any, b: Any) -> Any:
        if type(a) is np.ndarray and a.nbytes >= _REUSE_BYTES and _absorbs(a, b):
            return in_place(a, b)
        return plain(a, b)

    value_kernel(f"op.{name}_over", shares="holder", writes=0)(over)


def _absorbs(a: Any, b: Any) -> bool:
    if not (a.dtype.kind == "f" and a.flags.c_contiguous and a.flags.writeable):
        return False
    if isinstance(b, np.ndarray | np.generic):
        sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
        return b.dtype == a.dtype and b.ndim <= a.ndim and all(n in (m, 1) for m, n in sizes)
    return isinstance(b, int | float)


for _name in ("add", "sub", "mul", "truediv"):
    _overwriting(_name)

_UNARY: dict[str, Function] = {
    "neg": operator.neg,
    "pos": operator.pos,
    "invert": operator.invert,
    "not": operator.not_,
    "abs": abs,
    "bool": operator.truth,
    "int": int,
    "float": float,
}
_SYNTAX = {"neg": "-{0}", "invert": "~{0}", "not": "not {0}", "bool": "True if {0} else False"}
for _name, _function in _UNARY.items():
    value_kernel(f"op.{_name}", lambda x: ..., syntax=_SYNTAX.get(_name))(_function)

value_kernel("op.is", lambda a, b: ..., syntax="{0} is {1}")(operator.is_)
value_kernel("op.divmod", lambda a, b: ...)(divmod)
value_kernel("op.complex", lambda real, imag=0: ...)(complex)


@value_kernel("op.round")
def round_number(number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, int) and ndigits is not None:
        _check_power(10, -operator.index(ndigits))
    return round(number, ndigits)


_MATH = """
    acos asin atan ceil cos cosh erf exp expm1 fabs floor isfinite isinf isnan log10 log1p log2 prod
    sin sinh sqrt tan tanh trunc
"""
for _name in _MATH.split():
    value_kernel(f"math.{_name}", lambda x: ...)(getattr(math, _name))
for _name in ("atan2", "copysign", "fmod", "gcd", "hypot", "pow"):
    value_kernel(f"math.{_name}", lambda x, y: ...)(getattr(math, _name))


@value_kernel("math.log")
def log(x: Any, base: Any = None) -> float:
    return math.log(x) if base is None else math.log(x, base)
