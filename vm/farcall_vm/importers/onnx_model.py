"""ONNX models as executables."""

import copy
from os import PathLike
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, Executable
from farcall_vm.engines.graphs.structure import check_whole, parse_model, signature_of
from farcall_vm.errors import InvalidExecutable, NotFound
from farcall_vm.importers.onnx_weights import extract_weights


def import_onnx(path: str | PathLike[str]) -> Executable:
    """An executable whose function `main` is the model's graph, with the graph's input names."""
    path = Path(path)
    try:
        file = Blob.map_file(path)
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from None
    try:
        # The path is not resolved: in the hub's cache, the weights lie beside the link.
        return import_model(parse_model(file), path.parent)
    except InvalidExecutable as error:
        raise InvalidExecutable(f"{path}: {error}") from None


def import_copy(model: onnx.ModelProto) -> Executable:
    """Like `import_onnx`, for a caller's model, which stays as it is."""
    return import_model(check_whole(copy.deepcopy(model)))


def import_model(model: onnx.ModelProto, folder: Path | None = None) -> Executable:
    """Like `import_onnx`, for a model in memory, which it rewrites."""
    model.ClearField("training_info")
    signature = signature_of(model)
    weights = extract_weights(model, folder)
    try:
        code = model.SerializeToString(deterministic=True)
    except EncodeError:
        raise InvalidExecutable(
            "the tensors in the graph's functions and attributes pass protobuf's limit of 2 GiB"
        ) from None
    builder = Builder()
    names = [spec.name for spec in signature.inputs]
    builder.add_kernel("main", CompiledKernel("onnx", Blob(code), weights), names, signature)
    return builder.build()
