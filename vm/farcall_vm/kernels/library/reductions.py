"""Reductions, scans, sorting and softmax."""

from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_output, as_scan_output
from farcall_vm.kernels.declaring import host_kernel, host_kernels, numpy_kernels, tensor_kernel
from farcall_vm.kernels.library.creation import astype

numpy_kernels(
    "sum prod nansum",
    lambda a, axis=None, dtype=None, *, keepdims=False, initial=None, where=True, out=None: ...,
    host_from="out",
)
numpy_kernels(
    "mean nanmean",
    lambda a, axis=None, dtype=None, *, keepdims=False, where=True, out=None: ...,
    host_from="out",
)
numpy_kernels(
    "std var",
    lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False, out=None, where=True, mean=None: (
        ...
    ),
    host_from="out",
)
numpy_kernels(
    "max min",
    lambda a, axis=None, *, keepdims=False, initial=None, where=True, out=None: ...,
    host_from="out",
)
numpy_kernels(
    "nanmax nanmin",
    lambda a, axis=None, *, keepdims=False, out=None, initial=None, where=True: ...,
    host_from="out",
)
numpy_kernels(
    "all any", lambda a, axis=None, *, keepdims=False, out=None, where=True: ..., host_from="out"
)
numpy_kernels(
    "argmax argmin nanargmax nanargmin median ptp",
    lambda a, axis=None, *, keepdims=False, out=None: ...,
    host_from="out",
)
numpy_kernels("count_nonzero", lambda a, axis=None, *, keepdims=False: ...)
numpy_kernels(
    "trace", lambda a, offset=0, axis1=0, axis2=1, dtype=None, out=None: ..., host_from="out"
)
host_kernels(
    "nanprod",
    lambda a, axis=None, dtype=None, out=None, keepdims=False, initial=None, where=True: ...,
)
host_kernels(
    "nanstd nanvar",
    lambda a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, *, where=True, mean=None: (
        ...
    ),
)
host_kernels("nanmedian", lambda a, axis=None, out=None, *, keepdims=False: ...)

numpy_kernels(
    "cumsum cumprod",
    lambda a, axis=None, dtype=None, out=None: ...,
    host_from="out",
    converters={"out": as_scan_output},
)
host_kernels(
    "nancumsum nancumprod",
    lambda a, axis=None, dtype=None, out=None: ...,
    converters={"out": as_scan_output},
)
host_kernels(
    "cumulative_sum cumulative_prod",
    lambda x, *, axis=None, dtype=None, out=None, include_initial=False: ...,
    converters={"out": as_scan_output},
)
host_kernels("ediff1d", lambda ary, to_end=None, to_begin=None: ...)
host_kernels("trapezoid", lambda y, x=None, dx=1.0, axis=-1: ...)

numpy_kernels("sort argsort", lambda a, axis=-1, kind=None, *, stable=None: ...)
numpy_kernels("partition argpartition", lambda a, kth, axis=-1: ...)
numpy_kernels("searchsorted", lambda a, v, side="left", sorter=None: ..., host_from="sorter")
numpy_kernels(
    "unique",
    lambda ar, return_index=False, return_inverse=False, return_counts=False, axis=None,
    *, equal_nan=True, sorted=True: ...,
    host_from="equal_nan",
)  # fmt: skip
numpy_kernels("flatnonzero argwhere", lambda a: ...)
numpy_kernels("nonzero", lambda a: ..., outputs=0)
host_kernels("lexsort", lambda keys, axis=-1: ...)
host_kernels("sort_complex", lambda a: ...)
host_kernels("unique_values", lambda x: ...)
host_kernels("unique_all unique_counts unique_inverse", lambda x: ..., outputs=0)
host_kernels("union1d", lambda ar1, ar2: ...)
host_kernels("setdiff1d setxor1d", lambda ar1, ar2, assume_unique=False: ...)
host_kernels(
    "intersect1d", lambda ar1, ar2, assume_unique=False, return_indices=False: ..., outputs=0
)


@tensor_kernel("diff", shares="view", host_from="prepend")
def diff(
    xp: Any, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> Any:
    ends = {name: x for name, x in {"prepend": prepend, "append": append}.items() if x is not None}
    if n > 1:  # numpy would go on with differences of nothing.
        n = min(n, 1 + sum(max(np.shape(x), default=1) for x in (a, *ends.values())))
    return xp.diff(a, n, axis, **ends)


@host_kernel("gradient", outputs=0)
def gradient(f: Any, spacings: Any = (), *, axis: Any = None, edge_order: Any = 1) -> Any:
    return np.gradient(f, *spacings, axis=axis, edge_order=edge_order)


@host_kernel("partition_over", outputs=0, writes=0)
def partition_over(a: Any, kth: Any, axis: Any = -1) -> None:
    as_output(a).partition(kth, axis)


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
