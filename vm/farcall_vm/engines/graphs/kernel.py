"""What running an ONNX graph means on every engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.context import CallContext
from farcall_vm.dtypes import STRING, Array, DType, dtype_name
from farcall_vm.engines.graphs.checked import CheckedGraph
from farcall_vm.errors import Error, ExecutionError, InvalidArgument, ResourceExhausted

_OUT_OF_MEMORY = re.compile("Failed to allocate|bad_alloc|bad allocation")
_RANDOM_OPERATORS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Dropout", "Multinomial", "Sampling"),
}


class GraphKernel(ABC):
    def __init__(self, graph: CheckedGraph) -> None:
        self.graph = graph
        self.keeps_state = not graph.operators.isdisjoint(_RANDOM_OPERATORS)

    @abstractmethod
    def run(self, args: Sequence[Any], context: CallContext) -> list[Any]:
        """One value for each of the graph's outputs."""

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        results = self.run(args, context)
        return results[0] if len(results) == 1 else tuple(results)

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        name, specs = self.graph.name, self.graph.signature.outputs
        if len(outputs) != len(specs):
            raise InvalidArgument(f"{name} has {len(specs)} outputs, but {len(outputs)} came")
        results = self.run(inputs, context)
        for spec, result, output in zip(specs, results, outputs, strict=True):
            if not hasattr(result, "dtype") or _describe(result) != _describe(output):
                raise InvalidArgument(
                    f"{name}: output {spec.name!r} is {_describe(result)}, "
                    f"which cannot fill {_describe(output)}"
                )
        for result, output in zip(results, outputs, strict=True):
            output[...] = result


def is_extended(dtype: DType | None) -> bool:
    """Whether the dtype is one that ml_dtypes adds to numpy."""
    return dtype is not None and dtype.isbuiltin == 2


def is_plain(spec: ValueSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype != STRING and not is_extended(spec.dtype)


def as_text(strings: Array) -> Array:
    """ONNX strings are UTF-8, so a tensor of bytes stands for the text that they spell."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in strings.flat]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"an ONNX model takes only UTF-8 strings: {error}") from None
    return np.array(items, STRING).reshape(strings.shape)


def engine_failure(message: str, otherwise: type[Error] = ExecutionError) -> Error:
    return (ResourceExhausted if _OUT_OF_MEMORY.search(message) else otherwise)(message)


def _describe(value: Any) -> str:
    if hasattr(value, "dtype"):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"a value of type {type(value).__name__}"
