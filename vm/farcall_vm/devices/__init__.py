"""Devices: where tensors live, and the count of their memory."""

from pkgutil import resolve_name

from farcall_vm.devices.base import Device
from farcall_vm.devices.budget import MemoryBudget
from farcall_vm.target.kinds import KINDS
from farcall_vm.target.target import Target

__all__ = ["Device", "MemoryBudget", "open_device"]


def open_device(target: Target, index: int = 0, budget: MemoryBudget | None = None) -> Device:
    """Device number `index` of the Target's kind. Its module is imported only now."""
    device_class = resolve_name(KINDS[target.kind].device_class)
    device: Device = device_class(target, index, budget or MemoryBudget())
    return device
