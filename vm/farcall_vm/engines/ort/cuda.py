"""ONNX Runtime on a GPU. Inputs and outputs are bound where they lie, and never visit the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.devices.cuda import CudaDevice
from farcall_vm.dtypes import STRING, Array
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.structure import element_bits, element_dtype
from farcall_vm.engines.ort.kernel import OrtKernel
from farcall_vm.engines.ort.sessions import open_session, session_options
from farcall_vm.errors import InvalidArgument, InvalidExecutable, Unavailable

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"


class CudaKernel(OrtKernel):
    def __init__(self, graph: CheckedGraph, device: CudaDevice, options: EngineOptions) -> None:
        if options.precision == "bfloat16":
            raise InvalidArgument("on cuda, an ONNX model's precision is 'float32' or 'tf32'")
        for spec in (*graph.signature.inputs, *graph.signature.outputs):
            if not _can_bind(spec):
                raise InvalidExecutable(
                    f"{graph.name}: on cuda a graph takes and gives only tensors of numbers "
                    f"at least a byte wide, and not {spec}"
                )
        _load_provider()
        super().__init__(graph, device.threads)
        self._device = device
        settings = {"device_id": device.index, "use_tf32": int(options.precision == "tf32")}
        self.providers = [(PROVIDER, settings)]
        self.session = open_session(graph, session_options(self.threads), self.providers)
        # A provider that fails to start is only logged, and the session runs on the CPU.
        if PROVIDER not in self.session.get_providers():
            raise Unavailable(
                f"ONNX Runtime could not start its CUDA provider on {device}; "
                "it needs the CUDA and cuDNN libraries of the version that it was built for"
            )

    def execute(self, session: Any, args: Sequence[Any], run_options: Any) -> list[Any]:
        device = self._device
        # A binding hands out the same outputs again, so each run has its own.
        binding = session.io_binding()
        named = zip(self.input_names, args, strict=True)
        inputs = {name: self._dense(arg) for name, arg in named if arg is not None}
        for name, array in inputs.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            address = device.address(array)
            binding.bind_input(name, MEMORY, device.index, element_type, array.shape, address)
        for name in self.output_names:
            binding.bind_output(name, MEMORY, device.index)
        # The engine has a stream of its own, which it waits for at the end of a run.
        device.synchronize()
        session.run_with_iobinding(binding, run_options)
        return [self._adopt(value, (binding, session)) for value in binding.get_outputs()]

    def _dense(self, value: Any) -> Array:
        device = self._device
        if device.holds(value) and value.flags.c_contiguous:
            dense: Array = value
            return dense
        return device.copy_in(np.asarray(value) if isinstance(value, np.generic) else value)

    def _adopt(self, value: Any, owners: object) -> Array:
        dtype, shape = element_dtype(value.element_type()), tuple(value.shape())
        assert dtype is not None
        if 0 in shape:
            return self._device.empty(shape, dtype)
        return self._device.adopt(value.data_ptr(), shape, dtype, (value, owners))


def _can_bind(spec: ValueSpec) -> bool:
    dtype = spec.dtype
    is_numeric = dtype is not None and dtype != STRING and element_bits(dtype) >= 8
    return spec.kind == "tensor" and is_numeric


def _load_provider() -> None:
    if PROVIDER not in onnxruntime.get_available_providers():
        raise Unavailable(
            "this ONNX Runtime has no CUDA provider; run `pip uninstall onnxruntime`, "
            "and then `pip install --force-reinstall --no-deps onnxruntime-gpu`"
        )
    onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
