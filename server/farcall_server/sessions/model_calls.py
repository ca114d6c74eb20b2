"""A session's calls of published models, which bypass its own worker."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial

from farcall_protos.v1.session_pb2 import Credit, Reply, Request, ServerFrame
from farcall_protos.v1.values_pb2 import Extent
from farcall_server.bounds import AT_ONCE
from farcall_server.bulk import Bulk, as_field
from farcall_server.models.calls import ModelCall
from farcall_server.models.catalog import Catalog
from farcall_server.models.repeats import RepeatedCall, Result
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Backlog, Job, Receive, RepeatedJob
from farcall_server.workers.calls import Pieces, copy_bytes, join_bytes
from farcall_server.workers.space import FrontSpace
from farcall_server.workers.supervisor import Supervisor
from farcall_session.failures import refusal
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_session.layouts import Layout
from farcall_session.outbox import Outbox
from farcall_vm.errors import Cancelled, Error, ResourceExhausted, Timeout


class ModelCalls:
    """A session's queue of model calls, which takes requests as a `Supervisor` does.

    It copies payloads to and from the model's memory. A model's worker never waits for a
    client: past its session's limits, its calls fail.
    """

    def __init__(
        self, state: ServerState, models: Catalog, own: Supervisor, outbox: Outbox[Extent]
    ) -> None:
        self.backlog = Backlog(state, own.staging)
        self.jobs = self.backlog.jobs
        self._models = models
        self._own = own
        self._outbox = outbox
        self._max_memory = state.settings.max_session_memory
        self._space = FrontSpace(own.replies, own.warm_size)
        self._running: dict[int, ModelCall] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.unbegun = 0  # calls that a repeat would overtake
        self.was_too_busy = False
        self._closed = False

    def admit(
        self,
        request: Request,
        message_size: int,
        receive: Receive,
        *,
        stage: bool = False,
        bulk: Bulk = None,
    ) -> Job:
        self._check_outbox()
        return self.backlog.add(Job(request, message_size, receive, bulk), stage=stage)

    def dispatch(self, job: Job) -> None:
        request, payload = job.request, []
        if job.payload_size:
            payload = [self._own.requests.view(request.payload.offset, job.payload_size)]
        try:
            call = ModelCall(self._models, request, self._own.recorder, self)
        except Error as error:
            return self._refuse(job, error)
        call.bulk, call.take_at_once = job.bulk, self._relay_at_once
        if job.stopped is not None:
            call.cancel(job.stopped[0])
        self._running[request.id] = call
        self._spawn(call, payload)

    def repeat(self, job: RepeatedJob, layout: Layout, values: Sequence[bytes]) -> None:
        """Admit and dispatch a call in a known layout. If this raises, nothing has been done."""
        self._check_outbox()
        self.backlog.add(job)
        try:
            recorder = self._own.recorder
            call = RepeatedCall(self._models, layout, recorder, self, job.id, layout.timeout)
        except Error as error:
            return self._refuse(job, error)
        self._running[job.id] = call
        call.begin(layout, values, partial(self._take_result, job.id))

    def fail(self, job: Job, reason: Error) -> None:
        self._deliver(refusal(job.id, reason))

    def cancel(self, request_id: int, reason: Error) -> None:
        if request_id in self._running:
            self._running[request_id].cancel(reason)
        elif job := self.jobs.get(request_id):
            job.stopped = job.stopped or (reason, 0)

    def grant(self, credits: Iterable[Credit]) -> None:
        for credit in credits:
            if credit.id in self._running:
                self._running[credit.id].grant(credit.total)

    def release(self, offset: int) -> None:
        self._space.free(offset)

    def close(self) -> None:
        self._closed = True
        self._space.close()
        _cancel_all(list(self._running.values()), Cancelled("the session has ended"))
        for request_id in list(self.jobs):
            self.backlog.remove(request_id)

    def _refuse(self, job: Job, reason: Error) -> None:
        self.was_too_busy |= isinstance(reason, Timeout)
        self.fail(job, reason)

    def _take_result(self, request_id: int, result: Result | None) -> None:
        if result is None:
            return self._spawn(self._running[request_id], ())
        del self._running[request_id]
        if not self._closed:
            frame, layout, _ = result
            self.backlog.remove(request_id).receive(layout.reply, layout.with_id(frame, request_id))

    def _spawn(self, call: ModelCall, payload: Pieces) -> None:
        self.unbegun += 1
        self._tasks.add(task := asyncio.create_task(self._run(call, payload)))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, call: ModelCall, payload: Pieces) -> None:
        self.unbegun -= 1
        try:
            await call.run(payload, self._relay)
        except Exception as error:
            if not self._closed:
                self._deliver(refusal(call.callers_id, error))
        finally:
            del self._running[call.callers_id]

    def _relay_at_once(self, request_id: int, reply: Reply, frame: bytes) -> bool:
        if has_room := not self._closed and self._outbox.size <= MAX_FRAME_SIZE:
            self.jobs[request_id].receive(reply, frame) if frame else self._deliver(reply)
        return has_room

    async def _relay(self, reply: Reply, payload: memoryview | None, bulk: Bulk) -> None:
        self._check_outbox()
        if payload is not None:
            chunks = self._running[reply.id].read_once(reply.payload.offset, payload)
            reply.payload.offset = await self._copy_in(chunks, len(payload))
        if bulk is None:
            return self._deliver(reply)
        pieces = as_field(ServerFrame.REPLIES_FIELD_NUMBER, reply.SerializeToString(), bulk)
        frame = await join_bytes(pieces)
        self._check_open()
        self._deliver(reply, frame)

    def _deliver(self, reply: Reply, frame: bytes = b"") -> None:
        job = self.jobs[reply.id] if reply.more else self.backlog.remove(reply.id)
        job.receive(reply, frame or ServerFrame(replies=[reply]).SerializeToString())

    async def _copy_in(self, payload: Pieces, size: int) -> int:
        if self._space.used + size > self._max_memory:
            raise ResourceExhausted(
                f"a result of {size:,} bytes, after {self._space.used:,} that are unread, "
                f"passes the session's limit of {self._max_memory:,} (--max-session-memory)"
            )
        offset = self._space.allocate(size)
        try:
            await copy_bytes(self._own.replies.view(offset, size), payload)
        except Error:  # There are no addresses to map it at.
            self._space.free(offset)
            raise
        self._check_open()
        return offset

    def _check_outbox(self) -> None:
        self._check_open()
        if self._outbox.size > MAX_FRAME_SIZE:
            raise ResourceExhausted(f"{self._outbox.size:,} bytes of replies are unread")

    def _check_open(self) -> None:
        if self._closed:
            raise Cancelled("the session has ended")


def _cancel_all(calls: list[ModelCall], reason: Error) -> None:
    """Some in each turn of the event loop. The newest go first, or workers would start them."""
    for _ in range(min(len(calls), AT_ONCE)):
        calls.pop().cancel(reason)
    if calls:
        asyncio.get_running_loop().call_soon(_cancel_all, calls, reason)
