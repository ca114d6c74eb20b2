"""What a worker shows the front, and asks of it."""

import json
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from farcall_protos.v1.session_pb2 import Failure, Load, Release
from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.workers.device_locks import DeviceLocks, TakingTurns
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.quota import timed_out
from farcall_session.executor import Task
from farcall_session.failures import error_from
from farcall_session.frames import READ_SIZE, FrameSplitter, with_length


class WorkerHost(TakingTurns):
    """A worker process as a session's host. `questions` is a socket to the front."""

    def __init__(
        self, locks: DeviceLocks, slot: int, gauges: memoryview, questions: socket.socket
    ) -> None:
        super().__init__(locks, slot)
        self.gauges = gauges
        # Called before a task starts, by whoever still needs the last one's tensors as they are.
        self.borrower: Callable[[], None] | None = None
        self._questions = questions
        self._answers = frames_from(questions, deque())
        self._asking = threading.Lock()

    def starting(self, tasks: Sequence[Task]) -> None:
        if self.borrower is not None:
            self.borrower()
            self.borrower = None
        gauges, slot = self.gauges, Gauge.STARTED
        gauges[Gauge.RUNNING_SINCE] = now = time.monotonic_ns()
        for task in tasks:
            gauges[Gauge.DEADLINE] = task.deadline_ns
            if 0 < task.deadline_ns <= now:
                task.context.stop(timed_out(task.request.timeout))
            slot += 1
            gauges[slot] = request_id = task.id
            if task.steps is None:
                gauges[Gauge.LAST_STARTED] = request_id
        gauges[Gauge.STARTED] = len(tasks)
        gauges[Gauge.RUNNING] = request_id

    def expect_batch(self, patience: float) -> None:
        self.gauges[Gauge.PATIENCE] = int(patience * 1e9)

    def finished(self) -> None:
        """From here on it is the client that the worker may wait for, and no clock runs."""
        self.gauges[Gauge.RUNNING] = 0
        self.end_turn()

    @contextmanager
    def loading(self, load: Load) -> Iterator[None]:
        self.gauges[Gauge.LOADING] = 1
        try:
            self.ask(WorkerQuestion(load=load))
            yield
        finally:
            self.gauges[Gauge.RUNNING_SINCE] = time.monotonic_ns()
            self.gauges[Gauge.LOADING] = 0

    def unloaded(self, machines: Sequence[int]) -> None:
        self.ask(WorkerQuestion(unloaded=Release(machines=machines)))

    @contextmanager
    def watching_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
        yield
        report(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)

    def ask(self, question: WorkerQuestion) -> None:
        """Raises the front's refusal."""
        with self._asking:
            self._questions.sendall(with_length(question.SerializeToString()))
            answer = b"" if question.HasField("log") else next(self._answers)
        if answer:
            failure = Failure.FromString(answer)
            raise error_from(failure.kind, failure.message)

    def log(self, level: str, event: str, fields: dict[str, object]) -> None:
        self.ask(WorkerQuestion(log=json.dumps([level, event, fields])))


def frames_from(front: socket.socket, descriptors: deque[int]) -> Iterator[bytes]:
    """Descriptors that come with the frames are appended. The process ends with the socket."""
    splitter = FrameSplitter()
    with suppress(ConnectionError):
        while (message := socket.recv_fds(front, READ_SIZE, 1))[0]:
            descriptors.extend(message[1])
            yield from splitter.frames(message[0])
    os._exit(0)
