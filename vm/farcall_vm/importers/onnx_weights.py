"""Moving an ONNX model's weights out of its graph and into blobs."""

import itertools
import math
from pathlib import Path, PurePath

import onnx
from onnx import numpy_helper

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.dtypes import STRING
from farcall_vm.engines.graphs.structure import (
    WEIGHTS_LOCATION,
    element_dtype,
    external_range,
    packed_size,
    set_external_range,
    walk,
)
from farcall_vm.errors import InvalidExecutable

ALIGNMENT = 64
# Shape inference needs the values of small tensors, and reads only those inside the graph.
INLINE_BYTES = 1024
# A larger tensor is a blob of its own, which is not copied and which other models may share.
OWN_BLOB_BYTES = 4 * 2**20
SHARED_BLOB_BYTES = 32 * 2**20
# Moving a tensor to the main graph may hide it from optimisations, so only large ones move.
HOISTED_ELEMENTS = 2**16

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def extract_weights(model: onnx.ModelProto, folder: Path | None) -> tuple[Blob, ...]:
    """Rewrite `model` to name only the returned blobs. Its external data lies under `folder`."""
    if model.ir_version >= 4:
        _hoist_large_tensors(model.graph)
    files = _DataFiles(folder)
    packer = _Packer()
    initializers = {id(tensor): tensor for tensor in model.graph.initializer}
    for tensor in initializers.values():
        if (data := _bytes_of(tensor, files)) is not None and len(data) > INLINE_BYTES:
            for field in _TYPED_FIELDS:
                tensor.ClearField(field)
            set_external_range(tensor, *packer.add(data), len(data))
        else:
            _inline(tensor, files)
    for part in walk(model):
        if isinstance(part, onnx.TensorProto) and id(part) not in initializers:
            _inline(part, files)
    return tuple(Blob(buffer) for buffer in packer.buffers)


class _DataFiles:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._mapped: dict[str, Blob] = {}

    def read(self, tensor: onnx.TensorProto) -> memoryview:
        location, offset, length = external_range(tensor)
        if location not in self._mapped:
            self._mapped[location] = self._map(location, tensor.name)
        blob = self._mapped[location]
        if not length:
            length = packed_size(tensor)
        if offset + length > blob.size:
            raise InvalidExecutable(
                f"{location} is truncated: tensor {tensor.name!r} ends at byte {offset + length}, "
                f"but the file has {blob.size}"
            )
        return blob.data[offset : offset + length]

    def _map(self, location: str, name: str) -> Blob:
        if self._folder is None:
            raise InvalidExecutable(
                f"tensor {name!r} has external data in {location!r:.200}, but a model in memory "
                "has no folder; pass the model's path, or load its external data first"
            )
        # A model may have been written on Windows. Links are followed, as the hub's cache needs.
        relative = PurePath(location.replace("\\", "/"))
        if relative.anchor or ".." in relative.parts or "\0" in location:
            raise InvalidExecutable(
                f"tensor {name!r} has external data in {location!r:.200}, "
                "which is not inside the model's folder"
            )
        path = self._folder.joinpath(*relative.parts)
        try:
            if path.is_file():
                return Blob.map_file(path)
            reason = "there is no such file"
        except OSError as error:
            reason = str(error.strerror)
        raise InvalidExecutable(f"cannot read the weights of {name!r} from {path}: {reason}")


class _Packer:
    def __init__(self) -> None:
        self.buffers: list[memoryview | bytearray] = []
        self._shared = bytearray()
        self._shared_location = ""

    def add(self, data: memoryview) -> tuple[str, int]:
        """The location and offset at which `data` now lies."""
        if len(data) >= OWN_BLOB_BYTES:
            return self._append(data), 0
        if not self._shared or len(self._shared) + len(data) > SHARED_BLOB_BYTES:
            self._shared = bytearray()
            self._shared_location = self._append(self._shared)
        self._shared += bytes(-len(self._shared) % ALIGNMENT)
        self._shared += data
        return self._shared_location, len(self._shared) - len(data)

    def _append(self, buffer: memoryview | bytearray) -> str:
        self.buffers.append(buffer)
        return WEIGHTS_LOCATION.format(len(self.buffers) - 1)


def _bytes_of(tensor: onnx.TensorProto, files: _DataFiles) -> memoryview | None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return files.read(tensor)
    if tensor.HasField("raw_data"):
        return memoryview(tensor.raw_data)
    if element_dtype(tensor.data_type) == STRING:
        return None
    try:
        return memoryview(numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data)
    except (ValueError, TypeError) as error:
        raise InvalidExecutable(f"tensor {tensor.name!r} is malformed: {error}") from None


def _inline(tensor: onnx.TensorProto, files: _DataFiles) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor.raw_data = bytes(files.read(tensor))
    for field in ("data_location", "external_data"):
        tensor.ClearField(field)


def _hoist_large_tensors(main: onnx.GraphProto) -> None:
    """Make the large constants of nodes and subgraphs initializers, which alone can be external."""
    graphs = [part for part in walk(main) if isinstance(part, onnx.GraphProto)]
    taken = {name for graph in graphs for node in graph.node for name in node.output}
    taken |= {value.name for graph in graphs for value in graph.input}
    taken |= {tensor.name for graph in graphs for tensor in graph.initializer}
    fresh_names = (name for n in itertools.count() if (name := f"weight_{n}") not in taken)

    def hoist(tensor: onnx.TensorProto, output: str) -> onnx.NodeProto:
        tensor.name = next(fresh_names)
        main.initializer.add().CopyFrom(tensor)
        return onnx.helper.make_node("Identity", [tensor.name], [output])

    for graph in graphs:
        for node in graph.node:
            is_constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
            if is_constant and node.attribute and _is_large(node.attribute[0].t):
                node.CopyFrom(hoist(node.attribute[0].t, node.output[0]))
    for graph in graphs[1:]:
        inputs = {value.name for value in graph.input}
        for position, tensor in reversed(list(enumerate(graph.initializer))):
            if _is_large(tensor) and tensor.name not in inputs:
                graph.node.insert(0, hoist(tensor, tensor.name))
                del graph.initializer[position]


def _is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims[:64]) >= HOISTED_ELEMENTS
