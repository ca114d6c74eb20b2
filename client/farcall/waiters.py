"""The ways to wait for a reply: blocking, with a future, or value by value."""

import concurrent.futures
import copy
import operator
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeAlias

from farcall.transport.connection import Connection
from farcall.transport.pending import Pending, Repeated
from farcall_protos.v1.session_pb2 import Reply
from farcall_session.failures import error_from
from farcall_vm.errors import Cancelled, Error, ResourceExhausted, Timeout

# Turns a successful `Reply`, or a repeated call's `Repeated`, into what the caller gets.
Decode: TypeAlias = Callable[[Any, memoryview | None], Any]

# How many streamed values the server may send ahead of the reader.
STREAM_WINDOW = 64


class _Outcome:
    """A waiter that decodes each reply on the thread that got it, while its payload is valid."""

    __slots__ = ()
    _decode: Decode

    def take(self, reply: Reply | Repeated, payload: memoryview | None) -> None:
        if isinstance(reply, Reply) and reply.HasField("failure"):
            return self.fail(error_from(reply.failure.kind, reply.failure.message))
        try:
            value = self._decode(reply, payload)
        except Error as error:
            self.fail(error.with_traceback(None))
        except MemoryError:
            self.fail(ResourceExhausted("the result does not fit in the client's memory"))
        else:
            self._succeed(value, reply.more)

    def fail(self, error: Error) -> None:
        raise NotImplementedError

    def _succeed(self, value: Any, more: bool) -> None:
        raise NotImplementedError


class Blocking(_Outcome):
    """A bare lock is the cheapest way to wake a thread, and Ctrl-C can interrupt it."""

    __slots__ = ("_decode", "_done", "_outcomes")

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._outcomes: list[tuple[Any, Error | None]] = []
        self._done = threading.Lock()
        self._done.acquire()

    def fail(self, error: Error) -> None:
        self._finish((None, error))

    def _succeed(self, value: Any, more: bool) -> None:
        self._finish((value, None))

    def _finish(self, outcome: tuple[Any, Error | None]) -> None:
        self._outcomes.append(outcome)
        if self._outcomes[0] is outcome:
            self._done.release()
        else:
            self._outcomes.pop()

    def run(self, connection: Connection, pending: Pending) -> Any:
        connection.check_may_wait()
        try:
            if (reply := connection.send_and_read(pending)) is not None:
                return self._decode(reply, None)
            self._done.acquire()
        except BaseException:
            connection.cancel(pending, Cancelled("the call was interrupted"))
            raise
        value, error = self._outcomes[0]
        # The traceback holds this object, which must not hold the error in turn.
        self._outcomes[0] = None, None
        if error is None:
            return value
        try:
            raise error
        finally:
            del error


class _FutureCancelled(Cancelled, concurrent.futures.CancelledError):
    pass


class _WaitTimedOut(Timeout, TimeoutError):
    pass


class _Condition(threading.Condition):
    """A condition entered and left without Python code, where Ctrl-C would leave it locked."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class Future(_Outcome, concurrent.futures.Future[Any]):
    """A call in progress. `cancel` stops it even while it runs."""

    def __init__(
        self, connection: Connection, pending: Pending, decode: Decode, *, detach: bool = True
    ) -> None:
        super().__init__()
        self._condition.__class__ = _Condition
        self._connection = connection
        self._pending = pending
        self._decode = decode
        pending.waiter = self
        connection.send(pending, detach=detach)

    def cancel(self) -> bool:
        if self.done():
            return self.cancelled()
        if not super().cancel():
            return False
        self._connection.cancel(self._pending, Cancelled("the call was cancelled"))
        with suppress(RuntimeError):  # Another thread has cancelled it too.
            self.set_running_or_notify_cancel()
        return True

    def result(self, timeout: float | None = None) -> Any:
        """`timeout` bounds the wait, and leaves the call running. Ctrl-C cancels it."""
        if not self.done():
            self._connection.check_open()
            self._connection.prepare_to_wait()
        try:
            return super().result(timeout and float(timeout))
        except concurrent.futures.CancelledError:
            raise _FutureCancelled("the call was cancelled") from None
        except TimeoutError:
            raise _WaitTimedOut(f"the call is still running after {timeout:g} s") from None
        except KeyboardInterrupt:
            self.cancel()
            raise

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._connection.prepare_to_wait()
        return super().exception(timeout and float(timeout))

    def fail(self, error: Error) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self.set_exception(error)

    def _succeed(self, value: Any, more: bool) -> None:
        try:  # noqa: SIM105, since this is on the path of every pipelined call
            self.set_result(value)
        except concurrent.futures.InvalidStateError:
            pass


# A value or an error, and whether more follow.
StreamItem: TypeAlias = tuple[Any, Error | None, bool]


class _Feed(_Outcome):
    """A stream's waiter, apart from it so that dropping the stream can stop the call."""

    def __init__(self, decode: Decode, put: Callable[[StreamItem], object]) -> None:
        self._decode = decode
        self._put = put

    def fail(self, error: Error) -> None:
        self._put((None, error, False))

    def _succeed(self, value: Any, more: bool) -> None:
        self._put((value, None, more))


class StreamState:
    """The credits and the end of a streamed call, whichever way its values are awaited."""

    def __init__(
        self,
        connection: Connection,
        pending: Pending,
        decode: Decode,
        put: Callable[[StreamItem], object],
    ) -> None:
        self._connection = connection
        self._pending = pending
        self._taken = 0
        self._end: tuple[Any, Error | None] | None = None
        pending.frame.requests[0].call.stream.credit = STREAM_WINDOW
        pending.waiter = _Feed(decode, put)
        connection.send(pending, detach=True)

    def close(self) -> None:
        """Stop the call, unless it has ended."""
        if self._end is None:
            self._end = None, Cancelled("the stream was closed before its end")
            self._connection.cancel(self._pending, Cancelled("the stream was closed"))

    def __del__(self) -> None:
        if self._end is None:
            self._connection.cancel_soon(self._pending)

    def _abandon(self) -> None:
        """Like `close`, for a generator's clean-up, which a collection may run anywhere."""
        if self._end is None:
            self._end = None, Cancelled("the stream was left before its end")
            self._connection.cancel_soon(self._pending)

    def _accept(self, item: StreamItem) -> bool:
        """Say whether the item is a yielded value. A failure is raised."""
        value, error, more = item
        if not more:
            self._end = self._end or (value, error)
            self._returned()
            return False
        self._taken += 1
        if self._taken % (STREAM_WINDOW // 2) == 0:
            self._connection.grant(self._pending, self._taken + STREAM_WINDOW)
        return True

    def _returned(self) -> Any:
        assert self._end is not None
        value, error = self._end
        if error is not None:
            raise copy.copy(error)
        return value


class Stream(StreamState):
    """The values that a function yields. Leaving a loop over it early stops the call."""

    def __init__(self, connection: Connection, pending: Pending, decode: Decode) -> None:
        self._items: queue.SimpleQueue[StreamItem | None] = queue.SimpleQueue()
        self._decode = decode
        super().__init__(connection, pending, decode, self._items.put)

    def __iter__(self) -> Iterator[Any]:
        try:
            while (item := self._next_item()) is not None:
                yield item[0]
        finally:
            self._abandon()

    def __next__(self) -> Any:
        if (item := self._next_item()) is None:
            raise StopIteration
        return item[0]

    def result(self) -> Any:
        """What the function returns. Values that are yet to be read are dropped."""
        while self._next_item() is not None:
            pass
        return self._returned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_item(self) -> StreamItem | None:
        if self._end is not None:
            return None
        item = None
        while item is None:
            if self._items.empty():
                self._connection.check_open()
                self._connection.prepare_to_wait()
            try:
                item = self._read() or self._items.get()
            except BaseException:
                self.close()
                raise
        if not item[2]:
            self._items.put(item)  # Every reader must see the end.
        return item if self._accept(item) else None

    def _read(self) -> StreamItem | None:
        """The next value, if this thread can read it, which spares waking another."""
        reply = self._items.empty() and self._connection.read_value(self._pending, self._items)
        try:
            return (self._decode(reply, None), None, True) if reply else None
        except Error as error:
            return None, error.with_traceback(None), False
