"""The processor. Several CPU devices share an address space, but each has its own pool."""

import sys

import numpy as np

from farcall_vm.devices.base import ALIGNMENT, CPU, Device
from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.devices.pool import lender_of
from farcall_vm.dtypes import Array, DType
from farcall_vm.target.target import Target

_BYTE = np.dtype(np.uint8)
_REUSED_BY_MALLOC = 31 << 20  # bytes, just under the most that it will learn


class CpuDevice(Device):
    device_type = CPU
    xp = np

    def __init__(self, target: Target, index: int, budget: MemoryBudget) -> None:
        super().__init__(target, index, budget)
        # glibc maps each block afresh, at a fault a page, until it has seen a larger one freed.
        np.empty(min(_REUSED_BY_MALLOC, (budget.limit or sys.maxsize) // 32), _BYTE)

    def new_block(self, capacity: int) -> memoryview:
        memory = np.zeros(capacity + ALIGNMENT, np.uint8)
        return memory[-self.address(memory) % ALIGNMENT :].data

    def wrap_block(self, block: memoryview, size: int) -> Array:
        # numpy points a view at the last array in its chain of bases; the memoryview ends that.
        return np.frombuffer(block, _BYTE, size)

    def address(self, data: Array) -> int:
        return data.ctypes.data

    def view(self, data: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.ndarray(shape, dtype, data, offset)

    def holds(self, value: object) -> bool:
        """Host memory that came from no pool counts as being on every CPU device."""
        if isinstance(value, np.ndarray):
            return lender_of(value) in (None, self.pool)
        return isinstance(value, np.generic)

    def to_host(self, array: Array) -> Array:
        return array

    def read_only(self, array: Array) -> Array:
        view = array.view()
        view.setflags(write=False)
        return view

    def synchronize(self) -> None:
        """Kernels on the CPU have finished when they return."""
