"""Arithmetic, comparison, logic and products."""

import functools
import inspect
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import is_array
from farcall_vm.kernels.declaring import (
    Function,
    LibraryKernel,
    declare,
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
    """A ufunc takes its output last, so it serves both instructions with no wrapper."""
    signature = inspect.signature(stub)
    out = len(signature.parameters) - 1

    def build(name: str, xp: Any) -> tuple[Function, Function]:
        return getattr(xp, name), getattr(xp, name)

    for name in names.split():
        builder, ufunc = functools.partial(build, name), getattr(np, name)
        elementwise = None if ufunc.signature else ufunc
        declare(LibraryKernel(name, signature, builder, writes=out, elementwise=elementwise))


def _extreme(name: str, xp: Any) -> tuple[Function, Function]:
    """These two ufuncs want their output by keyword."""
    ufunc = getattr(xp, name)

    def call(x1: Any, x2: Any, out: Any = None) -> Any:
        return ufunc(x1, x2, out=out)

    return call, call


for _name in ("maximum", "minimum"):
    _signature = inspect.signature(lambda x1, x2, out=None: ...)
    _build = functools.partial(_extreme, _name)
    declare(LibraryKernel(_name, _signature, _build, writes=2, elementwise=getattr(np, _name)))

_ufuncs(UNARY, lambda x, out=None: ...)
_ufuncs(BINARY, lambda x1, x2, out=None: ...)

_UFUNCS = (*UNARY.split(), *BINARY.split(), "maximum", "minimum")


@tensor_kernel("ufunc", outputs=0, writes=2)
def ufunc(
    xp: Any, name: str, inputs: Any, out: Any = None, dtype: Any = None, where: Any = True
) -> Any:
    """An elementwise kernel, with the options that its bare form has no place for."""
    if not isinstance(name, str) or name not in _UFUNCS:
        raise InvalidArgument("ufunc takes the name of an elementwise kernel")
    if where is not True and not is_array(out):
        raise InvalidArgument(f"{name}: `where` needs `out`, or part of the result is unwritten")
    options = {} if where is True else {"where": where}
    return getattr(xp, name)(*inputs, out=out, dtype=dtype, **options)


@tensor_kernel("ufunc.outer")
def ufunc_outer(xp: Any, name: str, a: Any, b: Any) -> Any:
    """An elementwise kernel for every pair of elements, as in `np.add.outer`."""
    if not isinstance(name, str) or name not in _UFUNCS or name == "matmul":
        raise InvalidArgument("ufunc.outer takes the name of an elementwise kernel")
    a, b = xp.asarray(a), xp.asarray(b)
    return getattr(xp, name)(a[(..., *[None] * b.ndim)], b)


numpy_kernels("real imag", lambda val: ..., shares="view")
numpy_kernels("round", lambda a, decimals=0: ..., shares="view")
numpy_kernels("nan_to_num", lambda x, *, nan=0.0, posinf=None, neginf=None: ...)
numpy_kernels("isclose allclose", lambda a, b, rtol=1e-05, atol=1e-08, equal_nan=False: ...)
numpy_kernels("array_equal", lambda a1, a2, equal_nan=False: ...)
numpy_kernels("isin", lambda element, test_elements, *, invert=False: ...)
numpy_kernels("where", lambda condition, x, y: ...)
numpy_kernels("cross dot inner outer vdot kron linalg.solve", lambda a, b: ...)
numpy_kernels("linalg.inv linalg.det linalg.cholesky", lambda a: ...)
numpy_kernels("linalg.pinv", lambda a: ...)
numpy_kernels("linalg.qr linalg.eigh", lambda a: ..., outputs=0)
numpy_kernels("linalg.svd", lambda a, full_matrices=True, compute_uv=True: ..., outputs=0)
numpy_kernels("fft.fft fft.ifft fft.rfft fft.irfft", lambda a, n=None, axis=-1, norm=None: ...)
numpy_kernels("convolve", lambda a, v, mode="full": ...)
numpy_kernels("interp", lambda x, xp, fp, left=None, right=None: ...)


@tensor_kernel("clip", writes=3)
def clip(xp: Any, a: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    return xp.clip(a, min, max, out)


@tensor_kernel("tensordot")
def tensordot(xp: Any, a: Any, b: Any, axes: Any = 2) -> Any:
    # numpy hashes the axes, which overflows the C stack if they are deeply nested tuples.
    if isinstance(axes, tuple | list):
        axes = [np.asarray(side).tolist() for side in axes]
    return xp.tensordot(a, b, axes)


@tensor_kernel("einsum", shares="any")
def einsum(xp: Any, subscripts: str, operands: Any, *, optimize: Any = False) -> Any:
    return xp.einsum(subscripts, *operands, optimize=optimize)
