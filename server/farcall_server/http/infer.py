"""The codec of `infer`: KServe's JSON, with Triton's binary tensors after it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from farcall_server.http.json_values import kind_of, parse_object, to_array, write_json
from farcall_server.kserve import tensors
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.plans import Plan, Plans
from farcall_server.kserve.questions import (
    Pieces,
    Question,
    check_count,
    check_distinct,
    check_parameters,
    chosen,
)
from farcall_server.workers.effort import Effort
from farcall_server.workers.supervisor import LARGEST_LAYOUT
from farcall_vm.dtypes import STRING, Array
from farcall_vm.errors import InvalidArgument

T = TypeVar("T")

# As Triton's clients write it. It needs no escapes, and another member follows.
_LEADING_ID = re.compile(rb'\{"id":"([\w.:-]*)",(?=")')
_WANTED = {
    dict: "an object",
    list: "an array",
    str: "a string",
    bool: "true or false",
    int: "a whole number",
}


@dataclass(slots=True)
class Response:
    """The form of an answer that lists tensors, each in the JSON or after it."""

    model: str
    id: str = ""
    is_binary: dict[str, bool] = field(default_factory=dict)  # by requested output
    all_binary: bool = False

    def write(
        self, outputs: dict[str, Any], interface: Interface, version: int, effort: Effort
    ) -> Pieces:
        entries: list[dict[str, Any]] = []
        raws: Pieces = []
        for name, value in chosen(outputs, list(self.is_binary)).items():
            array = tensors.as_tensor(name, value, interface, effort)
            datatype = tensors.DATATYPES[array.dtype]
            entries.append({"name": name, "datatype": datatype, "shape": array.shape})
            if self.is_binary.get(name, self.all_binary):
                raws.append(tensors.to_raw(array, effort))
                entries[-1]["parameters"] = {"binary_data_size": len(raws[-1])}
            else:
                entries[-1]["data"] = array.reshape(-1)
        head = {"model_name": self.model, "model_version": str(version), "outputs": entries}
        return [memoryview(write_json({"id": self.id} | head if self.id else head, effort)), *raws]


class _Binary:
    """The bytes after a request's JSON, which its inputs take in order."""

    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise InvalidArgument(
                f"binary_data_size is {size!s:.80}, but {len(self.rest)} bytes are left after the "
                "JSON, whose length is the header Inference-Header-Content-Length"
            )
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def find_plan(
    plans: Plans, model: str, version: str, interface: Interface, body: memoryview, json_size: int
) -> tuple[Plan, Sequence[bytes], str] | None:
    """The plan of a request that repeats another, its binary tensors and its id."""
    if len(body) > LARGEST_LAYOUT:
        return None
    head, binary, request_id = bytes(body[:json_size]), body[json_size:], ""
    if match := _LEADING_ID.match(head):
        head, request_id = b"{" + head[match.end() :], match[1].decode()

    def read() -> Question:
        question = read_infer(model, interface, memoryview(head + binary), len(head), Effort())
        question.take_version(version)
        return question

    plan = plans.find((model, version, head, len(binary)), len(binary), read)
    return None if plan is None else (plan, plan.tensors.unpack(binary), request_id)


def add_id(head: bytes, request_id: str) -> bytes:
    return b'{"id":"%b",%b' % (request_id.encode(), head[1:])


def read_infer(
    model: str, interface: Interface, body: memoryview, json_size: int | None, effort: Effort
) -> Question:
    question = Question(model)
    question.form = form = Response(model)

    def read() -> dict[str, Array]:
        if json_size == 0:
            form.all_binary = True
            return _read_bare(interface, body, effort)
        head = parse_object(body[:json_size], effort)
        question.id = form.id = _field(head, "id", str, "")
        parameters = _field(head, "parameters", dict, {})
        question.take_timeout(parameters.get("timeout", 0))
        form.all_binary = _field(parameters, "binary_data_output", bool, False)
        outputs = _named(head, "outputs", [])
        check_distinct([name for name, _ in outputs])
        for name, output in outputs:
            options = _field(output, "parameters", dict, {})
            form.is_binary[name] = _field(options, "binary_data", bool, form.all_binary)
        binary = _Binary(body[len(body) if json_size is None else json_size :])
        inputs = tensors.read_inputs(_named(head, "inputs"), lambda t: _read(t, binary, effort))
        if binary.rest:
            raise InvalidArgument(f"{len(binary.rest)} bytes after the JSON belong to no input")
        return inputs

    question.fill(read, effort)
    return question


def _field(members: dict[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    """Without a default, it must be there."""
    if (value := members.get(key)) is None and (value := default) is None:
        raise InvalidArgument(f"the field {key!r} is missing")
    if type(value) is not kind:
        raise InvalidArgument(f"{key!r} must be {_WANTED[kind]}, not {kind_of(value)}")
    return value


def _named(
    head: dict[str, Any], key: str, default: list[Any] | None = None
) -> list[tuple[str, dict[str, Any]]]:
    entries, named = _field(head, key, list, default), []
    check_count(key, len(entries))
    for entry in entries:
        if not isinstance(entry, dict):
            raise InvalidArgument(f"each of the {key} must be an object, not {kind_of(entry)}")
        named.append((name := _field(entry, "name", str), entry))
        check_parameters(name, _field(entry, "parameters", dict, {}))
    return named


def _read(tensor: dict[str, Any], binary: _Binary, effort: Effort) -> Array:
    dtype = tensors.dtype_of(_field(tensor, "datatype", str))
    shape = tuple(_field(tensor, "shape", list))
    if not all(type(size) is int and abs(size) < 2**63 for size in shape):
        raise InvalidArgument(f"a shape holds whole numbers, not {list(shape)!r:.200}")
    if "binary_data_size" in (parameters := _field(tensor, "parameters", dict, {})):
        if "data" in tensor:
            raise InvalidArgument("it has both data and binary_data_size")
        raw = binary.take(_field(parameters, "binary_data_size", int))
        return tensors.from_raw(dtype, shape, raw, effort)
    array = to_array(_field(tensor, "data", list), dtype)
    tensors.check_elements(dtype, shape, array.size, "elements")
    if array.ndim > 1 and array.size and array.shape != shape:
        raise InvalidArgument(f"its shape is {list(shape)}, but its data's {list(array.shape)}")
    return array.reshape(shape)


def _read_bare(interface: Interface, body: memoryview, effort: Effort) -> dict[str, Array]:
    """A request with no JSON is the bytes of the only input."""
    specs = [spec for name, spec in interface.inputs.items() if name not in interface.optional]
    match specs:
        case [spec] if spec.dtype in tensors.DATATYPES and spec.shape is not None:
            fixed = [size for size in spec.shape if isinstance(size, int)]
            if spec.dtype == STRING:
                effort.spend(len(body))
                element = tensors.as_text(np.array([bytes(body)], STRING))
                return {spec.name: element.reshape((1,) * len(spec.shape))}
            if len(spec.shape) - len(fixed) <= 1:
                free = len(body) // (math.prod(fixed) * spec.dtype.itemsize or 1)
                shape = tuple(size if isinstance(size, int) else free for size in spec.shape)
                return {spec.name: tensors.from_raw(spec.dtype, shape, body, effort)}
    raise InvalidArgument(
        "a request with no JSON needs a model of one input, with a dtype and at most one free "
        f"size, and this takes ({', '.join(map(str, specs))})"
    )
