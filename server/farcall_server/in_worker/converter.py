"""A converter process: runs the front's own codecs on what is too large for its event loop.

It never loads an executable.
"""

import socket
from typing import Any

import numpy as np

from farcall_server.bounds import MAX_PLAIN_SIZE, check_limit
from farcall_server.workers.converter_messages import NUMBER, pack, unpack
from farcall_session.failures import failure_from


def serve_conversions(descriptor: int) -> None:
    """Each message is a function and its arguments."""
    front = socket.socket(fileno=descriptor)
    while True:
        _convert(front)


def _convert(front: socket.socket) -> None:
    function, *args = _receive(front)
    try:
        answer = pack((function(*args), None))
        # The front parses this part, and only moves the others.
        check_limit(len(answer[1]), MAX_PLAIN_SIZE, "bytes of a message beside its values")
    except Exception as error:
        answer = pack((None, failure_from(error)))
    for part in answer:
        front.sendall(part)


def _receive(front: socket.socket) -> Any:
    (count,) = NUMBER.unpack(_read(front, NUMBER.size))
    sizes = NUMBER.iter_unpack(_read(front, count * NUMBER.size))
    return unpack([_read(front, size) for (size,) in sizes])


def _read(front: socket.socket, size: int) -> memoryview:
    rest = buffer = np.empty(size, np.uint8).data
    while rest:
        if not (count := front.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return buffer
