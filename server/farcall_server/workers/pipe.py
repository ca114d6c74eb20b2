"""Length-prefixed frames over a Unix socket, on the event loop."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from farcall_server.bounds import AT_ONCE
from farcall_session.frames import (
    CHUNK_SIZE,
    LENGTH,
    MAX_FRAME_SIZE,
    READ_SIZE,
    FrameSplitter,
    with_length,
)
from farcall_vm.errors import InvalidArgument


class Pipe:
    """A socket for frames, whose writes never block. Unlike a transport, it is usable at once."""

    def __init__(
        self,
        connection: socket.socket,
        on_frames: Callable[[list[bytes]], None],
        on_end: Callable[[], None] = lambda: None,
        on_drained: Callable[[], None] = lambda: None,
        max_size: int = 2 * MAX_FRAME_SIZE,
    ) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._on_frames = on_frames
        self._on_end = on_end
        self._on_drained = on_drained
        self._loop = asyncio.get_running_loop()
        self._splitter = FrameSplitter(max_size)
        self._read_size = READ_SIZE
        self.unsent = 0  # bytes
        self._pieces: deque[bytearray | memoryview] = deque()
        self.has_more = False  # whether the last read may have left some
        self.closed = False
        self.resume_reading()

    def write(self, frame: bytes) -> None:
        if self.closed:
            return
        if len(frame) > CHUNK_SIZE:
            return self.write_pieces([frame])
        data = with_length(frame)
        if (sent := 0 if self.unsent else self._send(data)) < len(data):
            self._queue(memoryview(data)[sent:])

    def write_pieces(self, pieces: list[bytes | memoryview]) -> None:
        """Write one large frame, without a copy."""
        if not self.closed:
            for piece in (LENGTH.pack(sum(map(len, pieces))), *pieces):
                self._queue(memoryview(piece))

    def write_with(self, frame: bytes, *descriptors: int) -> bool:
        """Send descriptors with a small frame, unless the other end has stopped reading."""
        with suppress(OSError):
            if not self.unsent:
                return socket.send_fds(self._socket, [with_length(frame)], descriptors) > 0
        return False

    def pause_reading(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._socket)

    def resume_reading(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._socket, self.read)

    def read(self) -> bool:
        """Take in what has arrived, and say whether more may be waiting."""
        if self.closed:
            return False
        try:
            data = self._socket.recv(self._read_size)
            self.has_more = len(data) == self._read_size
            frames = list(self._splitter.frames(data))
        except BlockingIOError:
            return False
        except (ConnectionError, InvalidArgument):
            data = b""
        if not data:
            self.close()
            self._on_end()
            return False
        # Each frame is work for the loop, so a flood of tiny ones is taken over many turns.
        is_flood = (count := len(frames)) > AT_ONCE // 4
        self._read_size = (
            min(len(data) * AT_ONCE // (2 * count), READ_SIZE) if is_flood else READ_SIZE
        )
        if frames:
            self._on_frames(frames)
        return True

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self.unsent = 0
            self._pieces.clear()

    def _queue(self, data: memoryview) -> None:
        if not self._pieces:
            self._loop.add_writer(self._socket, self._send_rest)
        self.unsent += len(data)
        if len(data) > READ_SIZE:
            self._pieces.append(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))

    def _send(self, data: bytes | bytearray | memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:  # Reading sees the end too, after what is left to read.
            return len(data)

    def _send_rest(self) -> None:
        piece = self._pieces.popleft()
        # One `send` goes on for as long as the reader keeps up.
        self.unsent -= (sent := self._send(memoryview(piece)[:CHUNK_SIZE]))
        if sent < len(piece):
            self._pieces.appendleft(memoryview(piece)[sent:])
        if not self._pieces:
            self._loop.remove_writer(self._socket)
            self._on_drained()
