"""How a batch is stopped, given that its calls are stopped one by one."""

import threading
import time
from collections.abc import Sequence

from farcall_session.executor import Task
from farcall_vm.context import CallContext
from farcall_vm.errors import Cancelled


class SharedRun:
    """The context of a batch. It stops with all of its calls, or with any once it is overdue."""

    def __init__(self, tasks: Sequence[Task], overdue_at: float) -> None:
        self._tasks = tasks
        self._overdue_at = overdue_at
        self._context = CallContext()
        self._timer: threading.Timer | None = None

    def __enter__(self) -> CallContext:
        for task in self._tasks:
            task.context.interrupt = self._reconsider
        self._reconsider()
        return self._context

    def __exit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.context.interrupt = None
        if self._timer is not None:
            self._timer.cancel()
        self._context.stopped = None  # Its traceback would keep the batch's tensors in a cycle.

    def _reconsider(self) -> None:
        stopped = [task.context.stopped is not None for task in self._tasks]
        if not any(stopped):
            return
        reason = Cancelled("the batch was stopped")
        if all(stopped) or (seconds := self._overdue_at - time.monotonic()) <= 0:
            self._context.stop(reason)
        elif self._timer is None:
            self._timer = threading.Timer(seconds, self._context.stop, [reason])
            self._timer.daemon = True
            self._timer.start()
