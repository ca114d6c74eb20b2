"""The engine's way in, which can be imported where TVM is not installed."""

from farcall_vm.bytecode.executable import CompiledKernel
from farcall_vm.devices.base import Device
from farcall_vm.engines.base import EngineOptions, PreparedKernel
from farcall_vm.engines.tvm.library import open_library


def prepare_library(
    kernel: CompiledKernel, device: Device, options: EngineOptions
) -> PreparedKernel:
    library = open_library(kernel.code, device)

    # Only now is TVM known to be installed.
    from farcall_vm.engines.tvm.kernel import prepare

    return prepare(library, kernel.symbol, device, keep_gil=options.in_worker)
