"""A session on a server: which way its requests go, and what happens when a link breaks."""

import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from farcall.transport.channels import Credentials, Endpoint, T, on_first_reachable
from farcall.transport.connection import Progress
from farcall.transport.dialling import Destination, tcp_destination, why_no_tcp
from farcall.transport.direct_lane import DirectLane
from farcall.transport.grpc_link import GrpcLink
from farcall.transport.link import Link
from farcall.transport.routing import RoutedConnection
from farcall.transport.socket_link import SocketLink, link_to_front, unix_address
from farcall.transport.uploads import upload_missing
from farcall_protos.v1.session_pb2 import ClientFrame, Open, Opened
from farcall_session.arena import warm_size
from farcall_session.frames import PROTOCOL_VERSION
from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import Error, NotFound, Unavailable

TRANSPORTS = ("auto", "unix", "tcp", "grpc")

_RETRY_PAUSE = 0.05
_GOODBYE_WAIT = 2.0
# For how long after opening a session its transport is awaited, when someone asks.
_SETTLING_TIME = 1.0


class RemoteConnection(RoutedConnection):
    """A connection to a server. If its link breaks, a thread resumes the session or opens one."""

    endpoint: Endpoint

    def __init__(
        self, address: str, credentials: Credentials, transport: str, timeout: float, *, wait: bool
    ) -> None:
        super().__init__()
        self._address = address
        self._credentials = credentials
        self._wanted = transport
        self._wants_memory = transport in ("auto", "unix") and sys.platform == "linux"
        self._timeout = timeout
        self._session_id = ""
        self._settled_by = 0.0
        self._patiently(self._open_session) if wait else self._open_session()
        self._thread = threading.Thread(target=self._run, name="farcall replies", daemon=True)
        self._thread.start()
        self._start()

    @property
    def transport(self) -> str:
        if (direct := self._direct) is not None:
            direct.settled.wait(self._settled_by - time.monotonic())
            if direct.in_use:
                return direct.kind
        return "unix" if self._memory is not None and self._wants_memory else "grpc"

    def upload(self, executable: Executable, progress: Progress | None = None) -> bool:
        return self._patiently(lambda: upload_missing(self.endpoint, executable.blobs(), progress))

    def manage_models(self, method: str, request: Any) -> Any:
        # A restart is waited out first, since the request is not safe to repeat.
        return self._patiently(self._linked_endpoint).call(method, request)

    def close(self) -> None:
        direct = self._direct
        if threading.current_thread() in (self._thread, direct and direct.thread):
            self.close_soon()  # The goodbye needs these threads to go on reading.
        else:
            super().close()

    def _linked_endpoint(self) -> Endpoint:
        if self._front.link is None:
            raise Unavailable(f"cannot reach {self._address}")
        return self.endpoint

    def _patiently(self, action: Callable[[], T]) -> T:
        deadline = None
        while True:
            self.check_open()
            try:
                return action()
            except Unavailable:
                deadline = deadline or time.monotonic() + self._timeout
                if time.monotonic() > deadline:
                    raise
                self._front.wake_ups.put(None)  # The name may stand for another address by now.
                time.sleep(_RETRY_PAUSE)

    def _probe_server(self) -> float:
        """A Unix socket has no pings of its own, and stays open while the server is frozen."""
        if self._pending and isinstance(link := self._front.link, SocketLink):
            self.endpoint.ping(link.close)
        return self._credentials.route.keepalive_ms / 1000

    def _has_session(self) -> bool:
        return bool(self._session_id)

    def _shut_down(self) -> None:
        front = self._front
        with self.lock:
            for pending in self._pending.values():
                pending.stopped = Unavailable("the session was closed")  # ends its transfer
            if (link := front.link) is not None:
                link.write(ClientFrame(close=True))
                front.waiting += 1  # for the link's end
        front.wake_ups.put(None)
        try:
            if (direct := self._direct) is not None:
                direct.finish(drain=False)
            if link is not None:
                self._thread.join(_GOODBYE_WAIT)
        finally:
            front.close_link()
            self.endpoint.close()
            self._memory = self._direct = None

    def _run(self) -> None:
        self.mark_thread()
        front = self._front
        while not self._closed:
            if front.link is not None:
                verdict = front.serve()
                if (direct := self._direct) is not None:
                    if verdict is not None:
                        direct.await_end(_GOODBYE_WAIT)
                    direct.close_link()  # Whatever broke one may have left the other silent.
                if verdict is not None:
                    self._lose_session(verdict)
            elif self._session_id:
                self._resume()
            else:
                front.wake_ups.get()
                self._reopen()

    def _resume(self) -> None:
        deadline = time.monotonic() + self.description.limits.resume_grace
        while not self._closed:
            try:
                return self._attach(self.endpoint, Open(session_id=self._session_id))
            except NotFound:
                reason = "the server has restarted or ended the session"
                return self._lose_session(Unavailable(f"the call was lost: {reason}"))
            except Error as error:
                if not isinstance(error, Unavailable) or time.monotonic() > deadline:
                    self._lose_session(error)
                    return self._give_up(error)
            time.sleep(_RETRY_PAUSE)

    def _reopen(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self._closed:
            try:
                return self._open_session()
            except Error as error:
                if not isinstance(error, Unavailable) or time.monotonic() > deadline:
                    return self._give_up(error)
            time.sleep(_RETRY_PAUSE)

    def _give_up(self, error: Error) -> None:
        self._forget_wake_ups()
        self.fail_pending(error, lambda pending: True)

    def _forget_wake_ups(self) -> None:
        """Without a session, a wake-up asks for a new one."""
        while not self._front.wake_ups.empty():
            self._front.wake_ups.get()

    def _lose_session(self, error: Error) -> None:
        """What was sent may or may not have run, so it is never sent again."""
        self._forget_wake_ups()
        self._session_id = ""
        if self._closed:
            return
        if (direct := self._direct) is not None:
            direct.finish(drain=True)
            self.drop_direct(direct, error)
        self._memory, self._front.received = None, 0
        self.fail_pending(error, lambda pending: pending.sent)
        if self._pending:
            self._front.wake_ups.put(None)

    def _open_session(self) -> None:
        def open_on(endpoint: Endpoint) -> None:
            loads = list(self.loads.values())
            for _, executable in loads:
                upload_missing(endpoint, executable.blobs(), None)
            self._attach(endpoint, Open(restore=[load for load, _ in loads]))

        on_first_reachable(self._address, self._credentials, open_on)

    def _attach(self, endpoint: Endpoint, request: Open) -> None:
        link, opened = self._link_to_front(endpoint, request)
        direct = self._direct
        if not request.session_id:
            try:
                direct = self._open_direct(endpoint, opened, link)
            except BaseException:
                link.say_goodbye()
                self._memory = None
                raise
        previous = vars(self).get("endpoint", endpoint)
        with self.lock:
            self.endpoint, self.description = endpoint, opened.server
            self._session_id, self._front.link = opened.session_id, link
            if request.session_id:
                self.catch_up(self._front, opened.last_request)
                if direct is not None and direct.is_over and self._wanted != "auto":
                    link.write(ClientFrame(close=True))  # `end_session` could not reach it.
            else:
                self._direct, self._settled_by = direct, time.monotonic() + _SETTLING_TIME
                self._route_again(self._front)
                if direct is not None:
                    direct.thread.start()
        if previous is not endpoint:
            previous.close()
        if self._closed:
            self._front.close_link()
            endpoint.close()
            if direct is not None:
                direct.finish(drain=False)

    def _link_to_front(self, endpoint: Endpoint, request: Open) -> tuple[Link, Opened]:
        request.protocol_version = PROTOCOL_VERSION
        # A worker keeps TCP's payloads where a client with shared memory would keep its own.
        is_on_tcp = self._direct is not None and self._direct.kind == "tcp"
        is_local = self._wants_memory and not endpoint.proxy and not is_on_tcp
        request.dialled_port = endpoint.port if is_local else 0
        greeting = ClientFrame(open=request, acknowledged=self._front.received)
        stream = GrpcLink(endpoint, greeting, self._timeout)
        opened = stream.opened
        if not opened.HasField("local"):
            return stream, opened
        try:
            warm = warm_size(opened.server.limits.max_session_memory)
            link = link_to_front(opened.local, self._memory, warm)
        except ConnectionRefusedError:
            self._wants_memory = False
            return stream, opened
        except OSError:
            # The server may have taken the ticket, and so ended the stream.
            self._wants_memory = False
            stream.close()
            return self._link_to_front(endpoint, Open(session_id=opened.session_id))
        self._memory = link.memory
        stream.close()
        return link, opened

    def _open_direct(self, endpoint: Endpoint, opened: Opened, front: Link) -> DirectLane | None:
        """The lane of a new session. Only one that may be blocked is left to dial by itself."""
        required = self._wanted != "auto"
        destination = self._find_destination(endpoint, opened, front)
        if destination is None:
            return None
        direct = DirectLane(self, endpoint, opened, destination, required=required)
        if required or destination.kind == "unix":
            try:
                direct.dial_first(self._timeout, time.monotonic() + self._timeout)
            except Error:
                if required:
                    raise
                return None
        return direct

    def _find_destination(
        self, endpoint: Endpoint, opened: Opened, front: Link
    ) -> Destination | None:
        server, wanted = opened.server, self._wanted
        if isinstance(front, SocketLink):
            unix = Destination(socket.AF_UNIX, unix_address(opened.local), front.memory)
            return unix if server.port else None
        if wanted == "grpc":
            return None
        if wanted == "unix":
            reason: str | None = (
                "that needs Linux, the server on this host with no tunnel or container between, "
                "no --no-shared-memory, and 256 GiB of address space"
            )
        elif (reason := why_no_tcp(endpoint, server, insist=wanted == "tcp")) is None:
            return tcp_destination(endpoint, server)
        if wanted != "auto":
            raise Unavailable(f"there is no {wanted} link to {self._address}: {reason}")
        return None
