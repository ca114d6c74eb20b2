"""Values to and from ONNX Runtime, which has no numpy form for bfloat16 or narrower types."""

import ctypes
import math
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import OrtValue

from farcall_vm.bytecode.signature import Signature
from farcall_vm.dtypes import STRING, Array
from farcall_vm.engines.graphs.kernel import as_text, is_extended
from farcall_vm.engines.graphs.structure import element_bits, element_dtype
from farcall_vm.errors import InvalidArgument, InvalidExecutable


def needs_ort_values(name: str, signature: Signature) -> bool:
    """Whether a run must take and give `OrtValue`s, which cannot hold everything."""
    specs = (*signature.inputs, *signature.outputs)
    needed = any(is_extended(spec.dtype) for spec in signature.outputs)
    unfit = [
        *(s for s in specs if s.kind in ("sequence", "map") and (needed or is_extended(s.dtype))),
        *(s for s in signature.inputs if needed and s.dtype == STRING),
    ]
    if unfit:
        raise InvalidExecutable(
            f"{name}: ONNX Runtime cannot pass {unfit[0]} together with bfloat16 or narrower types"
        )
    return needed


def to_engine(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [to_engine(item) for item in value]
    if isinstance(value, dict):
        if not value or any(np.ndim(item) for item in value.values()):
            raise InvalidArgument(
                "an ONNX map holds one or more entries, each a number or a string"
            )
        return {_plain(key): _plain(item) for key, item in value.items()}
    array = np.asarray(value)
    if array.dtype == STRING:
        return as_text(array)
    # An ordinary run knows an OrtValue only by its Python wrapper.
    return onnxruntime.OrtValue(to_ort_value(array)) if is_extended(array.dtype) else array


def _plain(value: Any) -> Any:
    return np.asarray(value).item() if isinstance(value, np.ndarray | np.generic) else value


def to_ort_value(value: Any) -> Any:
    array = np.asarray(value, order="C")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if (bits := element_bits(array.dtype)) < 8:
        array = _packed(array, bits)
    if is_extended(array.dtype):
        array = array.view(f"u{array.itemsize}")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)


def from_ort_value(value: Any) -> Array | None:
    if not value.has_value():
        return None
    dtype = element_dtype(value.element_type())
    assert dtype is not None
    if dtype == STRING:
        return np.asarray(value.numpy())
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    shape = value.shape()
    if (bits := element_bits(dtype)) < 8:
        codes = (data[:, None] >> _shifts(bits)) & (2**bits - 1)
        data = codes.ravel()[: math.prod(shape)]
    return data.view(dtype).reshape(shape)


def _packed(array: Array, bits: int) -> Array:
    """The engine takes the shape from the array, and the packed elements from its first bytes."""
    codes = np.pad(array.view(np.uint8).ravel() & (2**bits - 1), (0, -array.size % (8 // bits)))
    packed = np.bitwise_or.reduce(codes.reshape(-1, 8 // bits) << _shifts(bits), axis=1)
    return np.pad(packed, (0, array.size - packed.size)).reshape(array.shape)


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint8)
