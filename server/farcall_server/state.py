"""What all of a server's workers have in common."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from farcall_protos.v1.service_pb2 import ServerStatus
from farcall_protos.v1.session_pb2 import ServerDescription
from farcall_server.monitoring.journal import Journal, LogWriter, Tally
from farcall_server.settings import Settings
from farcall_server.store import Store
from farcall_server.wakefulness import Wakefulness
from farcall_server.workers.converters import Converters
from farcall_server.workers.device_locks import DeviceLocks
from farcall_server.workers.effort import ON_THE_LOOP, Effort, TooMuch
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.pulse import Freeze, Pulse
from farcall_server.workers.scratch_watch import ScratchWatch
from farcall_server.workers.spawner import Spawner
from farcall_session.frames import READ_SIZE
from farcall_vm.errors import ResourceExhausted

if TYPE_CHECKING:
    from farcall_server.workers.supervisor import Supervisor

T = TypeVar("T")

log = logging.getLogger(__name__)

_WATCH_PERIOD = 0.05
# Beyond one worker for each session and each model: those on their way in or out.
_SPARE_WORKERS = 1024
# A full collection of garbage walks every queued call, and takes some 20 ms for this many.
_LONG_QUEUES = 2048
_RARELY = 1000  # lesser collections between two full ones


class ServerState:
    """A server's settings, store and journal, and the workers and queues that it has."""

    def __init__(
        self,
        settings: Settings,
        description: ServerDescription,
        store: Store,
        spawner: Spawner,
        sandbox: ServerStatus.Sandbox,
    ) -> None:
        self.settings = settings
        self.description = description
        self.store = store
        self.spawner = spawner
        self.sandbox = sandbox
        self.converters = Converters(spawner, settings)
        self.supervisors: set[Supervisor] = set()
        self._log_writer = LogWriter()
        self.journal = Journal(
            Tally(),
            self._log_writer.write,
            counting=settings.metrics_port is not None,
            log_level=logging.getLogger("farcall_server").getEffectiveLevel(),
        )
        self.queued_bytes = 0  # those that the front has seen; workers count their direct links'
        self.draining = False
        self.locks = DeviceLocks()
        self.wakefulness = Wakefulness()
        self._template = Pulse(spawner.pid, settings, spawner.ping)
        self.scratch = ScratchWatch()
        self._watching = [asyncio.create_task(each) for each in (self._watch(), self.scratch.run())]

    def check_queued_bytes(self, added: int) -> None:
        """Raise if the queues are too full with these bytes, which have been counted already."""
        most = self.settings.max_session_memory  # A worker that shows more is lying.
        direct = sum(min(each.gauge(Gauge.QUEUED_BYTES), most) for each in self.supervisors)
        total = self.queued_bytes + direct
        if total > self.settings.max_queued_bytes:
            raise ResourceExhausted(
                f"{added:,} bytes, after {total - added:,} that are queued, pass the server's "
                f"limit of {self.settings.max_queued_bytes:,} (--max-queued-bytes)"
            )

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count bytes that lie in this process against the server's limit."""
        if size > self.settings.max_session_memory:
            raise ResourceExhausted(
                f"{size:,} bytes pass the limit of {self.settings.max_session_memory:,} "
                "(--max-session-memory)"
            )
        self.queued_bytes += size
        try:
            if size:
                self.check_queued_bytes(size)
            yield
        finally:
            self.queued_bytes -= size

    async def convert(
        self, codec: Callable[..., T], size: int, *args: object, copies: int = 0, held: bool = True
    ) -> T:
        """Run a codec here if it has little to do, or else in a converter. It gets an `Effort`.

        `size` is its input's, which counts as queued meanwhile if it is `held` in this process.
        """
        try:
            return codec(*args, Effort(ON_THE_LOOP))
        except TooMuch:
            pass
        with self.holding(size if held and size > READ_SIZE else 0):
            return await self.converters.run(size, codec, *args, Effort(), copies=copies)

    def drain(self) -> None:
        """From now on, new calls are refused."""
        self.draining = True
        for supervisor in self.supervisors:
            if supervisor.worker is not None:
                supervisor.worker.gauges[Gauge.DRAINING] = 1

    def check_room_for_worker(self) -> None:
        most = self.settings.max_sessions + self.settings.max_models + _SPARE_WORKERS
        if len(self.locks) >= most:
            raise ResourceExhausted(f"the server has {most} workers, and allows no more")

    def close(self) -> None:
        for task in self._watching:
            task.cancel()
        for supervisor in list(self.supervisors):
            supervisor.close()
        self.spawner.close()
        self.journal.write_sums()
        self._log_writer.flush()

    async def _watch(self) -> None:
        young, middle, old = gc.get_threshold()
        while True:
            await asyncio.sleep(_WATCH_PERIOD)
            self.locks.show_crowding()
            for supervisor in list(self.supervisors):
                supervisor.watch()
            self._watch_template()
            queued = sum(len(each.backlog.jobs) for each in self.supervisors)
            gc.set_threshold(young, middle, old if queued < _LONG_QUEUES else _RARELY)

    def _watch_template(self) -> None:
        """Every worker would die with it, so one that is only stopped is made to go on."""
        if (pid := self.spawner.pid) != self._template.pid:
            self._template = Pulse(pid, self.settings, self.spawner.ping)
        elif pid and (freeze := self._template.check()):
            log.error("the process that starts workers is stuck", extra={"reason": freeze.value})
            os.kill(pid, signal.SIGCONT if freeze is Freeze.STOPPED else signal.SIGKILL)
