"""What a session knows of the process and the machine around it."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psutil

from farcall_protos.v1.session_pb2 import Load
from farcall_vm.context import CallContext
from farcall_vm.devices import Device

if TYPE_CHECKING:
    from farcall_session.executor import Task

_SAMPLE_PERIOD = 0.005


class Host:
    """The process that a session runs in. This one has no neighbours; a server's workers do."""

    has_failed = False  # set whenever a request fails
    max_call_time = math.inf  # in seconds, from one reply to the next

    def starting(self, tasks: Sequence["Task"]) -> None:
        """These requests are about to run: one, or a batch."""

    def expect_batch(self, patience: float) -> None:
        """The batch that starts next is overdue after that many seconds."""

    def hold_values(self, is_holding: bool) -> None:
        """While a joined run's calls go on, their streamed values may wait to be sent together."""

    def finished(self) -> None:
        """What had started has replied or paused."""

    def take_turn(self, device: Device, context: CallContext) -> None:
        """Wait while another session measures on the device. The turn lasts until the reply."""

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        """Hold other sessions off the device, and leave `context.contended` set if that failed."""
        yield

    @contextmanager
    def loading(self, load: Load) -> Iterator[None]:
        """Around the loading of an executable, which nothing can interrupt."""
        yield

    def unloaded(self, machines: Sequence[int]) -> None:
        """A load has ended, or machines were released. These no longer need their blobs."""

    @contextmanager
    def watching_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """Report the block's peak resident memory. Sampled, to leave the user's own peak alone."""
        process, done = psutil.Process(), threading.Event()
        peak = process.memory_info().rss

        def sample() -> None:
            nonlocal peak
            while not done.wait(_SAMPLE_PERIOD):
                peak = max(peak, process.memory_info().rss)

        threading.Thread(target=sample, name="farcall memory", daemon=True).start()
        try:
            yield
            report(max(peak, process.memory_info().rss))
        finally:
            done.set()
