"""A session's frames over a Unix socket, and its payloads through the server's memory."""

import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from farcall.transport.connection import Pending
from farcall.transport.grpc_link import check_frame
from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, LocalOffer, Reply, ServerFrame
from farcall_session.arena import CLIENT_HALF, Allocator, Arena
from farcall_session.frames import READ_SIZE, FrameSplitter, with_length
from farcall_vm.wire.tensors import Payload

_HANDSHAKE_WAIT = 2.0
# The server always reads, so a write that makes no progress for this long has met a stopped one.
_SEND_TIMEOUT = struct.pack("ll", 5, 0)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """The server knows that a client has died only when every copy of its socket is closed."""
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class SharedMemory:
    """One session's. It outlives a link, as do the payloads that the server is still reading."""

    def __init__(self, requests: int, replies: int, warm: int) -> None:
        self.replies = Arena(replies)
        self._requests = Arena(requests)
        self._space = Allocator(self._requests, CLIENT_HALF, warm)
        self._lock = threading.Lock()

    def stage(self, pending: Pending) -> None:
        """Copy the payload in, unless it lies here already."""
        if pending.payload is None or (pending.staged and pending.staged[0] is self):
            return
        offset = None
        try:
            with self._lock:
                offset = self._space.allocate(pending.size)
            view = self._requests.view(offset, pending.size)
            pending.payload.write_into(view)
            pending.payload, pending.staged = Payload.of(view), (self, offset)
        except BaseException:
            if offset is not None:
                self.free(offset)
            raise

    def free(self, offset: int) -> None:
        with self._lock:
            self._space.free(offset)


class LocalLink:
    def __init__(self, offer: LocalOffer, memory: SharedMemory | None, warm: int) -> None:
        """Raises ConnectionRefusedError where the server is elsewhere, as in a container."""
        self._socket = socket.socket(socket.AF_UNIX)
        _sockets.add(self._socket)
        descriptors: list[int] = []
        try:
            self._socket.settimeout(_HANDSHAKE_WAIT)
            self._socket.connect(f"\0farcall-{offer.socket_name}")
            self._socket.sendall(offer.ticket)
            descriptors = socket.recv_fds(self._socket, 1, 2)[1]
            if len(descriptors) != 2:
                raise ConnectionRefusedError("the server did not take the ticket")
            self.memory = memory or SharedMemory(descriptors[0], descriptors[1], warm)
            self._socket.settimeout(None)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        except BaseException:
            self._socket.close()
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def write(self, frame: ClientFrame) -> None:
        try:
            self._socket.sendall(with_length(frame.SerializeToString()))
        except BaseException as error:
            # Half a frame may have gone, so only resuming on a new link puts things right.
            self.close()
            if not isinstance(error, OSError):
                raise

    def write_request(self, pending: Pending) -> None:
        if pending.payload is not None:
            self.memory.stage(pending)
            assert pending.staged is not None
            extent = pending.frame.requests[0].payload
            extent.offset, extent.size = pending.staged[1], pending.size
        self.write(pending.frame)

    def write_cancel(self, cancellation: Cancellation) -> None:
        self.write(ClientFrame(cancellations=[cancellation]))

    def read(self, deliver: Callable[[Reply, memoryview | None, int], None]) -> None:
        """Pass on each reply, with its payload and size, until the socket closes."""
        splitter = FrameSplitter()
        with suppress(OSError):
            while received := self._socket.recv(READ_SIZE):
                for data in splitter.feed(received):
                    frame = ServerFrame.FromString(data)
                    if not (replies := frame.replies):
                        check_frame(frame)
                    for reply in replies:
                        if reply.HasField("payload"):
                            payload = self.memory.replies.view(
                                reply.payload.offset, reply.payload.size
                            )
                            deliver(reply, payload.toreadonly(), len(payload))
                        else:
                            deliver(reply, None, len(data) // len(replies))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()
