"""An executor on a thread of this process."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from farcall_protos.v1.session_pb2 import Request
from farcall_session.executor import Executor, InOrder, Send, Task
from farcall_session.layouts import Layout
from farcall_session.workspace import Workspace
from farcall_vm.errors import Error


class ExecutorThread:
    """A thread that runs requests as a worker would. Any thread may call its methods."""

    def __init__(
        self, workspace: Workspace, scheduler: Callable[[Workspace], InOrder], send: Send
    ) -> None:
        self._workspace = workspace
        self._executor = Executor(scheduler(workspace))
        self._send = send
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._retired = False
        self.thread = threading.Thread(target=self._run, name="farcall executor", daemon=True)
        self.thread.start()

    def do(self, action: Callable[[], None]) -> None:
        """Have the thread do this between two tasks."""
        self._inbox.put(action)

    def submit(self, request: Request, payload: memoryview | None) -> None:
        task = Task.of(self._workspace, request, payload, self._send)
        self._inbox.put(partial(self._executor.submit, task))

    def repeat(self, layout: Layout, holes: tuple[Any, ...]) -> None:
        task = Task.repeating(self._workspace, layout, holes, self._send)
        self._inbox.put(partial(self._executor.submit, task))

    def repeat_here(self, layout: Layout, holes: tuple[Any, ...]) -> bytes | None:
        """The reply to a call that is briefer than waking the thread, run on the caller's.

        It has no effects, so where this gives None it can be submitted as usual.
        """
        if (plan := self._workspace.plans.get(layout)) is None or not plan.is_brief:
            return None
        task = Task.repeating(self._workspace, layout, holes, self._send)
        try:
            plan.perform(task, time.perf_counter_ns())
        except Error as error:
            # The graph's own failure comes again. Any other was raised by a signal handler.
            try:
                plan.perform(task, time.perf_counter_ns())
            except Error:
                return None
            raise _first_cause(error) from None
        return task.encoded

    def cancel(self, request_id: int, reason: Error) -> None:
        self._executor.cancel(request_id, reason)
        self.grant(request_id, 0)

    def grant(self, request_id: int, credit: int) -> None:
        self._inbox.put(partial(self._executor.grant, request_id, credit))

    def retire(self) -> None:
        """End once all that has been submitted has finished."""
        self._inbox.put(partial(setattr, self, "_retired", True))

    def stop(self, reason: Error) -> None:
        self._executor.cancel_all(reason)
        self._inbox.put(partial(self._executor.cancel_all, reason))
        self.retire()

    def _run(self) -> None:
        self._executor.run(self._receive)
        self._workspace.clear()

    def _receive(self, seconds: float | None) -> bool:
        inbox = self._inbox
        if self._retired and not len(self._executor):
            return False
        try:
            if seconds != 0:
                inbox.get(timeout=seconds)()
            while not inbox.empty():
                inbox.get()()
        except queue.Empty:
            pass
        return True


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, Error) and error.__context__ is not None:
        error = error.__context__
    return error
