"""A worker process: runs the requests of one session, or of one published model."""

import mmap
import os
import socket
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame
from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerQuestion, WorkerSetup
from farcall_server.in_worker.direct_link import DirectLink
from farcall_server.in_worker.direct_replies import DirectReplies
from farcall_server.in_worker.direct_requests import DirectRequests
from farcall_server.in_worker.front import Front, frames_from
from farcall_server.in_worker.host import WorkerHost
from farcall_server.in_worker.poller import Poller
from farcall_server.in_worker.replies import ReplySpace
from farcall_server.monitoring.journal import Journal
from farcall_server.monitoring.logs import forward_vm_logs
from farcall_server.workers.confinement import WorkerFolder
from farcall_server.workers.gauges import GAUGES_SIZE, Gauge, split_gauges
from farcall_session.arena import Arena
from farcall_session.executor import Executor, InOrder, Task
from farcall_session.failures import error_from
from farcall_session.frames import READ_SIZE, FrameSplitter
from farcall_session.layouts import ReadLayouts
from farcall_session.models.scheduler import Batching
from farcall_session.workspace import Workspace
from farcall_vm.engines.base import EngineOptions
from farcall_vm.limits import Limits
from farcall_vm.target.messages import target_from_proto


class Descriptors(NamedTuple):
    """All that a worker is given."""

    calls: int
    control: int
    questions: int
    requests: int
    replies: int
    gauges: int


class Worker:
    """An executor, fed by the front's pipe and by a client's direct link.

    A second thread reads the control pipe, so that a cancel does not wait behind its call.
    """

    def __init__(self, descriptors: Descriptors, folder: WorkerFolder | None) -> None:
        self._sockets_handed: deque[int] = deque()
        self._control = frames_from(socket.socket(fileno=descriptors.control), self._sockets_handed)
        setup = WorkerSetup.FromString(next(self._control))
        self._gauges, tally = split_gauges(memoryview(mmap.mmap(descriptors.gauges, GAUGES_SIZE)))
        self._calls, front = socket.socket(fileno=descriptors.calls), Front(descriptors.questions)
        host = WorkerHost(self._gauges, front, self._calls, check_blobs=setup.check_blobs)
        self._host = host
        forward_vm_logs(host.log, setup.log_level)
        self._workspace = workspace = _workspace(setup, host, folder)
        if setup.stateless:
            workspace.handles.refusal = "a stateless call cannot return a closure; use a session"
        self._is_model = is_model = setup.HasField("model")
        self._scheduler = (
            Batching(workspace, setup.model, setup.was_served) if is_model else InOrder(workspace)
        )
        self._executor = Executor(self._scheduler)
        limits = setup.server.limits
        host.max_call_time = limits.max_call_time
        unread = [(extent.offset, extent.size) for extent in setup.unread]
        self._replies = ReplySpace(
            descriptors.replies, descriptors.requests, limits.max_session_memory, unread
        )
        workspace.budget.in_transit = self._replies.in_transit
        self._requests = Arena(descriptors.requests)
        self._splitter = FrameSplitter()
        self._layouts = ReadLayouts()
        self._poller = Poller()
        self._poller.add(descriptors.calls, self._read_calls)
        journal = Journal(tally, host.log, counting=setup.counting, log_level=setup.log_level)
        self._direct_replies = DirectReplies(self._replies, self._gauges)
        requests = DirectRequests(
            self._executor,
            workspace,
            host,
            self._requests,
            self._direct_replies,
            limits,
            journal.recorder(setup.caller),
        )
        self._direct = DirectLink(requests, self._direct_replies, self._poller)

    def run(self) -> None:
        threading.Thread(target=self._obey_control, name="control", daemon=True).start()
        self._gauges[Gauge.READY] = 1
        self._executor.run(self._receive)

    def _receive(self, seconds: float | None) -> bool:
        self._gauges[Gauge.HANDLES] = len(self._workspace.handles)
        self._gauges[Gauge.TENSOR_MEMORY] = self._workspace.budget.used
        if self._host.has_failed:
            self._host.has_failed = False
            if any(device.is_lost() for device in self._workspace.devices.values()):
                self._host.ask(WorkerQuestion(broken="its GPU's context was lost"))
        self._poller.wait(seconds)
        if self._is_model:  # Nobody's turn or deadline is to be hidden behind a full pipe.
            held_back = self._gauges[Gauge.HELD_BACK]
            while self._executor.last_id < held_back:
                self._poller.wait(None)
        return True

    def _read_calls(self) -> None:
        """Everything that has come is read, so that it can form batches."""
        while True:
            try:
                data = self._calls.recv(READ_SIZE, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not data:
                os._exit(0)
            for message in self._splitter.frames(data):
                self._take_frame(message)
            if len(data) < READ_SIZE:
                return

    def _take_frame(self, message: bytes) -> None:
        executor, workspace, send = self._executor, self._workspace, self._send_to_front
        if (layout := self._layouts.find(message)) is not None and self._scheduler.takes_layouts():
            holes = layout.holes.unpack(message)
            return executor.submit(Task.repeating(workspace, layout, holes, send))
        frame = ClientFrame.FromString(message)
        if layout is None:
            self._layouts.learn(frame, message)
        for request in frame.requests:
            payload = None
            if request.HasField("payload"):
                payload = self._requests.view(request.payload.offset, request.payload.size)
            executor.submit(Task.of(workspace, request, payload, send))
        for credit in frame.credits:
            executor.grant(credit.id, credit.total)
        for cancellation in frame.cancellations:
            self._cancel(cancellation)

    def _send_to_front(self, task: Task) -> None:
        # After a print the call goes on, and so does its clock.
        if has_paused := not task.reply.printed:
            self._host.finished()
        # A value with a payload is not held, since the next may wait for the front to take it.
        is_value = has_paused and task.reply.more and not (task.outgoing and task.outgoing.parts)
        self._host.send(self._replies.encode(task, place=True), is_value=is_value)

    def _obey_control(self) -> None:
        for message in self._control:
            self._gauges[Gauge.HEARD] += 1
            control = WorkerControl.FromString(message)
            for cancellation in control.cancellations:
                self._cancel(cancellation)
                self._poller.wake()
            for offset in control.released:
                self._replies.free(offset)
            # The descriptor is missing if this process has run out of them.
            if control.HasField("link") and self._sockets_handed:
                connection = socket.socket(fileno=self._sockets_handed.popleft())
                self._direct.replace(connection, control.link.acknowledged)
            if control.leave:
                self._direct.replace(None, 0)

    def _cancel(self, cancellation: Cancellation) -> None:
        reason = error_from(cancellation.reason.kind, cancellation.reason.message)
        self._executor.cancel(cancellation.id, reason)


def _workspace(setup: WorkerSetup, host: WorkerHost, folder: WorkerFolder | None) -> Workspace:
    limits = setup.server.limits
    return Workspace(
        [target_from_proto(target) for target in setup.server.targets],
        host.fetch,
        limits=Limits(
            max_instructions=limits.max_instructions,
            max_registers=limits.max_registers,
            max_call_depth=limits.max_call_depth,
            max_nesting=limits.max_nesting,
            max_memory=limits.max_session_memory,
        ),
        options=EngineOptions(
            allow_native=setup.allow_native,
            cache_dir=folder.prepared if folder else Path(setup.cache_folder),
            borrow=host.borrow if folder else None,
            in_worker=True,
        ),
        host=host,
        generation=setup.generation,
        lost={worker.generation: worker.reason for worker in setup.lost},
        restore=setup.restore,
        shared=setup.shared,
        jit=not setup.no_jit,
    )
