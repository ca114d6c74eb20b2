"""What the machine needs from a device. A kind of device is one module with one subclass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy.typing as npt

from farcall_vm.devices.access import on_host
from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.devices.pool import Pool
from farcall_vm.dtypes import STRING, Array, DType, parse_dtype
from farcall_vm.errors import Error, InvalidArgument
from farcall_vm.target.detect import usable_cores
from farcall_vm.target.target import Target

CPU = 1  # DLPack's device type
ALIGNMENT = 256  # of every block, in bytes
MAX_RANK = 64


def byte_size(shape: Sequence[int], dtype: DType, error: type[Error] = InvalidArgument) -> int:
    """The size of a dense tensor, if there can be one like this in raw memory."""
    if dtype.hasobject:
        raise error("string tensors have no fixed size, and cannot be allocated")
    if len(shape) > MAX_RANK:
        raise error(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    if not shape or min(shape) > 0:
        return math.prod(shape) * dtype.itemsize
    if min(shape) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise error(f"no tensor can have the shape {tuple(shape)}")
    return 0


class Device(ABC):
    device_type: ClassVar[int]
    xp: ModuleType  # numpy, or a library with its interface

    def __init__(self, target: Target, index: int, budget: MemoryBudget) -> None:
        self.target = target
        self.index = index
        self.budget = budget
        self.threads: int = target.get_attr("num-cores") or usable_cores()
        self.pool = Pool(budget, self.new_block, self.wrap_block)

    def __str__(self) -> str:
        return f"{self.target.kind}:{self.index}"

    def allocate(self, size: int, alignment: int = 1, zeroed: bool = True) -> Array:
        """Counted bytes. Pass `zeroed=False` only to overwrite all of them."""
        if alignment <= 1 or ALIGNMENT % alignment == 0:
            return self.pool.allocate(size, zeroed)
        data = self.pool.allocate(size + alignment, zeroed)
        return data[-self.address(data) % alignment :][:size]

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike, zeroed: bool = True) -> Array:
        """A counted tensor, of zeros unless the caller is about to overwrite it."""
        dtype = parse_dtype(dtype)
        data = self.pool.allocate(byte_size(shape, dtype), zeroed)
        return self.view(data, 0, tuple(shape), dtype)

    def copy_in(self, array: Array) -> Array:
        """A counted copy on this device of an array on any device."""
        if array.dtype == STRING:
            return array.copy()
        copy = self.empty(array.shape, array.dtype, zeroed=False)
        copy[...] = self.xp.asarray(on_host(array))
        return copy

    def to_device(self, array: Array) -> Array:
        """The array itself if this device can use it where it lies, and otherwise a copy."""
        return array if self.holds(array) else self.copy_in(array)

    def select(self) -> None:  # noqa: B027
        """Make this the device on which the calling thread's kernels run."""

    def is_lost(self) -> bool:
        """Whether a failure has left the device useless to this process. Ask after one."""
        return False

    @abstractmethod
    def new_block(self, capacity: int) -> Any:
        """Zeroed memory, aligned to ALIGNMENT."""

    @abstractmethod
    def wrap_block(self, block: Any, size: int) -> Array:
        """A new uint8 array over the start of a block, which all its views keep alive."""

    @abstractmethod
    def address(self, data: Array) -> int:
        """Where the array starts."""

    @abstractmethod
    def view(self, data: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A dense tensor over some of `data`. The caller has checked the bounds."""

    @abstractmethod
    def holds(self, value: object) -> bool:
        """Whether the value is a tensor on this device."""

    @abstractmethod
    def to_host(self, array: Array) -> Array:
        """A numpy array with the same contents, which may share memory with it."""

    @abstractmethod
    def read_only(self, array: Array) -> Array:
        """An equal tensor through which `array` cannot be changed."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that has been queued."""
