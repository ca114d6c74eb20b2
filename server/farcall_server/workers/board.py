"""How workers take turns on a device, so that one of them can time a call undisturbed."""

import mmap
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.devices.base import CPU
from farcall_vm.runtime.surroundings import Surroundings

# How long a measurement waits for a quiet device, and how long it may hold up a call.
QUIET_WAIT = 2.0
LONGEST_HOLD = 5.0
_POLL = 0.002


class Board:
    """Two bytes for each worker: the device that it is busy on, and the one that it holds."""

    def __init__(self, descriptor: int) -> None:
        self.marks = mmap.mmap(descriptor, 0)
        self.slots = len(self.marks) // 2

    def clear(self, slot: int) -> None:
        self.marks[slot] = self.marks[self.slots + slot] = 0


class WorkerSurroundings(Surroundings):
    def __init__(self, board: Board, slot: int) -> None:
        self._marks = board.marks
        self._slots = board.slots
        self._busy = slot
        self._holding = board.slots + slot

    def take_turn(self, device: Device, context: CallContext) -> None:
        mark, marks = _mark_of(device), self._marks
        marks[self._busy] = mark[0]
        if marks.find(mark, self._slots) >= 0:
            self.end_turn()
            _wait(lambda: marks.find(mark, self._slots) < 0, LONGEST_HOLD, context)
            # Taking the hold away tells the measurement that it was disturbed.
            while (holder := marks.find(mark, self._slots)) >= 0:
                marks[holder] = 0
            marks[self._busy] = mark[0]
        context.contended = self._others_busy(mark)

    def end_turn(self) -> None:
        self._marks[self._busy] = 0

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        mark = _mark_of(device)
        self.take_turn(device, context)
        self._marks[self._holding] = mark[0]
        try:
            # A call that began as the hold was set shows itself by then.
            time.sleep(_POLL)
            context.contended = not _wait(lambda: not self._others_busy(mark), QUIET_WAIT, context)
            yield
            context.contended |= not self._marks[self._holding]
        finally:
            self._marks[self._holding] = 0

    def _others_busy(self, mark: bytes) -> bool:
        find = self._marks.find
        return find(mark, 0, self._busy) >= 0 or find(mark, self._busy + 1, self._slots) >= 0

    def reset_peak_memory(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _mark_of(device: Device) -> bytes:
    """CPU devices all share the cores."""
    return b"\x01" if device.device_type == CPU else bytes([2 + device.index])


def _wait(condition: Callable[[], bool], seconds: float, context: CallContext) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        context.check()
        if time.monotonic() > end:
            return False
        time.sleep(_POLL)
    return True
