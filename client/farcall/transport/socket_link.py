"""A session's frames over a socket: Unix with payloads in shared memory, or TCP."""

import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from farcall.transport.link import Link
from farcall.transport.pending import Pending, Repeated
from farcall.transport.shared_memory import SharedMemory
from farcall_protos.v1.session_pb2 import ClientFrame, LocalOffer, Opened, Reply, ServerFrame
from farcall_session.frames import READ_SIZE, FrameSplitter, payload_bytes, with_length
from farcall_session.layouts import Layout, ReadLayouts
from farcall_session.sockets import Spinner

FOREVER = 1e6
# Where a program has SIGPIPE's default action, writing to a dead worker would end it.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_HANDSHAKE_WAIT = 2.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """The server knows that a client has died only when every copy of its socket is closed."""
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


def owned(connection: socket.socket, timeout: float) -> socket.socket:
    """The socket, which a forked child will not keep."""
    _sockets.add(connection)
    connection.settimeout(timeout)
    return connection


class SocketLink(Link):
    """A socket to the front or to a worker. Without `memory`, a payload follows its frame."""

    callers_read = True

    def __init__(self, connection: socket.socket, memory: SharedMemory | None) -> None:
        super().__init__()
        self._layouts = ReadLayouts(payloads=True)
        self.memory = memory
        self.opened: Opened | None = None  # a worker's greeting
        # Two objects for one socket, since each has one timeout for reading and writing.
        self._reader, self._read_wait = owned(connection, FOREVER), FOREVER
        self._writer = owned(connection.dup(), 0)
        self._spinner = None
        if hasattr(select, "poll"):  # Windows has none.
            (readable := select.poll()).register(connection, select.POLLIN)
            self._spinner = Spinner(readable.poll)
        self._splitter = FrameSplitter()
        self._transfer: tuple[Reply | Repeated, memoryview] | None = None  # a payload on its way in
        self._filled = 0
        # What the socket had no room for, with the id of the request if it has a payload.
        self._unsent: deque[tuple[int, deque[bytes | memoryview]]] = deque()
        self._unsent_lock = threading.Lock()

    def write(self, frame: ClientFrame) -> None:
        self._send(with_length(frame.SerializeToString()))

    def write_request(self, pending: Pending, acknowledged: int) -> None:
        if (payload := pending.payload) is None:
            return self._send(with_length(pending.encode(acknowledged)))
        extent = pending.frame.requests[0].payload
        extent.size = pending.size
        if self.memory is None:
            frame = with_length(pending.encode(acknowledged))
            return self._send_pieces([frame, *payload_bytes(payload)], pending.id)
        self.memory.stage(pending)
        assert pending.staged is not None
        extent.offset = pending.staged[1]
        self._send(with_length(pending.encode(acknowledged)))

    def withdraw(self, pending: Pending) -> bool:
        return self._withdraw(pending.id)

    def read(self, seconds: float) -> bool:
        if seconds != self._read_wait:
            self._reader.settimeout(seconds)
            self._read_wait = seconds
        try:
            if self._transfer is None:
                data = self._reader.recv(READ_SIZE)
                size = len(data)
            else:
                size = self._reader.recv_into(self._transfer[1][self._filled :])
                self._filled += size
        except OSError as error:
            if not _is_the_sockets(error):
                raise
            if isinstance(error, TimeoutError) and error.errno is None:
                return False
            size = 0
        if not size:
            self.ended = True
        elif self._transfer is not None:
            self._take_frames(None)
        elif (frame := self._splitter.feed(data)) is not None:
            self._take_frames(frame)
        return True

    def read_eagerly(self, seconds: float) -> bool:
        if self._spinner is not None:
            self._spinner.spin()
        has_come = self.read(seconds)
        # A repeated call's payload is small, and comes right behind its frame.
        if (transfer := self._transfer) and type(transfer[0]) is Repeated and not self.arrived:
            until = time.monotonic() + seconds  # The caller may have been stopped meanwhile.
            while has_come and self._transfer is transfer and not self.ended:
                has_come = time.monotonic() < until and self.read(seconds)
        return has_come

    def close(self) -> None:
        self.closed = True
        with suppress(OSError):
            self._writer.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._reader.close()
        with suppress(AttributeError):  # There was no descriptor for it.
            self._writer.close()

    def _take_frames(self, data: bytes | None) -> None:
        splitter = self._splitter
        while True:
            if data is not None and (frame := self._parse(data)) is not None:
                self._take_replies(frame, len(data))
            if self._transfer is not None:
                reply, payload = self._transfer
                self._filled += splitter.move_into(payload[self._filled :])
                if self._filled < len(payload):
                    return
                self._take_payload(reply, payload)
                self._transfer, self._filled = None, 0
            if (data := splitter.next()) is None:
                return

    def _take_replies(self, frame: ServerFrame, size: int) -> None:
        if not (replies := frame.replies):
            self._take_verdict(frame)
            self.opened = frame.opened
        for reply in replies:
            if not reply.HasField("payload"):
                self.arrived.append((reply, None, size // len(replies)))
                if self._unsent and reply.HasField("failure"):
                    self._withdraw(reply.id)  # It was refused before it had all been sent.
            else:
                self._find_payload(reply, reply.payload.offset, reply.payload.size)

    def _take_repeated(self, layout: Layout, data: bytes) -> None:
        reply = Repeated(layout, data)
        if layout.large:
            self._find_payload(reply, reply.offset, layout.payload_size)
        else:
            self.arrived.append((reply, None, len(data)))

    def _find_payload(self, reply: Reply | Repeated, offset: int, size: int) -> None:
        if self.memory is None:
            self._transfer = reply, np.empty(size, np.uint8).data
        else:
            self._take_payload(reply, self.memory.replies.view(offset, size).toreadonly())

    def _take_payload(self, reply: Reply | Repeated, payload: memoryview) -> None:
        if type(reply) is Repeated:
            reply.keep(payload)
            self.arrived.append((reply, None, len(payload)))
        else:
            self.arrived.append((reply, payload, len(payload)))

    def _send(self, data: bytes) -> None:
        sent = 0 if self._unsent else self._send_now(data)
        if sent < len(data):
            self._send_pieces([memoryview(data)[sent:]], 0)

    def _send_pieces(self, pieces: Iterable[bytes | memoryview], request_id: int) -> None:
        rest = deque(pieces)
        while rest and not self._unsent:
            sent = self._send_now(piece := rest.popleft())
            if sent < len(piece):
                rest.appendleft(memoryview(piece)[sent:])
                break
        if rest:
            with self._unsent_lock:
                self._unsent.append((request_id, rest))
                if len(self._unsent) == 1:
                    name = "farcall requests"
                    threading.Thread(target=self._send_rest, name=name, daemon=True).start()

    def _send_now(self, data: bytes | memoryview) -> int:
        try:
            return self._writer.send(data, NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if not _is_the_sockets(error):
                raise
            self.close()
            return len(data)

    def _send_rest(self) -> None:
        try:
            with owned(self._writer.dup(), FOREVER) as patient:
                while True:
                    for piece in self._unsent[0][1]:
                        patient.sendall(piece, NO_SIGNAL)
                    with self._unsent_lock:
                        self._unsent.popleft()
                        if not self._unsent:
                            return
        except OSError:
            self.close()

    def _withdraw(self, request_id: int) -> bool:
        with self._unsent_lock:
            ids = [each for each, _ in self._unsent]
            if request_id in ids[1:]:
                del self._unsent[ids.index(request_id)]
                return True
        if request_id in ids:  # Half a payload can be taken back only with its link.
            self.close()
        return False


def _is_the_sockets(error: OSError) -> bool:
    """A signal handler's error, such as an alarm's TimeoutError, comes from a deeper frame."""
    return error.__traceback__ is not None and error.__traceback__.tb_next is None


def unix_address(offer: LocalOffer) -> str:
    return f"\0farcall-{offer.socket_name}"


def link_to_front(offer: LocalOffer, memory: SharedMemory | None, warm: int) -> SocketLink:
    """Raises ConnectionRefusedError where the server is elsewhere, as in a container."""
    connection = owned(socket.socket(socket.AF_UNIX), _HANDSHAKE_WAIT)
    descriptors: list[int] = []
    try:
        connection.connect(unix_address(offer))
        connection.sendall(offer.ticket, NO_SIGNAL)
        descriptors = socket.recv_fds(connection, 1, 2)[1]
        if len(descriptors) != 2:
            raise ConnectionRefusedError("the server did not take the ticket")
        return SocketLink(connection, memory or SharedMemory(descriptors[0], descriptors[1], warm))
    except BaseException:
        connection.close()
        raise
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
