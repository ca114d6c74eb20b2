"""A worker's side of the device locks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.in_worker.front import Front
from farcall_server.workers.device_locks import POLL, Hold
from farcall_server.workers.gauges import Gauge
from farcall_session.host import Host
from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.devices.base import CPU


class TakingTurns(Host):
    """A host that shares its devices with other workers, as the front tells it in its gauges."""

    def __init__(self, gauges: memoryview, front: Front) -> None:
        self.gauges = gauges
        self.front = front

    def take_turn(self, device: Device, context: CallContext) -> None:
        gauges = self.gauges
        # Busy first, and then look: the front does the reverse, so one sees the other.
        gauges[Gauge.BUSY] = bit = _bit_of(device)
        if gauges[Gauge.HELD] & bit:
            self._await_release(bit, context)
        context.contended = gauges[Gauge.CROWDED] & bit != 0

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        gauges, bit = self.gauges, _bit_of(device)
        gauges[Gauge.BUSY] = 0
        self.front.ask(WorkerQuestion(hold=bit))
        try:
            while gauges[Gauge.HOLD] == Hold.PENDING:
                context.check()
                time.sleep(POLL / 4)
            gauges[Gauge.BUSY] = bit
            context.contended = gauges[Gauge.HOLD] != Hold.ALONE
            yield
            context.contended = gauges[Gauge.HOLD] != Hold.ALONE
        finally:
            self.front.ask(WorkerQuestion(hold=0))

    def _await_release(self, bit: int, context: CallContext) -> None:
        gauges = self.gauges
        gauges[Gauge.WAITING] = bit
        try:
            while gauges[Gauge.HELD] & bit:
                gauges[Gauge.BUSY] = 0
                while gauges[Gauge.HELD] & bit:
                    context.check()
                    time.sleep(POLL)
                gauges[Gauge.BUSY] = bit
        finally:
            gauges[Gauge.WAITING] = 0


def _bit_of(device: Device) -> int:
    """CPU devices all share the cores."""
    return 1 if device.device_type == CPU else 2 << device.index % 63
