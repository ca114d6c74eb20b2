"""A session on a server, carried over one link after another."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from farcall.transport.channels import Credentials, Endpoint, T, on_first_reachable
from farcall.transport.connection import Connection, Pending, Progress
from farcall.transport.grpc_link import GrpcLink, SessionEnded
from farcall.transport.socket_link import LocalLink, SharedMemory
from farcall.transport.uploads import upload_missing
from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, Credit, Open, Reply
from farcall_session.arena import warm_size
from farcall_session.failures import failure_from
from farcall_session.frames import ACKNOWLEDGE_SIZE, PROTOCOL_VERSION, REPLY_OVERHEAD
from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import Error, NotFound, Unavailable

_RETRY_PAUSE = 0.05
_GOODBYE_WAIT = 2.0


class RemoteConnection(Connection):
    """One thread reads the link, and when it breaks resumes the session or opens another."""

    endpoint: Endpoint

    def __init__(
        self, address: str, credentials: Credentials, shared_memory: bool, timeout: float
    ) -> None:
        super().__init__()
        self._address = address
        self._credentials = credentials
        self._wants_memory = shared_memory and sys.platform == "linux"
        self._timeout = timeout
        self._session_id = ""
        self._link: GrpcLink | LocalLink | None = None
        self._memory: SharedMemory | None = None
        self._received = 0  # replies, in this session
        self._unacknowledged = 0  # bytes
        self._needed = threading.Event()  # by a request that found no link
        self._open_session()
        self._thread = threading.Thread(target=self._run, name="farcall replies", daemon=True)
        self._thread.start()
        self._start()

    @property
    def shares_memory(self) -> bool:
        return isinstance(self._link, LocalLink)

    def upload(self, executable: Executable, progress: Progress | None = None) -> bool:
        return self._patiently(lambda: upload_missing(self.endpoint, executable.blobs(), progress))

    def manage_models(self, method: str, request: Any) -> Any:
        # A restart is waited out first, since the request is not safe to repeat.
        return self._patiently(self._linked_endpoint).call(method, request)

    def _linked_endpoint(self) -> Endpoint:
        if self._link is None:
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
                self._needed.set()  # The name may stand for another address by now.
                time.sleep(_RETRY_PAUSE)

    def close(self) -> None:
        if self._thread is threading.current_thread():
            self.close_soon()  # The goodbye needs this thread to go on reading.
        else:
            super().close()

    def _has_session(self) -> bool:
        return bool(self._session_id)

    def _stage(self, pending: Pending, detach: bool) -> None:
        if isinstance(link := self._link, LocalLink):
            link.memory.stage(pending)
        elif detach and pending.payload is not None:
            pending.payload.snapshot()

    def _resynchronise(self) -> None:
        if self._link is not None:
            self._link.close()  # On resuming, the server says what it has.

    def _unstage(self, pending: Pending) -> None:
        pending.payload = None
        if pending.staged is not None:
            memory, offset = pending.staged
            assert isinstance(memory, SharedMemory)
            memory.free(offset)
            pending.staged = None

    def _transmit(self, pending: Pending) -> None:
        if self._link is None:
            self._needed.set()
            return
        pending.sent = True
        pending.frame.acknowledged, self._unacknowledged = self._received, 0
        self._link.write_request(pending)

    def _transmit_cancel(self, pending: Pending) -> None:
        assert pending.stopped is not None
        if not pending.sent:
            self._forget(pending)
        elif self._link is not None:
            self._link.write_cancel(
                Cancellation(id=pending.id, reason=failure_from(pending.stopped))
            )

    def _transmit_credit(self, pending: Pending) -> None:
        if self._link is not None:
            self._link.write(ClientFrame(credits=[Credit(id=pending.id, total=pending.credit)]))

    def _shut_down(self) -> None:
        with self._lock:
            for pending in self._pending.values():
                pending.stopped = Unavailable("the session was closed")  # ends its transfer
            if (link := self._link) is not None:
                link.write(ClientFrame(close=True))
        self._needed.set()
        try:
            if link is not None:
                self._thread.join(_GOODBYE_WAIT)
        finally:
            if link is not None:
                link.close()
            self.endpoint.close()
            self._link = self._memory = None

    def _take_reply(self, reply: Reply, payload: memoryview | None, size: int) -> None:
        if payload is None:
            # Counted first, so that the caller's next request acknowledges it.
            self._received += 1
            self._deliver(reply, None)
        else:
            self._deliver(reply, payload)
            self._received += 1
        self._unacknowledged += size + REPLY_OVERHEAD
        if self._unacknowledged >= ACKNOWLEDGE_SIZE:
            with self._lock:
                self._unacknowledged = 0
                if self._link is not None:
                    self._link.write(ClientFrame(acknowledged=self._received))

    def _run(self) -> None:
        self._thread_state.runs_callbacks = True
        while not self._closed:
            if (link := self._link) is not None:
                self._read(link)
            elif self._session_id:
                self._resume()
            else:
                self._needed.wait()
                self._reopen()

    def _read(self, link: GrpcLink | LocalLink) -> None:
        ended: Error | None = None
        try:
            with suppress(Unavailable):
                link.read(self._take_reply)
        except SessionEnded as end:
            ended = end.args[0]
        except Exception as error:
            ended = Unavailable(f"the session broke: {type(error).__name__}: {error}")
        link.close()
        with self._lock:
            self._link = None
        if ended is not None:
            self._lose_session(ended)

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
                    return self._fail_pending(error, lambda pending: True)
            time.sleep(_RETRY_PAUSE)

    def _reopen(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self._closed:
            try:
                self._open_session()
                return self._needed.clear()
            except Error as error:
                if not isinstance(error, Unavailable) or time.monotonic() > deadline:
                    self._needed.clear()
                    return self._fail_pending(error, lambda pending: True)
            time.sleep(_RETRY_PAUSE)

    def _lose_session(self, error: Error) -> None:
        """What was sent may or may not have run, so it is never sent again."""
        self._session_id, self._memory, self._received = "", None, 0
        if not self._closed:
            self._fail_pending(error, lambda pending: pending.sent)

    def _open_session(self) -> None:
        def open_on(endpoint: Endpoint) -> None:
            loads = list(self.loads.values())
            for _, executable in loads:
                upload_missing(endpoint, executable.blobs(), None)
            self._attach(endpoint, Open(restore=[load for load, _ in loads]))

        on_first_reachable(self._address, self._credentials, open_on)

    def _attach(self, endpoint: Endpoint, request: Open) -> None:
        request.protocol_version = PROTOCOL_VERSION
        request.dialled_port = endpoint.port if self._wants_memory and not endpoint.proxy else 0
        greeting = ClientFrame(open=request, acknowledged=self._received)
        link: GrpcLink | LocalLink
        link = stream = GrpcLink(endpoint, greeting, self._timeout)
        opened = stream.opened
        if opened.HasField("local"):
            try:
                warm = warm_size(opened.server.limits.max_session_memory)
                link = LocalLink(opened.local, self._memory, warm)
                self._memory = link.memory
                stream.close()
            except ConnectionRefusedError:
                self._wants_memory = False
            except OSError:
                # The server may have taken the ticket, and so ended the stream.
                self._wants_memory = False
                stream.close()
                return self._attach(endpoint, Open(session_id=opened.session_id))
        previous = vars(self).get("endpoint", endpoint)
        with self._lock:
            self.endpoint, self.description = endpoint, opened.server
            self._session_id, self._link = opened.session_id, link
            self._catch_up(opened.last_request)
        if previous is not endpoint:
            previous.close()
        if self._closed:
            link.close()
            endpoint.close()

    def _catch_up(self, last_request: int) -> None:
        """Send what the server has missed. Cancels and credits are safe to repeat."""
        for pending in list(self._pending.values()):
            if pending.id > last_request:
                pending.sent = False
                if pending.stopped is None:
                    self._transmit(pending)
            if pending.stopped is not None:
                self._transmit_cancel(pending)
            elif pending.credit:
                self._transmit_credit(pending)
