"""The codecs of `Invoke` and `StatelessCall`, whose large messages a converter reads and writes."""

from google.protobuf.message import DecodeError

from farcall_protos.v1.service_pb2 import InvokeRequest, InvokeResponse
from farcall_protos.v1.session_pb2 import Load, Reply, Request
from farcall_protos.v1.stateless_pb2 import StatelessRequest
from farcall_protos.v1.values_pb2 import NDArray, Value, Values
from farcall_server.bounds import M
from farcall_server.bulk import LARGEST_PARSED, Bulk, as_field, peel, take_bulk
from farcall_server.workers.effort import ON_THE_LOOP, Effort
from farcall_vm.errors import InvalidArgument

_FOR_A_VALUE = 32


def read_invoke(data: memoryview, effort: Effort) -> tuple[Request, Bulk, Load]:
    """The call, which names its model if it has one, and otherwise what to load."""
    message, request = _parse(InvokeRequest, data, effort), Request()
    if not message.HasField("callee"):
        raise InvalidArgument("the request names nothing to call")
    call = request.call
    call.function = message.function
    call.arguments.CopyFrom(message.arguments)
    call.keywords.MergeFrom(message.keywords)
    if message.HasField("model"):
        call.model.CopyFrom(message.model)
    return request, take_bulk(request) if len(data) > LARGEST_PARSED else None, message.executable


def read_head(data: memoryview, effort: Effort) -> tuple[StatelessRequest, Bulk]:
    head = _parse(StatelessRequest, data, effort)
    return head, take_bulk(head.request) if len(data) > LARGEST_PARSED else None


def _parse(kind: type[M], data: memoryview, effort: Effort) -> M:
    if len(data) > LARGEST_PARSED:
        effort.spend(len(data))
    try:
        return kind.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidArgument("a message is not of the method's type") from None


def write_invoked(
    values: Values, bulk: Bulk, payload: memoryview | None, effort: Effort
) -> list[bytes | memoryview]:
    """The pieces of an `InvokeResponse`, with the payload's tensors inside it."""
    if bulk is not None and payload is None:
        contents = peel(bulk, {Reply.VALUES_FIELD_NUMBER})[2]
        return as_field(InvokeResponse.RESULT_FIELD_NUMBER, contents)
    if bulk is not None:
        effort.spend(len(bulk))
        values = Reply.FromString(bulk).values  # type: ignore[arg-type]
    if payload is None:
        return [memoryview(InvokeResponse(result=values).SerializeToString())]
    effort.spend(work := _FOR_A_VALUE * len(values.table))
    pieces: list[bytes | memoryview] = []
    for value in values.table:
        data = []
        if value.tensor.HasField("payload"):
            start, size = value.tensor.payload.offset, value.tensor.payload.size
            data = as_field(NDArray.DATA_FIELD_NUMBER, payload[start : start + size])
            data = as_field(Value.TENSOR_FIELD_NUMBER, *data)  # It takes the extent's place.
        pieces += as_field(Values.TABLE_FIELD_NUMBER, value.SerializeToString(), *data)
    pieces.append(Values(roots=values.roots).SerializeToString())
    pieces = as_field(InvokeResponse.RESULT_FIELD_NUMBER, *pieces)
    return pieces if work <= ON_THE_LOOP and bulk is None else [memoryview(b"".join(pieces))]
