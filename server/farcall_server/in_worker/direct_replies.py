"""The replies that a worker sends over a direct link, and keeps until they are acknowledged."""

import fcntl
import socket
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from farcall_server.in_worker.replies import ReplySpace
from farcall_server.workers.gauges import Gauge
from farcall_session.frames import MAX_FRAME_SIZE, REPLY_WINDOW, payload_bytes, with_length
from farcall_session.outbox import Outbox
from farcall_vm.errors import ResourceExhausted
from farcall_vm.wire.tensors import Payload

_LIGHT_SIZE = 4096
_DELIVERY_PAUSE = 0.01


class Result:
    """A reply's payload: a copy in shared memory at `offset`, or the call's own tensors.

    Over TCP those are sent as they lie, and copied only if another task starts before the client
    has them. They may be views of the request's payload, which `let_go` frees.
    """

    __slots__ = ("let_go", "offset", "size", "tensors")

    def __init__(self, tensors: Payload, offset: int | None, let_go: Callable[[], None]) -> None:
        self.size = tensors.size
        self.tensors = tensors if offset is None else None
        self.offset = offset
        self.let_go = let_go


class DirectReplies:
    """The outbox of a direct link, which outlives its sockets. Threads may share it."""

    def __init__(self, space: ReplySpace, gauges: memoryview) -> None:
        self.space = space
        self._gauges = gauges
        self._outbox: Outbox[Result] = Outbox(self._release)
        self._socket: socket.socket | None = None
        self._is_tcp = False
        self._borrowed: Result | None = None
        self._abandoned = False
        self._results = 0
        self.is_light = True  # It holds so little that an acknowledgement may be left for later.
        # In this order. The first is held while the client is waited for, and the second never.
        self._writing = threading.Lock()
        self._lock = threading.Lock()
        self._acknowledged = threading.Condition(self._lock)

    def send(self, frame: bytes, result: Result | None = None) -> None:
        outbox = self._outbox
        with self._writing:
            if result is None and (connection := self._socket) is not None:
                with self._lock:
                    outbox.add_sent(frame)
                try:
                    connection.sendall(with_length(frame))
                except OSError:  # Whoever reads sees the end too.
                    self._socket = None
                with self._lock:
                    return self._show_sending()
            with self._lock:
                outbox.add(frame, result)
                self._results += result is not None
                self.is_light = False
                if result is not None and result.offset is None:
                    self._borrowed = result
                if self._abandoned:
                    outbox.clear()
            self._flush()

    def await_room(self) -> None:
        """Make the main thread wait for a client that is far behind."""
        if self._outbox.size > REPLY_WINDOW:
            with self._acknowledged:
                self._acknowledged.wait_for(lambda: self._outbox.size <= REPLY_WINDOW)

    def await_delivery(self) -> None:
        """Wait until the client's host has it all. TCP may drop the rest when this process ends."""
        with suppress(OSError, ValueError):  # The socket has been closed.
            while (connection := self._socket) is not None and self._is_tcp:
                if not any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
                    return
                time.sleep(_DELIVERY_PAUSE)

    def check_room(self) -> None:
        """Refusals are sent however far behind the client is, but not without end."""
        if self._outbox.size > 2 * MAX_FRAME_SIZE:
            raise ResourceExhausted("the client does not acknowledge its replies")

    def acknowledge(self, count: int) -> None:
        outbox = self._outbox
        if count > outbox.acknowledged:
            with self._lock:
                was_full = outbox.size > REPLY_WINDOW
                outbox.acknowledge(count)
                if was_full:
                    self._acknowledged.notify()

    def stop_borrowing(self) -> None:
        """Call this before a task starts, since it may write to the last result."""
        if self._borrowed is not None:
            with self._writing, self._lock:
                if (result := self._borrowed) is not None and result.tensors is not None:
                    result.offset = self.space.place(result.tensors)
                    result.tensors = self._borrowed = None
                    result.let_go()

    def attach(self, connection: socket.socket, acknowledged: int, greeting: bytes) -> None:
        """Send the greeting, and then whatever the client has missed."""
        with self._writing:
            self.acknowledge(acknowledged)
            connection.sendall(with_length(greeting))
            with self._lock:
                self._outbox.rewind()
            self._socket, self._is_tcp = connection, connection.family != socket.AF_UNIX
            self._flush()

    def detach(self) -> None:
        with self._writing:
            self._socket = None

    def say_last(self, connection: socket.socket, frame: bytes) -> None:
        with self._writing, suppress(OSError):
            connection.send(with_length(frame), socket.MSG_DONTWAIT)

    def abandon(self) -> None:
        with self._writing, self._lock:
            self._abandoned = True
            self._outbox.clear()
            self._acknowledged.notify()
            self._gauges[Gauge.SENDING] = 0

    def _flush(self) -> None:
        outbox, connection = self._outbox, self._socket
        try:
            while outbox.unsent and connection is not None:
                with self._lock:
                    frame, result = outbox.take()
                    tensors = None if result is None else result.tensors
                connection.sendall(with_length(frame))
                if result is not None and self._is_tcp:
                    self._send_payload(connection, result, tensors)
        except OSError:  # Whoever reads sees the end too.
            self._socket = None
        with self._lock:
            self._show_sending()

    def _send_payload(
        self, connection: socket.socket, result: Result, tensors: Payload | None
    ) -> None:
        if tensors is None:
            assert result.offset is not None
            return connection.sendall(self.space.arena.view(result.offset, result.size))
        for piece in payload_bytes(tensors):
            connection.sendall(piece)

    def _release(self, result: Result) -> None:
        self._results -= 1
        if result.offset is not None:
            self.space.free(result.offset)
        else:
            result.tensors = self._borrowed = None
            result.let_go()
        self._show_sending()

    def _show_sending(self) -> None:
        self._gauges[Gauge.SENDING] = bool(self._outbox.unsent or self._outbox.large_payloads)
        self.is_light = self._outbox.size < _LIGHT_SIZE and not self._results
