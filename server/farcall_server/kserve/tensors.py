"""The protocol's datatypes and raw tensors, to and from arrays."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from farcall_server.kserve.interface import Interface
from farcall_server.workers.effort import Effort
from farcall_vm.bytecode.signature import convert_data
from farcall_vm.dtypes import STRING, Array, DType, dtype_name
from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import count_bytes, pack_strings, raw_bytes, unpack_strings

T = TypeVar("T")

_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": STRING,
}
DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


def read_inputs(tensors: Iterable[tuple[str, T]], read: Callable[[T], Array]) -> dict[str, Array]:
    inputs = {}
    for name, tensor in tensors:
        try:
            if name in inputs:
                raise InvalidArgument("it came twice")
            inputs[name] = read(tensor)
        except InvalidArgument as error:
            raise InvalidArgument(f"input {name!r:.200}: {error}") from None
    return inputs


def dtype_of(datatype: str) -> DType:
    if datatype not in _DTYPES:
        raise InvalidArgument(f"the datatype {datatype!r:.80} is none of {', '.join(_DTYPES)}")
    return _DTYPES[datatype]


def from_raw(
    dtype: DType, shape: tuple[int, ...], raw: bytes | memoryview, effort: Effort
) -> Array:
    size = count_bytes(dtype, shape)
    if dtype is STRING:
        effort.spend(len(raw))
        return as_text(unpack_strings(raw, shape, as_text=False))
    if len(raw) != size:
        raise InvalidArgument(
            f"{DATATYPES[dtype]} of shape {list(shape)} takes {size} bytes, but {len(raw)} came"
        )
    return np.ndarray(shape, dtype, raw)


def check_elements(dtype: DType, shape: tuple[int, ...], came: int, what: str) -> None:
    if came != (count := count_bytes(dtype, shape) // dtype.itemsize):
        raise InvalidArgument(
            f"{DATATYPES[dtype]} of shape {list(shape)} takes {count} {what}, but {came} came"
        )


def as_text(array: Array) -> Array:
    """The protocol has one datatype for both text and bytes, and ONNX's strings are text."""
    with suppress(UnicodeDecodeError):
        return np.array([item.decode() for item in array.ravel()], STRING).reshape(array.shape)
    return array


def as_tensor(name: str, value: Any, interface: Interface, effort: Effort) -> Array:
    """An output as an array of one of the protocol's datatypes."""
    array = value
    if not isinstance(value, np.ndarray | np.generic):
        effort.spend_on_writing(value)
        spec = interface.outputs.get(name) if interface.is_declared else None
        try:
            array = convert_data(value, None if spec is None else spec.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"output {name!r:.200} {_why_no_tensor(value, error)}") from None
    if array.dtype not in DATATYPES:
        raise InvalidArgument(
            f"output {name!r:.200} is {dtype_name(array.dtype)}, which KServe lacks"
        )
    return np.asarray(array)


def _why_no_tensor(value: Any, error: Exception) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return (
            "is a list of maps, and KServe has only tensors. Ask for the other outputs alone, or "
            "use generate over HTTP. skl2onnx makes a tensor with the option zipmap=False"
        )
    return f"is a {type(value).__name__}, not a tensor: {error}"


def to_raw(array: Array, effort: Effort) -> memoryview:
    if array.dtype is not STRING:
        return raw_bytes(array)
    effort.spend_on_writing(array)
    return memoryview(pack_strings(array)[1])
