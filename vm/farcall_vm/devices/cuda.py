"""An NVIDIA GPU, through CuPy. All work is queued on CUDA's default stream, as TVM's is."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from farcall_vm.devices import access
from farcall_vm.devices.base import Device
from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.devices.idleness import IdleWatch
from farcall_vm.dtypes import STRING, Array, DType
from farcall_vm.errors import ExecutionError, NotFound
from farcall_vm.objects.values import NDArray
from farcall_vm.target.gpus import count_gpus, import_cupy
from farcall_vm.target.kinds import CUDA
from farcall_vm.target.target import Target

cupy = import_cupy()


class _ReadOnlyMemory(cupy.cuda.UnownedMemory):  # type: ignore[name-defined,misc]
    """CuPy has no read-only flag, but an array hands its memory object on to all its views."""

    __slots__ = ()


def _read_only_view(array: Any) -> Any:
    if _is_read_only(array):
        return array
    memory = _ReadOnlyMemory(array.data.ptr, array.nbytes, array, array.data.device_id)
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    return cupy.ndarray(array.shape, array.dtype, pointer, array.strides).view()


def _is_read_only(array: Any) -> bool:
    return isinstance(array.data.mem, _ReadOnlyMemory)


NDArray.adopt(cupy.ndarray)
access.read_only_view.register(cupy.ndarray, _read_only_view)
access.is_read_only.register(cupy.ndarray, _is_read_only)
access.on_host.register(cupy.ndarray, lambda array: array.get())


def _free_spare_blocks(index: int) -> None:
    """CuPy keeps freed blocks for ever. A lost GPU is reported by the call that finds it so."""
    with suppress(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(index):
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()


class CudaDevice(Device):
    device_type = CUDA
    xp = cupy

    def __init__(self, target: Target, index: int, budget: MemoryBudget) -> None:
        if index >= (count := count_gpus()):
            raise NotFound(f"there is no GPU cuda:{index}; this machine has {count}")
        super().__init__(target, index, budget)
        self._gpu = cupy.cuda.Device(index)
        self.idle = IdleWatch(partial(_free_spare_blocks, index))
        self.idle.add(self.pool.trim)

    def select(self) -> None:
        self.idle.used = True
        self._gpu.use()

    def is_lost(self) -> bool:
        """After an illegal address or a failed assertion, every call to CUDA fails for good."""
        for _ in range(2):  # Other errors are reported once.
            with suppress(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(self.index):
                cupy.cuda.runtime.deviceSynchronize()
                return False
        return True

    def allocate(self, size: int, alignment: int = 1, zeroed: bool = True) -> Array:
        with cupy.cuda.Device(self.index):
            return super().allocate(size, alignment, zeroed)

    def empty(self, shape: Any, dtype: Any, zeroed: bool = True) -> Array:
        with cupy.cuda.Device(self.index):
            return super().empty(shape, dtype, zeroed)

    def copy_in(self, array: Any) -> Array:
        if array.dtype == STRING:
            return super().copy_in(array)
        copy: Any = self.empty(array.shape, array.dtype, zeroed=False)
        with cupy.cuda.Device(self.index):
            if self.holds(array):
                copy[...] = array
            elif copy.size:
                copy.set(np.asarray(access.on_host(array), copy.dtype, order="C"))
        result: Array = copy
        return result

    def new_block(self, capacity: int) -> Any:
        return cupy.zeros(capacity, np.uint8)

    def wrap_block(self, block: Any, size: int) -> Array:
        # Not a slice, whose views would have the block as their base.
        data: Array = cupy.ndarray((size,), np.uint8, block.data)
        return data

    def adopt(self, address: int, shape: tuple[int, ...], dtype: DType, owner: object) -> Array:
        """A dense tensor on memory that an engine allocated, and that lives as long as `owner`."""
        size = math.prod(shape) * dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, size, owner, self.index)
        tensor: Array = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
        return tensor

    def address(self, data: Any) -> int:
        return int(data.data.ptr)

    def view(self, data: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        # A misaligned access would make every later CUDA call in this process fail.
        if (self.address(data) + offset) % dtype.itemsize:
            raise ExecutionError(
                f"on a GPU, a {dtype.name} tensor must start at a multiple of "
                f"{dtype.itemsize} bytes, and not at offset {offset}"
            )
        size = math.prod(shape) * dtype.itemsize
        return data[offset : offset + size].view(dtype).reshape(shape)

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and value.data.device_id == self.index

    def to_host(self, array: Array) -> Array:
        host: Array = access.on_host(array)
        return host

    def read_only(self, array: Array) -> Array:
        """A copy, since a plugin calls CuPy itself, which would write through any view."""
        return array.copy()

    def synchronize(self) -> None:
        self._gpu.synchronize()
