"""Arithmetic, comparison and logic, and the methods of numpy's ufuncs."""

import functools
import inspect
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_output, as_scan_output, is_array, numeric_target
from farcall_vm.kernels.declaring import (
    Function,
    LibraryKernel,
    Syntax,
    declare,
    host_kernel,
    host_kernels,
    numpy_kernels,
    tensor_kernel,
)

UNARY = """
    absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cos cosh deg2rad exp
    exp2 expm1 floor invert isfinite isinf isnan log log10 log1p log2 logical_not negative positive
    degrees fabs radians rad2deg reciprocal rint sign signbit sin sinh sqrt square tan tanh trunc
"""
BINARY = """
    add arctan2 bitwise_and bitwise_or bitwise_xor copysign divide equal floor_divide fmax fmin fmod
    float_power heaviside
    gcd greater greater_equal hypot lcm left_shift less less_equal logaddexp logical_and logical_or
    logical_xor matmul multiply not_equal power remainder right_shift subtract
"""


def _ufuncs(names: str, stub: Function) -> None:
    """A ufunc takes its output last, so only a call that has one needs a wrapper."""
    signature = inspect.signature(stub)
    out = len(signature.parameters) - 1

    def build(name: str, xp: Any) -> tuple[Function, Function]:
        ufunc = getattr(xp, name)

        def unary(x: Any, out: Any = None) -> Any:
            return ufunc(x) if out is None else ufunc(x, numeric_target(out))

        def binary(x1: Any, x2: Any, out: Any = None) -> Any:
            return ufunc(x1, x2) if out is None else ufunc(x1, x2, numeric_target(out))

        return binary if out == 2 else unary, ufunc

    for name in names.split():
        builder, ufunc = functools.partial(build, name), getattr(np, name)
        elementwise = None if ufunc.signature else ufunc
        inputs, last = "{0}, {1}" if out == 2 else "{0}", f"{{{out}}}"
        fits = f"type({last}) is ndarray and not {last}.dtype.hasobject"
        filling = Syntax(f"{{dst}} = {{f}}({inputs}, {last}) if {fits} else {{call}}", f=ufunc)
        bare = Syntax(f"{{dst}} = {{f}}({inputs})", longer=filling, f=ufunc)
        traits: dict[str, Any] = {"writes": out, "elementwise": elementwise, "syntax": bare}
        declare(LibraryKernel(name, signature, builder, **traits))


def _output(out: Any) -> Any:
    """By keyword, numpy also takes an output in a tuple."""
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    return None if out is None else numeric_target(out)


def _extreme(name: str, xp: Any) -> tuple[Function, Function]:
    """These two ufuncs want their output by keyword."""
    ufunc = getattr(xp, name)

    def call(x1: Any, x2: Any, out: Any = None) -> Any:
        return ufunc(x1, x2, out=_output(out))

    return call, call


for _name in ("maximum", "minimum"):
    _signature = inspect.signature(lambda x1, x2, out=None: ...)
    _build = functools.partial(_extreme, _name)
    declare(LibraryKernel(_name, _signature, _build, writes=2, elementwise=getattr(np, _name)))

_ufuncs(UNARY, lambda x, out=None: ...)
_ufuncs(BINARY, lambda x1, x2, out=None: ...)

HOST_UNARY, HOST_BINARY = "bitwise_count spacing", "ldexp logaddexp2 matvec nextafter vecmat"
host_kernels(f"{HOST_UNARY} fix isneginf isposinf", lambda x, out=None: ...)


def _vecmat(x1: Any, x2: Any, out: Any = None, **options: Any) -> Any:
    if out is None:
        return np.vecmat(x1, x2, **options)
    # For complex numbers, numpy writes to its output as if that were dense, and so outside it.
    out[...] = np.vecmat(x1, x2, as_output(out).copy(), **options)
    return out


def _on_host(name: str) -> Any:
    return _vecmat if name == "vecmat" else getattr(np, name)


host_kernels(HOST_BINARY, lambda x1, x2, out=None: ..., _on_host)
host_kernels("vecdot", lambda x1, x2, out=None, *, axis=-1, keepdims=False: ...)
host_kernels("frexp modf", lambda x: ..., outputs=2)
host_kernels("divmod", lambda x1, x2: ..., outputs=2)

UFUNCS = {*f"{UNARY} {BINARY} {HOST_UNARY} {HOST_BINARY} maximum minimum".split()}


def _named(xp: Any, name: Any, kernel: str) -> Any:
    if not isinstance(name, str) or name not in UFUNCS:
        raise InvalidArgument(f"{kernel} takes the name of an elementwise kernel")
    return getattr(xp, name)


@tensor_kernel("ufunc", outputs=0, writes=2, host_from="casting")
def ufunc(
    xp: Any,
    name: str,
    inputs: Any,
    out: Any = None,
    dtype: Any = None,
    where: Any = True,
    casting: Any = None,
) -> Any:
    """An elementwise kernel, with the options that its bare form has no place for."""
    function = _named(xp, name, "ufunc")
    function = _on_host(name) if xp is np else function
    if where is not True and not is_array(out):
        raise InvalidArgument(f"{name}: `where` needs `out`, or part of the result is unwritten")
    options = {} if where is True else {"where": where}
    options |= {} if casting is None else {"casting": casting}
    return function(*inputs, out=_output(out), dtype=dtype, **options)


@tensor_kernel("ufunc.outer", host_from="out")
def ufunc_outer(xp: Any, name: str, a: Any, b: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """An elementwise kernel for every pair of elements, as in `np.add.outer`."""
    function = _named(xp, name, "ufunc.outer")
    if getattr(np, name).signature:
        raise InvalidArgument("ufunc.outer takes the name of an elementwise kernel")
    a, b = xp.asarray(a), xp.asarray(b)
    return function(a[(..., *[None] * b.ndim)], b, out=out, dtype=dtype)


def _ufunc_method(kernel: str) -> Function:
    method = kernel.removeprefix("ufunc.")
    return lambda name, *args, **options: getattr(_named(np, name, kernel), method)(
        *args, **options
    )


host_kernels(
    "ufunc.reduce",
    lambda name, array, axis=0, dtype=None, out=None, keepdims=False, initial=None, where=True: ...,
    _ufunc_method,
)
host_kernels(
    "ufunc.accumulate",
    lambda name, array, axis=0, dtype=None, out=None: ...,
    _ufunc_method,
    converters={"out": as_scan_output},
)
host_kernels(
    "ufunc.reduceat",
    lambda name, array, indices, axis=0, dtype=None, out=None: ...,
    _ufunc_method,
    converters={"out": as_scan_output},
)


@host_kernel("ufunc.at", outputs=0, writes=1)
def ufunc_at(name: str, a: Any, indices: Any, b: Any = None) -> None:
    function = _named(np, name, "ufunc.at")
    if function.signature:
        raise InvalidArgument("ufunc.at takes the name of an elementwise kernel")
    # numpy crashes where the indexed part has more than 32 axes.
    parts = indices if isinstance(indices, tuple) else (indices,)
    added = sum(part is None for part in parts) + max(map(np.ndim, parts), default=0)
    if np.ndim(a) + added > 32:
        raise InvalidArgument("ufunc.at takes at most 32 axes, in the tensor and its indices")
    if np.ndim(a) == np.ndim(b) == 1 and added > 1:
        b = np.asarray(b)[None]  # numpy would read past a vector's end, rather than repeat it.
    function.at(as_output(a), indices, *([] if b is None else [b]))


numpy_kernels("real imag", lambda val: ..., shares="view")
numpy_kernels("round", lambda a, decimals=0, out=None: ..., shares="view", host_from="out")
numpy_kernels("nan_to_num", lambda x, *, nan=0.0, posinf=None, neginf=None: ...)
numpy_kernels("isclose allclose", lambda a, b, rtol=1e-05, atol=1e-08, equal_nan=False: ...)
numpy_kernels("array_equal", lambda a1, a2, equal_nan=False: ...)
numpy_kernels(
    "isin",
    lambda element, test_elements, *, invert=False, assume_unique=False, kind=None: ...,
    host_from="assume_unique",
)
numpy_kernels("where", lambda condition, x, y: ...)
numpy_kernels(
    "interp", lambda x, xp, fp, left=None, right=None, period=None: ..., host_from="period"
)
host_kernels("array_equiv", lambda a1, a2: ...)
host_kernels("i0 iscomplex isreal sinc", lambda x: ...)
host_kernels("angle", lambda z, deg=False: ...)
host_kernels("real_if_close", lambda a, tol=100: ..., shares="view")
host_kernels("unwrap", lambda p, discont=None, axis=-1, *, period=2 * np.pi: ...)
host_kernels("select", lambda condlist, choicelist, default=0: ...)
host_kernels("packbits", lambda a, axis=None, bitorder="big": ...)


@host_kernel("unpackbits")
def unpackbits(a: Any, axis: Any = None, count: Any = None, bitorder: Any = "big") -> Any:
    bits = np.unpackbits(a, axis, count, bitorder)
    # numpy leaves the padding of an empty tensor unwritten.
    return bits if np.size(a) else np.zeros_like(bits)


@tensor_kernel("nan_to_num_over", shares="view", writes=0)
def nan_to_num_over(
    xp: Any, x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """`nan_to_num`, which changes `x` itself unless `copy` is true."""
    result = xp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
    if copy or not is_array(x):
        return result
    numeric_target(x)[...] = result
    return x if x.ndim else result


@tensor_kernel("clip", writes=3)
def clip(xp: Any, a: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    return xp.clip(a, min, max, _output(out))
