"""A worker's end of a direct link: one socket after another, and who reads it."""

import queue
import select
import socket
import threading
import time
from contextlib import suppress

from google.protobuf.message import DecodeError

from farcall_protos.v1.session_pb2 import Opened, ServerFrame
from farcall_server.in_worker.direct_replies import DirectReplies
from farcall_server.in_worker.direct_requests import DirectRequests
from farcall_server.in_worker.poller import Poller
from farcall_session.failures import failure_from
from farcall_session.sockets import tune_tcp
from farcall_vm.errors import Error, InvalidArgument

# How long the main thread is away before the standby thread reads for it.
_STANDBY_DELAY = 0.005


class DirectLink:
    """The socket to a session's client.

    The main thread reads it, so that a lone call wakes no other. While a long call runs, a standby
    thread does, so that requests are still received, counted and refused.
    """

    def __init__(self, requests: DirectRequests, replies: DirectReplies, poller: Poller) -> None:
        self._requests = requests
        self._replies = replies
        self._poller = poller
        requests.before_last_reply = poller.come_back
        self._socket: socket.socket | None = None
        self._newest: socket.socket | None = None
        self._arrivals: queue.SimpleQueue[tuple[socket.socket | None, int]] = queue.SimpleQueue()
        self._reading = threading.Lock()
        self._readable = select.epoll()  # where the standby thread waits
        self._standby = threading.Thread(target=self._stand_by, name="standby", daemon=True)

    def replace(self, connection: socket.socket | None, acknowledged: int) -> None:
        """Go on over this socket. With none, the client has given the link up. It never blocks."""
        _shut_down(self._newest)
        self._newest = connection
        self._arrivals.put((connection, acknowledged))
        if self._standby.ident is None:
            self._poller.announce = self._mute
            self._standby.start()

    def _stand_by(self) -> None:
        while True:
            connection, acknowledged = self._arrivals.get()
            if connection is None:
                self._requests.cancel_all()
                self._replies.abandon()
            else:
                with connection, suppress(OSError):
                    self._serve(connection, acknowledged)
            self._poller.wake()

    def _serve(self, connection: socket.socket, acknowledged: int) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            tune_tcp(connection)
        self._requests.begin(shares_memory=connection.family == socket.AF_UNIX)
        greeting = ServerFrame(opened=Opened(last_request=self._requests.last_id))
        try:
            self._replies.attach(connection, acknowledged, greeting.SerializeToString())
        except Error as error:
            self._replies.say_last(connection, _failure_frame(error))
            return
        self._readable.register(connection, select.EPOLLIN)
        self._socket = connection
        self._poller.add(connection.fileno(), self._read)
        while self._socket is connection:
            self._readable.poll()
            if time.monotonic() - self._poller.left_at < _STANDBY_DELAY:
                time.sleep(_STANDBY_DELAY)
            else:
                self._read()
                self._poller.wake()
        self._readable.unregister(connection)
        self._replies.detach()

    def _mute(self, is_main_reading: bool) -> None:
        """Keep a request from waking the standby thread too. The socket's end still does."""
        with self._reading:
            if self._socket is not None:
                self._readable.modify(self._socket, 0 if is_main_reading else select.EPOLLIN)

    def _read(self) -> None:
        with self._reading:
            if (connection := self._socket) is None:
                return
            try:
                return self._requests.read(connection)
            except BlockingIOError:
                return
            except OSError:
                pass
            except DecodeError:
                broken = InvalidArgument("a frame is not a ClientFrame message")
                self._replies.say_last(connection, _failure_frame(broken))
            except Error as error:
                self._replies.say_last(connection, _failure_frame(error))
            self._poller.remove(connection.fileno())
            self._requests.end()
            _shut_down(connection)
            self._socket = None


def _failure_frame(error: Error) -> bytes:
    return ServerFrame(failure=failure_from(error)).SerializeToString()


def _shut_down(connection: socket.socket | None) -> None:
    """Unlike closing, this ends another thread's wait on the socket."""
    if connection is not None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
