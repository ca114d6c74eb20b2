"""The gate between a stranger's ONNX kernel and any engine."""

import re
from collections import Counter
from dataclasses import dataclass

import onnx

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, VMFuncInfo
from farcall_vm.bytecode.signature import Signature
from farcall_vm.engines.graphs.structure import (
    WEIGHTS_LOCATION,
    external_range,
    packed_size,
    parse_model,
    set_external_range,
    signature_of,
    walk,
)
from farcall_vm.errors import InvalidExecutable

# These open files, or run compiled or Python code, in the engine builds that have them.
_ESCAPING_OPERATORS = {"ATen", "EPContext", "PythonOp", "PythonOpGrad", "Snpe", "TritonOp"}
# The C library takes a locale with a slash in it for a path.
_LOCALE = re.compile(rb"(\w[\w.@-]*)?")
_SIZE_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
# In bytes, for one list of sizes and for all of them.
_LONGEST_SIZES = 2**20
_INLINED_BYTES = 32 * 2**20


@dataclass(frozen=True)
class CheckedGraph:
    """A model that names no file, address or native code.

    Only initializers of its main graph are external, and each lies within one of `weights`.
    Whether its operators are well formed is left to the engine.
    """

    name: str
    model: bytes
    signature: Signature
    weights: dict[str, Blob]  # by location
    source: CompiledKernel
    operators: frozenset[str]

    @property
    def size(self) -> int:
        return len(self.model) + sum(blob.size for blob in self.weights.values())

    @property
    def digests(self) -> list[str]:
        return [blob.digest for blob in (self.source.code, *self.source.weights)]


def check_graph(kernel: CompiledKernel, info: VMFuncInfo) -> CheckedGraph:
    weights = {WEIGHTS_LOCATION.format(n): blob for n, blob in enumerate(kernel.weights)}
    try:
        model = parse_model(kernel.code)
        _drop_unchecked_parts(model)
        operators = _check_parts(model, weights)
        _inline_sizes(model.graph, weights)
        signature = signature_of(model)
        if info.num_args != len(signature.inputs):
            raise InvalidExecutable(
                f"its graph has {len(signature.inputs)} inputs, "
                f"but the function declares {max(info.num_args, 0)}"
            )
    except InvalidExecutable as error:
        raise InvalidExecutable(f"{info.name}: {error}") from None
    # Engines get these bytes and never the upload's, which they might read in another way.
    return CheckedGraph(info.name, model.SerializeToString(), signature, weights, kernel, operators)


def _drop_unchecked_parts(model: onnx.ModelProto) -> None:
    """An engine may know fields that we do not, and may take its settings from the metadata."""
    model.DiscardUnknownFields()
    for field in ("metadata_props", "producer_name", "doc_string", "training_info"):
        model.ClearField(field)


def _check_parts(model: onnx.ModelProto, weights: dict[str, Blob]) -> frozenset[str]:
    """Returns the operators found on the way."""
    graph, operators = model.graph, set()
    definitions = Counter(tensor.name for tensor in graph.initializer)
    definitions.update(tensor.values.name for tensor in graph.sparse_initializer)
    definitions.update(name for node in graph.node for name in node.output)
    # Protobuf gives the same Python object for a message for as long as one is held.
    initializers = {id(tensor): tensor for tensor in graph.initializer}
    for part in walk(model):
        if isinstance(part, onnx.NodeProto):
            _check_operator(part)
            operators.add(part.op_type)
        elif isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            if id(part) not in initializers or definitions[part.name] > 1:
                raise InvalidExecutable(
                    f"tensor {part.name!r} has external data, which only an initializer of the "
                    "main graph with a name of its own may have"
                )
            _check_weight(part, weights)
    return frozenset(operators)


def _check_weight(tensor: onnx.TensorProto, weights: dict[str, Blob]) -> None:
    location, offset, length = external_range(tensor)
    if location not in weights:
        raise InvalidExecutable(
            f"tensor {tensor.name!r} has external data in {location!r:.200}, "
            "but a kernel may use only the weights that come with it"
        )
    needed = packed_size(tensor)
    if length != needed or offset + needed > weights[location].size:
        raise InvalidExecutable(
            f"tensor {tensor.name!r} needs {needed} bytes, but its external data is {length} bytes "
            f"at offset {offset} of {weights[location].size}"
        )
    # Repeated or extra entries, such as those for prepacked data, are gone after this.
    set_external_range(tensor, location, offset, needed)


def _inline_sizes(graph: onnx.GraphProto, weights: dict[str, Blob]) -> None:
    """Shape inference reads lists of sizes, such as Split's, but only from inside the graph."""
    room = _INLINED_BYTES
    for tensor in graph.initializer:
        is_list = tensor.data_location and tensor.data_type in _SIZE_TYPES and len(tensor.dims) == 1
        if is_list and (length := packed_size(tensor)) <= min(room, _LONGEST_SIZES):
            room -= length
            inline_weight(tensor, weights)


def inline_weight(tensor: onnx.TensorProto, weights: dict[str, Blob]) -> None:
    location, offset, _ = external_range(tensor)
    tensor.raw_data = bytes(weights[location].data[offset : offset + packed_size(tensor)])
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _check_operator(node: onnx.NodeProto) -> None:
    if node.op_type in _ESCAPING_OPERATORS:
        raise InvalidExecutable(
            f"the operator {node.op_type} is refused, since it can open files or run native code"
        )
    if node.op_type == "StringNormalizer":
        for attribute in node.attribute:
            if attribute.name == "locale" and (
                attribute.ref_attr_name or not _LOCALE.fullmatch(attribute.s)
            ):
                raise InvalidExecutable(
                    "StringNormalizer's locale must be a plain name such as en_US.UTF-8, "
                    f"not {attribute.ref_attr_name or attribute.s!r:.200}"
                )
