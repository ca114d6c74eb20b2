"""What both ends of a direct link do with their socket."""

import os
import socket
import time
from collections.abc import Callable

# As gRPC's pings do by default, these find a vanished peer in half a minute.
_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 2}
_LONGEST_PAUSE = 127


def tune_tcp(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):  # A client's system may lack some.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Spinner:
    """The start of a wait, spent polling for as long as that keeps paying.

    A thread that sleeps takes tens of microseconds to wake, and finds its caches cold. This gives
    way to whatever else wants the core. Each time that it polls for its `seconds` in vain, it sits
    out twice as many waits, so slow calls and busy machines cost next to nothing.
    """

    def __init__(self, poll: Callable[[int], list[tuple[int, int]]], seconds: float) -> None:
        self._poll = poll
        self._seconds = seconds
        self._pause = 0
        self._to_skip = 0

    def spin(self) -> list[tuple[int, int]] | None:
        """The events, if they come soon."""
        if self._to_skip:
            self._to_skip -= 1
            return None
        end = time.monotonic() + self._seconds
        while True:
            events = self._poll(0)
            if time.monotonic() > end:
                self._to_skip = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
                return events
            if events:
                self._pause -= self._pause > 0
                return events
            os.sched_yield()
