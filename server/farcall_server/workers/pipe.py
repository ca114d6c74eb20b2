"""Length-prefixed frames over a Unix socket, on the event loop."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from farcall_session.frames import MAX_FRAME_SIZE, READ_SIZE, FrameSplitter, with_length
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
        self.unsent = bytearray()
        self.closed = False
        self.resume_reading()

    def write(self, frame: bytes) -> None:
        if self.closed:
            return
        data = with_length(frame)
        if self.unsent:
            self.unsent += data
        elif (sent := self._send(data)) < len(data):
            self.unsent += memoryview(data)[sent:]
            self._loop.add_writer(self._socket, self._send_rest)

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
            data = self._socket.recv(READ_SIZE)
            frames = list(self._splitter.frames(data))
        except BlockingIOError:
            return False
        except (ConnectionError, InvalidArgument):
            data = b""
        if not data:
            self.close()
            self._on_end()
        elif frames:
            self._on_frames(frames)
        return bool(data)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self.unsent.clear()

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:  # Reading sees the end too, after what is left to read.
            return len(data)

    def _send_rest(self) -> None:
        del self.unsent[: self._send(self.unsent)]
        if not self.unsent:
            self._loop.remove_writer(self._socket)
            self._on_drained()
