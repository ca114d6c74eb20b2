"""A worker process: runs one session's requests as they come down its pipe."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, ServerFrame
from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerSetup
from farcall_server.workers.device_locks import DeviceLocks, WorkerHost
from farcall_server.workers.memory import Gauge, map_gauges
from farcall_session.arena import WORKER_HALF, Allocator, Arena, warm_size
from farcall_session.executor import Executor
from farcall_session.failures import error_from
from farcall_session.frames import MAX_FRAME_SIZE, READ_SIZE, FrameSplitter, with_length
from farcall_session.workspace import Workspace
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import InvalidExecutable, NotFound, ResourceExhausted
from farcall_vm.limits import Limits
from farcall_vm.target.messages import target_from_proto
from farcall_vm.wire.tensors import Payload

# The worker waits for its client once this many bytes of replies lie unread.
_UNREAD_LIMIT = 256 << 20


class Descriptors(NamedTuple):
    calls: int
    control: int
    requests: int
    replies: int
    gauges: int
    locks: int


def read_setup(descriptors: Descriptors) -> tuple[WorkerSetup, Iterator[bytes]]:
    """The first message on the control pipe, and those to come."""
    control = _frames_from(socket.socket(fileno=descriptors.control))
    return WorkerSetup.FromString(next(control)), control


class Worker:
    def __init__(
        self, descriptors: Descriptors, setup: WorkerSetup, control: Iterator[bytes]
    ) -> None:
        self._calls = socket.socket(fileno=descriptors.calls)
        self._splitter = FrameSplitter()
        self._control = control
        self._gauges = map_gauges(descriptors.gauges)
        self._requests, self._replies = Arena(descriptors.requests), Arena(descriptors.replies)
        self._max_memory = setup.server.limits.max_session_memory
        unread = [(extent.offset, extent.size) for extent in setup.unread]
        self._space = Allocator(self._replies, WORKER_HALF, warm_size(self._max_memory), unread)
        self._space_freed = threading.Condition()
        self._host = WorkerHost(DeviceLocks(descriptors.locks), setup.lock_slot, self._gauges)
        self._executor = Executor(_workspace(setup, self._host), self._send)

    def run(self) -> None:
        threading.Thread(target=self._obey_control, name="control", daemon=True).start()
        executor, gauges = self._executor, self._gauges
        workspace = executor.workspace
        gauges[Gauge.READY] = 1
        while True:
            # A stream keeps the queue from emptying, so look for new requests between its values.
            if not executor.ready or executor.ready[0].steps is not None:
                self._receive(socket.MSG_DONTWAIT if executor.ready else 0)
            if executor.ready:
                task = executor.ready[0]
                gauges[Gauge.RUNNING_SINCE] = time.monotonic_ns()
                gauges[Gauge.RUNNING] = request_id = task.request.id
                if task.steps is None:
                    gauges[Gauge.LAST_STARTED] = request_id
                del task
                executor.step()
                gauges[Gauge.HANDLES] = len(workspace.handles)
                gauges[Gauge.TENSOR_MEMORY] = workspace.budget.used

    def _receive(self, flags: int) -> bool:
        """Say whether more may be waiting."""
        try:
            data = self._calls.recv(READ_SIZE, flags)
        except BlockingIOError:
            return False
        if not data:
            os._exit(0)
        executor = self._executor
        for message in self._splitter.feed(data):
            frame = ClientFrame.FromString(message)
            for request in frame.requests:
                payload = None
                if request.HasField("payload"):
                    payload = self._requests.view(request.payload.offset, request.payload.size)
                executor.submit(request, payload)
            for credit in frame.credits:
                executor.wake(credit.id, credit.total)
            for cancellation in frame.cancellations:
                self._cancel(cancellation)
                executor.wake(cancellation.id)
        return len(data) == READ_SIZE

    def _send(self, frame: ServerFrame, payload: Payload | None) -> None:
        # From here on it is the client that the worker may wait for, and no clock runs.
        self._gauges[Gauge.RUNNING] = 0
        self._host.end_turn()
        if payload is not None and payload.parts:
            _check_size(frame.ByteSize(), MAX_FRAME_SIZE, "less its large tensors")
            _check_size(payload.size, self._max_memory, "in all (--max-session-memory)")
            extent = frame.replies[0].payload
            extent.offset, extent.size = self._place(payload), payload.size
        data = frame.SerializeToString()
        _check_size(len(data), MAX_FRAME_SIZE + 64, "less its large tensors")
        self._calls.sendall(with_length(data))

    def _place(self, payload: Payload) -> int:
        limit = min(_UNREAD_LIMIT, self._max_memory // 4)
        with self._space_freed:
            self._space_freed.wait_for(lambda: self._space.used <= limit)
            offset = self._space.allocate(payload.size)
        payload.write_into(self._replies.view(offset, payload.size))
        return offset

    def _obey_control(self) -> None:
        for message in self._control:
            control = WorkerControl.FromString(message)
            for cancellation in control.cancellations:
                self._cancel(cancellation)
            with self._space_freed:
                for offset in control.released:
                    self._space.free(offset)
                self._space_freed.notify()

    def _cancel(self, cancellation: Cancellation) -> None:
        reason = error_from(cancellation.reason.kind, cancellation.reason.message)
        self._executor.cancel(cancellation.id, reason)


def _check_size(size: int, limit: int, which: str) -> None:
    if size > limit:
        raise ResourceExhausted(f"a result of {size:,} bytes passes the limit of {limit:,} {which}")


def _frames_from(pipe: socket.socket) -> Iterator[bytes]:
    splitter = FrameSplitter()
    while data := pipe.recv(READ_SIZE):
        yield from splitter.feed(data)
    os._exit(0)


def _workspace(setup: WorkerSetup, host: WorkerHost) -> Workspace:
    def fetch(digest: str) -> Blob:
        path = Path(setup.blob_folder, digest)
        try:
            blob = Blob.map_file(path, None if setup.check_blobs else digest)
        except FileNotFoundError:
            raise NotFound(f"blob {digest} is not in the store; upload it") from None
        if blob.digest != digest:
            raise InvalidExecutable(f"blob {digest} was damaged on the server's disk")
        return blob

    limits = setup.server.limits
    return Workspace(
        [target_from_proto(target) for target in setup.server.targets],
        fetch,
        limits=Limits(
            max_instructions=limits.max_instructions,
            max_registers=limits.max_registers,
            max_call_depth=limits.max_call_depth,
            max_nesting=limits.max_nesting,
            max_memory=limits.max_session_memory,
        ),
        options=EngineOptions(
            allow_native=setup.allow_native, cache_dir=Path(setup.cache_folder), in_worker=True
        ),
        host=host,
        generation=setup.generation,
        lost={worker.generation: worker.reason for worker in setup.lost},
        restore=setup.restore,
    )
