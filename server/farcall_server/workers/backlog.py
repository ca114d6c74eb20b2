"""The requests that a worker has been given and has not finished, and what they hold."""

import asyncio
import time

from farcall_protos.v1.session_pb2 import Load, Reply, Request
from farcall_server.monitoring.journal import Recorder
from farcall_server.state import ServerState
from farcall_session.arena import Allocator
from farcall_vm.errors import Error, InvalidArgument, ResourceExhausted, Unavailable


class Job:
    __slots__ = ("arrived_ns", "request", "size", "staged_at", "stopped", "timer")

    def __init__(self, request: Request, size: int) -> None:
        self.request = request
        self.size = size  # of the message and its payload
        self.arrived_ns = time.monotonic_ns()
        self.staged_at: int | None = None  # where the front has put its payload
        self.timer: asyncio.TimerHandle | None = None
        self.stopped: tuple[Error, int] | None = None  # why, and since when


class Backlog:
    """Bounds the queue, and keeps loaded executables in the store."""

    def __init__(self, state: ServerState, space: Allocator) -> None:
        self.jobs: dict[int, Job] = {}
        self.loads: dict[int, Load] = {}
        self.queued_bytes = 0
        self.recorder: Recorder | None = None
        self._state = state
        self._space = space
        self._releases = 0

    def add(self, request: Request, message_size: int, *, stage: bool) -> Job:
        """Raises if the request is refused. With `stage`, room is set aside for its payload."""
        state, settings = self._state, self._state.settings
        size = message_size + (request.payload.size if request.HasField("payload") else 0)
        operation = request.WhichOneof("operation")
        # Refusing a release would leak, so releases have an allowance of their own.
        queued = self._releases if operation == "release" else len(self.jobs) - self._releases
        if queued >= settings.max_queued_calls:
            raise ResourceExhausted(f"{queued} calls are queued already (--max-queued-calls)")
        if self.queued_bytes + size > settings.max_session_memory:
            raise ResourceExhausted(
                f"{size:,} bytes, after {self.queued_bytes:,} that are queued, pass the session's "
                f"limit of {settings.max_session_memory:,} (--max-session-memory)"
            )
        job = Job(request, size)
        if operation == "release":
            self._releases += 1
        elif state.draining:
            raise Unavailable("the server is shutting down")
        elif self.queued_bytes + size > settings.max_queued_bytes // settings.max_sessions:
            # Up to its even share a queue is never refused, so a greedy one cannot starve it.
            state.check_queue_room(size)
        if stage:
            job.staged_at = request.payload.offset = self._space.allocate(request.payload.size)
        self.jobs[request.id] = job
        self.queued_bytes += size
        state.queued_bytes += size
        return job

    def remove(self, request_id: int) -> Job:
        job = self.jobs.pop(request_id)
        self.queued_bytes -= job.size
        self._state.queued_bytes -= job.size
        if job.timer is not None:
            job.timer.cancel()
        if job.staged_at is not None:
            self._space.free(job.staged_at)
        if job.request.HasField("release"):
            self._releases -= 1
            for machine in job.request.release.machines:
                self.drop_load(machine)
        return job

    def finish(self, reply: Reply) -> Job:
        job = self.remove(reply.id)
        if self.recorder is not None:
            self.recorder.record(job.request, reply, job.arrived_ns)
        if job.request.HasField("load"):
            if reply.HasField("failure"):
                self.drop_load(job.request.load.machine)
            self._state.store.make_room()  # The worker may have cached a prepared kernel.
        return job

    def add_load(self, load: Load) -> None:
        if load.machine in self.loads:
            raise InvalidArgument(f"machine {load.machine} is loaded already")
        self._state.store.hold({load.digest, *load.blobs})
        # A copy, or it would keep the whole frame that it came in.
        self.loads[load.machine] = Load.FromString(load.SerializeToString())

    def drop_load(self, machine: int) -> None:
        if (load := self.loads.pop(machine, None)) is not None:
            self._state.store.let_go({load.digest, *load.blobs})

    def discard_free_pages(self) -> None:
        self._space.discard_free_pages()

    def clear(self) -> None:
        for request_id in list(self.jobs):
            self.remove(request_id)
        for machine in list(self.loads):
            self.drop_load(machine)
