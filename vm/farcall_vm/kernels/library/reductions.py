"""Reductions, scans, sorting and softmax."""

from typing import Any

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.declaring import numpy_kernels, tensor_kernel
from farcall_vm.kernels.library.creation import astype

numpy_kernels(
    "sum prod nansum",
    lambda a, axis=None, dtype=None, *, keepdims=False, initial=None, where=True: ...,
)
numpy_kernels("mean nanmean", lambda a, axis=None, dtype=None, *, keepdims=False, where=True: ...)
numpy_kernels("std var", lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: ...)
numpy_kernels("max min", lambda a, axis=None, *, keepdims=False, initial=None, where=True: ...)
numpy_kernels(
    "nanmax nanmin argmax argmin nanargmax nanargmin all any median ptp count_nonzero",
    lambda a, axis=None, *, keepdims=False: ...,
)
numpy_kernels("cov", lambda m, y=None, rowvar=True: ...)
numpy_kernels("corrcoef", lambda x, y=None, rowvar=True: ...)
numpy_kernels("digitize", lambda x, bins, right=False: ...)
numpy_kernels("quantile percentile", lambda a, q, axis=None, *, keepdims=False: ...)
numpy_kernels("average", lambda a, axis=None, weights=None, *, keepdims=False: ...)
numpy_kernels("linalg.norm", lambda x, ord=None, axis=None, keepdims=False: ...)
numpy_kernels("trace", lambda a, offset=0, axis1=0, axis2=1, dtype=None: ...)
numpy_kernels("cumsum cumprod", lambda a, axis=None, dtype=None: ...)
numpy_kernels("diff", lambda a, n=1, axis=-1: ..., shares="view")
numpy_kernels(
    "histogram", lambda a, bins=10, range=None, density=None, weights=None: ..., outputs=0
)
numpy_kernels("bincount", lambda x, weights=None, minlength=0: ...)

numpy_kernels("sort argsort", lambda a, axis=-1, kind=None, *, stable=None: ...)
numpy_kernels("partition argpartition", lambda a, kth, axis=-1: ...)
numpy_kernels("searchsorted", lambda a, v, side="left": ...)
numpy_kernels(
    "unique",
    lambda ar, return_index=False, return_inverse=False, return_counts=False, axis=None: ...,
)
numpy_kernels("flatnonzero argwhere", lambda a: ...)
numpy_kernels("nonzero", lambda a: ..., outputs=0)
numpy_kernels("unravel_index", lambda indices, shape: ..., outputs=0)


def _is_narrow_float(a: Any) -> bool:
    return a.dtype.itemsize <= 2 and "float" in a.dtype.name


def _shifted(xp: Any, a: Any, axis: Any) -> tuple[Any, Any]:
    """`a` less its maximum, in at least single precision, and the dtype of the result."""
    a = xp.asarray(a)
    dtype = a.dtype if "float" in a.dtype.name else xp.float64
    a = astype(xp, a, xp.float32 if _is_narrow_float(a) else dtype, casting="same_kind", copy=False)
    return (a - a.max(axis=axis, keepdims=True) if a.size else a), dtype


@tensor_kernel("softmax")
def softmax(xp: Any, a: Any, axis: Any = -1) -> Any:
    shifted, dtype = _shifted(xp, a, axis)
    powers = xp.exp(shifted)
    return (powers / powers.sum(axis=axis, keepdims=True)).astype(dtype, copy=False)


@tensor_kernel("log_softmax")
def log_softmax(xp: Any, a: Any, axis: Any = -1) -> Any:
    shifted, dtype = _shifted(xp, a, axis)
    total = xp.exp(shifted).sum(axis=axis, keepdims=True)
    return (shifted - xp.log(total)).astype(dtype, copy=False)


@tensor_kernel("top_k", outputs=2)
def top_k(xp: Any, a: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    """Values and indices, best first. Ties go to the lower index, and NaN counts as largest."""
    a = xp.moveaxis(xp.asarray(a), axis, -1)
    if not 0 <= k <= a.shape[-1]:
        raise InvalidArgument(f"top_k: k is {k}, but the axis has {a.shape[-1]} elements")
    keys = a.astype(xp.float32) if _is_narrow_float(a) else a
    indices = _candidates(xp, keys, k, largest)
    keys = xp.take_along_axis(keys, indices, -1)
    if largest:
        # Sorting backwards twice keeps ties in order, without negating unsigned numbers.
        order = keys.shape[-1] - 1 - xp.argsort(keys[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    else:
        order = xp.argsort(keys, axis=-1, kind="stable")
    indices = xp.take_along_axis(indices, order[..., :k], -1)
    values = xp.take_along_axis(a, indices, -1)
    return xp.moveaxis(values, -1, axis), xp.moveaxis(indices, -1, axis)


def _candidates(xp: Any, keys: Any, k: int, largest: bool) -> Any:
    """Rising indices that include the best k: only those, unless a tie or NaN blurs the cut."""
    length = keys.shape[-1]
    if k and keys.size and not xp.isnan(keys).any():
        place = length - k if largest else k - 1
        cut = xp.partition(keys, place, axis=-1)[..., place : place + 1]
        chosen = xp.nonzero(keys >= cut if largest else keys <= cut)[-1]
        if chosen.size == cut.size * k:
            return chosen.reshape(*keys.shape[:-1], k)
    return xp.broadcast_to(xp.arange(length), keys.shape)
