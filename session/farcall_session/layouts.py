"""Frames that differ only in their ids, their numbers and their small tensors' bytes.

Such a frame is worked out once, and then written by filling holes and read by comparing the rest.
Its numbers are padded to a fixed width, which protobuf allows, so it is an ordinary frame to
whoever does not know its layout.
"""

import itertools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from operator import call
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from farcall_protos.v1.session_pb2 import ClientFrame, Request, ServerFrame
from farcall_protos.v1.values_pb2 import Handle, Value, Values
from farcall_session.frames import ACKNOWLEDGE_SIZE
from farcall_session.holes import (
    EXTREMES,
    IN_PAYLOAD,
    Kinds,
    fill,
    hole_for,
    kinds_of,
    padded,
    unpadded,
)
from farcall_vm.dtypes import STRING
from farcall_vm.errors import Error
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import decode_values

Frame: TypeAlias = ClientFrame | ServerFrame

_MOST_LAYOUTS = 256
_MOST_OF_A_LENGTH = 8
_MOST_VALUES = 64
LARGEST_FRAME = 64 << 10
# In a varint of 8 bytes, each but the last has its top bit set.
_TOP_BITS, _GO_ON = 0x8080808080808080, 0x80808080808080
_FLAT = ("tensor", "handle", "real", "integer", "boolean", "none")


class Named(NamedTuple):
    """A `ModelName`."""

    name: str
    version: int


class Layout:
    """The frame of a plain call, of its reply or of a stream's value, with holes.

    A call's are its id, its values and the frame's `acknowledged`. A reply's are its id, its
    `busy_ns` and its values. `template % holes` writes a frame, and `holes.unpack` reads one.
    A call that `is_placed` in a model's queue also has its timeout before the values, and its
    client and arrival after them. A reply with a payload has the payload's offset after its id,
    and one that `has_rows` ends with its `batch_rows`.
    """

    def __init__(self, frame: Frame, table: Sequence[Value], values: Sequence[Any]) -> None:
        """The frame becomes the layout's own. `table` is where it holds the values."""
        self.frame = frame
        self.kinds = kinds_of(values)
        self.arrays = [at for at, value in enumerate(values) if type(value) is np.ndarray]
        self._handles = [at for at, value in enumerate(values) if type(value) is Handle]
        # The tensors that lie in the payload, by position: shape, dtype and offset.
        self.large = {
            at: (values[at].shape, values[at].dtype, entry.tensor.payload.offset)
            for at, entry in enumerate(table)
            if entry.tensor.HasField("payload")
        }
        kinds = [IN_PAYLOAD if at in self.large else hole_for(v) for at, v in enumerate(values)]
        self.writers = [hole.write for hole in kinds]
        self._readers = [hole.read for hole in kinds]
        is_call = isinstance(frame, ClientFrame)
        self.is_placed = isinstance(frame, ClientFrame) and frame.requests[0].HasField("place")
        self._first = 1 if is_call and not self.is_placed else 2 + bool(self.large)
        # The holes are where two frames differ that have no byte of theirs in common.
        low, high = _filled(frame, table, 0), _filled(frame, table, 1)
        edges = np.flatnonzero(np.diff(low != high, prepend=False, append=False)).tolist()
        for at, hole in enumerate(kinds, self._first):
            if hole.is_empty:
                edges[2 * at : 2 * at] = [edges[2 * at - 1]] * 2
        data = low.tobytes()
        holes = list(zip(edges[::2], edges[1::2], strict=True))
        self.fixed: tuple[bytes, ...] = tuple(
            data[a:b] for a, b in zip([0, *edges[1::2]], [*edges[::2], None], strict=True)
        )
        self.template = b"%b".join(part.replace(b"%", b"%%") for part in self.fixed)
        formats = [f"{end - start}s" for start, end in holes]
        formats[0] = formats[-1 if is_call else 1] = "Q"
        if self.is_placed:
            formats[1], formats[-3:-1] = "d", "qq"
        self.holes = _struct([f"{len(part)}x" for part in self.fixed], formats)
        self.rest = _struct([f"{len(p)}s" for p in self.fixed], [f"{b - a}x" for a, b in holes])
        if isinstance(frame, ClientFrame):
            self.request = frame.requests[0]
            self.has_timeout = self.request.HasField("timeout")
            self.for_model = self.request.call.HasField("model")
            # As plain values, which cost less to read than a message's.
            self.timeout = self.request.timeout if self.has_timeout else None
            self.model = Named(self.request.call.model.name, self.request.call.model.version)
        else:
            self.reply = frame.replies[0]
            self.is_tuple = bool(self.reply.values.roots)
            self.payload_size = self.reply.payload.size
            self.has_rows, self.more = bool(self.reply.batch_rows), self.reply.more

    def values(self, holes: tuple[Any, ...], resolve: Callable[[Handle], object]) -> list[Any]:
        """Its arrays are read-only, or None if they are `large`."""
        values = list(map(call, self._readers, holes[self._first :]))
        for at in self._handles:
            values[at] = resolve(values[at])
        return values

    def with_id(self, frame: bytes, request_id: int) -> bytes:
        return self.fixed[0] + padded(request_id) + frame[len(self.fixed[0]) + 8 :]

    def rows_in(self, frame: bytes) -> int:
        """A reply's `batch_rows`."""
        return unpadded(int.from_bytes(frame[-8:], "little")) if self.has_rows else 0

    def is_filled(self, holes: tuple[Any, ...]) -> bool:
        """Whether a reply's own numbers fill their holes. Any field could follow a short one."""
        return holes[0] & _TOP_BITS == holes[1] & _TOP_BITS == _GO_ON and (
            not self.has_rows or int.from_bytes(holes[-1], "little") & _TOP_BITS == _GO_ON
        )

    @cached_property
    def placed(self) -> "Layout":
        """The same call of a model, as the front gives it to the model's worker."""
        frame = ClientFrame(requests=[self.request])
        frame.requests[0].timeout = math.inf
        frame.requests[0].place.SetInParent()
        layout = Layout.of(frame)
        assert layout is not None
        return layout

    @classmethod
    def of(cls, frame: Frame, payloads: bool = False) -> Self | None:
        """None for a frame that holds anything else, such as a list or a string.

        With `payloads`, a reply may have one that is too small to be acknowledged at once.
        """
        payload_size = 0
        if frame.ByteSize() > LARGEST_FRAME:
            return None
        plain: Frame
        if isinstance(frame, ClientFrame) and len(frame.requests) == 1:
            request = frame.requests[0]
            plain = ClientFrame(acknowledged=frame.acknowledged)
            copy = plain.requests.add(id=request.id).call
            copy.machine, copy.function = request.call.machine, request.call.function
            copy.prints = request.call.prints
            copy.keywords.extend(request.call.keywords)
            if request.call.HasField("model"):
                copy.model.CopyFrom(request.call.model)
            elif request.call.HasField("keep"):
                copy.keep.CopyFrom(request.call.keep)
            if request.HasField("timeout"):
                plain.requests[0].timeout = request.timeout
                if request.HasField("place") and copy.HasField("model"):
                    place = Request.Place(
                        client=request.place.client, arrived_ns=request.place.arrived_ns
                    )
                    plain.requests[0].place.CopyFrom(place)
            source, message = request.call.arguments, copy.arguments
        elif isinstance(frame, ServerFrame) and len(frame.replies) == 1:
            reply, plain = frame.replies[0], ServerFrame()
            plain.replies.add(id=reply.id, busy_ns=reply.busy_ns, batch_rows=reply.batch_rows)
            plain.replies[0].more = reply.more
            if payloads and not reply.more and 0 < reply.payload.size < ACKNOWLEDGE_SIZE:
                plain.replies[0].payload.CopyFrom(reply.payload)
                payload_size = reply.payload.size
            source, message = reply.values, plain.replies[0].values
        else:
            return None
        if source.table:
            message.CopyFrom(source)
        try:
            is_result = isinstance(frame, ServerFrame)
            values = _flatten(message, is_result, payload_size) if plain == frame else None
        except (Error, IndexError):  # Whoever decodes the frame reports that.
            return None
        return None if values is None else cls(plain, message.table[: len(values)], values)


def _flatten(message: Values, is_result: bool, payload_size: int) -> list[Any] | None:
    """Give each value, or each field of a result that is a tuple, an entry of its own, in order."""
    table = message.table
    positions: Sequence[int] = message.roots or range(len(table))
    if is_result and len(positions) != 1:
        return None
    if is_tuple := is_result and table[positions[0]].HasField("adt"):
        if (adt := table[positions[0]].adt).tag:
            return None
        positions = adt.fields
    if len(positions) > _MOST_VALUES:
        return None
    entries = [table[position] for position in positions]
    if sum(entry.ByteSize() for entry in entries) > LARGEST_FRAME or not all(
        entry.WhichOneof("kind") in _FLAT for entry in entries
    ):
        return None
    flat = Values(table=entries)
    blank = memoryview(bytes(payload_size)) if payload_size else None
    values = decode_values(flat, blank, lambda handle: handle)
    if kinds_of(values) is None or any(getattr(each, "dtype", 0) is STRING for each in values):
        return None
    # They must lie as the next result's will, which they do not if one tensor came twice.
    payload = Payload()
    for entry, value in zip(entries, values, strict=True):
        is_large = entry.tensor.HasField("payload")
        if is_large and entry.tensor.payload.offset != payload.append(value):
            return None
    if payload.size != payload_size:
        return None
    if is_tuple:
        flat.table.add(adt={"fields": range(len(values))})
        flat.roots.append(len(values))
    if flat.table:
        message.CopyFrom(flat)
    return values


def _filled(frame: Frame, table: Sequence[Value], extreme: int) -> Any:
    if isinstance(frame, ClientFrame):
        (request,) = frame.requests
        request.id = frame.acknowledged = EXTREMES[extreme]
        if request.HasField("place"):
            eight = bytes([1 + extreme]) * 8
            (request.timeout,) = struct.unpack("<d", eight)
            request.place.client = request.place.arrived_ns = int.from_bytes(eight)
    else:
        (reply,) = frame.replies
        reply.id = reply.busy_ns = EXTREMES[extreme]
        if reply.batch_rows:
            reply.batch_rows = EXTREMES[extreme]
        if reply.HasField("payload"):
            reply.payload.offset = EXTREMES[extreme]
    for entry in table:
        fill(entry, extreme)
    return np.frombuffer(frame.SerializeToString(), np.uint8)


def _struct(fixed: list[str], holes: list[str]) -> struct.Struct:
    parts = itertools.chain(*itertools.zip_longest(fixed, holes, fillvalue=""))
    return struct.Struct("<" + "".join(parts))


class WrittenLayouts:
    """A sender's layouts, by a key of its own. One is made when its key comes a second time.

    Those that share `by_key` use each other's, but each counts the times for itself.
    """

    def __init__(
        self, by_key: dict[Hashable, Layout | None] | None = None, *, payloads: bool = False
    ) -> None:
        self._payloads = payloads
        self.by_key = {} if by_key is None else by_key
        self._seen: set[Hashable] = set()

    def learn(self, key: Hashable, kinds: Kinds, frame: Frame) -> None:
        """Call this with each frame for which `by_key` had no layout."""
        if len(self._seen) >= _MOST_LAYOUTS:
            self._seen.clear()
        if len(self.by_key) >= _MOST_LAYOUTS:
            self.by_key.clear()
        if key not in self._seen:
            self._seen.add(key)
        elif key not in self.by_key:
            layout = Layout.of(frame, self._payloads)
            # The kinds differ where encoding converts a tensor, as from the other byte order.
            self.by_key[key] = layout if layout is not None and layout.kinds == kinds else None


class ReadLayouts:
    """A receiver's layouts, learnt from frames that their sender wrote from one."""

    def __init__(
        self, largest: int = LARGEST_FRAME, room: float = math.inf, *, payloads: bool = False
    ) -> None:
        """The first two are in bytes of frames: of one, and of all."""
        self._payloads = payloads
        self._largest = largest
        self._room = room
        self._by_length: dict[int, list[Layout]] = {}

    def find(self, data: bytes) -> Layout | None:
        for layout in self._by_length.get(len(data), ()):
            if layout.rest.unpack(data) == layout.fixed:
                return layout
        return None

    def learn(self, frame: Frame, data: bytes) -> None:
        """Call this with each frame that `find` did not know."""
        is_padded = len(data) <= self._largest and frame.ByteSize() < len(data)
        layout = Layout.of(frame, self._payloads) if is_padded else None
        if layout is not None and layout.rest.size == len(data):
            # A copy, since the threads of a local session share this.
            sizes = [size for size, layouts in self._by_length.copy().items() for _ in layouts]
            if len(sizes) >= _MOST_LAYOUTS or sum(sizes) + len(data) > self._room:
                self._by_length.clear()
            known = self._by_length.get(len(data), [])
            self._by_length[len(data)] = [layout, *known[: _MOST_OF_A_LENGTH - 1]]
