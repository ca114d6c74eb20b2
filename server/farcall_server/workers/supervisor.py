"""One queue of requests and the worker that runs it, replaced whenever it dies."""

import asyncio
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeAlias

from google.protobuf.message import DecodeError

from farcall_protos.v1.session_pb2 import (
    Cancellation,
    ClientFrame,
    Load,
    Reply,
    Request,
    ServerFrame,
)
from farcall_protos.v1.values_pb2 import Extent
from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerSetup
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Backlog, Job
from farcall_server.workers.memory import Gauge, bytes_in_use, create_arenas
from farcall_server.workers.process import WorkerProcess
from farcall_session.arena import FRONT_HALF, WORKER_HALF, Allocator, warm_size
from farcall_session.failures import failure_from
from farcall_vm.errors import Error, InvalidArgument, ResourceExhausted, Timeout, Unavailable

log = logging.getLogger(__name__)

# Replies in order, each with the serialised `ServerFrame` that holds just that reply.
Deliver: TypeAlias = Callable[[list[tuple[Reply, bytes]]], None]
_REMEMBERED_WORKERS = 16
_INTERPRETER_MEMORY = 16 << 20


class Supervisor:
    """A request is admitted, and dispatched once its payload is in `requests`; ids increase.

    It then gets exactly one final reply. A reply's payload lies in `replies` until it is released.
    """

    backlog_type = Backlog

    def __init__(self, state: ServerState, deliver: Deliver, restore: Iterable[Load] = ()) -> None:
        self.worker: WorkerProcess | None = None
        self.memory = 0  # as last measured
        self.tally = state.journal.tally
        self.owner: dict[str, object] = {}  # for the log
        self._state = state
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self.descriptors, (self.requests, self.replies) = create_arenas("requests", "replies")
        self.warm_size = warm_size(state.settings.max_session_memory)
        self.staging = Allocator(self.requests, FRONT_HALF, self.warm_size)
        self.backlog = self.backlog_type(state, self.staging)
        self._last_dispatched = 0
        self._unread: dict[int, int] = {}  # sizes of reply payloads, by offset
        self._lost: deque[WorkerSetup.LostWorker] = deque(maxlen=_REMEMBERED_WORKERS)
        self._paused = False
        self._watched_at = 0
        state.supervisors.add(self)
        try:
            for load in restore:
                self.backlog.add_load(load)
            self._start_worker()
        except BaseException:
            self.close()
            raise

    def admit(self, request: Request, message_size: int, *, stage: bool = False) -> Job:
        """Queue a request and start its clock, or raise the reason for refusing it."""
        job = self.backlog.add(request, message_size, stage=stage)
        try:
            if request.HasField("timeout"):
                if not (seconds := request.timeout) >= 0:
                    raise InvalidArgument(f"a timeout is 0 or more seconds, not {seconds}")
                reason = Timeout(f"the call did not finish within {seconds:g} s")
                job.timer = self._loop.call_later(seconds, self.cancel, request.id, reason)
            if self.worker is None:
                self._start_worker()
            if request.HasField("load"):
                self.backlog.add_load(request.load)
        except Error:
            self.backlog.remove(request.id)
            raise
        return job

    def forward(self, frame: bytes, last_id: int) -> None:
        """Hand the worker a `ClientFrame` of admitted requests, as it came."""
        self._last_dispatched = max(self._last_dispatched, last_id)
        if self.worker is not None:
            self.worker.calls.write(frame)

    def dispatch(self, job: Job) -> None:
        if self.worker is None:
            self._start_worker()
        frame = ClientFrame(requests=[job.request])
        if job.stopped is not None:
            frame.cancellations.add(id=job.request.id, reason=failure_from(job.stopped[0]))
        self.forward(frame.SerializeToString(), job.request.id)

    def withdraw(self, job: Job, reason: Error) -> tuple[Reply, bytes]:
        """Fail a request that no worker has, and return its reply."""
        answer = refusal(job.request.id, reason)
        self.backlog.finish(answer[0])
        return answer

    def cancel(self, request_id: int, reason: Error) -> None:
        job = self.backlog.jobs.get(request_id)
        if job is None or job.stopped is not None:
            return
        job.stopped = reason, time.monotonic_ns()
        if self.worker is not None and request_id <= self._last_dispatched:
            cancellations = [Cancellation(id=request_id, reason=failure_from(reason))]
            self.worker.tell(WorkerControl(cancellations=cancellations))
            # The call pipe wakes a worker that has nothing to do but a suspended stream.
            self.forward(ClientFrame(cancellations=cancellations).SerializeToString(), 0)

    def release(self, offset: int) -> None:
        size = self._unread.pop(offset)
        if self.worker is not None:
            self.worker.tell(WorkerControl(released=[offset]))
        else:
            self.replies.discard(offset, offset + size)

    def pause(self, paused: bool) -> None:
        """While paused no replies are read, which in the end blocks the worker."""
        if paused != self._paused and self.worker is not None:
            self.worker.calls.pause_reading() if paused else self.worker.calls.resume_reading()
        self._paused = paused

    def watch(self) -> None:
        """Enforce the limits on memory and time. An idle worker is looked at once a second."""
        worker, settings, now = self.worker, self._state.settings, time.monotonic_ns()
        if worker is None or not (self.backlog.jobs or now - self._watched_at > 1e9):
            return
        self._watched_at = now
        if self.measure_memory() > settings.max_session_memory + self._uncharged():
            worker.kill(
                ResourceExhausted(
                    f"the worker was killed for using {self.memory:,} bytes of memory; the limit "
                    f"is {settings.max_session_memory:,} (--max-session-memory)"
                )
            )
        job = self._running_job(worker)
        if job is None:
            return
        loading, since = worker.gauges[Gauge.LOADING], worker.gauges[Gauge.RUNNING_SINCE]
        # A load cannot be stopped, and a new worker would only have to begin it again.
        if loading and now - since <= settings.max_call_time * 1e9:
            return
        if job.stopped is None:
            if now - since > settings.max_call_time * 1e9:
                limit = f"{settings.max_call_time:g} s (--max-call-time)"
                self.cancel(job.request.id, Timeout(f"the call ran past the limit of {limit}"))
        elif now - max(since, job.stopped[1]) > settings.kill_grace * 1e9:
            reason = job.stopped[0]
            cause = "a timeout" if isinstance(reason, Timeout) else "being cancelled"
            ignored = f"a kernel did not stop within {settings.kill_grace:g} s of {cause}"
            worker.kill(type(reason)(f"the worker was killed because {ignored}"))

    def measure_memory(self) -> int:
        private = self.worker.private_memory() if self.worker else 0
        self.memory = private + sum(map(bytes_in_use, self.descriptors))
        return self.memory

    def close(self) -> None:
        if self not in self._state.supervisors:
            return
        self._state.supervisors.remove(self)
        if self.worker is not None:
            self.worker.calls.close()
            self.worker.kill(Unavailable("the session has ended"))
            self.worker = None
        self.backlog.clear()
        for arena in (self.requests, self.replies):
            arena.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _uncharged(self) -> int:
        """Without this, storing what the allocator allows, or fetching it, kills the worker."""
        warm = sum(min(bytes_in_use(each), self.warm_size) for each in self.descriptors)
        return warm + _INTERPRETER_MEMORY

    def _running_job(self, worker: WorkerProcess) -> Job | None:
        return self.backlog.jobs.get(worker.gauges[Gauge.RUNNING])

    def _has_started(self, worker: WorkerProcess, request_id: int) -> bool:
        return request_id <= worker.gauges[Gauge.LAST_STARTED]

    def _worker_setup(self) -> WorkerSetup:
        state, backlog = self._state, self.backlog
        loading = {
            j.request.load.machine for j in backlog.jobs.values() if j.request.HasField("load")
        }
        return WorkerSetup(
            server=state.description,
            blob_folder=str(state.store.blob_folder),
            cache_folder=str(state.store.cache_folder),
            allow_native=state.settings.allow_native,
            generation=secrets.randbits(64),
            lost=self._lost,
            restore=[load for load in backlog.loads.values() if load.machine not in loading],
            unread=[Extent(offset=offset, size=size) for offset, size in self._unread.items()],
            lock_slot=state.take_slot(),
        )

    def _start_worker(self) -> None:
        state = self._state
        self.worker = WorkerProcess(
            state.spawner,
            self._worker_setup(),
            requests=self.descriptors[0],
            replies=self.descriptors[1],
            locks=state.locks_descriptor,
            on_frames=self._receive,
            on_death=self._bury,
        )
        if self._paused:
            self.worker.calls.pause_reading()

    def _receive(self, frames: list[bytes]) -> None:
        answers = []
        try:
            for frame in frames:
                (reply,) = ServerFrame.FromString(frame).replies
                if reply.HasField("payload"):
                    self._unread[reply.payload.offset] = reply.payload.size
                if not reply.more:
                    job = self.backlog.finish(reply)
                    if reply.HasField("profile"):
                        reply.profile.queue_ns = reply.profile.turn_ns - job.arrived_ns
                        frame = ServerFrame(replies=[reply]).SerializeToString()
                answers.append((reply, frame))
        except (DecodeError, ValueError, KeyError):
            if self.worker is not None:
                self.worker.kill(Unavailable("the worker was killed for sending a broken reply"))
        self._deliver(answers)

    def _bury(self, worker: WorkerProcess, reason: Error) -> None:
        """Fail the requests that had started, and give the others to a new worker."""
        self._state.return_slot(worker.slot)
        if worker is not self.worker:
            return
        self.worker = None
        log.warning("worker died", extra={**self.owner, "pid": worker.pid, "reason": str(reason)})
        self.tally.worker_restarts += 1
        self._lost.append(WorkerSetup.LostWorker(generation=worker.generation, reason=str(reason)))
        # If it never came up, the next one may not either, so nothing is retried.
        came_up = worker.gauges[Gauge.READY]
        jobs = {i: job for i, job in self.backlog.jobs.items() if i <= self._last_dispatched}
        started = [jobs.pop(i) for i in list(jobs) if not came_up or self._has_started(worker, i)]
        answers = [self.withdraw(job, _blame(job, reason)) for job in started]
        self.backlog.discard_free_pages()
        Allocator(self.replies, WORKER_HALF, 0, self._unread.items()).discard_free_pages()
        for job in jobs.values():
            self.dispatch(job)
        self._deliver(answers)


def _blame(job: Job, death: Error) -> Error:
    """A call that was not itself stopped was not cancelled, and did not time out."""
    if job.stopped is None and not isinstance(death, ResourceExhausted):
        return Unavailable(str(death))
    return death


def refusal(request_id: int, reason: BaseException) -> tuple[Reply, bytes]:
    reply = Reply(id=request_id, failure=failure_from(reason))
    return reply, ServerFrame(replies=[reply]).SerializeToString()
