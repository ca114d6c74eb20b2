"""Products, linear algebra, Fourier transforms and polynomials."""

import functools
from typing import Any

import numpy as np

from farcall_vm.kernels.declaring import Function, host_kernels, numpy_kernels, tensor_kernel

numpy_kernels("inner vdot kron linalg.solve", lambda a, b: ...)
numpy_kernels("dot outer", lambda a, b, out=None: ..., host_from="out")
numpy_kernels("cross", lambda a, b, axisa=-1, axisb=-1, axisc=-1, axis=None: ..., host_from="axisa")
numpy_kernels("convolve", lambda a, v, mode="full": ...)
host_kernels("correlate", lambda a, v, mode="valid": ...)


@tensor_kernel("tensordot")
def tensordot(xp: Any, a: Any, b: Any, axes: Any = 2) -> Any:
    # numpy hashes the axes, which overflows the C stack if they are deeply nested tuples.
    if isinstance(axes, tuple | list):
        axes = [np.asarray(side).tolist() for side in axes]
    return xp.tensordot(a, b, axes)


@tensor_kernel("einsum", shares="any", host_from="out")
def einsum(
    xp: Any,
    subscripts: str,
    operands: Any,
    *,
    optimize: Any = False,
    out: Any = None,
    dtype: Any = None,
    casting: Any = None,
    order: Any = None,
) -> Any:
    given = {"out": out, "dtype": dtype, "casting": casting, "order": order}
    options = {name: value for name, value in given.items() if value is not None}
    return xp.einsum(subscripts, *operands, optimize=optimize, **options)


numpy_kernels("linalg.norm", lambda x, ord=None, axis=None, keepdims=False: ...)
numpy_kernels("linalg.inv linalg.det", lambda a: ...)
numpy_kernels("linalg.cholesky", lambda a, *, upper=False: ..., host_from="upper")
numpy_kernels(
    "linalg.pinv", lambda a, rcond=None, hermitian=False, *, rtol=1e-15: ..., host_from="rcond"
)
numpy_kernels("linalg.qr", lambda a, mode="reduced": ..., outputs=0, host_from="mode")
numpy_kernels("linalg.eigh", lambda a, UPLO="L": ..., outputs=0, host_from="UPLO")
numpy_kernels(
    "linalg.svd",
    lambda a, full_matrices=True, compute_uv=True, hermitian=False: ...,
    outputs=0,
    host_from="hermitian",
)
host_kernels("linalg.eig linalg.slogdet", lambda a: ..., outputs=2)
host_kernels("linalg.eigvals", lambda a: ...)
host_kernels("linalg.eigvalsh", lambda a, UPLO="L": ...)
host_kernels("linalg.svdvals", lambda x: ...)
host_kernels("linalg.cond", lambda x, p=None: ...)
host_kernels("linalg.lstsq", lambda a, b, rcond=None: ..., outputs=0)
host_kernels("linalg.matrix_power", lambda a, n: ..., shares="view")
host_kernels("linalg.matrix_rank", lambda A, tol=None, hermitian=False, *, rtol=None: ...)
host_kernels("linalg.matrix_norm", lambda x, *, keepdims=False, ord="fro": ...)
host_kernels("linalg.vector_norm", lambda x, *, axis=None, keepdims=False, ord=2: ...)
host_kernels("linalg.multi_dot", lambda arrays, *, out=None: ...)
host_kernels("linalg.outer", lambda x1, x2: ...)
host_kernels("linalg.cross linalg.vecdot", lambda x1, x2, *, axis=-1: ...)
host_kernels("linalg.trace", lambda x, *, offset=0, dtype=None: ...)
host_kernels("linalg.tensorinv", lambda a, ind=2: ...)
host_kernels("linalg.tensorsolve", lambda a, b, axes=None: ...)


@tensor_kernel("linalg.diagonal", shares="view")
def last_diagonal(xp: Any, x: Any, *, offset: Any = 0) -> Any:
    return xp.diagonal(x, offset=offset, axis1=-2, axis2=-1)


def _transform(xp: Any, name: str) -> Function:
    """Making reals from an empty spectrum, numpy reads past its end. That must not be shown."""

    def transform(a: Any, *args: Any, **options: Any) -> Any:
        result = getattr(xp.fft, name.removeprefix("fft."))(a, *args, **options)
        if not xp.size(a):
            result[...] = 0
        return result

    return transform


@tensor_kernel("fft.irfft", host_from="out")
def irfft(xp: Any, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
    return _transform(xp, "irfft")(a, n, axis, norm, **({} if out is None else {"out": out}))


_ON_HOST = functools.partial(_transform, np)
numpy_kernels(
    "fft.fft fft.ifft fft.rfft",
    lambda a, n=None, axis=-1, norm=None, out=None: ...,
    host_from="out",
)
host_kernels("fft.hfft fft.ihfft", lambda a, n=None, axis=-1, norm=None, out=None: ..., _ON_HOST)
# Over no axes, these give their argument.
host_kernels(
    "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2",
    lambda a, s=None, axes=(-2, -1), norm=None, out=None: ...,
    _ON_HOST,
    shares="view",
)
host_kernels(
    "fft.fftn fft.ifftn fft.rfftn fft.irfftn",
    lambda a, s=None, axes=None, norm=None, out=None: ...,
    _ON_HOST,
    shares="view",
)
host_kernels("fft.fftfreq fft.rfftfreq", lambda n, d=1.0: ...)
host_kernels("fft.fftshift fft.ifftshift", lambda x, axes=None: ...)

host_kernels("poly", lambda seq_of_zeros: ...)
host_kernels("roots", lambda p: ...)
host_kernels("polyval", lambda p, x: ...)
host_kernels("polyadd polysub polymul", lambda a1, a2: ...)
host_kernels("polydiv", lambda u, v: ..., outputs=2)
host_kernels("polyder", lambda p, m=1: ..., shares="view")
host_kernels("polyint", lambda p, m=1, k=None: ..., shares="view", converters={"k": None})
# With `full`, an `rcond` that is given comes back itself.
host_kernels(
    "polyfit",
    lambda x, y, deg, rcond=None, full=False, w=None, cov=False: ...,
    outputs=0,
    shares="any",
)
