"""Reading an ONNX model's structure: its parts, its interface and where its weights lie."""

import math
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.signature import NO_DEFAULT, Dimension, Signature, ValueKind, ValueSpec
from farcall_vm.dtypes import STRING, DType, parse_dtype
from farcall_vm.errors import InvalidArgument, InvalidExecutable

# A kernel's graph names the n-th of its weight blobs as this file. Part of the stored format.
WEIGHTS_LOCATION = "farcall-weights-{}"

_LEAVES = (onnx.TensorProto, onnx.ValueInfoProto)


def parse_model(code: Blob) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(code.data)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidExecutable("not an ONNX model, or a truncated one") from None
    return check_whole(model)


def check_whole(model: onnx.ModelProto) -> onnx.ModelProto:
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise InvalidExecutable(
            "not a whole ONNX model: it lacks a version, a graph with outputs or an operator set"
        )
    return model


def walk(root: Message) -> Iterator[Message]:
    """Every message under `root`. Following the schema misses no place that can hold a tensor."""
    pending = [root]
    while pending:
        message = pending.pop()
        yield message
        if isinstance(message, _LEAVES):
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending.extend([value] if isinstance(value, Message) else value)


def external_range(tensor: onnx.TensorProto) -> tuple[str, int, int | None]:
    """The location, offset and length that a tensor gives for its data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    for key in ("offset", "length"):
        text = entries.get(key, "0")
        if not (isinstance(text, str) and text.isdecimal() and len(text) < 20):
            raise InvalidExecutable(f"tensor {tensor.name!r} has the {key} {text!r:.40}")
    length = int(entries["length"]) if "length" in entries else None
    return str(entries.get("location", "")), int(entries.get("offset", 0)), length


def set_external_range(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    for field in ("raw_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def element_dtype(element_type: int) -> DType | None:
    if element_type == onnx.TensorProto.UNDEFINED:
        return None
    try:
        return parse_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except (KeyError, InvalidArgument):
        raise InvalidExecutable(f"ONNX element type {element_type} is not supported") from None


def element_bits(dtype: DType) -> int:
    """ONNX packs elements of fewer than 8 bits, where numpy gives each a byte."""
    narrow = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    return narrow.get(dtype.name, 8 * dtype.itemsize)


def packed_size(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor takes as external data."""
    dtype = element_dtype(tensor.data_type)
    if dtype is None or dtype == STRING or min(tensor.dims, default=0) < 0 or len(tensor.dims) > 64:
        raise InvalidExecutable(f"tensor {tensor.name!r} has external data but no fixed size")
    return (math.prod(tensor.dims) * element_bits(dtype) + 7) // 8


def signature_of(model: onnx.ModelProto) -> Signature:
    """The graph's inputs in its own order, except that those with an initializer come last."""
    graph = model.graph
    initialized = {tensor.name for tensor in graph.initializer}
    initialized |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = [_spec(value) for value in graph.input if value.name not in initialized]
    # Before version 4 every weight had to be listed as an input, and none could be replaced.
    if model.ir_version >= 4:
        inputs += [_spec(value, default=None) for value in graph.input if value.name in initialized]
    if len({spec.name for spec in inputs}) < len(inputs):
        raise InvalidExecutable("the ONNX graph has two inputs of the same name")
    return Signature(tuple(inputs), tuple(_spec(value, output=True) for value in graph.output))


def _spec(
    value: onnx.ValueInfoProto, default: object = NO_DEFAULT, *, output: bool = False
) -> ValueSpec:
    name, described = value.name, value.type
    if not isinstance(name, str) or not name:
        raise InvalidExecutable(f"the ONNX graph has an input or output named {name!r}")
    if optional := described.HasField("optional_type"):
        described = described.optional_type.elem_type
        default = NO_DEFAULT if output else None
    kinds: dict[str | None, ValueKind] = {
        "tensor_type": "tensor",
        "sequence_type": "sequence",
        "map_type": "map",
    }
    if described.HasField("sparse_tensor_type"):
        raise InvalidExecutable(f"{name!r} is a sparse tensor, which cannot enter or leave a graph")
    kind = kinds.get(described.WhichOneof("value"), "any")
    tensor = (described.sequence_type.elem_type if kind == "sequence" else described).tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    if kind == "sequence":
        shape = None  # Engines let the items of a sequence differ from the shape declared.
    return ValueSpec(name, kind, element_dtype(tensor.elem_type), shape, optional, default)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return str(dimension.dim_param) or None
