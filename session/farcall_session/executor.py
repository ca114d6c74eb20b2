"""Decides which request runs next, and stops those that are cancelled."""

import threading
import time
from collections import deque
from collections.abc import Callable

from farcall_protos.v1.session_pb2 import Request, ServerFrame
from farcall_session.exchange import Exchange
from farcall_session.operations import Steps, perform
from farcall_session.workspace import Workspace
from farcall_vm.errors import Error
from farcall_vm.wire.tensors import Payload


class Task(Exchange):
    __slots__ = ("credit", "sent", "steps")

    def __init__(self, workspace: Workspace, request: Request, incoming: memoryview | None) -> None:
        super().__init__(workspace, request, incoming)
        self.steps: Steps | None = None
        self.sent = 0
        self.credit = 0


class Executor:
    """Requests start in order. A stream goes to the back of the queue after each value.

    One thread drives it; only `cancel` may come from another. `send` must have copied the payload
    when it returns, since a stream may go on to change those tensors.
    """

    def __init__(
        self, workspace: Workspace, send: Callable[[ServerFrame, Payload | None], None]
    ) -> None:
        self.workspace = workspace
        self.ready: deque[Task] = deque()
        self._send = send
        self._perform = perform
        self._tasks: dict[int, Task] = {}
        self._suspended: set[int] = set()
        self._cancelled_early: dict[int, Error] = {}
        self._last_id = 0
        self._lock = threading.Lock()

    def submit(self, request: Request, payload: memoryview | None) -> None:
        task = Task(self.workspace, request, payload)
        with self._lock:
            self._last_id = request_id = request.id
            self._tasks[request_id] = task
            if self._cancelled_early:
                task.context.stopped = self._cancelled_early.pop(request_id, None)
        self.ready.append(task)

    def cancel(self, request_id: int, reason: Error) -> None:
        """Stop a request, even one yet to be submitted. A suspended stream needs `wake` too."""
        with self._lock:
            if task := self._tasks.get(request_id):
                task.context.stop(reason)
            elif request_id > self._last_id:
                self._cancelled_early[request_id] = reason

    def wake(self, request_id: int, credit: int = 0) -> None:
        """Raise a stream's credit, and queue it again if it can now go on or has been stopped."""
        if task := self._tasks.get(request_id):
            task.credit = max(task.credit, credit)
            can_end = task.context.stopped is not None
            if request_id in self._suspended and (can_end or task.sent < task.credit):
                self._suspended.remove(request_id)
                self.ready.append(task)

    def cancel_all(self, reason: Error) -> None:
        with self._lock:
            for task in self._tasks.values():
                task.context.stop(reason)

    def clear(self) -> None:
        """Drop all that the session holds."""
        self.ready.clear()
        self._tasks.clear()
        del self.workspace

    def step(self) -> None:
        """Run the first ready request until it has a reply, and send that."""
        task = self.ready.popleft()
        start = time.perf_counter_ns()
        reply = task.begin_reply()
        try:
            task.context.check()
            if task.steps is None:
                task.steps = self._perform(task, reply)
            else:
                task.steps.send(reply)
            reply.busy_ns = time.perf_counter_ns() - start
            self._send(task.frame, task.outgoing)
        # Also SystemExit, which a plugin may raise.
        except BaseException as error:
            reply = task.fail(error)
            reply.busy_ns = time.perf_counter_ns() - start
            self._send(task.frame, None)
            # The stored reason would keep the call's frames, and their tensors, in a cycle.
            error.__traceback__ = None
        task.outgoing = None
        if reply.more:
            task.sent += 1
            self._suspended.add(reply.id)
            self.wake(reply.id, task.request.call.stream.credit)
            return
        if task.steps is not None:
            task.steps.close()
            task.steps = None
        with self._lock:
            del self._tasks[reply.id]
