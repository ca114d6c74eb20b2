"""The worker process of one version of a model."""

import select
import socket
import threading
import time
from collections.abc import Iterator

from farcall_protos.v1.worker_pb2 import WorkerSetup
from farcall_server.workers.memory import Gauge
from farcall_server.workers.worker import Descriptors, Worker
from farcall_session.models.executor import ModelExecutor


class ModelWorker(Worker):
    _executor: ModelExecutor

    def __init__(
        self, descriptors: Descriptors, setup: WorkerSetup, control: Iterator[bytes]
    ) -> None:
        super().__init__(descriptors, setup, control)
        workspace = self._executor.workspace
        self._executor = ModelExecutor(workspace, self._send, setup.model, self._show_started)

    def run(self) -> None:
        threading.Thread(target=self._obey_control, name="control", daemon=True).start()
        self._gauges[Gauge.READY] = 1
        while True:
            # Everything that came during the last step is read, so that it can form batches.
            while self._receive(socket.MSG_DONTWAIT):
                pass
            if (wait := self._executor.plan()) == 0:
                self._executor.step()
            else:
                select.select([self._calls], [], [], wait)

    def _show_started(self, ids: list[int]) -> None:
        gauges = self._gauges
        gauges[Gauge.RUNNING_SINCE] = time.monotonic_ns()
        for slot, request_id in enumerate(ids, Gauge.STARTED_TOGETHER + 1):
            gauges[slot] = request_id
        gauges[Gauge.STARTED_TOGETHER] = len(ids)
        gauges[Gauge.RUNNING] = ids[0]
