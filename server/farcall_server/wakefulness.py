"""Keeps the front awake between quick calls over gRPC, as a `Spinner` keeps a worker."""

import asyncio
import os
import time

# Long enough for the gap between two calls, each of which would wake the loop five times.
_SPIN_TIME = 5e-3
_LONGEST_PAUSE = 127
# Among calls that overlap, some seem to be alone.
_PAUSE_AFTER_OVERLAP = 32


class Wakefulness:
    """A callback that queues itself again, so that the event loop polls.

    It gives way to whatever else wants the core. Each time that no call comes, it sits out twice
    as many. Calls that overlap need the core more than they need a quick start.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0.0  # or 0 while the loop may sleep
        self._pause = 0
        self._to_skip = 0

    def note_call(self, was_quick: bool) -> None:
        """A call has ended. It `was_quick` if it ran briefly, and its worker has no other."""
        if not was_quick:
            self._to_skip = max(self._to_skip, _PAUSE_AFTER_OVERLAP)
        if self._to_skip:
            self._to_skip -= 1
            return
        if self._until:
            self._pause //= 2
        else:
            self._loop.call_soon(self._spin)
        self._until = time.monotonic() + _SPIN_TIME

    def _spin(self) -> None:
        if time.monotonic() < self._until:
            os.sched_yield()
            self._loop.call_soon(self._spin)
        else:
            self._until = 0
            self._to_skip = max(self._to_skip, self._pause)
            self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
