"""What one session owns: its devices, machines and handles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from farcall_protos.v1.session_pb2 import Load, Loaded, Release, TargetRequest
from farcall_session.handles import HandleTable
from farcall_session.host import Host
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.results import entry_outputs
from farcall_vm.bytecode.signature import Signature
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.devices import Device, MemoryBudget, open_device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.formats.messages import info_to_proto, signature_to_proto
from farcall_vm.limits import Limits
from farcall_vm.machine import VirtualMachine
from farcall_vm.target.matching import select_target
from farcall_vm.target.messages import target_from_proto, target_to_proto
from farcall_vm.target.target import Target


class Workspace:
    """A session's devices, machines and handles. It is `shared` if several callers use it."""

    def __init__(
        self,
        targets: Sequence[Target],
        fetch: Callable[[str], Blob],
        *,
        limits: Limits,
        options: EngineOptions,
        host: Host,
        generation: int,
        lost: Mapping[int, str],
        restore: Iterable[Load] = (),
        shared: bool = False,
        jit: bool = True,
    ) -> None:
        self.limits = limits
        self.host = host
        self.budget = MemoryBudget(limits.max_memory)
        self.handles = HandleTable(generation, lost)
        self.devices: dict[tuple[int, Target], Device] = {}
        self.plans: dict[Any, Any] = {}  # of repeated calls, by layout
        self.value_layouts: dict[Any, Any] = {}  # of what streams yield
        self.has_gpu = False  # whether one has been opened
        self._targets = targets
        self._fetch = fetch
        self._options = options
        self._shared = shared
        self._jit = jit
        self._machines: dict[int, VirtualMachine] = {}
        self._to_restore = {load.machine: load for load in restore}

    def device(self, request: TargetRequest) -> Device:
        wanted: Target | str | None = None
        if request.HasField("choice"):
            wanted = (
                target_from_proto(request.target) if request.HasField("target") else request.text
            )
        position, target = key = select_target(wanted, self._targets)
        if key not in self.devices:
            index = sum(other.kind == target.kind for other in self._targets[:position])
            self.devices[key] = open_device(target, index, self.budget)
            self.has_gpu |= target.kind == "cuda"
        return self.devices[key]

    def load(
        self, load: Load, pauses: Callable[[Executable], bool] = lambda _: False
    ) -> VirtualMachine:
        if load.machine in self._machines:
            raise InvalidArgument(f"machine {load.machine} is loaded already")
        devices = [self.device(request) for request in load.targets or [TargetRequest()]]
        options = replace(self._options, precision=load.precision or self._options.precision)
        named = {load.digest, *load.blobs}

        def fetch(digest: str) -> Blob:
            # Only the listed blobs are safe from eviction.
            if digest not in named:
                raise NotFound(f"the executable needs blob {digest}, which the request omits")
            return self._fetch(digest)

        try:
            with self.host.loading(load):
                executable = Executable.from_blobs(load.digest, fetch, self.limits)
                self._machines[load.machine] = VirtualMachine(
                    executable,
                    devices,
                    self.limits,
                    options,
                    private=not self._shared,
                    jit=self._jit and not load.no_jit,
                    pauses=pauses(executable),
                )
        finally:
            is_known = load.machine in self._machines or load.machine in self._to_restore
            self.host.unloaded([] if is_known else [load.machine])
        return self._machines[load.machine]

    def machine(self, number: int) -> VirtualMachine:
        if number in self._machines:
            return self._machines[number]
        if number in self._to_restore:
            return self.load(self._to_restore[number])
        raise NotFound(f"machine {number} is not loaded")

    def release(self, release: Release) -> None:
        for handle in release.handles:
            self.handles.release(handle.generation, handle.id)
        # A machine is not closed here: a kept closure or a suspended stream may still run on it.
        known = [n for n in set(release.machines) if n in self._machines or n in self._to_restore]
        for number in known:
            self._machines.pop(number, None)
            self._to_restore.pop(number, None)
        if known:
            self.plans.clear()
            self.host.unloaded(known)

    def clear(self) -> None:
        """Drop all that the session holds."""
        self._machines.clear()
        self.plans.clear()
        self.devices.clear()
        self.handles = HandleTable(0, {})


def describe_machine(machine: VirtualMachine) -> Loaded:
    executable = machine.executable
    loaded = Loaded(entry=executable.entry, keeps_state=machine.keeps_state)
    loaded.targets.extend(target_to_proto(device.target) for device in machine.devices)
    for info in executable.functions:
        function = loaded.functions.add(info=info_to_proto(info))
        if info.name in executable.signatures:
            function.signature.CopyFrom(signature_to_proto(executable.signatures[info.name]))
    outputs = Signature(outputs=entry_outputs(executable))
    loaded.entry_outputs.extend(signature_to_proto(outputs).outputs)
    loaded.entry_yields = entry_yields(executable)
    return loaded
