"""Tensors to and from TVM by DLPack, sharing their memory."""

from typing import Any

import numpy as np
import tvm_ffi

from farcall_vm.devices.base import Device
from farcall_vm.dtypes import STRING, Array, DType, dtype_name, dtype_to_proto, parse_dtype
from farcall_vm.errors import ExecutionError, InvalidArgument

# Compiled code assumes this of every tensor, and does not check it.
ALIGNMENT = 64

_VERSION = (1, 0)  # the first that can carry a read-only array
_view_as = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")


def wrap(array: Array) -> Any:
    """A TVM tensor on the array's memory, or None if that is strided or misaligned."""
    if not array.flags.c_contiguous:
        return None
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype != STRING:
        tensor = tvm_ffi.from_dlpack(array.__dlpack__(max_version=_VERSION))
    else:
        tensor = _wrap_as_integers(array, parse_dtype(dtype))
    return None if tensor is None or tensor.data_ptr() % ALIGNMENT else tensor


def _wrap_as_integers(array: Array, dtype: DType) -> Any:
    """numpy exports none of the types that ml_dtypes adds."""
    if _is_unsupported(dtype):
        raise InvalidArgument(f"a compiled library cannot take {dtype_name(dtype)} tensors")
    if not array.dtype.isnative:
        return None
    if dtype.isbuiltin == 1:
        return wrap(array.view(dtype))
    bits = tvm_ffi.from_dlpack(array.view(f"u{dtype.itemsize}").__dlpack__(max_version=_VERSION))
    return _view_as(bits, tvm_ffi.Shape(array.shape), tvm_ffi.dtype(dtype.name), 0)


def unwrap(tensor: Any, device: Device) -> Any:
    """An array on the tensor's memory. A GPU's library may also return tensors on the host."""
    xp = device.xp if tensor.__dlpack_device__()[0] == device.device_type else np
    name = str(tensor.dtype)
    dtype = _PLAIN_DTYPES.get(name)
    if dtype is not None:
        return xp.from_dlpack(tensor)
    try:
        dtype = parse_dtype(name)
    except InvalidArgument:
        dtype = STRING
    if _is_unsupported(dtype):
        raise ExecutionError(f"a compiled library cannot return {name} tensors")
    integers = tvm_ffi.dtype(f"uint{8 * dtype.itemsize}")
    return xp.from_dlpack(_view_as(tensor, tvm_ffi.Shape(tensor.shape), integers, 0)).view(dtype)


def _is_unsupported(dtype: DType) -> bool:
    """TVM packs elements narrower than a byte, and numpy does not."""
    return dtype_to_proto(dtype).bits < 8


_PLAIN_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, "?bhilBHILefd")}
