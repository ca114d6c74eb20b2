"""One run of native code: its frame, and the services that it asks of Python."""

import ctypes
import functools
import os
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from farcall_vm.context import CallContext
from farcall_vm.devices.base import Device
from farcall_vm.native.crossing import data_address
from farcall_vm.native.runtime import SMALL, Field, Request, routine_address

# Of Field.SAVED. Python runs its signal handlers at a poll, so Ctrl-C works in this process.
_BETWEEN_POLLS = 300_000_000
_LARGE = 1 << 16  # bytes
_BYTE = np.dtype(np.uint8)
_HEADER = array("q", [0] * Field.EXCHANGE)
_HEADER[Field.LIMIT] = _BETWEEN_POLLS


@functools.cache
def _helpers(process: int) -> tuple[ThreadPoolExecutor, Any]:
    """By the process's id, since threads do not survive a fork."""
    pool = ThreadPoolExecutor(os.cpu_count(), "farcall-native")
    return pool, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine_address("help"))


def _help(routine: Any, frame: "array[int]") -> None:
    routine(frame.buffer_info()[0])  # The frame lives until this returns.


class Run:
    """A frame and its buffers. Large ones come from the device's pool, which keeps the limit."""

    __slots__ = ("_context", "_device", "buffers", "frame")

    def __init__(self, exchange: bytes, device: Device) -> None:
        self.frame = _HEADER[:]
        self.frame.frombytes(exchange)
        self.buffers: list[Any] = []
        self._device = device

    def call(self, function: Any, context: CallContext) -> int:
        """Gives the number of the exit that was taken."""
        frame, self._context = self.frame, context
        frame[Field.SERVICE] = id(self)
        frame[Field.THREADS] = 1 if context.contended else self._device.threads
        context.interrupt = self._interrupt
        try:
            if context.stopped is not None:
                raise context.stopped
            taken: int = function(frame.buffer_info()[0])
        finally:
            context.interrupt = None
            frame[Field.FINISHED] = 1
        context.check()  # A kernel that was stopped has left its work undone.
        return taken

    def __call__(self, request: int, a: int, b: int) -> int:
        if request == Request.ALLOCATE:
            return self._allocate(a, b)
        if request == Request.WAKE:
            pool, routine = _helpers(os.getpid())
            try:
                for _ in range(a):
                    pool.submit(_help, routine, self.frame)
            except RuntimeError:  # No thread can be started, so this one does the work.
                self.frame[Field.THREADS] = 1
        else:
            self.frame[Field.LIMIT] = self.frame[Field.SAVED] + _BETWEEN_POLLS
            self._context.check()
        return 0

    def _interrupt(self) -> None:
        self.frame[Field.LIMIT] = 0

    def _allocate(self, size: int, busy: int) -> int:
        frame, buffers = self.frame, self.buffers
        number = len(buffers)
        if busy != (1 << number) - 1:
            number = self._vacate(busy)
        if number == len(buffers):
            buffers.append(None)
            frame[Field.BUFFER_COUNT] = number + 1
        if size < _LARGE:  # with room to grow, as a triangular loop's results do
            size = SMALL if size <= SMALL else 1 << (size - 1).bit_length()
            buffers[number] = buffer = np.empty(size, _BYTE)
        else:
            self._context.check()
            buffers[number] = buffer = self._device.pool.allocate(size, zeroed=False)
        frame[Field.BUFFERS + 2 * number] = data_address(buffer)
        frame[Field.BUFFERS + 2 * number + 1] = size
        return number

    def _vacate(self, busy: int) -> int:
        """Drop the free buffers that are large or too many. Gives a number for a new one."""
        frame, buffers = self.frame, self.buffers
        free = [number for number in range(len(buffers)) if not busy >> number & 1]
        for number in free:
            if frame[Field.BUFFERS + 2 * number + 1] >= _LARGE or len(free) > 12:
                buffers[number], frame[Field.BUFFERS + 2 * number + 1] = None, -1
        return next((number for number in free if buffers[number] is None), len(buffers))
