"""What a worker shows the front, and asks of it."""

import json
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from farcall_protos.v1.session_pb2 import Load, Release
from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.bounds import MAX_PLAIN_SIZE, check_limit
from farcall_server.in_worker.front import Front
from farcall_server.in_worker.turns import TakingTurns
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.quota import timed_out
from farcall_session.executor import Task
from farcall_session.failures import shorten
from farcall_session.frames import READ_SIZE, with_length
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.errors import InvalidExecutable


class WorkerHost(TakingTurns):
    """A worker process as a session's host. With `check_blobs`, it hashes what it loads."""

    def __init__(
        self, gauges: memoryview, front: Front, calls: socket.socket, *, check_blobs: bool
    ) -> None:
        super().__init__(gauges, front)
        self._calls = calls
        self._is_holding, self._held = False, b""
        # Called before a task starts, by whoever still needs the last one's tensors as they are.
        self.borrower: Callable[[], None] | None = None
        self._check_blobs = check_blobs
        self._blobs: dict[str, Blob] = {}  # of the load in progress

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

    def hold_values(self, is_holding: bool) -> None:
        self._is_holding = is_holding
        if self._held:
            self._calls.sendall(self._held)
            self._held = b""

    def send(self, frame: bytes, *, is_value: bool) -> None:
        """Give the front a reply. Values that go in one write wake it once."""
        data, self._held = self._held + with_length(frame), b""
        if is_value and self._is_holding and len(data) < READ_SIZE:
            self._held = data
        else:
            self._calls.sendall(data)

    def finished(self) -> None:
        """From here on it is the client that the worker may wait for, and no clock runs."""
        self.gauges[Gauge.RUNNING] = self.gauges[Gauge.BUSY] = 0

    @contextmanager
    def loading(self, load: Load) -> Iterator[None]:
        check_limit(load.ByteSize(), MAX_PLAIN_SIZE, "bytes in one Load")
        self.gauges[Gauge.LOADING] = 1
        try:
            self.ask(WorkerQuestion(load=load))
            digests = load.digest, *load.blobs
            self._blobs = self.front.map_blobs(digests, trust=not self._check_blobs)
            yield
        finally:
            self._blobs = {}
            self.gauges[Gauge.RUNNING_SINCE] = time.monotonic_ns()
            self.gauges[Gauge.LOADING] = 0

    def fetch(self, digest: str) -> Blob:
        if (blob := self._blobs[digest]).digest != digest:
            raise InvalidExecutable(f"blob {digest} was damaged on the server's disk")
        return blob

    def borrow(self, recipe: bytes, build: bool) -> None:
        self.ask(WorkerQuestion(prepared=WorkerQuestion.Prepared(recipe=recipe, build=build)))

    def unloaded(self, machines: Sequence[int]) -> None:
        self.ask(WorkerQuestion(unloaded=Release(machines=machines)))

    @contextmanager
    def watching_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
        yield
        report(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)

    def ask(self, question: WorkerQuestion) -> None:
        """Raises the front's refusal."""
        self.front.ask(question)

    def log(self, level: str, event: str, fields: dict[str, object]) -> None:
        self.ask(WorkerQuestion(log=json.dumps([level, shorten(event), fields])))
