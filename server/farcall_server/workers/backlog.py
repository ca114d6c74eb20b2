"""The requests that the front has accepted and that are yet to be answered."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

from farcall_protos.v1.session_pb2 import ClientFrame, Reply, Request
from farcall_server.bulk import Bulk
from farcall_server.state import ServerState
from farcall_server.workers.gauges import Gauge, started_last
from farcall_server.workers.quota import Quota
from farcall_server.workers.space import FrontSpace
from farcall_session.failures import blame
from farcall_session.layouts import Layout
from farcall_vm.errors import Error, ResourceExhausted

# Given each reply of a request, and the serialised `ServerFrame` that holds just that reply.
# A `RepeatedJob` may be given its layout's reply instead, which has other numbers and tensors.
# Of a large frame's reply, only the head is given.
Receive: TypeAlias = Callable[[Reply, bytes], None]


class Job:
    """One unanswered request, and who gets its replies."""

    payload_size = 0
    bulk: Bulk = None
    is_release = False
    staged_at: int | None = None  # where the front has put its payload
    stays_warm = True  # whether those pages are kept for the next
    timer: asyncio.TimerHandle | None = None
    stopped: tuple[Error, int] | None = None  # why, and since when
    streaming = False  # whether a value has come
    # Offered a stream's value that came in a known layout, with its `busy_ns`. It may decline.
    pass_on: Callable[[Layout, bytes, int], bool] | None = None
    printed = 0  # what the replies before its last have cost, unless it is a stream

    def __init__(self, request: Request, message_size: int, receive: Receive, bulk: Bulk) -> None:
        self.id, self.request, self.bulk = request.id, request, bulk
        self.payload_size = request.payload.size if request.HasField("payload") else 0
        self.size = message_size + self.payload_size + len(bulk or b"")
        self.receive = receive
        self.is_release = request.HasField("release")
        self.arrived_ns = time.monotonic_ns()


class RepeatedJob(Job):
    """A call in a frame of a known layout, which is parsed only if something asks."""

    reply_layout: Layout | None = None  # once a reply has come in a known one
    reply_holes: tuple[Any, ...]

    def __init__(self, request_id: int, frame: bytes, receive: Receive) -> None:
        self.id, self.frame, self.size, self.receive = request_id, frame, len(frame), receive
        self.arrived_ns = time.monotonic_ns()

    @cached_property
    def request(self) -> Request:  # type: ignore[override]
        return ClientFrame.FromString(self.frame).requests[0]


class Backlog:
    """Jobs by id, within the limits on a queue. Their staged payloads lie in `space`."""

    def __init__(self, state: ServerState, space: FrontSpace) -> None:
        self.jobs: dict[int, Job] = {}
        self.quota = Quota(state.description.limits)
        self.payload_bytes = 0  # the part of the quota's bytes that lies in shared memory
        self._state = state
        self._space = space

    def add(self, job: Job, *, stage: bool = False) -> Job:
        """Raises if the request is refused. With `stage`, room is set aside for its payload."""
        state = self._state
        is_past_share = self.quota.take(size := job.size, job.is_release, state.draining)
        self.payload_bytes += job.payload_size
        self.jobs[job.id] = job
        state.queued_bytes += size
        try:
            if is_past_share:
                state.check_queued_bytes(size)
            if stage:
                job.staged_at = job.request.payload.offset = self._space.allocate(job.payload_size)
        except Error:
            self.remove(job.id)
            raise
        return job

    def remove(self, request_id: int) -> Job:
        job = self.jobs.pop(request_id)
        self.quota.give_back(job.size, job.is_release)
        self.payload_bytes -= job.payload_size
        self._state.queued_bytes -= job.size
        if job.timer is not None:
            job.timer.cancel()
        if job.staged_at is not None:
            self._space.free(job.staged_at, job.stays_warm)
        return job


def lost_with(gauges: memoryview, reason: Error, jobs: list[Job]) -> dict[Job, Error]:
    """Those of a dead worker's jobs that fail, and why. The others may go to the next."""
    # If it never came up, the next one may not either, so nothing is retried.
    came_up, started = gauges[Gauge.READY], started_last(gauges)
    lost = {job for job in jobs if job.streaming or job.id in started or not came_up}
    if isinstance(reason, ResourceExhausted):  # Parsing one may be what took the memory.
        lost |= {job for job in jobs if job.bulk is not None and job.id not in started}
    for job in jobs:
        # Only running a batch's calls alone shows whose fault it was. A stream cannot go back.
        if len(started) > 1 and job.id in started and job.stopped is None and not job.streaming:
            job.request.place.alone = True
            lost.remove(job)
    return {job: blame(reason, job.stopped is not None) for job in jobs if job in lost}
