"""Binds an executable's virtual devices to real ones, and puts values where they belong."""

from collections.abc import Callable, Sequence
from typing import Any

from farcall_vm.bytecode.executable import Executable, VirtualDevice
from farcall_vm.devices import Device, open_device
from farcall_vm.devices.access import frozen
from farcall_vm.devices.base import CPU
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.objects.nested import rebuild
from farcall_vm.target.matching import explain_mismatch
from farcall_vm.target.target import Target

_DEVICE_TYPES = {CPU: "a CPU", 2: "a CUDA GPU"}


def bind_devices(executable: Executable, devices: Sequence[Device]) -> list[Device]:
    """One real device for each virtual one. A lone accelerator gets a host CPU beside it."""
    wanted = executable.virtual_devices
    bound = list(devices)
    if len(devices) == 1:
        device = host = devices[0]
        if device.device_type != CPU:
            host = open_device(device.target.host or Target("llvm"), 0, device.budget)
        bound = [host if virtual.device_type == CPU else device for virtual in wanted]
    if len(bound) != len(wanted):
        raise InvalidArgument(
            f"the executable has {len(wanted)} virtual devices, but {len(devices)} Targets came; "
            "give one for each, or one for all"
        )
    for position, (virtual, device) in enumerate(zip(wanted, bound, strict=True)):
        if problem := _mismatch(virtual, device):
            raise InvalidExecutable(f"virtual device {position} cannot run on {device}: {problem}")
    return bound


def _mismatch(virtual: VirtualDevice, device: Device) -> str | None:
    kind = virtual.device_type
    if kind not in (0, device.device_type):
        return f"it needs {_DEVICE_TYPES.get(kind, f'a device of DLPack type {kind}')}"
    return None if virtual.target is None else explain_mismatch(virtual.target, device.target)


def main_device(devices: Sequence[Device]) -> Device:
    """Where kernels run: the accelerator, if there is one."""
    return next((device for device in devices if device.device_type != CPU), devices[0])


def place(value: Any, device: Device, protect: Callable[[Array], Array] = frozen) -> Any:
    """The value with its tensors on the device, and read-only."""

    def placed(array: Array) -> Array:
        moved = device.to_device(array)
        # What a kernel wrote to a copy would be lost, so a copy is never lent for writing.
        return protect(array) if moved is array else frozen(moved)

    return rebuild(value, placed)
