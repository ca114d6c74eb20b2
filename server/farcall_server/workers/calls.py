"""A request that a coroutine hands to a worker, and awaits. The frontends are codecs over this."""

import asyncio
import io
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from copy import copy
from typing import TypeAlias, TypeVar

from farcall_protos.v1.session_pb2 import Credit, Reply, Request
from farcall_server.bulk import LARGEST_PARSED, Bulk, split_reply
from farcall_server.workers.space import LARGE_PAYLOAD
from farcall_server.workers.supervisor import Supervisor
from farcall_session.failures import error_from
from farcall_session.frames import CHUNK_SIZE, MAX_FRAME_SIZE
from farcall_vm.errors import Cancelled, Error, ResourceExhausted

T = TypeVar("T")

# Growing a smaller message by chunks would leave its outgrown copies in the heap.
_JOINED_AT_ONCE = 16 << 20

# Given each reply that is no failure, under the caller's id. The payload is valid until it returns.
Take: TypeAlias = Callable[[Reply, memoryview | None, Bulk], Awaitable[None]]
# A payload's bytes, whose number is the request's `payload.size`.
Pieces: TypeAlias = Iterable[bytes | memoryview]


class WorkerCall:
    """One request to a worker, with its replies, cancel and credits. It takes the request over."""

    bulk: Bulk = None  # of the request; set it before the call is run, whose last reply releases it
    stays_warm = True  # whether large payloads, either way, leave their pages for the next
    # Given a small value as it comes, if no reply is before it, instead of `take`. It may decline.
    # It gets the caller's id, and the reply, or else the value's frame and a reply of its layout.
    take_at_once: Callable[[int, Reply, bytes], bool] | None = None

    _id = 0  # as the worker knows it
    _stopped: Error | None = None
    _arrival: asyncio.Future[None] | None = None
    _in_worker = False
    _abandoned = False

    def __init__(self, supervisor: Supervisor, request: Request, callers_id: int = 0) -> None:
        self.callers_id = callers_id or request.id or 1
        self._supervisor = supervisor
        self._request = request
        self._replies: deque[tuple[Reply, memoryview | None, Bulk]] = deque()

    async def run(self, payload: Pieces, take: Take) -> Reply:
        """Gives the last reply. A failure is raised, and any exception stops the call."""
        replies = self._replies
        try:
            await self._start(payload)
            while True:
                while not replies:
                    self._arrival = asyncio.get_running_loop().create_future()
                    await self._arrival
                if (freeing := self._supervisor.staging.freeing) and self._is_large:
                    await asyncio.wait(freeing)
                reply, contents, bulk = replies.popleft()
                if reply.HasField("failure"):
                    raise error_from(reply.failure.kind, reply.failure.message)
                reply.id, offset = self.callers_id, reply.payload.offset
                try:
                    await take(reply, contents, bulk)
                    if not self.stays_warm and contents and len(contents) >= LARGE_PAYLOAD:
                        for _ in self.read_once(offset, contents):
                            await asyncio.sleep(0)
                finally:
                    if contents is not None:
                        self._supervisor.release(offset)
                if not reply.more:
                    return reply
        finally:
            self._abandon()

    def cancel(self, reason: Error) -> None:
        self._stopped = self._stopped or reason
        if self._in_worker:
            self._supervisor.cancel(self._id, reason)

    def grant(self, total: int) -> None:
        call = self._request.call
        if call.HasField("stream") and total > call.stream.credit:
            call.stream.credit = total  # for a worker that is yet to be given the request
            if self._in_worker:
                self._supervisor.grant([Credit(id=self._id, total=total)])

    def read_once(self, offset: int, contents: memoryview) -> Iterator[memoryview]:
        """A reply's payload in chunks, each of which is lost once the next is asked for."""
        supervisor = self._supervisor
        warm_end = supervisor.warm_size if self.stays_warm else 0
        for start in range(offset, offset + len(contents), CHUNK_SIZE):
            yield (chunk := contents[start - offset : start - offset + CHUNK_SIZE])
            if start >= warm_end and not supervisor.closed:
                supervisor.replies.discard(start, start + len(chunk))

    @property
    def _is_large(self) -> bool:
        return self._request.payload.size >= LARGE_PAYLOAD

    async def _start(self, payload: Pieces) -> None:
        """The id is taken after the copy, since a worker must get its ids in order."""
        supervisor, request, offset = self._supervisor, self._request, None
        try:
            if (size := request.payload.size) and self._stopped is None:
                supervisor.live_worker()
                offset = request.payload.offset = supervisor.staging.allocate(size)
                await copy_bytes(supervisor.requests.view(offset, size), payload)
            if self._stopped is not None:
                raise copy(self._stopped)  # Its traceback would hold this call in a cycle.
            self._id = request.id = next(supervisor.ids)
            job = supervisor.admit(request, request.ByteSize(), self._receive, bulk=self.bulk)
            job.staged_at, job.stays_warm, offset = offset, self.stays_warm, None
        finally:
            if offset is not None:
                supervisor.staging.free(offset)
        self._in_worker = True
        supervisor.dispatch(job)

    def _abandon(self) -> None:
        self._abandoned = True
        while self._replies:
            self._release(self._replies.pop()[0])
        if self._in_worker:
            self.cancel(Cancelled("the call was cancelled"))

    def _receive(self, reply: Reply, frame: bytes) -> None:
        self._in_worker = reply.more
        if self._abandoned:
            return self._release(reply)
        if reply.more and not reply.HasField("payload") and len(frame) <= LARGEST_PARSED:
            reply.id = self.callers_id
            if self._offer(reply, b""):
                return
        contents = None
        if self.bulk is not None and not reply.more:
            self.bulk.release()  # For all who hold it, or it would lie beside the result.
            self.stays_warm = False
        if reply.HasField("payload"):
            contents = self._supervisor.replies.view(reply.payload.offset, reply.payload.size)
        bulk = split_reply(frame)[1] if len(frame) > LARGEST_PARSED else None
        self._replies.append((reply, contents, bulk))
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _offer(self, reply: Reply, frame: bytes) -> bool:
        if self.take_at_once is None or self._arrival is None or self._arrival.done():
            return False
        return self.take_at_once(self.callers_id, reply, frame)

    def _release(self, reply: Reply) -> None:
        if reply.HasField("payload"):
            self._supervisor.release(reply.payload.offset)


def used_up(items: deque[T]) -> Iterator[T]:
    """Lets go of each once it has been dealt with."""
    while items:
        yield items.popleft()


async def copy_bytes(destination: memoryview, source: Pieces) -> None:
    """A chunk at a time, so that other clients are served meanwhile."""
    position = 0
    for piece in source:
        for start in range(0, len(piece), CHUNK_SIZE):
            if position:
                await asyncio.sleep(0)
            chunk = piece[start : start + CHUNK_SIZE]
            destination[position : position + len(chunk)] = chunk
            position += len(chunk)


def check_message_size(size: int) -> None:
    if size > MAX_FRAME_SIZE:
        raise ResourceExhausted(
            f"a result of {size:,} bytes passes the limit of {MAX_FRAME_SIZE:,} "
            "for one message; use a session"
        )


async def join_bytes(pieces: list[bytes | memoryview]) -> bytes:
    """A message of these pieces. A large one is made a chunk at a time, as in `copy_bytes`."""
    if (size := sum(map(len, pieces))) <= _JOINED_AT_ONCE:
        return b"".join(pieces)
    check_message_size(size - CHUNK_SIZE)  # It allows for the head.
    joined = io.BytesIO()  # Its `getvalue` makes no copy.
    for piece in pieces:
        for start in range(0, len(piece), CHUNK_SIZE):
            joined.write(piece[start : start + CHUNK_SIZE])
            await asyncio.sleep(0)
    return joined.getvalue()
