"""What local and remote sessions share: request ids, deadlines, releases and closing."""

import atexit
import copy
import math
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias

from farcall.transport.pending import Pending, Repeated
from farcall_protos.v1.session_pb2 import (
    ClientFrame,
    Failure,
    Load,
    Reply,
    ServerDescription,
)
from farcall_protos.v1.values_pb2 import Handle
from farcall_vm.bytecode.executable import Executable
from farcall_vm.context import print_here
from farcall_vm.errors import (
    Cancelled,
    Error,
    InvalidArgument,
    ResourceExhausted,
    Timeout,
    Unavailable,
)

# Told how many bytes have been sent, and of how many.
Progress: TypeAlias = Callable[[int, int], None]

# Collected values are released with the next request, or else after this long.
_RELEASE_DELAY = 0.02
_SHORTEST_SLEEP = 0.002
_LOCK_WAIT = 1.0

_open_connections: set["Connection"] = set()


class _ReleaseRetry:
    """The waiter of a release, which a full queue may refuse. Nobody else would ask again."""

    def __init__(self, connection: "Connection", released: list[Handle | int]) -> None:
        self._connection = connection
        self._released = released

    def take(self, reply: Reply | Repeated, payload: memoryview | None) -> None:
        if isinstance(reply, Reply) and reply.failure.kind == Failure.RESOURCE_EXHAUSTED:
            for garbage in self._released:
                self._connection.release_soon(garbage)

    def fail(self, error: Error) -> None:
        """The session has ended, and taken its values with it."""


class _ThreadState(threading.local):
    runs_callbacks = False


class Connection(ABC):
    """A session's unanswered requests. Threads may share it.

    Subclasses carry the frames, and call `deliver` with each reply.
    """

    description: ServerDescription
    takes_repeats = True

    @property
    @abstractmethod
    def transport(self) -> str: ...

    def __init__(self) -> None:
        self.on_close = ExitStack()
        self.loads: dict[int, tuple[Load, Executable]] = {}
        # Set on the threads that settle futures. None of them can wait for a reply.
        self._thread_state = _ThreadState()
        self.lock = threading.Lock()
        self._pending: dict[int, Pending] = {}
        self._queued_bytes = 0
        self._last_id = 0
        self._closed: str | None = None  # why
        self._closing = threading.RLock()
        # Finalisers run anywhere, even inside the lock, so they use only these.
        self._garbage: deque[Handle | int] = deque()
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._will_release = False  # The timers' thread knows of the garbage.
        self._has_collected = False  # since that thread last looked
        self._next_deadline = math.inf

    def send(self, pending: Pending, *, detach: bool = False) -> None:
        """With `detach`, the caller may change the request's tensors as soon as this returns."""
        self.check_open()
        if self._garbage:
            self.flush_releases()
        try:
            if pending.payload is not None:
                self.check_size(pending.size, self._queued_bytes)
                self._stage(pending, detach)
            with self.lock:
                self.check_open()
                try:
                    self._number(pending)
                    self._queued_bytes += pending.size
                    if pending.deadline < self._next_deadline:
                        self._next_deadline = pending.deadline
                        self._wake_ups.put(True)
                    self._transmit(pending)
                except BaseException:
                    self._resynchronise(pending)
                    raise
        except BaseException:  # Most likely Ctrl-C, after which nobody holds the request.
            if pending.id:
                self.cancel(pending, Cancelled("the call was interrupted"))
            else:
                self._unstage(pending)
            raise

    def send_and_read(self, pending: Pending) -> Repeated | None:
        """Like `send`, for a caller that will wait, and may read the reply on its own thread.

        A reply that is returned has not been given to the waiter.
        """
        self.send(pending)
        return None

    def read_value(
        self, pending: Pending, unread: queue.SimpleQueue[Any]
    ) -> Reply | Repeated | None:
        """A stream's next value, if this thread can read it. It has not been given to the waiter.

        Otherwise wait for `unread`, which the waiter fills. A None there means to try this again.
        """
        return None

    def cancel(self, pending: Pending, reason: Error) -> None:
        """Fail the waiter now, and stop the request wherever it has got to."""
        if self._closed:
            return
        with self.lock:
            if self._pending.get(pending.id) is not pending or pending.stopped is not None:
                return
            pending.stopped, pending.deadline = reason, math.inf
            self._transmit_cancel(pending)
        if (waiter := pending.waiter) is not None:
            # A copy, since the one that is raised gets a traceback that holds `pending`.
            waiter.fail(copy.copy(reason))

    def grant(self, pending: Pending, total: int) -> None:
        """Let a stream send `total` values in all."""
        if not self._closed:
            with self.lock:
                pending.credit = total
                if pending.id in self._pending:
                    self._transmit_credit(pending)

    def release_soon(self, garbage: Handle | int) -> None:
        """Let go of a handle or a machine. A finaliser may call this."""
        self._garbage.append(garbage)
        self._has_collected = True
        if not self._will_release:
            self._will_release = True
            self._wake_ups.put(True)

    def cancel_soon(self, pending: Pending) -> None:
        """Make a request time out now. A finaliser may call this."""
        pending.deadline = self._next_deadline = 0.0
        self._wake_ups.put(True)

    def flush_releases(self) -> None:
        frame, released = ClientFrame(), []
        release = frame.requests.add().release
        with suppress(IndexError):
            while True:
                if isinstance(garbage := self._garbage.popleft(), int):
                    self.loads.pop(garbage, None)
                    release.machines.append(garbage)
                else:
                    release.handles.append(garbage)
                released.append(garbage)
        if released and not self._closed and self._has_session():
            pending = Pending(frame, None, _ReleaseRetry(self, released))
            pending.is_release = True
            with suppress(Unavailable):
                self.send(pending)

    def check_open(self) -> None:
        if self._closed:
            raise Unavailable(self._closed)

    def mark_thread(self) -> None:
        """Call this on a thread that settles futures."""
        self._thread_state.runs_callbacks = True

    def check_may_wait(self) -> None:
        if self._thread_state.runs_callbacks:
            raise InvalidArgument("a future's callback cannot wait for its session; use submit")

    def prepare_to_wait(self) -> None:
        """Call this before waiting for a reply that another thread is to read."""
        self.check_may_wait()

    def check_size(self, size: int, queued: int = 0) -> None:
        """Refuse before the transfer what the server would refuse."""
        if (limit := self.description.limits.max_session_memory) and queued + size > limit:
            behind = f", after {queued:,} that are queued," if queued else ""
            raise ResourceExhausted(
                f"{size:,} bytes{behind} pass the session's limit of {limit:,} "
                "(--max-session-memory)"
            )

    def close_soon(self) -> None:
        """A finaliser may call this."""
        self._wake_ups.put(False)

    def close(self) -> None:
        if self not in _open_connections:
            return
        # A signal handler may have interrupted the very thread that holds the lock.
        if not self.lock.acquire(timeout=_LOCK_WAIT):
            return self.close_soon()
        self.lock.release()
        with self._closing:
            with self.lock:
                was_closed, self._closed = self._closed, "the session is closed"
            if not was_closed:
                self._wake_ups.put(False)
                # Each of these happens even if Ctrl-C cuts the wait for the server short.
                with ExitStack() as finish:
                    finish.callback(_open_connections.discard, self)
                    finish.enter_context(self.on_close)
                    finish.callback(self.loads.clear)
                    closed = Unavailable("the session was closed")
                    finish.callback(self.fail_pending, closed, lambda pending: True)
                    self._shut_down()

    @abstractmethod
    def upload(self, executable: Executable, progress: Progress | None = None) -> bool:
        """Make the executable's blobs available, and say whether any were missing."""

    @abstractmethod
    def manage_models(self, method: str, request: Any) -> Any:
        """Call one of the service's unary methods for published models."""

    @abstractmethod
    def _stage(self, pending: Pending, detach: bool) -> None:
        """Make whatever copy of the payload is needed. The lock is not held."""

    @abstractmethod
    def _transmit(self, pending: Pending) -> None:
        """The lock is held here, and in the next two."""

    @abstractmethod
    def _transmit_cancel(self, pending: Pending) -> None: ...

    @abstractmethod
    def _transmit_credit(self, pending: Pending) -> None: ...

    @abstractmethod
    def _shut_down(self) -> None: ...

    def _probe_server(self) -> float:
        """Check that the server lives, without waiting. Says in how many seconds to do it again."""
        return math.inf

    def _has_session(self) -> bool:
        return True

    def _resynchronise(self, pending: Pending) -> None:  # noqa: B027
        """The request may or may not have been sent. The lock is held."""

    def _unstage(self, pending: Pending) -> None:
        pending.payload = None

    def _number(self, pending: Pending) -> None:
        """The lock is held."""
        self._last_id = pending.id = self._last_id + 1
        self._pending[pending.id] = pending

    def _forget(self, pending: Pending) -> None:
        """The lock is held."""
        del self._pending[pending.id]
        self._queued_bytes -= pending.size
        self._unstage(pending)

    def _start(self) -> None:
        _open_connections.add(self)
        threading.Thread(target=self._keep_house, name="farcall timers", daemon=True).start()

    def deliver(self, reply: Reply | Repeated, payload: memoryview | None) -> None:
        with self.lock:
            pending = self._pending.get(reply.id)
            if pending is None:
                return
            waiter = pending.waiter
            if not reply.more:
                self._forget(pending)
                pending.waiter = None
        if reply.more and reply.printed:
            return print_here(reply.printed)
        if waiter is None:
            return
        if pending.stopped is not None and type(reply) is Reply and reply.HasField("failure"):
            waiter.fail(copy.copy(pending.stopped))  # The reply may have overtaken `cancel`.
        else:  # Even after a cancel: the handles in the reply are then released by being collected.
            waiter.take(reply, payload)

    def fail_pending(self, error: Error, which: Callable[[Pending], bool]) -> None:
        with self.lock:
            failed = [pending for pending in self._pending.values() if which(pending)]
            for pending in failed:
                self._forget(pending)
        for pending in failed:
            waiter, pending.waiter = pending.waiter, None
            if waiter is not None:
                waiter.fail(copy.copy(error))

    def _keep_house(self) -> None:
        self.mark_thread()
        release_at, probe_at = math.inf, 0.0
        while True:
            now = time.monotonic()
            if probe_at <= now:
                probe_at = now + self._probe_server()
            if self._next_deadline <= now:
                self._expire(now)
            if release_at <= now:
                # While garbage keeps coming it looks again by itself, and no caller has to wake it.
                self._will_release, release_at = self._has_collected, math.inf
                self._has_collected = False
                if self._garbage:
                    self.flush_releases()
            if self._will_release:
                release_at = min(release_at, now + _RELEASE_DELAY)
            sleep = max(min(self._next_deadline, release_at, probe_at) - now, _SHORTEST_SLEEP)
            with suppress(queue.Empty):
                if not self._wake_ups.get(timeout=min(sleep, threading.TIMEOUT_MAX)):
                    return self.close()

    def _expire(self, now: float) -> None:
        with self.lock:
            self._next_deadline = math.inf
            timed = [pending for pending in self._pending.values() if pending.deadline < math.inf]
            later = (pending.deadline for pending in timed if pending.deadline > now)
            self._next_deadline = min([self._next_deadline, *later])
        for pending in timed:
            if pending.deadline <= now:
                seconds = pending.frame.requests[0].timeout
                self.cancel(pending, Timeout(f"the call did not finish within {seconds:g} s"))


@atexit.register
def _close_all() -> None:
    for connection in list(_open_connections):
        connection.close()


def _disown_all() -> None:
    """A forked child has the parent's sockets, but none of the threads that serve them."""
    for connection in _open_connections:
        connection._closed = "a session cannot be used in a process forked from its own"
    _open_connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
