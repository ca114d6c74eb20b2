"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from farcall_vm.devices.base import Device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.cache import cached
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.kernel import is_plain
from farcall_vm.engines.ort import values
from farcall_vm.engines.ort.kernel import OrtKernel
from farcall_vm.engines.ort.sessions import open_session, restore_session, session_options
from farcall_vm.errors import InvalidArgument


class CpuKernel(OrtKernel):
    providers = ("CPUExecutionProvider",)

    def __init__(self, graph: CheckedGraph, device: Device, options: EngineOptions) -> None:
        if options.precision != "float32":
            raise InvalidArgument(
                f"ONNX Runtime cannot lower a model to {options.precision}; "
                "load it with the target 'llvm -libs=openvino'"
            )
        super().__init__(graph, device.threads)
        self._all_plain = all(map(is_plain, graph.signature.inputs))
        self._needs_ort_values = values.needs_ort_values(graph.name, graph.signature)
        self.session = cached(
            graph,
            options,
            ("onnxruntime", onnxruntime.__version__),
            lambda folder: open_session(
                graph, session_options(self.threads), self.providers, folder
            ),
            lambda folder: restore_session(
                graph.name, session_options(self.threads), self.providers, folder
            ),
        )

    def execute(self, args: Sequence[Any], run_options: Any) -> list[Any]:
        # The Python wrapper repeats checks that `bind` has made, at twice the cost of a small run.
        native = self.session._sess
        named = zip(self.input_names, args, strict=True)
        if self._needs_ort_values:
            feed = {name: values.to_ort_value(arg) for name, arg in named if arg is not None}
            outputs = native.run_with_ort_values(feed, self.output_names, run_options)
            return [values.from_ort_value(output) for output in outputs]
        convert = np.asarray if self._all_plain else values.to_engine
        feed = {name: convert(arg) for name, arg in named if arg is not None}
        results: list[Any] = native.run(self.output_names, feed, run_options)
        return results
