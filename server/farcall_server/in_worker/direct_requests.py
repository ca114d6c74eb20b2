"""The requests that come over a direct link. The worker holds them to the front's rules."""

import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from farcall_protos.v1.session_pb2 import ClientFrame, ServerFrame, ServerLimits
from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.in_worker.direct_replies import DirectReplies, Result
from farcall_server.in_worker.host import WorkerHost
from farcall_server.monitoring.journal import Recorder
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.quota import Quota, check_timeout
from farcall_session.arena import CLIENT_HALF, Allocator, Arena, warm_size
from farcall_session.executor import Executor, Task
from farcall_session.failures import refusal
from farcall_session.frames import (
    MAX_FRAME_ENTRIES,
    READ_SIZE,
    FrameSplitter,
    check_entries,
    split_released,
)
from farcall_session.holes import unpadded
from farcall_session.layouts import ReadLayouts
from farcall_session.workspace import Workspace
from farcall_vm.errors import Cancelled, Error, InvalidArgument


class _DirectTask(Task):
    """A task, with what it holds of the queue's limits."""

    is_direct = True
    size: int
    is_release = False
    staged_at: int | None = None  # where the worker has put its payload


@dataclass
class _Transfer:
    """A payload on its way in. A refused request has no task, and its bytes are dropped."""

    task: _DirectTask | None
    missing: int
    previous_id: int


class DirectRequests:
    """The queue of a direct link, which outlives its sockets. One thread at a time may `read`."""

    def __init__(
        self,
        executor: Executor,
        workspace: Workspace,
        host: WorkerHost,
        arena: Arena,
        replies: DirectReplies,
        limits: ServerLimits,
        recorder: Recorder | None,
    ) -> None:
        self.last_id = 0
        # The client may take this thread's core at once, and send its next request.
        self.before_last_reply: Callable[[], None] = lambda: None
        self._executor = executor
        self._workspace = workspace
        self._host = host
        self._gauges = host.gauges
        self._arena = arena
        self._replies = replies
        self._recorder = recorder
        self._quota = Quota(limits)
        self._shares_memory: bool | None = None
        # A client on TCP makes no use of its half of the memory.
        self._staging = Allocator(arena, CLIENT_HALF, warm_size(limits.max_session_memory))
        self._splitter = FrameSplitter()
        self._layouts = ReadLayouts()
        self._transfer: _Transfer | None = None
        self._lock = threading.Lock()  # for the quota and the staging

    def begin(self, *, shares_memory: bool) -> None:
        """A new socket is about to be read."""
        if self._shares_memory is None and not shares_memory:
            self._staging.discard_free_pages()  # An earlier worker may have left some.
        self._shares_memory, self._splitter = shares_memory, FrameSplitter()

    def end(self) -> None:
        """The socket has ended. A request that had not arrived whole will be sent again."""
        transfer, self._transfer = self._transfer, None
        if transfer is not None and transfer.task is not None:
            self.last_id = transfer.previous_id
            self._gauges[Gauge.CALLS] -= transfer.task.request.HasField("call")
            self._unqueue(transfer.task)
            self._unstage(transfer.task.staged_at)

    def cancel_all(self) -> None:
        self._executor.cancel_all(Cancelled("the client has left its direct link"), self.last_id)

    def read(self, connection: socket.socket) -> None:
        """Take in what has arrived. A frame that breaks the rules raises an `Error`."""
        splitter, message = self._splitter, None
        if self._transfer is None:
            if not (data := connection.recv(READ_SIZE, socket.MSG_DONTWAIT)):
                raise ConnectionResetError
            if (message := splitter.feed(data)) is None:
                return
        while True:
            if message is not None:
                released, message = split_released(message)
                if released:
                    self._release(released)
            if message is None:
                pass
            elif (layout := self._layouts.find(message)) is None:
                self._layouts.learn(frame := ClientFrame.FromString(message), message)
                self._take_frame(frame, len(message))
            else:
                holes = layout.holes.unpack(message)
                if not self._replies.is_light:
                    self._replies.acknowledge(unpadded(holes[-1]))
                task = _DirectTask.repeating(self._workspace, layout, holes, self._send)
                task.size = len(message)
                self._gauges[Gauge.CALLS] += 1
                if self._admit(task, layout.has_timeout):
                    self._executor.submit(task)
            if self._transfer is not None:
                self._read_payload(connection, self._transfer)
            if (message := splitter.next()) is None:
                return

    def _take_frame(self, frame: ClientFrame, size: int) -> None:
        requests = frame.requests
        if size > MAX_FRAME_ENTRIES:
            check_entries(len(requests) + len(frame.credits))
        self._replies.acknowledge(frame.acknowledged)
        self._release(frame.released)
        for request in requests:
            if self._transfer is not None:
                raise InvalidArgument(f"request {request.id} came in the middle of a payload")
            task, previous_id = (
                _DirectTask.of(self._workspace, request, None, self._send),
                self.last_id,
            )
            operation = request.WhichOneof("operation")
            payload_size = request.payload.size if request.HasField("payload") else 0
            task.is_release, task.size = (
                operation == "release",
                size // len(requests) + payload_size,
            )
            self._gauges[Gauge.CALLS] += operation == "call"
            is_admitted = self._admit(task, request.HasField("timeout"), payload_size)
            if payload_size and not self._shares_memory:
                self._transfer = _Transfer(task if is_admitted else None, payload_size, previous_id)
            elif is_admitted:
                self._executor.submit(task)
        for credit in frame.credits:
            self._executor.grant(credit.id, credit.total)

    def _release(self, numbers: Sequence[int]) -> None:
        for at in range(1, len(numbers), 2):
            self._workspace.handles.release(numbers[at - 1], numbers[at])

    def _admit(self, task: _DirectTask, has_timeout: bool, payload_size: int = 0) -> bool:
        """Count the task, or else send its refusal."""
        if task.id <= self.last_id:
            raise InvalidArgument(f"request {task.id} came after {self.last_id}")
        self.last_id, gauges, quota, is_queued = task.id, self._gauges, self._quota, False
        try:
            if has_timeout:
                check_timeout(seconds := task.request.timeout)
                task.deadline_ns = task.arrived_ns + math.ceil(min(seconds, 1e9) * 1e9)
            with self._lock:
                is_past_share = quota.take(task.size, task.is_release, gauges[Gauge.DRAINING] != 0)
                gauges[Gauge.QUEUED_CALLS], gauges[Gauge.QUEUED_BYTES] = quota.requests, quota.bytes
            is_queued = True
            if is_past_share:
                self._host.ask(WorkerQuestion(queued_bytes=task.size))
            if task.layout.for_model if task.layout else task.request.call.HasField("model"):
                raise InvalidArgument("a published model is called through the front")
            if payload_size:
                quota.check_beside(payload_size, gauges[Gauge.TENSOR_MEMORY])
                self._find_payload(task, payload_size)
            return True
        except Error as error:
            if is_queued:
                self._unqueue(task)
            self._replies.check_room()
            reply = refusal(task.id, error)
            if self._recorder is not None:
                self._recorder.record(task.request, reply, task.arrived_ns)
            self._replies.send(ServerFrame(replies=[reply]).SerializeToString())
            return False

    def _find_payload(self, task: _DirectTask, size: int) -> None:
        offset = task.request.payload.offset
        if not self._shares_memory:
            with self._lock:
                offset = task.staged_at = self._staging.allocate(size)
        elif offset + size not in CLIENT_HALF:
            raise InvalidArgument(f"a payload ends at {offset + size}, outside the client's memory")
        task.incoming = self._arena.view(offset, size)

    def _read_payload(self, connection: socket.socket, transfer: _Transfer) -> None:
        task = transfer.task
        while transfer.missing:
            if task is None or task.incoming is None:
                room = memoryview(bytearray(min(transfer.missing, READ_SIZE)))
            else:
                room = task.incoming[-transfer.missing :]
            size = self._splitter.move_into(room) or connection.recv_into(
                room, 0, socket.MSG_DONTWAIT
            )
            if not size:
                raise ConnectionResetError
            transfer.missing -= size
        self._transfer = None
        if task is not None:
            task.arrived_ns = time.monotonic_ns()
            self._executor.submit(task)

    def _send(self, task: Task) -> None:
        assert isinstance(task, _DirectTask)
        # After a print the call goes on, and so does its clock.
        if not task.reply.printed:
            self._host.finished()
        replies, recorder, result = self._replies, self._recorder, None
        if not replies.is_light:
            replies.await_room()
        if (frame := task.encoded) is None or task.outgoing is not None:
            frame, result = self._encode(task)
        self._gauges[Gauge.SENDING] = 1
        if not task.reply.more:
            if recorder is not None and (recorder.wants_all or not task.encoded):
                reply = ServerFrame.FromString(frame).replies[0] if task.encoded else task.reply
                recorder.record(task.request, reply, task.arrived_ns)
            if self._gauges[Gauge.DRAINING] and self._quota.requests == 1:
                replies.send(frame, result)
                replies.await_delivery()  # The drain waits for it while it counts as queued.
                return self._unqueue(task)
            self._unqueue(task)
            if task.encoded and result is None and replies.is_light:  # so sending cannot block
                self.before_last_reply()
        replies.send(frame, result)

    def _encode(self, task: _DirectTask) -> tuple[bytes, Result | None]:
        frame = self._replies.space.encode(task, place=bool(self._shares_memory))
        staged_at, payload = None if task.reply.more else task.staged_at, task.outgoing
        if payload is None or not payload.parts:
            self._unstage(staged_at)
            return frame, None
        offset = task.outgoing_at if self._shares_memory else None
        self._host.borrower = self._replies.stop_borrowing
        return frame, Result(payload, offset, partial(self._unstage, staged_at))

    def _unqueue(self, task: _DirectTask) -> None:
        quota, gauges = self._quota, self._gauges
        with self._lock:
            quota.give_back(task.size, task.is_release)
            gauges[Gauge.QUEUED_CALLS], gauges[Gauge.QUEUED_BYTES] = quota.requests, quota.bytes

    def _unstage(self, offset: int | None) -> None:
        if offset is not None:
            with self._lock:
                self._staging.free(offset)
