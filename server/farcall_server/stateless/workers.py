"""Workers that stay loaded between stateless calls: one for each executable of each client."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from farcall_protos.v1.service_pb2 import ServerStatus
from farcall_protos.v1.session_pb2 import Load, Loaded, Reply, Request
from farcall_protos.v1.worker_pb2 import WorkerSetup
from farcall_server.bulk import Bulk
from farcall_server.sessions.table import SessionTable
from farcall_server.state import ServerState
from farcall_server.workers.calls import Pieces, Take, WorkerCall
from farcall_server.workers.supervisor import Supervisor

# A client's secret and its number for the machine, or a kind of `Invoke` and a number to tell
# its workers apart. Bytes never equal a string, so no client can name an `Invoke`'s worker.
Key: TypeAlias = tuple[bytes | str, int]
# No caller of `Invoke` says when it has finished, so a sweep over models must not keep them all.
MOST_IDLE_INVOKES = 8


class WarmWorker:
    """A worker that holds one executable, for calls that have no session."""

    def __init__(self, state: ServerState, number: int, peer: str, *, shared: bool) -> None:
        self.loading = asyncio.Lock()
        self.loaded: Loaded | None = None  # None too once it is not to be used again
        self.loaded_bulk: Bulk = None  # With one, `loaded` is empty.
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None
        self.on_close = ExitStack()
        setup = WorkerSetup(caller=f"s{number}", shared=shared, stateless=True)
        self.supervisor = Supervisor(state, setup)
        self.on_close.callback(self.supervisor.close)
        self._status = ServerStatus.Session(number=number, peer=peer, transport="stateless")
        self._started_at = time.monotonic()

    async def load(self, load: Load) -> None:
        async def take(reply: Reply, payload: memoryview | None, bulk: Bulk) -> None:
            self.loaded, self.loaded_bulk = reply.loaded, bulk

        await self.ask(Request(load=load), take)

    async def ask(
        self, request: Request, take: Take, bulk: Bulk = None, payload: Pieces = ()
    ) -> None:
        self._status.calls += request.HasField("call")
        call = WorkerCall(self.supervisor, request)
        call.bulk = bulk
        await call.run(payload, take)

    def status(self) -> ServerStatus.Session:
        status, supervisor = self._status, self.supervisor
        status.age_seconds = time.monotonic() - self._started_at
        status.queued_calls = supervisor.queued_calls
        status.machines = len(supervisor.loads)
        status.memory, status.mapped_memory = supervisor.measure_memory(), supervisor.loads.size
        status.worker_pid = supervisor.worker.pid if supervisor.worker else 0
        return status


class WarmWorkers:
    """A server's warm workers, which take sessions' slots. An idle one ends, or gives way."""

    def __init__(self, state: ServerState, sessions: SessionTable) -> None:
        self._state = state
        self._sessions = sessions
        self._workers: OrderedDict[Key, WarmWorker] = OrderedDict()  # the longest idle first
        sessions.reclaim_slot = state.store.reclaim = self._end_one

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
                seconds = self._state.settings.keep_warm
                worker.expiry = asyncio.get_running_loop().call_later(seconds, self.end_idle, [key])
                if worker.loaded is None:
                    self.end_idle([key])

    async def invoke(
        self, load: Load, request: Request, bulk: Bulk, take: Take, peer: str, caller: str
    ) -> None:
        """Run a call that carries no secret, in a worker that serves no other meanwhile.

        The worker is kept for the same `caller` only if nothing of the call can have stayed in it.
        """
        load.machine = request.call.machine = 0
        kind = f"{caller} {load.SerializeToString(deterministic=True).hex()}"
        keys = ((kind, number) for number in itertools.count())
        key = next(key for key in keys if not (key in self._workers and self._workers[key].users))
        if key not in self._workers:
            self.end_idle([k for k in self._idle() if isinstance(k[0], str)][:-MOST_IDLE_INVOKES])
        with self.using(key, peer) as worker:
            worker.supervisor.recorder = self._state.journal.unary_recorder()
            if worker.loaded is None:
                await worker.load(load)
            loaded, worker.loaded = worker.loaded, None
            await worker.ask(request, take, bulk)
            if loaded is not None and not (loaded.keeps_state or worker.loaded_bulk):
                worker.loaded = loaded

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
            number, shared = next(self._sessions.numbers), isinstance(key[0], str)
            worker = self._workers[key] = WarmWorker(self._state, number, peer, shared=shared)
            worker.on_close.push(slot.pop_all())
        return worker

    def _idle(self) -> list[Key]:
        return [key for key, worker in self._workers.items() if not worker.users]

    def _end_one(self) -> bool:
        self.end_idle(idle := self._idle()[:1])
        return bool(idle)
