"""The codec of `ModelInferRequest` and its responses. Raw tensors never pass through protobuf."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from farcall_protos.v1.kserve_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)
from farcall_server.bulk import BYTES, VARINT, read_varint
from farcall_server.kserve import tensors
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.plans import Plan, Plans, RequestLayout
from farcall_server.kserve.questions import (
    Pieces,
    Question,
    check_count,
    check_distinct,
    check_parameters,
    chosen,
)
from farcall_server.workers.effort import ON_THE_LOOP, Effort
from farcall_server.workers.supervisor import LARGEST_LAYOUT
from farcall_session.frames import chunk_header
from farcall_vm.dtypes import STRING, Array
from farcall_vm.errors import InvalidArgument

_FINAL = "triton_final_response"
_WANTS_FINAL = "triton_enable_empty_final_response"
_RAW_INPUT = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | BYTES
_RAW_OUTPUT = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | BYTES
_RESPONSE = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER << 3 | BYTES
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


@dataclass(slots=True)
class Response:
    """The form of a request's responses, alone or in a stream."""

    model: str
    id: str
    outputs: list[str]
    in_stream: bool
    wants_final: bool = False

    def write(
        self, outputs: dict[str, Any], interface: Interface, version: int, effort: Effort
    ) -> Pieces:
        head = ModelInferResponse(model_name=self.model, model_version=str(version), id=self.id)
        pieces: Pieces = [b""]
        for name, value in chosen(outputs, self.outputs).items():
            array = tensors.as_tensor(name, value, interface, effort)
            head.outputs.add(name=name, datatype=tensors.DATATYPES[array.dtype], shape=array.shape)
            raw = tensors.to_raw(array, effort)
            pieces += chunk_header(len(raw), _RAW_OUTPUT), raw
        if self.in_stream:
            head.parameters[_FINAL].bool_param = not interface.yields
        pieces[0] = head.SerializeToString()
        if self.in_stream:
            pieces.insert(0, chunk_header(sum(map(len, pieces)), _RESPONSE))
        return pieces

    def ending(self, version: int = 0, error: str = "") -> bytes:
        """A stream's last message about the request, which has no outputs."""
        message = ModelStreamInferResponse(error_message=error)
        head = message.infer_response
        head.model_name, head.model_version, head.id = self.model, str(version or ""), self.id
        head.parameters[_FINAL].bool_param = True
        return message.SerializeToString()


def find_plan(plans: Plans, data: bytes) -> tuple[Plan, Sequence[bytes], str] | None:
    """The plan of a request that repeats another, its raw tensors and its id."""
    known = plans.by_length.get(len(data))
    if known is not None and known.rest.unpack(data) == known.fixed:
        return known.plan, known.holes.unpack(data), ""
    if len(data) > LARGEST_LAYOUT:
        return None
    try:
        request = ModelInferRequest.FromString(data)
    except DecodeError:
        return None
    request_id, raws = request.id, request.raw_input_contents[:]
    request.id, tensors = "", b"".join(raws)
    request.ClearField("raw_input_contents")

    def read() -> Question:
        request.raw_input_contents.extend(raws)
        return read_request(memoryview(request.SerializeToString()), False, Effort())

    head = request.SerializeToString()
    if (plan := plans.find((head, *map(len, raws)), len(tensors), read)) is None:
        return None
    values = plan.tensors.unpack(tensors)
    if known is None and not request_id and raws and list(values) == raws:
        fixed = [chunk_header(len(raw), _RAW_INPUT) for raw in raws]
        fixed[0] = head + fixed[0]
        pairs = list(zip(fixed, raws, strict=True))
        if data == b"".join(part + raw for part, raw in pairs):
            rest = struct.Struct("".join(f"{len(part)}s{len(raw)}x" for part, raw in pairs))
            holes = struct.Struct("".join(f"{len(part)}x{len(raw)}s" for part, raw in pairs))
            plans.by_length[len(data)] = RequestLayout(plan, rest, tuple(fixed), holes)
    return plan, values, request_id


def add_id(head: bytes, request_id: str) -> bytes:
    return head + ModelInferResponse(id=request_id).SerializeToString()


def read_request(data: memoryview, in_stream: bool, effort: Effort) -> Question:
    head, raw = _split(data, effort) if len(data) > ON_THE_LOOP // 2 else (data, [])
    effort.spend(len(head))
    try:
        request = ModelInferRequest.FromString(head)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidArgument("the message is not a ModelInferRequest") from None
    question = Question(request.model_name)
    question.id = request.id
    question.form = form = Response(request.model_name, question.id, [], in_stream)

    def read() -> dict[str, Array]:
        question.take_version(request.model_version)
        inputs, contents = request.inputs, raw or request.raw_input_contents
        if parameters := request.parameters:
            form.wants_final = _WANTS_FINAL in parameters and parameters[_WANTS_FINAL].bool_param
            if "timeout" in parameters and (
                kind := parameters["timeout"].WhichOneof("parameter_choice")
            ):
                question.take_timeout(getattr(parameters["timeout"], kind))
        if outputs := request.outputs:
            check_count("outputs", len(outputs))
            for output in outputs:
                check_parameters(output.name, output.parameters)
            form.outputs = [output.name for output in outputs]
            check_distinct(form.outputs)
        check_count("inputs", len(inputs))
        if contents and len(contents) != len(inputs):
            raise InvalidArgument(f"{len(inputs)} inputs came with {len(contents)} raw contents")
        return tensors.read_inputs(
            ((tensor.name, (tensor, at)) for at, tensor in enumerate(inputs)),
            lambda each: _read(each[0], contents[each[1]] if contents else None, effort),
        )

    question.fill(read, effort)
    return question


def _read(
    tensor: ModelInferRequest.InferInputTensor, raw: bytes | memoryview | None, effort: Effort
) -> Array:
    if parameters := tensor.parameters:
        check_parameters(tensor.name, parameters)
    dtype, shape = tensors.dtype_of(tensor.datatype), tuple(tensor.shape)
    if raw is not None:
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidArgument("it has both raw and typed contents")
        return tensors.from_raw(dtype, shape, raw, effort)
    if (field := _CONTENTS.get(tensor.datatype)) is None:
        raise InvalidArgument(f"{tensor.datatype} must be sent in raw_input_contents")
    elements = getattr(tensor.contents, field)
    tensors.check_elements(dtype, shape, len(elements), field)
    try:
        array = np.fromiter(elements, dtype, len(elements)).reshape(shape)
    except OverflowError as error:
        raise InvalidArgument(str(error)) from None
    return tensors.as_text(array) if dtype is STRING else array


def _split(data: memoryview, effort: Effort) -> tuple[bytes | memoryview, list[memoryview]]:
    """A request's other fields, and its raw inputs where they lie. An odd one is left whole."""
    others: list[memoryview] = []
    raw: list[memoryview] = []
    position = 0
    try:
        while position < len(data):
            effort.spend(16)
            tag, start = read_varint(data, position)
            number, start = read_varint(data, start)
            end = start + number * (tag & 7 == BYTES)
            if tag & 7 not in (VARINT, BYTES) or end > len(data) or len(others) > 1 << 16:
                return data, []
            if tag == _RAW_INPUT:
                check_count("raw inputs", len(raw))
                raw.append(data[start:end])
            else:
                others.append(data[position:end])
            position = end
    except IndexError:
        return data, []
    if not raw:
        return data, []
    effort.spend(sum(map(len, others)) // 16)
    return b"".join(others), raw
