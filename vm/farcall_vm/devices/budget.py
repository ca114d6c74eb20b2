"""The count of bytes that a session's devices have handed out."""

import threading
from collections.abc import Callable

from farcall_vm.errors import ResourceExhausted

# Only for an allocation this large is it worth asking what else the session holds.
_LARGE = 1 << 20


class MemoryBudget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self.peak = 0
        self.in_transit: Callable[[], int] = lambda: 0  # bytes that count against the limit too
        # Re-entrant, since the garbage collector can free a tensor in the middle of an allocation.
        self.lock = threading.RLock()

    def take(self, size: int) -> None:
        """The caller holds `lock`, here and for `give_back`."""
        used, others = self.used + size, self.in_transit() if size >= _LARGE else 0
        if self.limit is not None and used + others > self.limit:
            raise ResourceExhausted(
                f"cannot allocate {size:,} bytes: {self.used + others:,} are in use, "
                f"and the memory limit is {self.limit:,}"
            )
        self.used = used
        if used > self.peak:
            self.peak = used

    def give_back(self, size: int) -> None:
        self.used -= size

    def reset_peak(self) -> None:
        self.peak = self.used
