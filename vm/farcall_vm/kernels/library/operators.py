"""Python's operators and numeric built-ins, which keep Python numbers apart from tensors."""

import math
import operator
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.kernels.declaring import Function, Syntax, value_kernel
from farcall_vm.kernels.library.text import check_printable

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


def checked_size(value: Any) -> Any:
    """For a result that is at most as long as its operands together."""
    if type(value) is int:
        _check_bits(value.bit_length())
    return value


def _check_formatting(a: Any, b: Any) -> None:
    if type(a) is not int and isinstance(a, (str, bytes)):
        check_printable(b)


def _check_merge(a: Any, b: Any) -> None:
    if isinstance(a, dict) and not isinstance(b, dict):
        raise InvalidArgument("| merges a dict only with another; use .update")


_CHECKS = {
    "pow": _check_power,
    "lshift": _check_shift,
    "mod": _check_formatting,
    "or": _check_merge,
}
# They may join or repeat containers.
_JOINING = ("add", "mul", "sub", "or", "and", "xor")
# For these first operands, no check can fail.
_UNCHECKED = frozenset(
    {float, np.ndarray, *np.ScalarType} - {int, bool, str, bytes, np.str_, np.bytes_}
)
# By name: the symbol, and the ufunc that it means for tensors.
_ARITHMETIC: dict[str, tuple[str, np.ufunc | None]] = {
    "add": ("+", np.add), "sub": ("-", np.subtract), "mul": ("*", np.multiply),
    "truediv": ("/", np.divide), "floordiv": ("//", np.floor_divide),
    "mod": ("%", np.remainder), "pow": ("**", np.power), "matmul": ("@", None),
    "lshift": ("<<", np.left_shift), "rshift": (">>", np.right_shift),
    "and": ("&", np.bitwise_and), "or": ("|", np.bitwise_or), "xor": ("^", np.bitwise_xor),
}  # fmt: skip
_COMPARISONS: dict[str, tuple[str, np.ufunc]] = {
    "eq": ("==", np.equal),
    "ne": ("!=", np.not_equal),
    "lt": ("<", np.less),
    "le": ("<=", np.less_equal),
    "gt": (">", np.greater),
    "ge": (">=", np.greater_equal),
}


def _syntax(name: str, symbol: str, in_place: bool) -> Syntax:
    lines = (
        ["{dst} = {0}", f"{{dst}} {symbol}= {{1}}"]
        if in_place
        else [f"{{dst}} = {{0}} {symbol} {{1}}"]
    )
    if name not in _CHECKS:
        return Syntax("\n".join(lines))
    unchecked = _UNCHECKED | {int} if name in ("mod", "or") else _UNCHECKED
    lines = [
        "if type({0}) in {unchecked}:",
        *(f" {line}" for line in lines),
        "else: {dst} = {call}",
    ]
    return Syntax("\n".join(lines), unchecked=unchecked)


def _binary(name: str, symbol: str, ufunc: np.ufunc | None, in_place: bool = False) -> None:
    function, check = getattr(operator, f"__{'i' * in_place}{name}__"), _CHECKS.get(name)

    def checked(a: Any, b: Any) -> Any:
        assert check is not None
        check(a, b)
        return function(a, b)

    declare = value_kernel(
        f"op.{'i' * in_place}{name}",
        lambda a, b: ...,
        shares="holder" if name in _JOINING else "new",
        writes=0 if in_place else None,
        syntax=_syntax(name, symbol, in_place),
        elementwise=ufunc,
    )
    declare(checked if check else function)


for _name, (_symbol, _ufunc) in (_ARITHMETIC | _COMPARISONS).items():
    _binary(_name, _symbol, _ufunc)
    if _name in _ARITHMETIC:
        _binary(_name, _symbol, _ufunc, in_place=True)

# Below this, new memory costs less than the checks for reusing old.
_REUSE_BYTES = 1 << 16


def _overwriting(name: str) -> None:
    """`a op b`, in the memory of `a` where the result would have its dtype, shape and layout."""
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")

    def over(a: Any, b: Any) -> Any:
        if type(a) is np.ndarray and a.nbytes >= _REUSE_BYTES and _absorbs(a, b):
            return in_place(a, b)
        return plain(a, b)

    symbol, ufunc = _ARITHMETIC[name]
    syntax = Syntax(f"{{dst}} = {{call}} if type({{0}}) is ndarray else {{0}} {symbol} {{1}}")
    traits: dict[str, Any] = {"may_not_write": True, "syntax": syntax, "elementwise": ufunc}
    value_kernel(f"op.{name}_over", shares="holder", writes=0, **traits)(over)


def _absorbs(a: Any, b: Any) -> bool:
    if not (a.dtype.kind == "f" and a.flags.c_contiguous and a.flags.writeable):
        return False
    if isinstance(b, np.ndarray | np.generic):
        sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
        return b.dtype == a.dtype and b.ndim <= a.ndim and all(n in (m, 1) for m, n in sizes)
    return isinstance(b, int | float)


for _name in ("add", "sub", "mul", "truediv"):
    _overwriting(_name)

_UNARY: dict[str, tuple[Function, str | None, np.ufunc | None]] = {
    "neg": (operator.neg, "-{0}", np.negative),
    "pos": (operator.pos, "+{0}", np.positive),
    "invert": (operator.invert, "~{0}", np.invert),
    "abs": (abs, None, np.absolute),
    "not": (operator.not_, "not {0}", None),
    "bool": (operator.truth, "True if {0} else False", None),
    "int": (int, None, None),
    "float": (float, None, None),
}
for _name, (_function, _text, _ufunc) in _UNARY.items():
    _form = Syntax(f"{{dst}} = {_text}", is_instant=not _ufunc) if _text else None
    value_kernel(f"op.{_name}", lambda x: ..., syntax=_form, elementwise=_ufunc)(_function)

_IS = Syntax("{dst} = {0} is {1}", is_instant=True)
value_kernel("op.is", lambda a, b: ..., syntax=_IS)(operator.is_)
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
