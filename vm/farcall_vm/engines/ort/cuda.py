"""ONNX Runtime on a GPU. Inputs and outputs are bound where they lie, and never visit the host."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnxruntime

from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.devices.cuda import CudaDevice
from farcall_vm.dtypes import STRING, Array, DType
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.structure import element_bits, element_dtype
from farcall_vm.engines.ort.kernel import OrtKernel
from farcall_vm.engines.ort.sessions import open_session, session_options
from farcall_vm.errors import InvalidArgument, InvalidExecutable, Unavailable

PROVIDER = "CUDAExecutionProvider"
MEMORY, ARENA = "cuda", "gpu"  # ONNX Runtime's two names for the device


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
        # The arena frees only whole regions, so weights stay out of it.
        self.providers = [(PROVIDER, settings)]
        configured = session_options(self.threads)
        configured.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        self.session = open_session(graph, configured, self.providers)
        # A provider that fails to start is only logged, and the session runs on the CPU.
        if PROVIDER not in self.session.get_providers():
            raise Unavailable(
                f"ONNX Runtime could not start its CUDA provider on {device}; "
                "it needs the CUDA and cuDNN libraries of the version that it was built for"
            )
        # The first region is never freed, so it had better be small.
        self.session.create_ortvalue_from_shape_and_type([1], np.uint8, MEMORY, device.index)
        self._last_inputs: dict[str, tuple[tuple[int, ...], DType]] | None = None
        device.idle.add(self._shrink_arena)

    def execute(self, session: Any, args: Sequence[Any], run_options: Any) -> list[Any]:
        named = zip(self.input_names, args, strict=True)
        inputs = {name: self._dense(arg) for name, arg in named if arg is not None}
        binding = self._bind(session, inputs)
        # The engine has a stream of its own, which it waits for at the end of a run.
        self._device.synchronize()
        try:
            session.run_with_iobinding(binding, run_options)
        finally:
            self._last_inputs = {name: (array.shape, array.dtype) for name, array in inputs.items()}
        taken, outputs = set(map(self._device.address, inputs.values())), []
        for value in binding.get_outputs():
            output = self._adopt(value, (binding, session))
            # An output that is also an input, or another output, is the same memory.
            address = self._device.address(output)
            outputs.append(self._device.copy_in(output) if address in taken else output)
            taken.add(address)
        return outputs

    def _bind(self, session: Any, inputs: Mapping[str, Array]) -> Any:
        """A binding hands out the same outputs again, so each run has its own."""
        device, binding = self._device, session.io_binding()
        for name, array in inputs.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            address = device.address(array)
            binding.bind_input(name, MEMORY, device.index, element_type, array.shape, address)
        for name in self.output_names:
            binding.bind_output(name, MEMORY, device.index)
        return binding

    def _shrink_arena(self) -> None:
        """The arena shrinks only as a run ends, so this starts one that is told to stop."""
        specs, self._last_inputs = self._last_inputs, None
        if specs is None:
            return
        stopped = onnxruntime.RunOptions()
        stopped.terminate, stopped.log_severity_level = True, 4
        arena = f"{ARENA}:{self._device.index}"
        stopped.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
        with suppress(RuntimeError, MemoryError), self._device.xp.cuda.Device(self._device.index):
            inputs = {name: self._device.xp.empty(*spec) for name, spec in specs.items()}
            self.session.run_with_iobinding(self._bind(self.session, inputs), stopped)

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
