"""Engines prepare and run compiled kernels. Each is imported only when used."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, cast

from farcall_vm.engines.base import EngineOptions, PreparedKernel
from farcall_vm.errors import InvalidArgument, PermissionDenied
from farcall_vm.target.kinds import CPU

if TYPE_CHECKING:
    from farcall_vm.bytecode.executable import CompiledKernel, VMFuncInfo
    from farcall_vm.devices.base import Device
    from farcall_vm.devices.cuda import CudaDevice


def prepare(
    kernel: CompiledKernel, info: VMFuncInfo, device: Device, options: EngineOptions
) -> PreparedKernel:
    """Check a kernel from anyone, and make it ready on the engine that suits the device."""
    if kernel.format == "tvm":
        return _prepare_native(kernel, info, device, options)

    from farcall_vm.engines.graphs.checked import check_graph

    graph = check_graph(kernel, info)
    if device.device_type != CPU:
        from farcall_vm.engines.ort.cuda import CudaKernel

        return CudaKernel(graph, cast("CudaDevice", device), options)
    if options.precision == "tf32":
        raise InvalidArgument(f"the precision 'tf32' is for cuda Targets, and not {device}")
    if "openvino" in device.target.libs:
        from farcall_vm.engines.openvino_cpu import OpenVinoKernel

        return OpenVinoKernel(graph, device, options)

    from farcall_vm.engines.ort.cpu import CpuKernel

    return CpuKernel(graph, device, options)


def _prepare_native(
    kernel: CompiledKernel, info: VMFuncInfo, device: Device, options: EngineOptions
) -> PreparedKernel:
    if not options.allow_native:
        raise PermissionDenied(
            f"{info.name} is native code from a TVM library, "
            "which only a server started with --allow-native will run"
        )

    from farcall_vm.engines.tvm.library import open_library

    library = open_library(kernel.code, device)

    # Only now is TVM known to be installed.
    from farcall_vm.engines.tvm.kernel import prepare

    return prepare(library, kernel.symbol, device, keep_gil=options.in_worker)


def preload_native() -> None:
    """Like `preload`, for TVM, whose import would take each worker seconds."""
    from farcall_vm.engines.tvm import library

    library.preload()


def preload() -> None:
    """Import the default engine, starting no thread, so that forked workers share it."""
    # This would have ONNX Runtime take its settings from each uploaded model.
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)
    importlib.import_module("farcall_vm.engines.ort.cpu")
