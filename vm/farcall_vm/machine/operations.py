"""The parts of instructions that depend on values. Translated code calls these."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from farcall_vm.devices import Device
from farcall_vm.devices.access import frozen
from farcall_vm.devices.base import MAX_RANK, byte_size
from farcall_vm.dtypes import Array, DType, dtype_name
from farcall_vm.errors import ExecutionError
from farcall_vm.objects import ADT, NDArray, Object, ShapeTuple, Storage, is_instance, type_key
from farcall_vm.objects.registry import ROOT_KEY

_NUMBERS = frozenset({bool, int, float, complex})


def describe(value: Any) -> str:
    key = type_key(value)
    if is_instance(value, NDArray):
        return f"{key} {dtype_name(value.dtype)}{list(value.shape)}"
    return f"{key} ({type(value).__name__})" if key == ROOT_KEY else key


def expect(value: object, wanted: type[Object], role: str) -> None:
    if not is_instance(value, wanted):
        raise ExecutionError(f"{role} must be {wanted.type_info.key}, but is {describe(value)}")


def scalar(value: Any) -> Any:
    """A Python number, or the true value of a tensor's first element."""
    kind = type(value)
    if kind in _NUMBERS:
        return value
    if kind is np.bool_:
        return bool(value)
    if kind is np.ndarray or is_instance(value, NDArray):
        if value.size and value.dtype.kind not in "OSU":
            return (value if value.size == 1 else value.flat[0]).item()
    elif isinstance(value, int | float):
        return value
    raise ExecutionError(f"a number or a numeric tensor is needed, but got {describe(value)}")


def byte_count(value: object, role: str) -> int:
    count = scalar(value)
    if not isinstance(count, int):
        raise ExecutionError(f"{role} must be an integer, but is {count}")
    if not 0 <= count < 2**63:
        found = count if abs(count) < 2**64 else "far outside that"
        raise ExecutionError(f"{role} must be from 0 to 2**63 - 1 bytes, but is {found}")
    return count


def storage_of_size(device: Device, size: object, alignment: int) -> Storage:
    return Storage(device, device.allocate(byte_count(size, "the size"), alignment))


def storage_of_shape(device: Device, shape: Sequence[int], dtype: DType) -> Storage:
    return Storage(device, device.allocate(byte_size(shape, dtype, ExecutionError)))


def tensor_view(storage: Any, offset: object, shape: tuple[int, ...], dtype: DType) -> Array:
    expect(storage, Storage, "the storage")
    start, size = byte_count(offset, "the offset"), byte_size(shape, dtype, ExecutionError)
    if start + size > storage.data.size:
        raise ExecutionError(
            f"{dtype.name}{list(shape)} takes {size} bytes at offset {start}, "
            f"but the storage has {storage.data.size}"
        )
    view: Array = storage.device.view(storage.data, start, shape, dtype)
    return view


def read_shape(value: Any) -> tuple[int, ...]:
    """AllocTensorReg's shape. Compiled code passes a scalar's shape as a 0-d tensor of junk."""
    if is_instance(value, NDArray) and value.ndim == 0:
        return ()
    return _dimensions(value, ("int32", "int64"))


def _dimensions(value: Any, dtypes: Sequence[str]) -> tuple[int, ...]:
    if isinstance(value, ShapeTuple):
        return tuple(value)
    if not is_instance(value, NDArray) or value.ndim != 1 or value.dtype not in dtypes:
        raise ExecutionError(
            f"the shape must be a vector of {' or '.join(dtypes)}, but is {describe(value)}"
        )
    if value.size > MAX_RANK:
        raise ExecutionError(f"a tensor has at most {MAX_RANK} dimensions, not {value.size}")
    return tuple(value.tolist())


def reshape(tensor: Any, newshape: Any) -> Array:
    expect(tensor, NDArray, "the tensor")
    shape = _dimensions(newshape, ("int64",))
    count = byte_size(shape, np.dtype(np.uint8), ExecutionError)
    if count > tensor.size:
        raise ExecutionError(
            f"the shape {list(shape)} needs {count} elements, "
            f"but {describe(tensor)} has {tensor.size}"
        )
    view: Array = tensor.reshape(-1)[:count].reshape(shape)
    # A strided tensor may have been copied, and a write to the copy would be lost.
    return view if tensor.flags.c_contiguous else frozen(view)


def shape_of(tensor: Any) -> Array:
    expect(tensor, NDArray, "the operand")
    return np.array(tensor.shape, np.int64)


def tag_of(value: Any) -> int:
    expect(value, ADT, "the operand")
    return value.tag if isinstance(value, ADT) else 0


def tag_tensor(value: object) -> Array:
    return np.array([tag_of(value)], np.int32)


def field(value: Any, index: int) -> Any:
    if isinstance(value, ADT):
        fields = value.fields
    else:
        expect(value, ADT, "the operand")
        fields = value
    if index >= len(fields):
        raise ExecutionError(f"there is no field {index} in an ADT of {len(fields)} fields")
    return fields[index]


def device_copy(tensor: Any, source: Device, destination: Device) -> Array:
    expect(tensor, NDArray, "the source")
    if not source.holds(tensor):
        raise ExecutionError(f"the source must be on {source}, but is on another device")
    if isinstance(tensor, np.generic):
        tensor = np.asarray(tensor)
    return destination.copy_in(tensor if source is destination else source.to_host(tensor))


def fatal() -> NoReturn:
    raise ExecutionError("reached a Fatal instruction, as when no case of a match applies")


def blame(error: BaseException, origin: Sequence[tuple[int, int]]) -> None:
    """Note the calls and the instruction at which the frame that has just caught the error was."""
    assert error.__traceback__ is not None
    vars(error).setdefault("_vm_origins", {})[id(error.__traceback__.tb_frame)] = origin
