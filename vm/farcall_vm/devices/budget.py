"""The count of bytes that a session's devices have handed out."""

import threading

from farcall_vm.errors import ResourceExhausted


class MemoryBudget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self.peak = 0
        # Re-entrant, since the garbage collector can free a tensor in the middle of an allocation.
        self.lock = threading.RLock()

    def take(self, size: int) -> None:
        """The caller holds `lock`, here and for `give_back`."""
        used = self.used + size
        if self.limit is not None and used > self.limit:
            raise ResourceExhausted(
                f"cannot allocate {size:,} bytes: {self.used:,} are in use, "
                f"and the memory limit is {self.limit:,}"
            )
        self.used = used
        if used > self.peak:
            self.peak = used

    def give_back(self, size: int) -> None:
        self.used -= size

    def reset_peak(self) -> None:
        self.peak = self.used
