"""Large messages, as a head that the front parses and a bulk that it only moves.

A bulk is a serialised `Request` or `Reply` that holds the large field. Protobuf merges messages
that lie end to end, so whoever parses the two together sees the whole.
"""

from collections.abc import Container
from typing import TypeAlias

from google.protobuf.message import DecodeError

from farcall_protos.v1.session_pb2 import Call, Reply, Request, ServerFrame
from farcall_server.bounds import check_limit
from farcall_session.frames import chunk_header

Bulk: TypeAlias = memoryview | None

# A usual frame is smaller: its small tensors, those of calls queued with it, and one chunk.
LARGEST_PARSED = 2 << 20
# A converter holds a message as it came, parsed, and twice more while it is serialised.
COPIES = 4
VARINT, BYTES = 0, 2  # protobuf's wire types
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 64
# Each entry of a map is a field, and a reply counts its batches in one.
_MOST_OF_A_REPLY = 16_384
_OUTCOMES = {Reply.DESCRIPTOR.fields_by_name[name].number for name in (
    "values", "loaded", "timings", "profile", "printed"
)}  # fmt: skip


def as_field(number: int, *pieces: bytes | memoryview) -> list[bytes | memoryview]:
    """The pieces of a message's field, whose number is below 16."""
    return [chunk_header(sum(map(len, pieces)), number << 3 | BYTES), *pieces]


def take_bulk(request: Request) -> Bulk:
    """Leave only a large request's head in it."""
    if request.ByteSize() <= LARGEST_PARSED // 2:
        return None
    request.DiscardUnknownFields()
    pieces = []
    if (operation := request.WhichOneof("operation")) == "call":
        arguments = request.call.arguments.SerializeToString()
        inner = as_field(Call.ARGUMENTS_FIELD_NUMBER, arguments)
        pieces = as_field(Request.CALL_FIELD_NUMBER, *inner)
        request.call.ClearField("arguments")
    elif operation not in (None, "load"):
        contents, number = getattr(request, operation), _number_of(operation)
        pieces = as_field(number, contents.SerializeToString())
        contents.Clear()
    check_limit(request.ByteSize(), LARGEST_PARSED, "bytes of a request beside its values")
    return memoryview(b"".join(pieces)) if pieces else None


def _number_of(operation: str) -> int:
    return int(Request.DESCRIPTOR.fields_by_name[operation].number)


def split_reply(frame: bytes) -> tuple[Reply, memoryview]:
    """The head and the bulk of a worker's large frame. The head's outcome is empty."""
    others, _, whole = peel(memoryview(frame), {ServerFrame.REPLIES_FIELD_NUMBER})
    head, bulk, _ = peel(whole, _OUTCOMES, _MOST_OF_A_REPLY)
    if others or not bulk:
        raise DecodeError
    tag = bulk[: read_varint(bulk, 0)[1]]
    return Reply.FromString(b"".join([head, tag, b"\0"])), bulk


def peel(
    data: memoryview, numbers: Container[int], most_fields: int = _MOST_FIELDS
) -> tuple[bytes, memoryview, memoryview]:
    """A message without one of these fields, that field, and its contents. The rest is small."""
    others: list[memoryview] = []
    field, contents, position = data[:0], data[:0], 0
    try:
        for _ in range(most_fields):
            if position == len(data):
                if sum(map(len, others)) > LARGEST_PARSED:
                    break
                return b"".join(others), field, contents
            tag, start = read_varint(data, position)
            size = _FIXED_SIZES.get(tag & 7, 0)
            if not size:
                number, start = read_varint(data, start)
                size = number * (tag & 7 == BYTES)
            if (end := start + size) > len(data):
                break
            if tag & 7 == BYTES and tag >> 3 in numbers:
                field, contents = data[position:end], data[start:end]
            else:
                others.append(data[position:end])
            position = end
    except IndexError:
        pass
    raise DecodeError


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number there, and where it ends."""
    number = 0
    for count in range(10):
        number |= ((byte := data[position + count]) & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise IndexError
