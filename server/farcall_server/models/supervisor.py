"""Supervises a model's worker, which reads its own blobs and starts calls out of order."""

from collections.abc import Callable

from farcall_protos.v1.session_pb2 import Load, Reply, Request
from farcall_protos.v1.worker_pb2 import WorkerSetup
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Backlog, Job
from farcall_server.workers.memory import Gauge
from farcall_server.workers.process import WorkerProcess
from farcall_server.workers.supervisor import Deliver, Supervisor
from farcall_vm.errors import Error, ResourceExhausted


class _ModelBacklog(Backlog):
    """The worker reads each message as it comes, and holds it twice if it can join a batch."""

    _message_bytes = 0

    def add(self, request: Request, message_size: int, *, stage: bool) -> Job:
        if request.HasField("call"):
            _check_room(self._state, self._message_bytes, message_size, 8, "an eighth")
        job = super().add(request, message_size, stage=stage)
        self._message_bytes += _message_size(job)
        return job

    def remove(self, request_id: int) -> Job:
        job = super().remove(request_id)
        self._message_bytes -= _message_size(job)
        return job

    def add_load(self, load: Load) -> None:
        """A model holds nothing in the store."""


class ModelSupervisor(Supervisor):
    backlog_type = _ModelBacklog

    def __init__(
        self, state: ServerState, deliver: Deliver, setup: WorkerSetup, on_death: Callable[[], None]
    ) -> None:
        self._setup = setup
        self._deliver_on = deliver
        self._on_death = on_death
        self._streaming: set[int] = set()
        super().__init__(state, self._note_streams)

    def stage(self, size: int) -> int:
        """Queued payloads count as the worker's memory, and must not get it killed."""
        _check_room(self._state, self.staging.used, size, 4, "a quarter")
        return self.staging.allocate(size)

    def _note_streams(self, answers: list[tuple[Reply, bytes]]) -> None:
        for reply, _ in answers:
            (self._streaming.add if reply.more else self._streaming.discard)(reply.id)
        self._deliver_on(answers)

    def _running_job(self, worker: WorkerProcess) -> Job | None:
        """A batch counts as stopped only when all of its calls are."""
        if not worker.gauges[Gauge.RUNNING]:
            return None
        jobs = [job for i in _started_last(worker) if (job := self.backlog.jobs.get(i))]
        return max(jobs, key=_stopped_since, default=None)

    def _has_started(self, worker: WorkerProcess, request_id: int) -> bool:
        return request_id in self._streaming or request_id in _started_last(worker)

    def _worker_setup(self) -> WorkerSetup:
        setup = super()._worker_setup()
        setup.MergeFrom(self._setup)
        return setup

    def _bury(self, worker: WorkerProcess, reason: Error) -> None:
        was_serving = worker is self.worker
        super()._bury(worker, reason)
        if was_serving:
            self._on_death()


def _check_room(state: ServerState, queued: int, size: int, divisor: int, share: str) -> None:
    limit = state.settings.max_session_memory // divisor
    if queued and queued + size > limit:
        raise ResourceExhausted(
            f"{size:,} bytes, after {queued:,} that are queued for the model, "
            f"pass the limit of {limit:,} ({share} of --max-session-memory)"
        )


def _message_size(job: Job) -> int:
    return job.size - job.request.payload.size if job.request.HasField("call") else 0


def _started_last(worker: WorkerProcess) -> list[int]:
    listed = worker.gauges[Gauge.STARTED_TOGETHER + 1 :]
    return listed[: worker.gauges[Gauge.STARTED_TOGETHER]].tolist()


def _stopped_since(job: Job) -> float:
    return float("inf") if job.stopped is None else job.stopped[1]
