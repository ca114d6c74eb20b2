"""Engines prepare and run compiled kernels. Each is imported only when used."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, FuncKind, KernelFormat, VMFuncInfo
from farcall_vm.devices import open_device
from farcall_vm.devices.base import Device
from farcall_vm.engines.base import EngineOptions, PreparedKernel
from farcall_vm.engines.recipes import Recipe
from farcall_vm.errors import InvalidArgument, InvalidExecutable, PermissionDenied
from farcall_vm.target.detect import complete_target
from farcall_vm.target.kinds import CPU, CUDA
from farcall_vm.target.target import Target


class Engine(NamedTuple):
    """A way to run kernels of one format on one type of device."""

    format: KernelFormat
    device_type: int
    # As "module:name": takes the checked kernel, the device and the options, and prepares it.
    preparer: str
    library: str | None = None  # what the Target's `libs` must name for it to be chosen


# The first that fits is used.
ENGINES = [
    Engine("onnx", CPU, "farcall_vm.engines.openvino_cpu:prepare", library="openvino"),
    Engine("onnx", CPU, "farcall_vm.engines.ort.cpu:CpuKernel"),
    Engine("onnx", CUDA, "farcall_vm.engines.ort.cuda:CudaKernel"),
    Engine("tvm", CPU, "farcall_vm.engines.tvm.preparing:prepare_library"),
    Engine("tvm", CUDA, "farcall_vm.engines.tvm.preparing:prepare_library"),
    Engine("tokenizer", CPU, "farcall_vm.engines.tokenizer:TokenizerKernel"),
    Engine("tokenizer", CUDA, "farcall_vm.engines.tokenizer:TokenizerKernel"),
]
# The kernels that write to the cache, by their engine's name in a recipe.
_CACHED = {
    "onnxruntime": "farcall_vm.engines.ort.cpu:CpuKernel",
    "OpenVINO": "farcall_vm.engines.openvino_cpu:OpenVinoKernel",
}


def prepare(
    kernel: CompiledKernel, info: VMFuncInfo, device: Device, options: EngineOptions
) -> PreparedKernel:
    """Check a kernel from anyone, and make it ready on the engine that suits the device."""
    checked = _checked(kernel, info, device, options)
    for engine in ENGINES:
        fits = (engine.format, engine.device_type) == (kernel.format, device.device_type)
        if fits and engine.library in (None, *device.target.libs):
            prepared: PreparedKernel = resolve_name(engine.preparer)(checked, device, options)
            return prepared
    raise InvalidExecutable(f"{info.name}: no engine runs {kernel.format} kernels on {device}")


def _checked(
    kernel: CompiledKernel, info: VMFuncInfo, device: Device, options: EngineOptions
) -> object:
    if kernel.format == "tvm" and not options.allow_native:
        raise PermissionDenied(
            f"{info.name} is native code from a TVM library, "
            "which only a server started with --allow-native will run"
        )
    if kernel.format != "onnx":
        return kernel

    from farcall_vm.engines.graphs.checked import check_graph

    graph = check_graph(kernel, info)
    if options.precision == "tf32" and device.device_type != CUDA:
        raise InvalidArgument(f"the precision 'tf32' is for cuda Targets, and not {device}")
    return graph


def follow(recipe: Recipe, blobs: Mapping[str, Blob], cache_dir: Path) -> None:
    """Make a recipe's entry in that folder. It is named for what was in fact done."""
    from farcall_vm.engines.graphs.checked import check_graph

    code, *weights = (blobs[digest] for digest in recipe.digests)
    info = VMFuncInfo(FuncKind.VM_TIR_FUNC, "graph", num_args=recipe.inputs)
    graph = check_graph(CompiledKernel("onnx", code, tuple(weights)), info)
    options = EngineOptions(recipe.precision, cache_dir=cache_dir, in_worker=True)
    device = open_device(complete_target(Target("llvm")))
    resolve_name(_CACHED[recipe.engine[0]])(graph, device, options)


def preload_native() -> None:
    """Like `preload`, for TVM, whose import would take each worker seconds."""
    from farcall_vm.engines.tvm import library

    library.preload()


def preload() -> None:
    """Import the default engine, starting no thread, so that forked workers share it."""
    # This would have ONNX Runtime take its settings from each uploaded model.
    os.environ.pop("ORT_LOAD_CONFIG_FROM_MODEL", None)
    importlib.import_module("farcall_vm.engines.ort.cpu")
