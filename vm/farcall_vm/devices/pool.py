"""A counting allocator that keeps freed blocks for the next request of their size."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.dtypes import Array
from farcall_vm.errors import ResourceExhausted

MAX_IDLE_BYTES = 256 << 20
_SMALLEST_BLOCK = 64


class _Loan(weakref.ref[Array]):
    __slots__ = ("block", "capacity", "key", "size")
    block: Any
    capacity: int
    key: int
    size: int


# By the id of the lent array. Kept outside the pools, so that a tensor may outlive its device.
_LOANS: dict[int, tuple[_Loan, "Pool"]] = {}


def lender_of(array: Array) -> "Pool | None":
    """The pool whose memory the array views, if any."""
    entry = _LOANS.get(id(array.base)) or _LOANS.get(id(array))
    return entry[1] if entry else None


@functools.lru_cache(1024)
def _capacity(size: int) -> int:
    """Round up to one of eight steps per doubling, so that similar sizes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << size.bit_length() >> 4)
    return max(_SMALLEST_BLOCK, -(-size // step) * step)


class Pool:
    """`new_block(capacity)` gives zeroed memory. `wrap(block, size)` gives a byte array on it.

    That array must be the base of every view made from it: its death frees the block.
    """

    def __init__(
        self,
        budget: MemoryBudget,
        new_block: Callable[[int], Any],
        wrap: Callable[[Any, int], Array],
    ) -> None:
        self.idle_bytes = 0
        self._budget = budget
        self._new_block = new_block
        self._wrap = wrap
        self._idle: dict[int, list[Any]] = {}
        # Idle blocks are memory that the limit does not count, so they stay a small part of it.
        limit = budget.limit
        self._allowance = MAX_IDLE_BYTES if limit is None else min(MAX_IDLE_BYTES, limit // 4)

    def allocate(self, size: int, zeroed: bool = True) -> Array:
        capacity = _capacity(size)
        with self._budget.lock:
            self._budget.take(size)
            if blocks := self._idle.get(capacity):
                block = blocks.pop()
                self.idle_bytes -= capacity
            else:
                block, zeroed = self._grow(size, capacity), False
        data = self._wrap(block, size)
        loan = _Loan(data, self._take_back)
        loan.block, loan.capacity, loan.key, loan.size = block, capacity, id(data), size
        _LOANS[loan.key] = loan, self
        if zeroed:
            data.fill(0)
        return data

    def trim(self) -> None:
        """Give the idle blocks back to the system."""
        with self._budget.lock:
            self._idle, self.idle_bytes = {}, 0

    def _grow(self, size: int, capacity: int) -> Any:
        limit = self._budget.limit
        if limit is not None and self._budget.used + self.idle_bytes > limit:
            self.trim()
        try:
            return self._new_block(capacity)
        except (MemoryError, ValueError, OverflowError):
            self._budget.give_back(size)
            raise ResourceExhausted(f"the device cannot allocate {size:,} bytes") from None

    def _take_back(self, loan: _Loan) -> None:
        del _LOANS[loan.key]
        allowance = self._allowance
        with self._budget.lock:
            self._budget.give_back(loan.size)
            if loan.capacity <= allowance:
                if self.idle_bytes + loan.capacity > allowance:
                    self.trim()
                self._idle.setdefault(loan.capacity, []).append(loan.block)
                self.idle_bytes += loan.capacity
