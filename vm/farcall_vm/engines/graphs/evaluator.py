"""ONNX's own evaluator: slow, but it knows the operators that ONNX Runtime does not yet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from farcall_vm.context import CallContext
from farcall_vm.engines.graphs.checked import CheckedGraph, inline_weight
from farcall_vm.engines.graphs.kernel import GraphKernel
from farcall_vm.errors import Error, ExecutionError, InvalidExecutable


class EvaluatedKernel(GraphKernel):
    """A graph that runs in numpy, only to check another engine."""

    def __init__(self, graph: CheckedGraph) -> None:
        super().__init__(graph)
        model = onnx.ModelProto.FromString(graph.model)
        for tensor in model.graph.initializer:
            if tensor.data_location:
                inline_weight(tensor, graph.weights)
        try:
            self._evaluator = ReferenceEvaluator(model)
        except Exception as error:
            raise self._cannot_check(InvalidExecutable, error) from None

    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        context.check()
        named = zip(self.graph.signature.inputs, args, strict=True)
        feed = {spec.name: np.array(arg) for spec, arg in named if arg is not None}
        try:
            return [np.asarray(result) for result in self._evaluator.run(None, feed)]
        except Exception as error:
            raise self._cannot_check(ExecutionError, error) from None

    def _cannot_check(self, kind: type[Error], error: Exception) -> Error:
        return kind(
            f"{self.graph.name}: its results cannot be checked, since neither ONNX Runtime nor "
            f"ONNX's evaluator runs it: {error!s:.300}"
        )
