"""What the translations of all of a program's functions share."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from farcall_vm.bytecode.executable import Executable
from farcall_vm.devices import Device
from farcall_vm.machine.callees import Callee
from farcall_vm.machine.hot.regions import Regions
from farcall_vm.machine.placement import place
from farcall_vm.machine.translation.scratch import Layout
from farcall_vm.objects.nested import holds_mutable_container


class Constants:
    """The pool's entries, each placed on its device once, when a translation first needs it."""

    def __init__(self, executable: Executable, devices: Sequence[Device]) -> None:
        self._pool = executable.constants
        self._devices = devices
        self._placed: dict[int, tuple[Any, bool]] = {}

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        """The value, and whether each load needs its own copy of it."""
        if index not in self._placed:
            constant = self._pool[index]
            value = place(constant.value, self._devices[constant.device_index])
            self._placed[index] = value, holds_mutable_container(value)
        return self._placed[index]


@dataclass
class Scope:
    executable: Executable
    devices: Sequence[Device]
    constants: Constants
    kernels: Mapping[int, Callee]
    suspending: Set[int]
    yield_index: int | None
    layout: Layout
    namespace: dict[str, Any]
    regions: Regions | None
    timed: bool
    catches: Mapping[int, int]
    _names: dict[int, str] = field(default_factory=dict)

    def name(self, value: object) -> str:
        """A global that holds the value. Only this way does anything but an integer reach code."""
        if id(value) not in self._names:
            name = self._names[id(value)] = f"g{len(self._names)}"
            self.namespace[name] = value
        return self._names[id(value)]
