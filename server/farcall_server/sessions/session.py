"""One client's session, which outlives the link that it is reached over."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.message import DecodeError

from farcall_protos.v1.service_pb2 import ServerStatus
from farcall_protos.v1.session_pb2 import (
    Cancellation,
    ClientFrame,
    Failure,
    Load,
    Reply,
    Request,
    ServerFrame,
)
from farcall_protos.v1.values_pb2 import Extent
from farcall_protos.v1.worker_pb2 import WorkerSetup
from farcall_server.bounds import AT_ONCE
from farcall_server.bulk import LARGEST_PARSED, Bulk
from farcall_server.models.catalog import Catalog
from farcall_server.sessions.model_calls import ModelCalls
from farcall_server.sessions.parts import NoRoom, count_entries, parts_of
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Job, RepeatedJob
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.supervisor import LARGEST_LAYOUT, Supervisor
from farcall_session.arena import CLIENT_HALF, FRONT_HALF
from farcall_session.failures import refusal
from farcall_session.frames import (
    MAX_FRAME_SIZE,
    REPLY_WINDOW,
    bare_chunk,
)
from farcall_session.holes import unpadded
from farcall_session.layouts import Layout, ReadLayouts
from farcall_session.outbox import Outbox
from farcall_vm.errors import (
    Cancelled,
    Error,
    InvalidArgument,
    ResourceExhausted,
    Timeout,
    Unavailable,
)

log = logging.getLogger(__name__)

_QUICK_ANSWER = 2e-3
_PAUSE_FOR_ROOM = 0.5


class Link(Protocol):
    """What carries a session's frames to and from the front."""

    shares_memory: bool

    def flush(self) -> None:
        """Send what is in the outbox."""

    def end(self, error: Error | None) -> None: ...


@dataclass
class _Transfer:
    """A payload on its way in. A refused request has no job, and its bytes are dropped."""

    job: Job | None
    size: int
    previous_id: int
    received: int = 0


class Session:
    """The front's side of a session: the requests that it relays, and their replies."""

    def __init__(
        self,
        state: ServerState,
        models: Catalog,
        number: int,
        peer: str,
        restore: Iterable[Load],
        on_close: Callable[["Session"], None],
    ) -> None:
        self.id = secrets.token_urlsafe(24)
        self.number = number
        self.supervisor = Supervisor(state, WorkerSetup(caller=f"s{number}"), restore)
        self.supervisor.owner = {"session": number}
        self.outbox: Outbox[Extent] = Outbox(self._release)
        self._model_calls = ModelCalls(state, models, self.supervisor, self.outbox)
        self.last_id = 0
        self.link: Link | None = None
        self.direct = ""  # the kind of direct link that its client has
        self._state = state
        self._peer = peer
        self._on_close = on_close
        self._opened_at = time.monotonic()
        self._calls = 0
        self._layouts = ReadLayouts(LARGEST_LAYOUT)
        self._transfer: _Transfer | None = None
        self._cancelled_early: dict[int, Error] = {}
        self._expiry: asyncio.TimerHandle | None = None
        self._closed = False

    def attach(self, link: Link, acknowledged: int = 0) -> None:
        self.outbox.acknowledge(acknowledged)
        if (old := self.link) is not None:
            self.detach(old)
            old.end(Unavailable("the session has moved to another connection"))
        if self._expiry is not None:
            self._expiry.cancel()
        self.outbox.rewind()
        self._apply_window()
        self.link = link

    def detach(self, link: Link) -> None:
        if link is not self.link:
            return
        self.link = None
        transfer, self._transfer = self._transfer, None
        if transfer is not None and transfer.job is not None:
            # It never arrived whole, so the client sends it again.
            self._runner(transfer.job.request).backlog.remove(transfer.job.request.id)
            self.last_id = transfer.previous_id
        grace = self._state.settings.resume_grace
        self._expiry = asyncio.get_running_loop().call_later(grace, self.close)

    def close(self, error: Error | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        link, self.link = self.link, None
        if self._expiry is not None:
            self._expiry.cancel()
        self.supervisor.close()
        self._model_calls.close()
        self._on_close(self)
        log.info("session closed", extra={"session": self.number, "reason": str(error or "")})
        if link is not None:
            link.end(error)
        # A session is freed only by a collection of garbage, which may be far off.
        self.outbox.drop()
        self._transfer = None

    def receive(self, link: Link, data: bytes) -> Awaitable[None] | None:
        """Act on one frame. A frame that breaks the rules ends the session.

        What is left to do for a large one is returned, and must be done before the next.
        """
        if link is not self.link:
            return None
        try:
            if len(data) > LARGEST_PARSED:
                return self._take_in_parts(link, parts_of(data, self._state))
            if self._transfer is not None and (chunk := bare_chunk(data)) is not None:
                self._take_chunk(chunk)
            elif (layout := self._layouts.find(data)) is None or not self._relay(layout, data):
                frame = ClientFrame.FromString(data)
                if len(data) > AT_ONCE and count_entries(frame) > AT_ONCE:
                    return self._take_in_parts(link, parts_of(frame, self._state))
                if layout is None:
                    self._layouts.learn(frame, data)
                self._take_frame(frame, data, link.shares_memory)
        except DecodeError:
            self.close(InvalidArgument("a frame is not a ClientFrame message"))
        except Error as error:
            self.close(error)
        return None

    def was_too_busy(self) -> bool:
        """Whether a model has been too busy for a call, since this was last asked."""
        was, self._model_calls.was_too_busy = self._model_calls.was_too_busy, False
        return was

    def note_answer(self, seconds: float) -> None:
        """A reply has been sent over gRPC, that long after the client's last frame came."""
        is_alone = not (
            self.outbox.unsent or self.supervisor.backlog.jobs or self._model_calls.jobs
        )
        self._state.wakefulness.note_call(is_alone and seconds < _QUICK_ANSWER)

    def cancel(self, cancellation: Cancellation) -> None:
        if cancellation.reason.kind == Failure.TIMEOUT:
            reason: Error = Timeout("the call did not finish in time")
        else:
            reason = Cancelled("the call was cancelled")
        if cancellation.direct:
            self.supervisor.stop(cancellation.id, reason)
            return
        if cancellation.id <= self.last_id:
            self.supervisor.cancel(cancellation.id, reason)
            self._model_calls.cancel(cancellation.id, reason)
            return
        early = self._cancelled_early
        early[cancellation.id] = reason
        if len(early) > self._state.settings.max_queued_calls:
            del early[next(iter(early))]

    def status(self) -> ServerStatus.Session:
        supervisor, link = self.supervisor, self.link
        kind = "" if link is None else self.direct or ("unix" if link.shares_memory else "grpc")
        return ServerStatus.Session(
            number=self.number,
            peer=self._peer,
            transport="shared memory" if kind == "unix" else kind,
            link=kind,
            age_seconds=time.monotonic() - self._opened_at,
            calls=self._calls + supervisor.direct_calls,
            queued_calls=supervisor.queued_calls + len(self._model_calls.jobs),
            machines=len(supervisor.loads),
            memory=supervisor.measure_memory(),
            mapped_memory=supervisor.loads.size,
            handles=supervisor.gauge(Gauge.HANDLES),
            tensor_memory=supervisor.gauge(Gauge.TENSOR_MEMORY),
            worker_pid=supervisor.worker.pid if supervisor.worker else 0,
        )

    def _relay(self, layout: Layout, data: bytes) -> bool:
        """Hand on a repeated call without parsing it, unless there is something to decide."""
        holes, supervisor = layout.holes.unpack(data), self.supervisor
        request_id = unpadded(holes[0])
        is_plain = not (layout.is_placed or self._transfer or self._cancelled_early)
        if not is_plain or request_id <= self.last_id:
            return False
        job = RepeatedJob(request_id, data, self._deliver)
        try:
            if layout.for_model:
                if self._model_calls.unbegun:
                    return False
                self._model_calls.repeat(job, layout, holes[1:-1])
            elif layout.has_timeout or supervisor.worker is None:
                return False
            else:
                supervisor.backlog.add(job)
                supervisor.forward(data, request_id)
        except Error:
            return False
        self.last_id = request_id
        self._calls += 1
        self.outbox.acknowledge(unpadded(holes[-1]))
        self._apply_window()
        return True

    async def _take_in_parts(self, link: Link, parts: AsyncIterator[tuple[bytes, Bulk]]) -> None:
        """Other clients have their turns between the parts."""
        try:
            async for data, bulk in parts:
                if link is not self.link:
                    return
                self._take_frame(ClientFrame.FromString(data), data, link.shares_memory, bulk)
            return
        except Error as error:
            return self.close(error) if link is self.link else None
        except NoRoom:
            log.warning("no room for a frame (--max-queued-bytes)", extra={"session": self.number})
        # Its requests cannot be refused unread. After a broken link, the client sends them again.
        await asyncio.sleep(_PAUSE_FOR_ROOM)
        self.detach(link)
        link.end(None)

    def _take_frame(
        self, frame: ClientFrame, data: bytes, shares_memory: bool, bulk: Bulk = None
    ) -> None:
        if frame.acknowledged > self.outbox.acknowledged:
            self.outbox.acknowledge(frame.acknowledged)
            self._apply_window()
        if frame.close:
            self.close()
            return
        if frame.HasField("open"):
            raise InvalidArgument("only a stream's first frame may hold Open")
        for cancellation in frame.cancellations:
            self.cancel(cancellation)
        if frame.abandon and self._transfer is not None:
            job, self._transfer = self._transfer.job, None
            if job is not None:
                self._runner(job.request).fail(job, Cancelled("the call was cancelled"))
        forwarded = bool(frame.requests) and self._take_requests(frame, data, shares_memory, bulk)
        if frame.credits:
            self._model_calls.grant(frame.credits)
            if not forwarded:
                self._take_credits(frame)
        if chunk := frame.chunk:
            self._take_chunk(chunk)

    def _take_requests(
        self, frame: ClientFrame, data: bytes, shares_memory: bool, bulk: Bulk
    ) -> bool:
        """Say whether the worker could be given the frame unchanged, which is the usual case."""
        share = len(data) // len(frame.requests)
        complete: list[Job] = []
        for request in frame.requests:
            if self._transfer is not None:
                raise InvalidArgument(f"request {request.id} came in the middle of a payload")
            if request.id <= self.last_id:
                raise InvalidArgument(f"request {request.id} came after {self.last_id}")
            previous_id, self.last_id = self.last_id, request.id
            chunked = request.HasField("payload") and not shares_memory
            job = self._admit(request, share, chunked, bulk)
            if chunked and request.payload.size:
                self._transfer = _Transfer(job, request.payload.size, previous_id)
            elif job is not None:
                complete.append(job)
        for_models = self._model_calls.jobs
        is_whole = bulk is None and len(complete) == len(frame.requests)
        if is_whole and all(
            j.staged_at is None and not (for_models and j.request.id in for_models)
            for j in complete
        ):
            self.supervisor.forward(data, self.last_id)
            return True
        for job in complete:
            self._runner(job.request).dispatch(job)
        return False

    def _admit(self, request: Request, message_size: int, chunked: bool, bulk: Bulk) -> Job | None:
        self._calls += request.HasField("call")
        try:
            if self._cancelled_early and request.id in self._cancelled_early:
                raise self._cancelled_early.pop(request.id)
            if request.HasField("payload"):
                size, supervisor = request.payload.size, self.supervisor
                if not chunked and (end := request.payload.offset + size) not in CLIENT_HALF:
                    raise InvalidArgument(f"a payload ends at {end}, outside the client's memory")
                supervisor.backlog.quota.check_beside(size, supervisor.gauge(Gauge.TENSOR_MEMORY))
            runner = self._runner(request)
            return runner.admit(request, message_size, self._deliver, stage=chunked, bulk=bulk)
        except Error as error:
            if self.outbox.size > 2 * MAX_FRAME_SIZE:
                raise ResourceExhausted("the client does not acknowledge its replies") from None
            reply = refusal(request.id, error)
            if (recorder := self.supervisor.recorder) is not None:
                recorder.record(request, reply, time.monotonic_ns())
            self._deliver(reply, ServerFrame(replies=[reply]).SerializeToString())
            return None

    def _take_credits(self, frame: ClientFrame) -> None:
        supervisor = self.supervisor
        waiting = supervisor.worker.calls.unsent if supervisor.worker else 0
        if waiting > supervisor.backlog.quota.bytes + REPLY_WINDOW:
            raise ResourceExhausted("the client sends credits faster than they can be used")
        supervisor.grant(frame.credits)

    def _take_chunk(self, chunk: bytes | memoryview) -> None:
        transfer = self._transfer
        wanted = 0 if transfer is None else transfer.size - transfer.received
        if transfer is None or len(chunk) > wanted:
            raise InvalidArgument(f"a chunk of {len(chunk)} bytes came where {wanted} were due")
        job = transfer.job
        if job is not None:
            offset = job.request.payload.offset + transfer.received
            self.supervisor.requests.view(offset, len(chunk))[:] = chunk
        transfer.received += len(chunk)
        if transfer.received == transfer.size:
            self._transfer = None
            if job is not None:
                job.arrived_ns = time.monotonic_ns()
                self._runner(job.request).dispatch(job)

    def _runner(self, request: Request) -> Supervisor | ModelCalls:
        return self._model_calls if request.call.HasField("model") else self.supervisor

    def _release(self, payload: Extent) -> None:
        owner = self._model_calls if payload.offset in FRONT_HALF else self.supervisor
        owner.release(payload.offset)

    def _deliver(self, reply: Reply, frame: bytes) -> None:
        self.outbox.add(frame, reply.payload if reply.HasField("payload") else None)
        if self.link is not None:
            self.link.flush()
        self._apply_window()

    def _apply_window(self) -> None:
        self.supervisor.pause(self.outbox.size > REPLY_WINDOW)
