"""Memory for the tensors that never leave a straight run of kernels, with views made ahead."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from farcall_vm.devices import Device
from farcall_vm.dtypes import Array, DType

MAX_SCRATCH_BYTES = 4 << 20
MAX_SLOT_BYTES = 256 << 10  # past this, the pool's cost is lost in the kernel's


class Slot(NamedTuple):
    device: int
    capacity: int
    ordinal: int


class View(NamedTuple):
    slot: Slot
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class Layout:
    """The slots and views that all of a program's functions share."""

    def __init__(self, memory_limit: int | None, private: bool) -> None:
        self.private = private  # whether all that a slot has held is one session's
        self.slots: set[Slot] = set()
        self.views: dict[View, int] = {}
        self._room = MAX_SCRATCH_BYTES
        if memory_limit is not None:
            self._room = min(self._room, memory_limit // 8)

    def admit(self, slot: Slot) -> bool:
        if slot not in self.slots and slot.capacity <= min(self._room, MAX_SLOT_BYTES):
            self._room -= slot.capacity
            self.slots.add(slot)
        return slot in self.slots

    def position(self, view: View) -> int:
        return self.views.setdefault(view, len(self.views))


class Scratch(threading.local):
    """One set for each thread is enough, since no other code runs while a slot is in use."""

    def __init__(self, layout: Layout, devices: Sequence[Device]) -> None:
        self._layout = layout
        self._devices = devices

    @cached_property
    def views(self) -> list[Array]:
        devices = self._devices
        memory = {slot: devices[slot.device].allocate(slot.capacity) for slot in self._layout.slots}
        return [
            devices[slot.device].view(memory[slot], offset, shape, dtype)
            for slot, offset, shape, dtype in self._layout.views
        ]

    @cached_property
    def shared(self) -> Callable[[Callable[[Array], object], int], object]:
        """Gives a view in an engine's form, which is made once."""
        views = self.views
        return cache(lambda share, position: share(views[position]))
