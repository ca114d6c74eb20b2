"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from farcall_vm.context import CallContext
from farcall_vm.devices.base import Device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.engines.cache import MIN_GRAPH_BYTES, CacheEntry
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.engines.graphs.kernel import is_plain
from farcall_vm.engines.ort import values
from farcall_vm.engines.ort.kernel import OrtKernel
from farcall_vm.engines.ort.non_spinning import NonSpinningSession
from farcall_vm.engines.ort.sessions import SETTINGS, open_session, restore_session, session_options
from farcall_vm.errors import InvalidArgument

_CPU = ("CPUExecutionProvider",)
_LOOPS = {"Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "WhisperBeamSearch"}


class CpuKernel(OrtKernel):
    """An ONNX graph that ONNX Runtime runs on the CPU."""

    providers = _CPU

    def __init__(self, graph: CheckedGraph, device: Device, options: EngineOptions) -> None:
        if options.precision != "float32":
            raise InvalidArgument(
                f"ONNX Runtime cannot lower a model to {options.precision}; "
                "load it with the target 'llvm -libs=openvino'"
            )
        super().__init__(graph, device.threads)
        self._all_plain = all(map(is_plain, graph.signature.inputs))
        self._needs_ort_values = values.needs_ort_values(graph.name, graph.signature)
        entry = CacheEntry(graph, options, ("onnxruntime", onnxruntime.__version__, SETTINGS))
        threads = self.threads
        self.session = entry.read_or_build(
            lambda folder: restore_session(graph.name, session_options(threads), _CPU, folder),
            lambda folder: open_session(graph, session_options(threads), _CPU, folder),
        )
        self.is_bounded = not self.keeps_state and graph.operators.isdisjoint(_LOOPS)
        self._non_spinning = None
        # A second session would draw the first one's numbers again.
        if threads > 1 and not self.keeps_state:
            self._non_spinning = NonSpinningSession(
                partial(_open_without_spinning, graph, entry, threads)
            )

    def session_for(self, context: CallContext) -> Any:
        return (self._non_spinning and self._non_spinning.choose(context.contended)) or self.session

    def execute(self, session: Any, args: Sequence[Any], run_options: Any) -> list[Any]:
        # The Python wrapper repeats checks that `bind` has made, at twice the cost of a small run.
        native = session._sess
        named = zip(self.input_names, args)  # noqa: B905
        if self._needs_ort_values:
            feed = {name: values.to_ort_value(arg) for name, arg in named if arg is not None}
            outputs = native.run_with_ort_values(feed, self.output_names, run_options)
            return [values.from_ort_value(output) for output in outputs]
        feed = {}
        for name, arg in named:
            if type(arg) is np.ndarray and self._all_plain:
                feed[name] = arg
            elif arg is not None:
                feed[name] = values.to_engine(arg)
        results: list[Any] = native.run(self.output_names, feed, run_options)
        return results


def _open_without_spinning(graph: CheckedGraph, entry: CacheEntry, threads: int) -> Any:
    """None where that would take a second copy of large weights."""
    options = session_options(threads, spin=False)
    if graph.size < MIN_GRAPH_BYTES:
        return open_session(graph, options, _CPU)
    return entry.read(partial(restore_session, graph.name, options, _CPU))
