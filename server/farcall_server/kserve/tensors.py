"""The protocol's tensors, to and from arrays."""

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from farcall_protos.v1.kserve_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelMetadataResponse,
)
from farcall_vm.bytecode.signature import ValueSpec, convert_data
from farcall_vm.dtypes import STRING, Array, DType, dtype_name
from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import count_bytes, pack_strings, unpack_strings

# Each datatype's dtype, and its field of `InferTensorContents`.
_DATATYPES: dict[str, tuple[DType, str | None]] = {
    "BOOL": (np.dtype(bool), "bool_contents"),
    **{f"INT{bits}": (np.dtype(f"int{bits}"), "int_contents") for bits in (8, 16, 32)},
    "INT64": (np.dtype(np.int64), "int64_contents"),
    **{f"UINT{bits}": (np.dtype(f"uint{bits}"), "uint_contents") for bits in (8, 16, 32)},
    "UINT64": (np.dtype(np.uint64), "uint64_contents"),
    "FP16": (np.dtype(np.float16), None),
    "BF16": (np.dtype(ml_dtypes.bfloat16), None),
    "FP32": (np.dtype(np.float32), "fp32_contents"),
    "FP64": (np.dtype(np.float64), "fp64_contents"),
    "BYTES": (STRING, "bytes_contents"),
}
_NAMES = {dtype: name for name, (dtype, _) in _DATATYPES.items()}


def describe(name: str, spec: ValueSpec) -> ModelMetadataResponse.TensorMetadata:
    return ModelMetadataResponse.TensorMetadata(
        name=name,
        datatype="" if spec.dtype is None else _NAMES.get(spec.dtype, ""),
        shape=[size if isinstance(size, int) else -1 for size in spec.shape or ()],
    )


def read_inputs(request: ModelInferRequest) -> dict[str, Array]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgument(f"{len(request.inputs)} inputs came with {len(raw)} raw contents")
    inputs = {}
    for position, tensor in enumerate(request.inputs):
        try:
            if tensor.name in inputs:
                raise InvalidArgument("it came twice")
            inputs[tensor.name] = _read(tensor, raw[position] if raw else None)
        except InvalidArgument as error:
            raise InvalidArgument(f"input {tensor.name!r:.200}: {error}") from None
    return inputs


def _read(tensor: ModelInferRequest.InferInputTensor, raw: bytes | None) -> Array:
    if tensor.datatype not in _DATATYPES:
        raise InvalidArgument(
            f"the datatype {tensor.datatype!r:.80} is none of {', '.join(_DATATYPES)}"
        )
    (dtype, field), shape = _DATATYPES[tensor.datatype], tuple(tensor.shape)
    size, kind = count_bytes(dtype, shape), f"{tensor.datatype} of shape {list(shape)}"
    if raw is not None:
        if tensor.contents.ListFields():
            raise InvalidArgument("it has both raw and typed contents")
        if dtype is STRING:
            return _as_text(unpack_strings(raw, shape, as_text=False))
        if len(raw) != size:
            raise InvalidArgument(f"{kind} takes {size} bytes, but {len(raw)} came")
        return np.ndarray(shape, dtype, raw)
    if field is None:
        raise InvalidArgument(f"{tensor.datatype} must be sent in raw_input_contents")
    elements = getattr(tensor.contents, field)
    if len(elements) != (count := size // dtype.itemsize):
        raise InvalidArgument(f"{kind} takes {count} {field}, but {len(elements)} came")
    if dtype is STRING:
        return _as_text(np.array(list(elements), STRING).reshape(shape))
    try:
        return np.array(list(elements), dtype).reshape(shape)
    except OverflowError as error:
        raise InvalidArgument(str(error)) from None


def _as_text(array: Array) -> Array:
    """The protocol has one datatype for both text and bytes, and ONNX's strings are text."""
    with suppress(UnicodeDecodeError):
        return np.array([item.decode() for item in array.ravel()], STRING).reshape(array.shape)
    return array


def write_output(response: ModelInferResponse, name: str, value: Any) -> None:
    array = value
    if not isinstance(value, np.ndarray | np.generic):
        try:
            array = convert_data(value, None)
        except (TypeError, ValueError, OverflowError):
            raise InvalidArgument(
                f"output {name!r} is a {type(value).__name__}, not a tensor"
            ) from None
    if array.dtype not in _NAMES:
        raise InvalidArgument(f"output {name!r} is {dtype_name(array.dtype)}, which KServe lacks")
    response.outputs.add(name=name, datatype=_NAMES[array.dtype], shape=array.shape)
    data = pack_strings(array)[1] if array.dtype == STRING else array.tobytes()
    response.raw_output_contents.append(data)
