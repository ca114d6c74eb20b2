"""Calling an executable like a Python function, on this process's CPU."""

import copy
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import Executable, FuncKind
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.context import CallContext, print_here
from farcall_vm.devices import open_device
from farcall_vm.devices.access import frozen
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import EngineOptions
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.kernels.registry import PackedFunction, find_packed
from farcall_vm.machine.callees import YIELD
from farcall_vm.machine.virtual_machine import VirtualMachine
from farcall_vm.objects.nested import FLAT, rebuild, with_instances, with_records
from farcall_vm.target.detect import complete_target
from farcall_vm.target.target import Target

# By the id of a living executable: its machine, and the packed functions that it was linked to.
_machines: dict[int, tuple[VirtualMachine, dict[str, PackedFunction]]] = {}
_loading = threading.RLock()


def run_locally(executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the default entry. The arguments are never written, and the result is the caller's.

    An entry that yields gives a generator, as in Python.
    """
    admitted = _admit([*args, *kwargs.values()])
    values, named = admitted[: len(args)], dict(zip(kwargs, admitted[len(args) :], strict=True))
    machine = _machine_for(executable)
    context = CallContext()
    context.print_to(print_here)
    if entry_yields(executable):
        return _generate(machine.start("", values, named, context))
    return with_instances(machine.invoke("", values, named, context), _owned)


def _generate(run: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
    while True:
        try:
            value = next(run)
        except StopIteration as finished:
            return with_instances(finished.value, _owned)
        yield with_instances(value, _owned)


def _admit(values: list[Any]) -> Sequence[Any]:
    """All at once, since they may share an object."""
    for position, value in enumerate(values):
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
            values[position] = from_dlpack(value)
    if FLAT.issuperset(map(type, values)):
        return [rebuild(value, frozen) for value in values]
    admitted: Sequence[Any] = with_records(tuple(values), frozen)
    return admitted


def _owned(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def _machine_for(executable: Executable) -> VirtualMachine:
    """Kept until the executable dies, or one of its packed functions is replaced."""
    key = id(executable)
    with _loading:
        if key in _machines:
            machine, packed = _machines[key]
            if all(find_packed(name, np) is function for name, function in packed.items()):
                return machine
        device = open_device(complete_target(Target("llvm")))
        # The caller's own process may run whatever native code the caller loads.
        options = EngineOptions(allow_native=True)
        machine = VirtualMachine(copy.copy(executable), [device], options=options)
        if key not in _machines:
            weakref.finalize(executable, _machines.pop, key)
        names = {f.name for f in executable.functions if f.kind == FuncKind.PACKED_FUNC} - {YIELD}
        _machines[key] = machine, {name: find_packed(name, np) for name in names}
        return machine
