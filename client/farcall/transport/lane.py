"""One way to a server, over one link after another, and who reads its replies."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from farcall.transport.link import Link
from farcall.transport.pending import Pending, Repeated
from farcall.transport.socket_link import FOREVER
from farcall_protos.v1.session_pb2 import ClientFrame, Reply
from farcall_session.frames import ACKNOWLEDGE_SIZE, REPLY_OVERHEAD
from farcall_vm.errors import Error, Unavailable

# After this long a caller leaves its reply to the lane's thread, and waits where it can be stopped.
OWN_READ_WAIT = 0.05
_QUIET_TIME = 0.1
_SHORTEST_LOAN = 1.0


class Lane:
    """The requests and replies that go one way: to the front, or straight to the worker.

    A caller that waits for the lane's only request reads the reply itself. All else is read by the
    lane's thread. If `watchful`, that also reads a quiet lane, to hear when the link ends.
    The lane is lent in the same way to whoever reads its only stream, for as long as they keep up.
    `lock` is the connection's, and is held for every method but those that read.
    """

    def __init__(
        self,
        lock: threading.Lock,
        deliver: Callable[[Reply | Repeated, memoryview | None], None],
        *,
        watchful: bool,
    ) -> None:
        self.link: Link | None = None
        self.waiting = 0  # requests without their last reply
        self.received = 0  # replies
        self.reader: Pending | Lane | None = None  # a caller, or the lane for its thread
        self.wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.lent_to: queue.SimpleQueue[Any] | None = None  # that stream's unread items
        self._lock = lock
        self._deliver = deliver
        self._watchful = watchful
        self.unacknowledged = 0  # bytes
        self._last_release = 0  # its id

    def transmit(self, pending: Pending) -> None:
        self.lent_to = None
        if (link := self.link) is not None:
            pending.sent = True
            self.unacknowledged = 0
            if pending.is_release:
                self._last_release = pending.id
            if self.reader is None and self.waiting == 1 and _may_read_own(pending, link):
                self.reader = pending
            link.write_request(pending, self.received)
        if self.reader is None or link is None:
            self.wake_ups.put(None)

    def reserve(self, pending: Pending) -> None:
        """Make a caller the reader already, so that a release sent ahead of it wakes no thread."""
        is_free = self.reader is None and not self.waiting
        if is_free and self.link is not None and _may_read_own(pending, self.link):
            self.reader = pending

    def close_link(self) -> None:
        """The lock need not be held."""
        if (link := self.link) is not None:
            link.close()
            self.wake_ups.put(None)

    def read_own(self, pending: Pending) -> None:
        """Deliver the caller's reply, if it comes soon, and after no other than a release's."""
        link = self.link
        assert link is not None
        arrived = link.arrived
        try:
            while self.reader is pending:
                if not arrived:
                    if link.ended or pending.stopped or not link.read_eagerly(OWN_READ_WAIT):
                        return
                    continue
                if arrived[0][0].id not in (pending.id, self._last_release):
                    return
                reply, payload, size = arrived.popleft()
                # Counted last: if Ctrl-C comes between the two, the server sends it again.
                self._deliver(reply, payload)
                if self.reader is not pending:  # The next link has brought the reply again.
                    if payload is not None and payload.readonly:  # and its memory is reused
                        raise Unavailable("the result was lost to a call from a signal handler")
                    return
                self._count(size)
                if reply.id == pending.id:
                    return
        except BaseException:
            link.abort()
            raise

    def lend(self, pending: Pending, unread: queue.SimpleQueue[Any]) -> None:
        """Make a stream's caller the reader now, or have None put in `unread` when it can be."""
        link, thread = self.link, threading.get_ident()
        pending.streamed_to = thread if pending.streamed_to in (0, thread) else -1
        if not (
            link is not None
            and link.callers_read
            and self.waiting == 1
            # Only the lane's thread hands the lane over, and to one thread.
            and self.reader in (None, self)
            and pending.streamed_to == thread
            # Values that a caller leaves unread must still be taken in before the deadline.
            and pending.deadline - time.monotonic() > _SHORTEST_LOAN
        ):
            return self.end_loan()
        self.lent_to = unread
        if self.reader is None and unread.empty():
            pending.caller, self.reader = thread, pending

    def end_loan(self) -> None:
        """The lock need not be held."""
        if self.lent_to is not None:
            self.lent_to = None
            self.wake_ups.put(None)

    def read_value(self, pending: Pending) -> Reply | Repeated | None:
        """The stream's next reply, if it is a small value and comes soon. It is not delivered."""
        link = self.link
        assert link is not None
        try:
            if not (link.arrived or link.ended):
                link.read(OWN_READ_WAIT)
            reply, payload, size = link.arrived[0] if link.arrived else (None, None, 0)
            if reply is not None and reply.id == pending.id and reply.more:
                is_small_value = payload is None and not reply.printed
                # A signal handler may have taken the lane, and the next link then brings it again.
                if is_small_value and self.reader is pending:
                    del link.arrived[0]
                    self.received += 1
                    self._add_unacknowledged(size)
                    return reply
        except BaseException:
            link.abort()
            raise
        self.lent_to = None
        return None

    def stop_reading(self, pending: Pending) -> None:
        """Every caller that has been made the reader ends with this. The lock need not be held."""
        if self.reader is pending:
            # A loan may begin as soon as there is no reader, and the thread has to watch over it.
            link, was_lent, self.reader = self.link, self.lent_to is not None, None
            if link is None or self._is_needed(link) or (self.waiting and not was_lent):
                self.wake_ups.put(None)

    def serve(self) -> Error | None:
        """The work of the lane's thread, until the link ends. Gives the server's verdict."""
        link, received = self.link, -1
        assert link is not None
        try:
            while not link.ended or link.arrived or self.reader is not self:
                watches = self._watchful or self.waiting > 0
                is_quiet, received = watches and received == self.received, self.received
                with self._lock:
                    if self.reader is None and (self._is_needed(link) or is_quiet):
                        self.reader, self.lent_to = self, None
                if self.reader is self:
                    self._read_while_needed(link)
                else:
                    with suppress(queue.Empty):
                        self.wake_ups.get(timeout=_QUIET_TIME if watches else None)
        except Exception as error:
            link.verdict = Unavailable(f"the session broke: {type(error).__name__}: {error}")
        link.close()
        with self._lock:
            self.link = self.reader = self.lent_to = None
        return link.verdict

    def _is_needed(self, link: Link) -> bool:
        """Whether the lane's thread has to read, if no caller does."""
        is_awaited = self.lent_to is None and bool(self.waiting or link.arrived)
        return is_awaited or link.closed or link.ended

    def _read_while_needed(self, link: Link) -> None:
        arrived = link.arrived
        while arrived or not link.ended:
            if not arrived:
                link.read(FOREVER)
                continue
            self._take(*arrived.popleft())
            if link.callers_read and not arrived and (self.lent_to or not self.waiting):
                with self._lock:
                    if not self._is_needed(link):
                        self.reader = None
                        if self.lent_to is not None:
                            self.lent_to.put(None)
                        return

    def _take(self, reply: Reply | Repeated, payload: memoryview | None, size: int) -> None:
        if payload is not None and payload.readonly:  # The server's memory, until it is counted.
            self._deliver(reply, payload)
            self._count(size)
        else:  # Counted first, so that the caller's next request acknowledges it.
            self._count(size)
            self._deliver(reply, payload)

    def _count(self, size: int) -> None:
        self.received += 1
        self._add_unacknowledged(size)

    def _add_unacknowledged(self, size: int) -> None:
        self.unacknowledged += size + REPLY_OVERHEAD
        if self.unacknowledged >= ACKNOWLEDGE_SIZE:
            with self._lock:
                self.unacknowledged = 0
                if self.link is not None:
                    self.link.write(ClientFrame(acknowledged=self.received))


def _may_read_own(pending: Pending, link: Link) -> bool:
    """A caller that is reading cannot be told that its time is up."""
    is_there = link.callers_read and pending.caller == threading.get_ident()
    return is_there and pending.deadline - time.monotonic() > 2 * OWN_READ_WAIT
