"""Calling an executable like a Python function, on this process's CPU."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import Executable, FuncKind
from farcall_vm.devices import open_device
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import EngineOptions
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.kernels.registry import find_packed
from farcall_vm.machine.boundary import frozen, rebuild
from farcall_vm.machine.callees import YIELD
from farcall_vm.machine.virtual_machine import VirtualMachine
from farcall_vm.target.detect import complete_target
from farcall_vm.target.target import Target

_CACHE = "_local_machine"
_loading = threading.RLock()


def run_locally(executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the default entry. The arguments are never written, and the result is the caller's."""
    values = [_admit(value) for value in args]
    named = {name: _admit(value) for name, value in kwargs.items()}
    return rebuild(_machine_for(executable).invoke("", values, named), _owned)


def _admit(value: Any) -> Any:
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = from_dlpack(value)
    return rebuild(value, frozen)


def _owned(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def _machine_for(executable: Executable) -> VirtualMachine:
    """Kept on the executable, so that they die together, until a packed function is replaced."""
    with _loading:
        if _CACHE in vars(executable):
            machine: VirtualMachine
            machine, packed = vars(executable)[_CACHE]
            if all(find_packed(name, np) == function for name, function in packed.items()):
                return machine
        device = open_device(complete_target(Target("llvm")))
        # The caller's own process may run whatever native code the caller loads.
        machine = VirtualMachine(executable, [device], options=EngineOptions(allow_native=True))
        names = {f.name for f in executable.functions if f.kind == FuncKind.PACKED_FUNC} - {YIELD}
        vars(executable)[_CACHE] = machine, {name: find_packed(name, np) for name in names}
        return machine
