"""Noticing an index out of range in a Gather, which OpenVINO answers with zeros."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from farcall_vm.dtypes import Array
from farcall_vm.errors import ExecutionError


class Lookup(NamedTuple):
    """A Gather whose indices come from the values of the graph's inputs."""

    data: str
    indices: str
    axis: int


def find_lookups(graph: onnx.GraphProto) -> list[Lookup]:
    """Those of the main graph. Indices made from sizes alone are the model's own affair."""
    given = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    lookups = []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not given.isdisjoint(node.input):
            given.update(filter(None, node.output))
        if node.op_type == "Gather" and len(node.input) == 2 and node.input[1] in given:
            axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
            lookups.append(Lookup(node.input[0], node.input[1], axis))
    return lookups


def expose_lookups(graph: onnx.GraphProto, lookups: Sequence[Lookup]) -> None:
    """Give the graph two more outputs for each: its data's shape, and its indices."""
    for number, lookup in enumerate(lookups):
        for operator, source in ("Shape", lookup.data), ("Identity", lookup.indices):
            name = f"farcall/lookup {number}/{operator}"
            graph.node.append(onnx.helper.make_node(operator, [source], [name]))
            graph.output.add(name=name)


def check_lookups(lookups: Sequence[Lookup], exposed: Sequence[Array]) -> None:
    for lookup, shape, indices in zip(lookups, exposed[::2], exposed[1::2], strict=True):
        size = shape[lookup.axis]
        outside = (indices >= size) | (indices < -size)
        if outside.any():
            raise ExecutionError(
                f"Gather: the index {indices[outside][0]} is out of range for "
                f"{lookup.data!r:.200}, of shape {shape.tolist()}"
            )
