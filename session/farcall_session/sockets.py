"""What both ends of a direct link do with their socket."""

import os
import socket
import time
from collections.abc import Callable

# As gRPC's pings do by default, these find a vanished peer in half a minute.
_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 2}
# Long enough for a short call, and for the gap between two that come through gRPC or over a LAN.
_SPIN_TIME = 1.5e-3
_LONGEST_PAUSE = 127
# Giving way takes longer than this only if something else has run on the core.
_LONGEST_IDLE_YIELD = 3e-5


def tune_tcp(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):  # A client's system may lack some.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Spinner:
    """The start of a wait, spent polling for as long as that keeps paying.

    A thread that sleeps takes tens of microseconds to wake, and finds its caches cold. Each time
    that this polls in vain, or finds that something else wants the core, it sits out twice as many
    waits. So slow calls and busy machines cost next to nothing.
    """

    def __init__(self, poll: Callable[[int], list[tuple[int, int]]]) -> None:
        self._poll = poll
        self._pause = 0
        self._to_skip = 0

    def spin(self) -> list[tuple[int, int]] | None:
        """The events, if they come soon."""
        if self._to_skip:
            self._to_skip -= 1
            return None
        end = time.monotonic() + _SPIN_TIME
        while not (events := self._poll(0)):
            before = time.monotonic()
            os.sched_yield()
            if (now := time.monotonic()) > end or now - before > _LONGEST_IDLE_YIELD:
                self._to_skip = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
                return None
        self._pause -= self._pause > 0
        return events
