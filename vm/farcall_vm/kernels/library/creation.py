"""New tensors, and casts."""

from typing import Any

import ml_dtypes
import numpy as np

from farcall_vm.devices.access import on_host
from farcall_vm.dtypes import STRING
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_dtype, as_number, is_array
from farcall_vm.kernels.declaring import (
    ML_FLOATS,
    host_kernels,
    numpy_kernels,
    tensor_kernel,
    value_kernel,
)

numpy_kernels("zeros ones", lambda shape, dtype=None, *, order="C": ...)
numpy_kernels("full", lambda shape, fill_value, dtype=None, order="C": ...)
numpy_kernels("zeros_like ones_like", lambda a, dtype=None, *, shape=None, order="K": ...)
numpy_kernels("full_like", lambda a, fill_value, dtype=None, *, shape=None, order="K": ...)
numpy_kernels("eye", lambda N, M=None, k=0, dtype=None, order="C": ..., host_from="order")
numpy_kernels("tri", lambda N, M=None, k=0, dtype=None: ...)
numpy_kernels("identity", lambda n, dtype=None: ...)
numpy_kernels(
    "linspace",
    lambda start, stop, num=50, endpoint=True, *, dtype=None, retstep=False, axis=0: ...,
    host_from="retstep",
)
host_kernels("geomspace", lambda start, stop, num=50, endpoint=True, dtype=None, axis=0: ...)
host_kernels(
    "logspace", lambda start, stop, num=50, endpoint=True, base=10.0, dtype=None, axis=0: ...
)
host_kernels("bartlett blackman hamming hanning", lambda M: ...)
host_kernels("kaiser", lambda M, beta: ...)
host_kernels("vander", lambda x, N=None, increasing=False: ...)
host_kernels("diagflat", lambda v, k=0: ...)
numpy_kernels("copy", lambda a, order="K": ...)
numpy_kernels("ascontiguousarray asfortranarray", lambda a, dtype=None: ..., shares="view")
host_kernels("asarray_chkfinite", lambda a, dtype=None, order=None: ..., shares="view")


def _supported(array: Any) -> Any:
    """Text becomes a string tensor."""
    return array.astype(STRING) if array.dtype.kind in "US" else array


@tensor_kernel("array")
def array(
    xp: Any, object: Any, dtype: Any = None, *, ndmin: int = 0, copy: Any = True, order: str = "K"
) -> Any:
    return _supported(xp.array(object, dtype, ndmin=ndmin, copy=copy, order=order))


@tensor_kernel("asarray", shares="view")
def asarray(xp: Any, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    if copy is None:
        return _supported(xp.asarray(a, dtype, order))
    return _supported(xp.array(a, dtype, order=order or "K", copy=copy))


@value_kernel("fromiter")
def from_items(iter: Any, dtype: Any, count: Any = -1) -> Any:
    if dtype is None:
        raise InvalidArgument("fromiter needs a dtype")
    return np.fromiter(iter, as_dtype(dtype), count)


@tensor_kernel("arange")
def arange(xp: Any, start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    # A 0-d tensor stays one, since its dtype counts towards the result's.
    bounds = [as_number(b) if np.ndim(b) else on_host(b) for b in (start, stop, step)]
    return xp.arange(*bounds[: 2 if step is None else 3], dtype=dtype)


@tensor_kernel("astype")
def astype(
    xp: Any, x: Any, dtype: Any, *, casting: str = "unsafe", copy: bool = True, order: str = "K"
) -> Any:
    x = x if isinstance(x, np.generic) else xp.asarray(x)
    # CuPy takes no `casting`, so it gets one only to refuse, and numpy then gives the reason.
    is_allowed = casting == "unsafe" or np.can_cast(x.dtype, dtype, casting)  # type: ignore[arg-type]
    return x.astype(dtype, order=order, copy=copy, **({} if is_allowed else {"casting": casting}))


@tensor_kernel("dtype", outputs=0)
def named_dtype(xp: Any, dtype: Any) -> Any:
    return dtype


@tensor_kernel("cast", shares="view")
def cast(xp: Any, value: Any, dtype: Any) -> Any:
    """What calling a numpy type does, as in `np.float32(value)`."""
    if dtype is None:
        raise InvalidArgument("cast needs a dtype")
    if isinstance(value, str | bytes) and dtype.type in ML_FLOATS:
        value = float(value)  # They crash on text that is no number.
    return value.astype(dtype, copy=False)[()] if is_array(value) else dtype.type(value)


@tensor_kernel("finfo", outputs=0)
def finfo(xp: Any, dtype: Any) -> tuple[Any, ...]:
    """The least and greatest values, the step at 1, and the smallest normal number."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return limits.min, limits.max, limits.eps, limits.tiny


@tensor_kernel("iinfo", outputs=0)
def iinfo(xp: Any, dtype: Any) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return limits.min, limits.max
