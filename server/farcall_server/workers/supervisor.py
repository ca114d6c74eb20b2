"""One queue of requests and the worker that runs it, replaced whenever it dies."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from farcall_protos.v1.session_pb2 import (
    Call,
    Cancellation,
    ClientFrame,
    Credit,
    DirectOffer,
    Load,
    Reply,
    Request,
    ServerFrame,
)
from farcall_protos.v1.values_pb2 import Extent
from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerQuestion, WorkerSetup
from farcall_server.bulk import LARGEST_PARSED, Bulk, as_field, split_reply
from farcall_server.monitoring.journal import WORKER_RESTARTS
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Backlog, Job, Receive, RepeatedJob, lost_with
from farcall_server.workers.files import Blobs
from farcall_server.workers.gauges import MOST_SHOWN, Gauge
from farcall_server.workers.loads import Loads
from farcall_server.workers.memory import close_arenas, create_arenas, no_room
from farcall_server.workers.process import WorkerProcess
from farcall_server.workers.questions import read_log_line
from farcall_server.workers.quota import check_timeout, timed_out
from farcall_server.workers.space import FrontSpace, Leftovers
from farcall_server.workers.watch import check_reply, enforce_life, enforce_memory, enforce_time
from farcall_session.arena import warm_size
from farcall_session.failures import failure_from, refusal
from farcall_session.frames import EVERY_ID
from farcall_session.holes import unpadded
from farcall_session.layouts import ReadLayouts
from farcall_vm.errors import Error, ResourceExhausted, Unavailable
from farcall_vm.memory_files import bytes_in_use

log = logging.getLogger(__name__)

_REMEMBERED_WORKERS = 16
# The front keeps layouts only for the smallest frames, since no limit counts their memory.
LARGEST_LAYOUT = 2048
# Models are few, and the front would decode each of their results, so theirs may be larger.
_MODELS_ROOM = 1 << 20
# Layouts learnt from one read. A stream may send many frames, each unlike the others.
_LESSONS = 8


class Supervisor:
    """The front's one way to a worker, for sessions, models and stateless calls alike.

    A request is admitted, and dispatched once its payload is in `requests`; ids increase. It then
    gets exactly one final reply. A reply's payload lies in `replies` until it is released.
    `setup` has what is particular to this worker.
    """

    def __init__(
        self,
        state: ServerState,
        setup: WorkerSetup,
        restore: Iterable[Load] = (),
        on_death: Callable[[], None] = lambda: None,
    ) -> None:
        self.worker: WorkerProcess | None = None
        self.is_model = setup.HasField("model")
        self.closed = False
        self.tally = state.journal.tally
        self.recorder = state.journal.recorder(setup.caller) if setup.caller else None
        self.owner: dict[str, object] = {}  # for the log
        self.ids = itertools.count(1)  # for requests that no session has numbered
        self.loads = Loads(state.store)
        self.losses: OrderedDict[int, DirectOffer.Loss] = OrderedDict()  # by generation
        self.descriptors, (self.requests, self.replies) = create_arenas("requests", "replies")
        self.warm_size = warm_size(state.settings.max_session_memory)
        self.staging = FrontSpace(self.requests, self.warm_size)
        self.backlog = Backlog(state, self.staging)
        self._layouts = (
            ReadLayouts(room=_MODELS_ROOM) if self.is_model else ReadLayouts(LARGEST_LAYOUT)
        )
        self._state = state
        self._setup = setup
        self._on_death = on_death
        self._earlier_calls = 0  # over the direct links of workers that have died
        self._stopped_direct: OrderedDict[int, tuple[Error, int]] = OrderedDict()
        self._last_dispatched = 0
        self._unread: dict[int, int] = {}  # sizes of reply payloads, by offset
        self._leftovers = Leftovers(self.replies)
        self._paused = False
        self._watched_at = self._watched_id = 0
        state.supervisors.add(self)
        try:
            for load in restore:
                self.loads.add(load)
            self.live_worker()
        except BaseException:
            self.close()
            raise

    @property
    def queued_calls(self) -> int:
        return len(self.backlog.jobs) + self.gauge(Gauge.QUEUED_CALLS)

    @property
    def direct_calls(self) -> int:
        return self._earlier_calls + self.gauge(Gauge.CALLS)

    def gauge(self, cell: int) -> int:
        return 0 if self.worker is None else min(self.worker.gauges[cell], MOST_SHOWN)

    def measure_memory(self) -> int:
        private = self.worker.private_memory() if self.worker else 0
        return private + sum(map(bytes_in_use, self.descriptors))

    def live_worker(self) -> WorkerProcess:
        """The worker, which is started if there is none."""
        if self.closed:
            raise Unavailable("the server has shut down")
        if self.worker is None:
            self._leftovers.stop()
            try:
                self.worker = WorkerProcess(
                    self._state,
                    setup := self._worker_setup(),
                    requests=self.descriptors[0],
                    replies=self.descriptors[1],
                    blobs=Blobs(Path(setup.blob_folder), self._loaded_blobs),
                    on_frames=self._receive,
                    on_question=self._answer,
                    on_death=self._bury,
                )
            except (OSError, ResourceExhausted) as error:
                self._leftovers.discard_all_but(self._unread.items())
                raise (no_room(error) if isinstance(error, OSError) else error) from None
            self.worker.gauges[Gauge.DRAINING] = self._state.draining
            if self._paused:
                self.worker.calls.pause_reading()
        return self.worker

    def admit(
        self,
        request: Request,
        message_size: int,
        receive: Receive,
        *,
        stage: bool = False,
        bulk: Bulk = None,
    ) -> Job:
        """Queue a request and start its clock, or raise the reason for refusing it."""
        timeout = request.timeout if request.HasField("timeout") else None
        return self.admit_job(Job(request, message_size, receive, bulk), timeout, stage=stage)

    def admit_job(self, job: Job, timeout: float | None, *, stage: bool = False) -> Job:
        if timeout is not None:
            check_timeout(timeout)
        if self.worker is None:
            self.live_worker()
        self.backlog.add(job, stage=stage)
        if timeout is not None:
            loop = asyncio.get_running_loop()
            job.timer = loop.call_later(timeout, self.cancel, job.id, timed_out(timeout))
        return job

    def dispatch(self, job: Job) -> None:
        frame = ClientFrame(requests=[job.request] if job.bulk is None else ())
        if job.stopped is not None:
            frame.cancellations.add(id=job.request.id, reason=failure_from(job.stopped[0]))
        if job.bulk is None:
            return self.forward(frame.SerializeToString(), job.request.id)
        head, worker = job.request.SerializeToString(), self.live_worker()
        request = as_field(ClientFrame.REQUESTS_FIELD_NUMBER, job.bulk, head)
        worker.calls.write_pieces([*request, frame.SerializeToString()])
        self._last_dispatched = worker.gauges[Gauge.HELD_BACK] = job.id

    def forward(self, frame: bytes, last_id: int) -> None:
        """Dispatch a `ClientFrame` of admitted requests, as it came."""
        self._last_dispatched = last_id
        (worker := self.worker or self.live_worker()).calls.write(frame)
        if worker.calls.unsent:
            worker.gauges[Gauge.HELD_BACK] = last_id

    def grant(self, credits: Iterable[Credit]) -> None:
        if self.worker is not None:
            self.worker.calls.write(ClientFrame(credits=credits).SerializeToString())

    def fail(self, job: Job, reason: Error) -> None:
        """Answer a request that no worker has."""
        reply = refusal(job.request.id, reason)
        self._deliver(reply, ServerFrame(replies=[reply]).SerializeToString())

    def cancel(self, request_id: int, reason: Error) -> None:
        if request_id in self.backlog.jobs:
            self.stop(request_id, reason)

    def stop(self, request_id: int, reason: Error) -> None:
        """Like `cancel`, but an id that the front does not know is one of the direct link's."""
        if self.stopped(request_id):
            return
        job, stop = self.backlog.jobs.get(request_id), (reason, time.monotonic_ns())
        if job is not None:
            job.stopped = stop
        else:
            self._stopped_direct[request_id] = stop
            if len(self._stopped_direct) > 2 * self._state.settings.max_queued_calls:
                self._stopped_direct.popitem(last=False)
        if self.worker is not None and (job is None or request_id <= self._last_dispatched):
            cancellation = Cancellation(id=request_id, reason=failure_from(reason))
            self.worker.tell(WorkerControl(cancellations=[cancellation]))

    def stopped(self, request_id: int) -> tuple[Error, int] | None:
        """Why a request was stopped, and when."""
        job = self.backlog.jobs.get(request_id)
        return self._stopped_direct.get(request_id) if job is None else job.stopped

    def release(self, offset: int) -> None:
        size = self._unread.pop(offset)
        if self.worker is not None:
            self.worker.tell(WorkerControl(released=[offset]))
        elif not self.closed:
            self._leftovers.discard(offset, offset + size)

    def pause(self, paused: bool) -> None:
        """While paused no replies are read, which in the end blocks the worker."""
        if paused != self._paused and self.worker is not None:
            self.worker.calls.pause_reading() if paused else self.worker.calls.resume_reading()
        self._paused = paused

    def watch(self) -> None:
        """Enforce the limits. An idle worker is looked at once a second."""
        if (worker := self.worker) is None:
            return
        last_id, now = worker.gauges[Gauge.LAST_STARTED], time.monotonic_ns()
        if not self.queued_calls:
            self._stopped_direct.clear()
            if last_id == self._watched_id and now - self._watched_at < 1e9:
                return
        self._watched_at, self._watched_id = now, last_id
        enforce_memory(self, worker, self._state.settings)
        enforce_time(self, worker, self._state.settings)
        enforce_life(worker, self._state.settings)

    def close(self, reason: Error | None = None) -> None:
        """End the worker. With a reason, what is unanswered fails for it."""
        if self.closed:
            return
        self.closed, self.recorder = True, None
        self._state.supervisors.remove(self)
        worker, self.worker = self.worker, None
        if worker is not None:
            self.tally.add(worker.tally)
            worker.calls.close()
            worker.kill(Unavailable("the session has ended"))
        self.staging.close()
        self._leftovers.stop()
        for job in list(self.backlog.jobs.values()):
            self.fail(job, reason) if reason else self.backlog.remove(job.request.id)
        self.loads.clear()
        descriptors, self.descriptors = self.descriptors, []
        close_arenas(descriptors, [self.requests, self.replies])

    def _worker_setup(self) -> WorkerSetup:
        state = self._state
        setup = WorkerSetup(
            server=state.description,
            blob_folder=str(state.store.blob_folder),
            cache_folder=str(state.store.cache_folder),
            allow_native=state.settings.allow_native,
            no_jit=not state.settings.jit,
            counting=state.journal.counting,
            log_level=state.journal.log_level,
            generation=secrets.randbits(64),
            restore=self.loads,
            unread=[Extent(offset=offset, size=size) for offset, size in self._unread.items()],
        )
        for generation, loss in self.losses.items():
            setup.lost.add(generation=generation, reason=loss.reason.message)
        setup.MergeFrom(self._setup)
        return setup

    def _loaded_blobs(self) -> set[str]:
        loads = [self._setup.model.executable] if self.is_model else self.loads
        return {digest for load in loads for digest in (load.digest, *load.blobs)}

    def _answer(self, question: WorkerQuestion) -> None:
        if question.HasField("log"):
            self._state.journal.write(*read_log_line(question.log))
        elif question.HasField("queued_bytes"):
            self._state.check_queued_bytes(question.queued_bytes)
        elif question.HasField("unloaded"):
            self.loads.drop(question.unloaded.machines)
            self._state.store.make_room()  # The worker may have cached a prepared kernel.
        elif not (self.is_model or self.closed):  # A model has its own copy of its blobs.
            self.loads.add(question.load)

    def _receive(self, frames: list[bytes]) -> None:
        jobs, wants_all = self.backlog.jobs, self.recorder is not None and self.recorder.wants_all
        lessons = _LESSONS
        for frame in frames:
            layout = self._layouts.find(frame)
            if layout is not None and layout.is_filled(holes := layout.holes.unpack(frame)):
                job = jobs.get(unpadded(holes[0]))
                if layout.more:
                    pass_on = job is not None and job.streaming and job.pass_on
                    if pass_on and pass_on(layout, frame, unpadded(holes[1])):
                        continue
                elif type(job) is RepeatedJob and not (job.streaming or wants_all):
                    job.reply_layout, job.reply_holes = layout, holes
                    self.backlog.remove(job.id).receive(layout.reply, frame)
                    continue
            try:
                if is_parsed := len(frame) <= LARGEST_PARSED:
                    (reply,) = (parsed := ServerFrame.FromString(frame)).replies
                else:
                    reply, _ = split_reply(frame)
                job = self.backlog.jobs[reply.id]
                check_reply(reply, len(frame), job, self._state.settings)
            except (DecodeError, ValueError, KeyError):
                if self.worker is not None:
                    self.worker.kill(Unavailable("the worker was killed for a broken reply"))
                return
            may_repeat = job.pass_on or type(job) is RepeatedJob
            if may_repeat and is_parsed and layout is None and lessons:
                self._layouts.learn(parsed, frame)
                lessons -= 1
            if reply.HasField("payload"):
                self._unread[reply.payload.offset] = reply.payload.size
            if is_parsed and reply.HasField("profile"):  # The wait in the pipe counts too.
                reply.profile.queue_ns = reply.profile.turn_ns - job.arrived_ns
                frame = ServerFrame(replies=[reply]).SerializeToString()
            if reply.more:
                job.streaming = True
                job.receive(reply, frame)
            else:
                self._deliver(reply, frame)

    def _deliver(self, reply: Reply, frame: bytes) -> None:
        job = self.backlog.remove(reply.id)
        if self.recorder is not None:
            self.recorder.record(job.request, reply, job.arrived_ns)
        job.receive(reply, frame)

    def _bury(self, worker: WorkerProcess, reason: Error) -> None:
        """Fail the requests that had started alone, and give the others to a new worker."""
        if worker is not self.worker:
            return
        self.worker = None
        log.warning("worker died", extra={**self.owner, "pid": worker.pid, "reason": str(reason)})
        self._note_loss(worker, reason)
        self.staging.discard_free_pages()
        if not worker.link:  # Or else the client may still be reading its last replies.
            self._leftovers.discard_all_but(self._unread.items())
        jobs = [job for i, job in self.backlog.jobs.items() if i <= self._last_dispatched]
        failures = lost_with(worker.gauges, reason, jobs)
        try:
            for job in jobs:
                if job not in failures:
                    self.dispatch(job)
        except ResourceExhausted as error:  # There is no room for another worker.
            failures = dict.fromkeys(jobs, error) | failures
        for job, failure in failures.items():
            if not self.closed:
                self.fail(job, failure)
        self._on_death()

    def _note_loss(self, worker: WorkerProcess, reason: Error) -> None:
        """Take over what the worker knew of its direct link."""
        gauges, running = worker.gauges, worker.gauges[Gauge.RUNNING]
        self.losses[worker.generation] = DirectOffer.Loss(
            reason=failure_from(reason),
            last_started=gauges[Gauge.LAST_STARTED] if gauges[Gauge.READY] else EVERY_ID,
            running=running,
        )
        if len(self.losses) > _REMEMBERED_WORKERS:
            self.losses.popitem(last=False)
        self._stopped_direct.clear()
        self._earlier_calls = min(self._earlier_calls + gauges[Gauge.CALLS], MOST_SHOWN)
        self.tally.add(worker.tally)
        self.tally.events[WORKER_RESTARTS] += 1
        if running and running not in self.backlog.jobs and self.recorder is not None:
            request = Request(load=Load()) if gauges[Gauge.LOADING] else Request(call=Call())
            self.recorder.record(request, refusal(running, reason), gauges[Gauge.RUNNING_SINCE])
