"""How workers take turns on a device, so that one of them can time a call undisturbed."""

import mmap
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from farcall_session.host import Host
from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.devices.base import CPU

# How long a measurement waits for a quiet device, and how long it may hold up a call.
QUIET_WAIT = 2.0
LONGEST_HOLD = 5.0
_POLL = 0.002
_HEAD_START = 0.1
_WAITING = 0x80  # added to the mark of a worker that a hold keeps from its device


class DeviceLocks:
    """Shared memory with two bytes for each worker: the device it is busy on, and one it holds."""

    def __init__(self, descriptor: int) -> None:
        self.marks = mmap.mmap(descriptor, 0)
        self.slots = len(self.marks) // 2

    def clear(self, slot: int) -> None:
        self.marks[slot] = self.marks[self.slots + slot] = 0


class TakingTurns(Host):
    """A host that shares its devices with other workers, through its slot of the locks."""

    def __init__(self, locks: DeviceLocks, slot: int) -> None:
        self._marks = locks.marks
        self._slots = locks.slots
        self._busy = slot
        self._holding = locks.slots + slot

    def take_turn(self, device: Device, context: CallContext) -> None:
        mark, marks = _mark_of(device), self._marks
        is_marked = marks.find(mark, 0) >= 0
        marks[self._busy] = mark[0]
        if marks.find(mark, self._slots) >= 0:
            self._await_release(mark, time.monotonic() + LONGEST_HOLD, context)
            is_marked = True
        context.contended = is_marked and self._others_busy(mark)

    def end_turn(self) -> None:
        self._marks[self._busy] = 0

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        mark = _mark_of(device)
        try:
            self._take_hold(mark, context)
            quiet_by = time.monotonic() + QUIET_WAIT
            context.contended = not _wait(lambda: not self._others_busy(mark), quiet_by, context)
            yield
            context.contended |= not self._marks[self._holding]
        finally:
            self._marks[self._holding] = 0

    def _take_hold(self, mark: bytes, context: CallContext) -> None:
        marks, deadline = self._marks, time.monotonic() + LONGEST_HOLD
        waiting = bytes([mark[0] | _WAITING])
        while True:
            self._await_release(mark, deadline, context)
            # Those whom the last hold kept waiting go first, or a run of holds would starve them.
            _wait(lambda: marks.find(waiting, 0) < 0, time.monotonic() + _HEAD_START, context)
            marks[self._holding] = mark[0]
            # A call or a hold that began at the same moment shows itself by then.
            time.sleep(_POLL)
            if not self._others_hold(mark):
                return
            marks[self._holding] = 0
            time.sleep(random.uniform(0, 4 * _POLL))

    def _await_release(self, mark: bytes, deadline: float, context: CallContext) -> None:
        marks = self._marks
        while True:
            marks[self._busy] = mark[0] | _WAITING
            if not _wait(lambda: not self._others_hold(mark), deadline, context):
                # Taking the hold away tells the measurement that it was disturbed.
                while (holder := marks.find(mark, self._slots)) >= 0:
                    marks[holder] = 0
            # Busy first, and then look: a holder does the reverse, so one sees the other.
            marks[self._busy] = mark[0]
            if not self._others_hold(mark):
                return

    def _others_busy(self, mark: bytes) -> bool:
        find = self._marks.find
        return find(mark, 0, self._busy) >= 0 or find(mark, self._busy + 1, self._slots) >= 0

    def _others_hold(self, mark: bytes) -> bool:
        find = self._marks.find
        return find(mark, self._slots, self._holding) >= 0 or find(mark, self._holding + 1) >= 0


def _mark_of(device: Device) -> bytes:
    """CPU devices all share the cores."""
    return b"\x01" if device.device_type == CPU else bytes([2 + device.index])


def _wait(condition: Callable[[], bool], deadline: float, context: CallContext) -> bool:
    while not condition():
        context.check()
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True
