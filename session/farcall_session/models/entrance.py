"""Where calls that do not stream wait until they may run side by side."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from farcall_protos.v1.models_pb2 import Batching
from farcall_session.executor import Task
from farcall_session.models.model_queue import MAX_CALLS_IN_BATCH, ModelQueue, Waiting
from farcall_session.models.run_times import RunTimes, kind_of

T = TypeVar("T")


class Entrance(Generic[T]):
    """A queue that lets `max_batch` calls be under way. With more, all would be slow, and late.

    It foresees their times as if they ran in batches, each as long as a call usually lasts.
    """

    def __init__(self, batching: Batching, refuse: Callable[[Waiting[T], float], None]) -> None:
        self._times = RunTimes()
        self._places = min(batching.max_batch, MAX_CALLS_IN_BATCH)
        self._inside: dict[Task, tuple[str, float]] = {}  # each one's function and start
        self.queue = ModelQueue(batching, self._times, time.monotonic, refuse)

    def add(self, call: Waiting[T]) -> None:
        call.key, call.rows, call.size = call.function, 1, 0
        self.queue.add(call)

    def delay(self) -> float | None:
        return self.queue.delay() if len(self._inside) < self._places else None

    def take(self, task_of: Callable[[T], Task]) -> list[Task]:
        calls, now = self.queue.take(self._places - len(self._inside)), time.monotonic()
        entering = {task_of(call.call): (call.function, now) for call in calls}
        self._inside |= entering
        return list(entering)

    def leave(self, task: Task) -> None:
        if (entered := self._inside.pop(task, None)) is not None:
            kind, seconds = kind_of(entered[0], 0), time.monotonic() - entered[1]
            self._times.record(kind, seconds, is_whole=not task.reply.HasField("failure"))
