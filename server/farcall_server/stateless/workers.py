"""Workers that stay loaded between stateless calls: one for each executable of each client."""

import asyncio
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from farcall_protos.v1.service_pb2 import ServerStatus
from farcall_protos.v1.session_pb2 import Load, Loaded, Release, Reply, Request
from farcall_server.models.calls import Take
from farcall_server.sessions.table import SessionTable
from farcall_server.state import ServerState
from farcall_server.workers.supervisor import Supervisor
from farcall_session.failures import error_from
from farcall_vm.errors import Cancelled, InvalidArgument

# A client's secret, and its number for the machine.
Key: TypeAlias = tuple[bytes, int]
Chunks: TypeAlias = deque[bytes | memoryview]


class WarmWorker:
    def __init__(self, state: ServerState, number: int, peer: str) -> None:
        self.loading = asyncio.Lock()
        self.loaded: Loaded | None = None
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None
        self.on_close = ExitStack()
        self._status = ServerStatus.Session(number=number, peer=peer, transport="stateless")
        self._started_at = time.monotonic()
        self._supervisor = Supervisor(state, self._deliver)
        self._supervisor.backlog.recorder = state.journal.recorder(f"s{number}")
        self.on_close.callback(self._supervisor.close)
        self._ids = itertools.count(1)
        self._staging = (
            asyncio.Lock()
        )  # The worker must get its requests in the order of their ids.
        self._waiting: dict[int, asyncio.Future[Reply]] = {}

    async def load(self, load: Load) -> None:
        async def take(reply: Reply, payload: memoryview | None) -> None:
            self.loaded = reply.loaded

        await self.ask(Request(load=load), deque(), take)

    async def ask(self, request: Request, chunks: Chunks, take: Take) -> None:
        """A failure is raised. The chunks are used up."""
        self._status.calls += request.HasField("call")
        answer = await self._start(request, chunks)
        try:
            reply = await asyncio.shield(answer)
            if reply.HasField("failure"):
                raise error_from(reply.failure.kind, reply.failure.message)
            if any(value.HasField("handle") for value in reply.values.table):
                handles = [value.handle for value in reply.values.table if value.HasField("handle")]
                await self._start(Request(release=Release(handles=handles)), deque())
                raise InvalidArgument("a stateless call cannot return a closure; use a session")
            extent, replies = reply.payload, self._supervisor.replies
            await take(reply, replies.view(extent.offset, extent.size) if extent.size else None)
        finally:
            self._supervisor.cancel(request.id, Cancelled("the call was cancelled"))
            answer.add_done_callback(self._release)

    def status(self) -> ServerStatus.Session:
        status, supervisor = self._status, self._supervisor
        status.age_seconds = time.monotonic() - self._started_at
        status.queued_calls = len(supervisor.backlog.jobs)
        status.machines = len(supervisor.backlog.loads)
        status.memory = supervisor.measure_memory()
        status.worker_pid = supervisor.worker.pid if supervisor.worker else 0
        return status

    async def _start(self, request: Request, chunks: Chunks) -> asyncio.Future[Reply]:
        supervisor = self._supervisor
        async with self._staging:
            request.id = next(self._ids)
            job = supervisor.admit(request, request.ByteSize(), stage=bool(chunks))
            try:
                offset = request.payload.offset
                while chunks:
                    chunk = chunks.popleft()
                    supervisor.requests.view(offset, len(chunk))[:] = chunk
                    offset += len(chunk)
                    await asyncio.sleep(0)
                supervisor.dispatch(job)
            except BaseException:
                supervisor.withdraw(job, Cancelled())
                raise
            answer = self._waiting[request.id] = asyncio.Future[Reply]()
            return answer

    def _deliver(self, answers: list[tuple[Reply, bytes]]) -> None:
        for reply, _ in answers:
            if answer := self._waiting.pop(reply.id, None):
                answer.set_result(reply)

    def _release(self, answer: asyncio.Future[Reply]) -> None:
        reply, supervisor = answer.result(), self._supervisor
        if reply.HasField("payload") and supervisor.descriptors:  # It has none once closed.
            supervisor.release(reply.payload.offset)


class WarmWorkers:
    """Each takes a session's slot. An idle one ends after a while, or when its slot is needed."""

    def __init__(self, state: ServerState, sessions: SessionTable) -> None:
        self._state = state
        self._sessions = sessions
        self._workers: OrderedDict[Key, WarmWorker] = OrderedDict()  # the longest idle first
        sessions.reclaim_slot = self._end_one

    def __iter__(self) -> Iterator[WarmWorker]:
        return iter(self._workers.values())

    @contextmanager
    def using(self, key: Key, peer: str) -> Iterator[WarmWorker]:
        worker = self._workers.get(key) or self._start(key, peer)
        worker.users += 1
        if worker.expiry is not None:
            worker.expiry.cancel()
        try:
            yield worker
        finally:
            worker.users -= 1
            if not worker.users:
                self._workers.move_to_end(key)
                seconds = 0 if worker.loaded is None else self._state.settings.keep_warm
                worker.expiry = asyncio.get_running_loop().call_later(seconds, self.end_idle, [key])

    def end_idle(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if (worker := self._workers.get(key)) and not worker.users:
                del self._workers[key]
                assert worker.expiry is not None
                worker.expiry.cancel()
                worker.on_close.close()

    def _start(self, key: Key, peer: str) -> WarmWorker:
        with ExitStack() as slot:
            slot.enter_context(self._sessions.slot())
            worker = self._workers[key] = WarmWorker(
                self._state, next(self._sessions.numbers), peer
            )
            worker.on_close.push(slot.pop_all())
        return worker

    def _end_one(self) -> None:
        idle = (key for key, worker in self._workers.items() if not worker.users)
        self.end_idle(list(itertools.islice(idle, 1)))
