"""Keeps gRPC's calls moving while the event loop's turns are long."""

import asyncio
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_IN_A_TURN = 1024


@contextmanager
def reading_all_wake_ups() -> Iterator[None]:
    """A reader that is added meanwhile is called until its socket is empty, not once in a turn.

    grpc.aio's thread sends the loop a byte for each event, and its reader takes one. Under load
    the socket fills, and the thread then sleeps, and no call moves, for some 200 turns.
    """
    loop = asyncio.get_running_loop()
    add_reader = loop.add_reader

    def add_eager_reader(wake_ups: socket.socket, read: Callable[[], object]) -> None:
        (poller := select.poll()).register(wake_ups, select.POLLIN)

        def read_all() -> None:
            for _ in range(_MOST_IN_A_TURN):
                read()
                if not poller.poll(0):
                    return

        add_reader(wake_ups, read_all)

    vars(loop)["add_reader"] = add_eager_reader
    try:
        yield
    finally:
        del vars(loop)["add_reader"]
