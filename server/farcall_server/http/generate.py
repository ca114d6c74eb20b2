"""The codec of `generate` and `generate_stream`: flat JSON, by input and output name."""

from dataclasses import dataclass
from typing import Any

from farcall_server.http.json_values import are_numbers, flatten, parse_object, to_array, write_json
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.questions import Pieces, Question, check_count
from farcall_server.workers.effort import Effort
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.errors import InvalidArgument


@dataclass(slots=True)
class FlatObject:
    """The form of an answer that is one JSON object of the outputs, bare or as an event."""

    is_event: bool

    def write(
        self, outputs: dict[str, Any], interface: Interface, version: int, effort: Effort
    ) -> Pieces:
        text = write_json(outputs, effort)
        return [memoryview(b"data: %b\n\n" % text if self.is_event else text)]


def read_flat(
    model: str, interface: Interface, body: memoryview, as_events: bool, effort: Effort
) -> Question:
    def read() -> dict[str, Any]:
        inputs = parse_object(body, effort)
        check_count("inputs", len(inputs))
        for name, value in inputs.items():
            # The worker refuses a name that it does not know.
            spec = interface.inputs.get(name) or ValueSpec(name)
            try:
                inputs[name] = _convert(value, spec)
            except InvalidArgument as error:
                wanted = "" if spec.kind == "any" else f" must be {spec.type_text}"
                raise InvalidArgument(f"input {name!r:.200}{wanted}: {error}") from None
        return inputs

    question = Question(model)
    question.form = FlatObject(as_events)
    question.fill(read, effort)
    return question


def _convert(value: Any, spec: ValueSpec) -> Any:
    """The worker checks the result against the signature."""
    if value is None or spec.kind == "map":
        return value
    if spec.kind == "tensor":
        return to_array(value, spec.dtype)
    if spec.kind == "sequence" and isinstance(value, list):
        if spec.dtype is None:
            return list(map(_undeclared, value))
        return [to_array(item, spec.dtype) for item in value]
    return _undeclared(value)


def _undeclared(value: Any) -> Any:
    """Arrays of numbers become tensors, wherever they lie. All else stays as it is."""
    if isinstance(value, dict):
        return {key: _undeclared(member) for key, member in value.items()}
    if not isinstance(value, list):
        return value
    if are_numbers(*flatten(value)[1:]):
        return to_array(value, None)
    return list(map(_undeclared, value))
