"""A graph in which no two operators name one int8 constant.

ONNX Runtime converts such a constant once for each operator, and fails on the second.
"""

import copy
import itertools
from collections.abc import Iterator

import onnx

from farcall_vm.engines.graphs.structure import walk


def unshare_int8(code: bytes) -> bytes:
    """The copies of a large constant name the same external bytes."""
    model = onnx.ModelProto.FromString(code)
    graphs = [part for part in walk(model) if isinstance(part, onnx.GraphProto)]
    suffixes = (f"/use {number}" for number in itertools.count())
    constants = {
        tensor.name: (graph, tensor)
        for graph in graphs
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8
    }
    for graph in graphs:
        for value in graph.input:  # A default that a caller may replace.
            constants.pop(value.name, None)
    for graph in graphs:
        _repeat_dequantisers(graph, set(constants), suffixes)
    for node in [part for part in walk(model) if isinstance(part, onnx.NodeProto)]:
        for at, name in enumerate(node.input):
            if name in constants:
                graph, tensor = constants[name]
                graph.initializer.append(tensor)
                graph.initializer[-1].name = node.input[at] = name + next(suffixes)
    return model.SerializeToString()


def _repeat_dequantisers(
    graph: onnx.GraphProto, constants: set[str], suffixes: Iterator[str]
) -> None:
    """Each is fused into the operators that read it, which then share its constant."""
    sources: dict[str, onnx.NodeProto] = {}
    nodes = []
    for node in map(copy.deepcopy, graph.node):
        for at, name in enumerate(node.input):
            if name in sources:
                nodes.append(repeated := copy.deepcopy(sources[name]))
                repeated.name = repeated.output[0] = node.input[at] = name + next(suffixes)
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            sources[node.output[0]] = node
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
