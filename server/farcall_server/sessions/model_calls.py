"""A session's calls of published models, which bypass its own worker."""

import asyncio
from collections.abc import Iterable

from farcall_protos.v1.session_pb2 import Credit, Reply, Request, ServerFrame
from farcall_server.models.calls import ModelCall, copy_bytes
from farcall_server.models.catalog import Catalog
from farcall_server.sessions.outbox import Outbox
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Backlog, Job
from farcall_server.workers.supervisor import Deliver, Supervisor, refusal
from farcall_session.arena import FRONT_HALF, Allocator
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_vm.errors import Cancelled, Error, ResourceExhausted


class ModelCalls:
    """Takes requests as a `Supervisor` does, and copies payloads to and from the model's memory.

    A model's worker never waits for a client: past its session's limits, its calls fail.
    """

    def __init__(
        self, state: ServerState, models: Catalog, own: Supervisor, outbox: Outbox, deliver: Deliver
    ) -> None:
        self._models = models
        self._requests = own.requests
        self._replies = own.replies
        self._recorder = own.backlog.recorder
        self._outbox = outbox
        self._deliver = deliver
        self._max_memory = state.settings.max_session_memory
        self._backlog = Backlog(state, own.staging)
        self.jobs = self._backlog.jobs
        self._space = Allocator(own.replies, FRONT_HALF, own.warm_size)
        self._running: dict[int, tuple[ModelCall, asyncio.Task[None]]] = {}
        self._closed = False

    def admit(self, request: Request, message_size: int, *, stage: bool = False) -> Job:
        self._check_outbox()
        return self._backlog.add(request, message_size, stage=stage)

    def dispatch(self, job: Job) -> None:
        request = job.request
        payload = None
        if request.HasField("payload"):
            payload = self._requests.view(request.payload.offset, request.payload.size)
        try:
            call = ModelCall(self._models, request, self._recorder)
        except Error as error:
            return self._deliver([self.withdraw(job, error)])
        if job.stopped is not None:
            call.cancel(job.stopped[0])
        self._running[request.id] = call, asyncio.create_task(self._run(request.id, call, payload))

    def withdraw(self, job: Job, reason: Error) -> tuple[Reply, bytes]:
        self._backlog.remove(job.request.id)
        return refusal(job.request.id, reason)

    def cancel(self, request_id: int, reason: Error) -> None:
        if request_id in self._running:
            self._running[request_id][0].cancel(reason)
        elif job := self.jobs.get(request_id):
            job.stopped = job.stopped or (reason, 0)

    def grant(self, credits: Iterable[Credit]) -> None:
        for credit in credits:
            if credit.id in self._running:
                self._running[credit.id][0].grant(credit.total)

    def release(self, offset: int) -> None:
        self._space.free(offset)

    def close(self) -> None:
        self._closed = True
        for call, _ in self._running.values():
            call.cancel(Cancelled("the session has ended"))
        self._backlog.clear()

    async def _run(self, request_id: int, call: ModelCall, payload: memoryview | None) -> None:
        try:
            await call.run(payload, self._relay)
        except Exception as error:
            if not self._closed:
                self._backlog.remove(request_id)
                self._deliver([refusal(request_id, error)])
        finally:
            del self._running[request_id]

    async def _relay(self, reply: Reply, payload: memoryview | None) -> None:
        self._check_outbox()
        if payload is not None:
            reply.payload.offset = await self._copy_in(payload)
        if not reply.more:
            self._backlog.remove(reply.id)
        self._deliver([(reply, ServerFrame(replies=[reply]).SerializeToString())])

    async def _copy_in(self, payload: memoryview) -> int:
        if self._space.used + len(payload) > self._max_memory:
            raise ResourceExhausted(
                f"a result of {len(payload):,} bytes, after {self._space.used:,} that are unread, "
                f"passes the session's limit of {self._max_memory:,} (--max-session-memory)"
            )
        offset = self._space.allocate(len(payload))
        await copy_bytes(self._replies.view(offset, len(payload)), payload)
        self._check_open()
        return offset

    def _check_outbox(self) -> None:
        self._check_open()
        if self._outbox.size > MAX_FRAME_SIZE:
            raise ResourceExhausted(f"{self._outbox.size:,} bytes of replies are unread")

    def _check_open(self) -> None:
        if self._closed:
            raise Cancelled("the session has ended")
