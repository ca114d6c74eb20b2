"""A client's large frame, cut into parts that each take the front only a moment."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from google.protobuf.message import DecodeError

from farcall_protos.v1.session_pb2 import ClientFrame, Request
from farcall_server.bounds import AT_ONCE
from farcall_server.bulk import COPIES, Bulk, take_bulk
from farcall_server.state import ServerState
from farcall_server.workers.calls import used_up
from farcall_session.frames import CHUNK_SIZE, check_entries
from farcall_vm.errors import InvalidArgument, ResourceExhausted

# Between two parts. Another client's call takes some ten turns of the event loop.
_PAUSE = 0.001


class NoRoom(Exception):
    """A frame would have to wait for a converter, and the server's queues are full."""


class _Part(NamedTuple):
    """A `ClientFrame` that is quickly dealt with. With a bulk, it holds just that one request."""

    frame: memoryview
    bulk: Bulk = None


def count_entries(frame: ClientFrame) -> int:
    return len(frame.requests) + len(frame.credits) + len(frame.cancellations)


async def parts_of(
    frame: ClientFrame | bytes, state: ServerState
) -> AsyncIterator[tuple[bytes, Bulk]]:
    """With pauses between them. A converter parses a frame that is still bytes."""
    parts: Iterable[_Part]
    if isinstance(frame, bytes):
        parts = used_up(await _converted(frame, state))
        del frame
    else:
        parts = _cut(frame)
    for part in parts:
        if part.frame:
            yield bytes(part.frame), part.bulk
            await asyncio.sleep(0)  # Its calls begin.
            await asyncio.sleep(_PAUSE)


async def _converted(frame: bytes, state: ServerState) -> deque[_Part]:
    with ExitStack() as waiting:
        if state.converters.are_busy(len(frame)):
            try:
                waiting.enter_context(state.holding(len(frame)))
            except ResourceExhausted:
                raise NoRoom from None
        return await state.converters.run(len(frame), _read, memoryview(frame), copies=COPIES)


def _cut(frame: ClientFrame) -> Iterator[_Part]:
    """Smaller frames that do the same, one after another."""
    check_entries(count_entries(frame))
    if frame.HasField("open"):
        raise InvalidArgument("only a stream's first frame may hold Open")
    yield _part(acknowledged=frame.acknowledged, close=frame.close)
    for start in range(0, len(frame.cancellations), AT_ONCE):
        cancellations = frame.cancellations[start : start + AT_ONCE]
        for each in cancellations:
            each.reason.ClearField("message")  # The server words its own.
            each.DiscardUnknownFields()
        yield _part(cancellations=cancellations)
    yield _part(abandon=frame.abandon)
    group, size = list[Request](), 0
    for request in frame.requests:
        bulk, head_size = take_bulk(request), request.ByteSize()
        if group and (bulk or len(group) == AT_ONCE or size + head_size > CHUNK_SIZE):
            yield _part(requests=group)
            group, size = [], 0
        if bulk:
            yield _part(bulk, requests=[request])
        else:
            group.append(request)
            size += head_size
    yield _part(requests=group)
    for start in range(0, len(frame.credits), AT_ONCE):
        credits = frame.credits[start : start + AT_ONCE]
        yield _part(credits=[{"id": each.id, "total": each.total} for each in credits])
    chunk = frame.chunk
    for start in range(0, len(chunk), CHUNK_SIZE):
        yield _part(chunk=chunk[start : start + CHUNK_SIZE])


def _part(bulk: Bulk = None, **fields: object) -> _Part:
    return _Part(memoryview(ClientFrame(**fields).SerializeToString()), bulk)  # type: ignore[arg-type]


def _read(data: memoryview) -> deque[_Part]:
    try:
        return deque(_cut(ClientFrame.FromString(data)))  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidArgument("a frame is not a ClientFrame message") from None
