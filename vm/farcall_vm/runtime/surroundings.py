"""What a session knows of the process and the machine around it."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from farcall_vm.context import CallContext
from farcall_vm.devices import Device


class Surroundings:
    """Those of a local session, which has no neighbours. A server's workers override this."""

    def take_turn(self, device: Device, context: CallContext) -> None:
        """Wait while another session measures on the device. The turn lasts until the reply."""

    @contextmanager
    def alone_on(self, device: Device, context: CallContext) -> Iterator[None]:
        """Hold other sessions off the device, and leave `context.contended` set if that failed."""
        yield

    def reset_peak_memory(self) -> None:
        """The peak of a local session's process is its user's, and is left alone."""

    def peak_memory(self) -> int:
        return psutil.Process().memory_info().rss
