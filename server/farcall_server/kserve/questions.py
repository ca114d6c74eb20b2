"""A request as every codec hands it over, and the form in which its answers are wanted."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from farcall_protos.v1.session_pb2 import Failure, Reply, Request
from farcall_protos.v1.values_pb2 import Values
from farcall_server.bulk import Bulk, take_bulk
from farcall_server.kserve.interface import Interface
from farcall_server.workers.calls import used_up
from farcall_server.workers.effort import Effort, TooMuch
from farcall_server.workers.space import LARGEST_KEPT_WARM
from farcall_session.failures import failure_from
from farcall_session.frames import payload_bytes
from farcall_vm.errors import InvalidArgument, NotFound, ResourceExhausted
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import decode_values, encode_values

Pieces: TypeAlias = list[bytes | memoryview]

# Tensors, strings, numbers and containers. The front copies each, where a tensor is only one.
MAX_VALUES = 65_536
MAX_NAMES = 4096
# Triton's extensions. Ignoring these would give the client something other than it asked for.
_REFUSED_PARAMETERS = ("classification", "shared_memory_region")
_MOST_PIECES = 64


class Form(Protocol):
    """How one request's answers are written."""

    def write(
        self, outputs: dict[str, Any], interface: Interface, version: int, effort: Effort
    ) -> Pieces:
        """The first piece is the message's head, and any others are raw tensors."""


class Question:
    """A decoded request. Its codec may run in a converter, so it holds only data."""

    id = ""  # the client's own, for the log
    timeout: float | None = None  # in seconds, where the message itself has one
    problem: Failure | None = None  # with its inputs, which the call then reports
    bulk: Bulk = None
    stays_warm = True
    form: Form

    def __init__(self, model: str) -> None:
        self.request = Request()
        self.request.call.model.name = model
        self._payload: deque[bytes | memoryview] = deque()

    def fill(self, read: Callable[[], dict[str, Any]], effort: Effort) -> None:
        """Make the arguments from the inputs that `read` gives by name."""
        request, payload = self.request, Payload()
        try:
            inputs = read()
            encode_values(list(inputs.values()), request.call.arguments, payload)
            if (count := len(request.call.arguments.table)) > MAX_VALUES:
                raise ResourceExhausted(
                    f"the inputs hold {count:,} separate values, and the limit is "
                    f"{MAX_VALUES:,}; declare them as tensors"
                )
            request.call.keywords.extend(inputs)
            self.bulk = take_bulk(request)
        except TooMuch:
            raise
        except Exception as error:
            request.call.ClearField("arguments")
            self.problem = failure_from(error)
            return
        if payload.parts:
            request.payload.size = payload.size
            # Beside a converter's work, fresh pages cost little.
            self.stays_warm = effort.is_bounded and payload.size <= LARGEST_KEPT_WARM
            is_split = len(payload.parts) > _MOST_PIECES
            self._payload.extend([payload.to_buffer()] if is_split else payload_bytes(payload))

    def take_payload(self) -> Iterator[bytes | memoryview]:
        return used_up(self._payload)

    def take_version(self, version: str) -> None:
        if version:
            self.request.call.model.version = version_number(version)

    def take_timeout(self, microseconds: object) -> None:
        """Triton's parameter, where 0 stands for none."""
        if type(microseconds) is not int or not 0 <= microseconds < 2**64:
            raise InvalidArgument(
                f"the parameter timeout is a number of microseconds, not {microseconds!r:.80}"
            )
        self.timeout = microseconds / 1e6 or None


def write_answer(
    form: Form,
    interface: Interface,
    version: int,
    values: Values,
    bulk: Bulk,
    payload: memoryview | None,
    effort: Effort,
) -> Pieces:
    if bulk is not None:
        effort.spend(len(bulk))
        values = Reply.FromString(bulk).values  # type: ignore[arg-type]
    effort.spend_on_decoding(values)
    (result,) = decode_values(values, payload)
    pieces = form.write(interface.name_outputs(result), interface, version, effort)
    return pieces if len(pieces) <= _MOST_PIECES else [pieces[0], memoryview(b"".join(pieces[1:]))]


def version_number(version: str) -> int:
    """0 stands for whichever is being served."""
    if version and not (
        version.isascii() and version.isdecimal() and version[0] != "0" and len(version) < 19
    ):
        raise NotFound(f"a model's versions are numbered from 1, so there is no {version!r:.80}")
    return int(version or 0)


def check_count(what: str, count: int) -> None:
    if count > MAX_NAMES:
        raise InvalidArgument(f"a request names {count:,} {what}, and the limit is {MAX_NAMES:,}")


def check_parameters(name: str, parameters: Mapping[str, Any]) -> None:
    for parameter in _REFUSED_PARAMETERS:
        if parameter in parameters:
            raise InvalidArgument(f"{name!r:.200} asks for {parameter}, which farcall lacks")


def chosen(outputs: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """No names stand for all."""
    for name in names:
        if name not in outputs:
            raise InvalidArgument(
                f"the model has no output {name!r:.200}; it has {', '.join(outputs):.1000}"
            )
    return {name: outputs[name] for name in names} if names else outputs


def check_distinct(outputs: list[str]) -> None:
    if len(set(outputs)) < len(outputs):
        raise InvalidArgument("an output is requested twice")
