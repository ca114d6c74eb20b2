"""Where a worker's main thread waits."""

import math
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

from farcall_session.sockets import Spinner

# Seconds. After a shorter absence, two more system calls would show.
_LONG_ABSENCE = 0.0005


class Poller:
    """The sockets that the main thread reads between tasks. Other threads may add and wake."""

    def __init__(self) -> None:
        self.left_at = math.inf  # when the main thread last stopped waiting here
        # After a long absence: told True as the main thread comes back, and False as it leaves.
        self.announce: Callable[[bool], None] = lambda is_back: None
        self._has_announced = False
        self._epoll = select.epoll()
        self._spinner = Spinner(self._epoll.poll)
        self._readers: dict[int, Callable[[], None]] = {}
        self._alarm, self._alarm_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.add(self._alarm, self._silence)

    def add(self, descriptor: int, read: Callable[[], None]) -> None:
        self._readers[descriptor] = read
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        """Its reader may be called once more."""
        self._epoll.unregister(descriptor)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._alarm_writer, b"\0")

    def come_back(self) -> None:
        """The main thread may say this early, if nothing can keep it from calling `wait`."""
        if not self._has_announced and time.monotonic() - self.left_at > _LONG_ABSENCE:
            self._has_announced = True
            self.announce(True)

    def wait(self, seconds: float | None) -> None:
        """Wait until something comes, or for that long, and have it read."""
        self.come_back()
        self.left_at = math.inf
        if seconds:  # epoll would round a batch's delay up to a millisecond.
            select.select([self._epoll], [], [], seconds)
            seconds = 0
        events = (seconds is None and self._spinner.spin()) or self._epoll.poll(seconds)
        self.left_at = time.monotonic()
        for descriptor, _ in events:
            self._readers[descriptor]()
        if self._has_announced:
            self._has_announced = False
            self.announce(False)

    def _silence(self) -> None:
        os.read(self._alarm, 4096)
