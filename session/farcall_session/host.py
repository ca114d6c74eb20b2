"""What a session knows of the process and the machine around it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from farcall_vm.context import CallContext
from farcall_vm.devices import Device

_SAMPLE_PERIOD = 0.005


class Host:
    """Those of a local session, which has no neighbours. A server's workers override this."""

    def take_turn(self, device: Device, context: CallContext) -> None:
        """Wait while another session measures on the device. The turn lasts until the reply."""

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        """Hold other sessions off the device, and leave `context.contended` set if that failed."""
        yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the loading of an executable, which nothing can interrupt."""
        yield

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
