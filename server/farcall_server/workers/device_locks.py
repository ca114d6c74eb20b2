"""How the front lets one worker have a device to itself, so that it can time a call undisturbed.

Workers share no memory. Each shows in its own gauges which device it is busy on or waits for, and
is told there which are held. One that lies can do no more than one that measures or runs calls.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from farcall_server.workers.gauges import Gauge

# How long a measurement waits for a quiet device, and how long it may hold up a call.
QUIET_WAIT = 2.0
LONGEST_HOLD = 5.0
POLL = 0.002
_HEAD_START = 0.1
_CHECK_PERIOD = 0.05


class Hold:
    """The values of `Gauge.HOLD`."""

    PENDING = 0
    ALONE = 1
    DISTURBED = 2


class DeviceLocks:
    """The holds on a server's devices. A device is named by one bit, and a worker by its gauges."""

    def __init__(self) -> None:
        self._workers: dict[int, memoryview] = {}  # by the gauges' identity
        self._holds: dict[int, asyncio.Task[None]] = {}
        self._turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queued: dict[int, int] = defaultdict(int)
        self._held = 0

    def __len__(self) -> int:
        return len(self._workers)

    def join(self, gauges: memoryview) -> None:
        self._workers[id(gauges)] = gauges
        gauges[Gauge.HELD] = self._held

    def leave(self, gauges: memoryview) -> None:
        self.hold(gauges, 0)
        del self._workers[id(gauges)]

    def hold(self, gauges: memoryview, device: int) -> None:
        """End the worker's hold, and unless `device` is 0, queue it for another."""
        if device & (device - 1):
            raise ValueError("a hold is on one device")
        if (earlier := self._holds.pop(id(gauges), None)) is not None:
            earlier.cancel()
        if device:
            gauges[Gauge.HOLD] = Hold.PENDING
            self._holds[id(gauges)] = asyncio.create_task(self._hold(gauges, device))

    def show_crowding(self) -> None:
        """Tell each worker which devices others are busy on, where its threads should not spin."""
        readings = [(gauges, gauges[Gauge.BUSY]) for gauges in self._workers.values()]
        once = twice = 0
        for _, busy in readings:
            twice |= once & busy
            once |= busy
        for gauges, busy in readings:
            gauges[Gauge.CROWDED] = twice | once & ~busy

    async def _hold(self, holder: memoryview, device: int) -> None:
        """Runs until it is cancelled, or has kept others waiting for too long."""

        def shown(cell: int) -> bool:
            return any(g[cell] & device for g in self._workers.values() if g is not holder)

        self._queued[device] += 1
        try:
            async with self._turns[device]:
                # Those whom the last hold kept waiting go first, or holds would starve them.
                await _until(lambda: not shown(Gauge.WAITING), _HEAD_START)
                self._show_held(self._held | device)
                try:
                    waiting = asyncio.create_task(self._outstay(device, shown))
                    await asyncio.sleep(POLL)  # A call that began just now shows itself by then.
                    is_quiet = await _until(lambda: not shown(Gauge.BUSY), QUIET_WAIT)
                    holder[Gauge.HOLD] = Hold.ALONE if is_quiet else Hold.DISTURBED
                    await waiting
                    holder[Gauge.HOLD] = Hold.DISTURBED
                finally:
                    waiting.cancel()
                    self._show_held(self._held & ~device)
        finally:
            self._queued[device] -= 1

    async def _outstay(self, device: int, shown: Callable[[int], bool]) -> None:
        """Returns once a call or another hold has been waiting for `LONGEST_HOLD`."""
        unwanted_at = time.monotonic()
        while time.monotonic() - unwanted_at < LONGEST_HOLD + _CHECK_PERIOD:
            await asyncio.sleep(_CHECK_PERIOD)
            if self._queued[device] == 1 and not shown(Gauge.WAITING):
                unwanted_at = time.monotonic()

    def _show_held(self, devices: int) -> None:
        self._held = devices
        for gauges in self._workers.values():
            gauges[Gauge.HELD] = devices


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(POLL)
    return True
