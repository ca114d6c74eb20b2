"""The one loop that runs requests: in a worker or on a thread, for a session or for a model."""

import copy
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

from farcall_protos.v1.session_pb2 import Request
from farcall_session.exchange import Exchange
from farcall_session.holes import unpadded
from farcall_session.layouts import Layout
from farcall_session.operations import Steps, perform
from farcall_session.repeats import repeat
from farcall_session.workspace import Workspace
from farcall_vm.errors import Error

# Sends a task's reply. The tensors may change once the next task starts.
Send: TypeAlias = Callable[["Task"], None]
# Takes in requests, waiting up to that many seconds or without end, and says whether to go on.
Receive: TypeAlias = Callable[[float | None], bool]


class Task(Exchange):
    """A request from its arrival to its last reply, and the way back to whoever sent it."""

    send: Send
    steps: Steps | None = None
    sent = 0  # values of a stream
    credit = 0
    deadline_ns = 0  # where nobody else keeps its clock
    grace = -math.inf  # the seconds that a model's call may still run out of turn
    shares: dict[str, Any] | None = None  # by linked model: its part of the last joined run

    @classmethod
    def of(
        cls, workspace: Workspace, request: Request, incoming: memoryview | None, send: Send
    ) -> Self:
        task = cls(workspace, request.id, request, incoming)
        task.send = send
        return task

    @classmethod
    def repeating(
        cls, workspace: Workspace, layout: Layout, holes: tuple[Any, ...], send: Send
    ) -> Self:
        """The call in a frame of that layout."""
        task = cls(workspace, unpadded(holes[0]), layout.request, None)
        task.send, task.layout, task.holes = send, layout, holes
        return task

    def forward_prints(self) -> None:
        task = weakref.ref(self)  # A cycle would keep its tensors.
        self.context.print_to(lambda text: _send_printed(task(), text))


def _send_printed(task: Task | None, text: str) -> None:
    if task is not None:
        # A copy, so that the reply that is being written stays as it is.
        aside = copy.copy(task)
        reply = aside.begin_reply()
        reply.more, reply.printed = True, text
        aside.send(aside)


class InOrder:
    """A session's scheduler. Requests start in order; a stream queues again after each value."""

    def __init__(self, workspace: Workspace) -> None:
        self.ready: deque[Task] = deque()
        self._workspace = workspace

    def takes_layouts(self) -> bool:
        """Whether a call may be added as it came in a layout, to be run by that layout's plan."""
        return True

    def add(self, task: Task) -> None:
        self.ready.append(task)

    def resume(self, task: Task) -> None:
        """Queue a stream or a paused call again. Any thread may call this and `stopping`."""
        self.ready.append(task)

    def stopping(self, task: Task) -> None:
        """The task has been stopped, and may be answered out of turn."""

    def delay(self) -> float | None:
        """In how many seconds there is something to run, or None if nothing waits."""
        return 0 if self.ready else None

    def take(self) -> Iterable[Task]:
        """The tasks to run now. Each has had its turn when the next is asked for."""
        tasks = (self.ready.popleft(),)
        self._workspace.host.starting(tasks)
        return tasks

    def perform(self, task: Task, start: int) -> Steps | None:
        """Run a new task up to its first reply or pause, and give the steps that are left."""
        if task.layout is None:
            return perform(task, task.begin_reply())
        repeat(task, task.layout, start)
        return None


class Executor:
    """The loop that runs tasks as its scheduler gives them, and stops cancelled ones.

    One thread runs it. Any other may call the rest, and must then end that thread's `receive`.
    """

    def __init__(self, scheduler: InOrder) -> None:
        self._scheduler = scheduler
        self._tasks: dict[int, Task] = {}
        self._suspended: set[int] = set()
        self._cancelled_early: dict[int, Error] = {}
        self.last_id = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._tasks)

    def run(self, receive: Receive) -> None:
        scheduler = self._scheduler
        while receive(scheduler.delay()):
            if scheduler.delay() == 0:
                self._run_next()

    def submit(self, task: Task) -> None:
        with self._lock:
            self.last_id = request_id = task.id
            self._tasks[request_id] = task
            if early := self._cancelled_early:
                task.context.stopped = early.pop(request_id, None)
                while early and (oldest := next(iter(early))) < request_id:
                    del early[oldest]  # It was refused, or never came.
        self._scheduler.add(task)

    def cancel(self, request_id: int, reason: Error) -> None:
        """Stop a request, even one yet to be submitted."""
        with self._lock:
            if task := self._tasks.get(request_id):
                task.context.stop(reason)
                self._scheduler.stopping(task)
            elif request_id > self.last_id:
                self._cancelled_early[request_id] = reason
        self.grant(request_id, 0)

    def cancel_all(self, reason: Error, last_id: float = math.inf) -> None:
        for request_id in list(self._tasks):
            if request_id <= last_id:
                self.cancel(request_id, reason)

    def grant(self, request_id: int, credit: int) -> None:
        """Raise a stream's credit, and queue it again if it can now go on or has been stopped."""
        with self._lock:
            if task := self._tasks.get(request_id):
                task.credit = max(task.credit, credit)
                can_go_on = task.context.stopped is not None or task.sent < task.credit
                if can_go_on and request_id in self._suspended:
                    self._suspended.remove(request_id)
                    self._scheduler.resume(task)

    def _run_next(self) -> None:
        """Run each of the next tasks until it pauses or has a reply, and send that."""
        for task in self._scheduler.take():
            task.resumed_ns = start = time.perf_counter_ns()
            try:
                if task.context.stopped is not None:
                    raise task.context.stopped
                if task.steps is None:
                    task.steps = self._scheduler.perform(task, start)
                else:
                    next(task.steps)
                if task.paused_at is not None:
                    task.ran_ns += time.perf_counter_ns() - start
                    task.workspace.host.finished()
                    self._scheduler.resume(task)
                    continue
                task.send(task) if task.encoded else _send(task, start)
            # Also SystemExit, which a plugin may raise.
            except BaseException as error:
                task.fail(error)
                _send(task, start)
                # The stored reason would keep the call's frames, and their tensors, in a cycle.
                error.__traceback__ = None
                task.workspace.host.has_failed = True
            if task.steps is not None and task.reply.more:
                task.forget_reply()
                task.sent, task.ran_ns, task.batch_rows, task.news = task.sent + 1, 0, 0, None
                if task.sent < task.credit:
                    self._scheduler.resume(task)
                else:
                    self._suspended.add(task.id)
                    self.grant(task.id, task.request.call.stream.credit)
                continue
            if task.steps is not None:
                task.steps.close()
                task.steps = task.paused_at = None
            del self._tasks[task.id]


def _send(task: Task, start: int) -> None:
    if task.news is not None:
        task.reply.MergeFrom(task.news)
    if task.batch_rows:
        task.reply.batch_rows = task.batch_rows
    if task.linked_rows:
        task.reply.linked_batches[task.linked_rows] += 1
    task.reply.busy_ns = time.perf_counter_ns() - start + task.ran_ns
    task.send(task)
