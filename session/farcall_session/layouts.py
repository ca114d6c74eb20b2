"""Frames that differ only in their ids and in their small tensors' bytes.

Such a frame is worked out once, and then written by filling holes and read by comparing the rest.
Its numbers are padded to a fixed width, which protobuf allows, so it is an ordinary frame to
whoever does not know its layout.
"""

import itertools
import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, Self, TypeAlias

import numpy as np

from farcall_protos.v1.session_pb2 import ClientFrame, ServerFrame
from farcall_protos.v1.values_pb2 import NDArray, Values
from farcall_vm.dtypes import STRING, Array, DType
from farcall_vm.errors import Error
from farcall_vm.wire.tensors import decode_tensor

Frame: TypeAlias = ClientFrame | ServerFrame
Kinds: TypeAlias = tuple[tuple[DType, tuple[int, ...]], ...]  # each tensor's dtype and shape

_MOST_LAYOUTS = 256
_MOST_OF_A_LENGTH = 8
_MOST_TENSORS = 64
_LARGEST_FRAME = 64 << 10


@lru_cache(maxsize=4)  # A request's id is soon the next one's `acknowledged`.
def padded(number: int) -> bytes:
    """A number below 2**56 as a varint of 8 bytes."""
    number = number & 0xFFFFFFF | (number & 0xFFFFFFF0000000) << 4
    number = number & 0x3FFF00003FFF | (number & 0xFFFC0000FFFC000) << 2
    number = number & 0x7F007F007F007F | (number & 0x3F803F803F803F80) << 1
    return (number | 0x80808080808080).to_bytes(8, "little")


def unpadded(varint: int) -> int:
    """The number in those 8 bytes, read as a little-endian integer."""
    varint = varint & 0x7F007F007F007F | varint >> 1 & 0x3F803F803F803F80
    varint = varint & 0x3FFF00003FFF | varint >> 2 & 0xFFFC0000FFFC000
    return varint & 0xFFFFFFF | varint >> 4 & 0xFFFFFFF0000000


def kinds_of(values: Sequence[Any]) -> Kinds | None:
    """None unless they are all plain arrays."""
    kinds = []
    for value in values:
        if type(value) is not np.ndarray:
            return None
        kinds.append((value.dtype, value.shape))
    return tuple(kinds)


class Layout:
    """The frame of a plain call or of its reply, with holes.

    A call's are its id, its tensors and the frame's `acknowledged`. A reply's are its id, its
    `busy_ns` and its tensors. `template % holes` writes a frame, and `holes.unpack` reads one.
    """

    def __init__(self, frame: Frame, tensors: list[NDArray]) -> None:
        """The frame and its tensors become the layout's own."""
        self.frame = frame
        self.kinds: Kinds = tuple(
            (t.dtype, t.shape) for t in (decode_tensor(t, None) for t in tensors)
        )
        # The holes are where two frames differ that have no byte of theirs in common.
        low, high = (
            _filled(frame, tensors, *each) for each in ((2**49, b"\0"), (2**56 - 1, b"\xff"))
        )
        edges = np.flatnonzero(np.diff(low != high, prepend=False, append=False)).tolist()
        data = low.tobytes()
        holes = list(zip(edges[::2], edges[1::2], strict=True))
        self.fixed = tuple(
            data[a:b] for a, b in zip([0, *edges[1::2]], [*edges[::2], None], strict=True)
        )
        self.template = b"%b".join(part.replace(b"%", b"%%") for part in self.fixed)
        formats = [f"{end - start}s" for start, end in holes]
        formats[0] = formats[-1 if isinstance(frame, ClientFrame) else 1] = "Q"
        self.holes = _struct([f"{len(part)}x" for part in self.fixed], formats)
        self.rest = _struct([f"{len(p)}s" for p in self.fixed], [f"{b - a}x" for a, b in holes])
        if isinstance(frame, ClientFrame):
            self.request = frame.requests[0]
            self.has_timeout = self.request.HasField("timeout")
        else:
            self.reply = frame.replies[0]
            self.is_tuple = bool(self.reply.values.roots)

    def tensors(self, holes: tuple[Any, ...], first: int) -> list[Array]:
        """Read-only, from the holes that begin at that position."""
        arrays = []
        for dtype, shape in self.kinds:
            arrays.append(np.ndarray(shape, dtype, holes[first]))
            first += 1
        return arrays

    @classmethod
    def of(cls, frame: Frame) -> Self | None:
        """None for a frame that holds anything else, such as a handle, a string or a payload."""
        if frame.ByteSize() > _LARGEST_FRAME:
            return None
        plain: Frame
        if isinstance(frame, ClientFrame) and len(frame.requests) == 1:
            request = frame.requests[0]
            plain = ClientFrame(acknowledged=frame.acknowledged)
            call = plain.requests.add(id=request.id).call
            call.machine, call.function = request.call.machine, request.call.function
            call.keywords.extend(request.call.keywords)
            if request.HasField("timeout"):
                plain.requests[0].timeout = request.timeout
            tensors = _copy_tensors(request.call.arguments, call.arguments)
        elif isinstance(frame, ServerFrame) and len(frame.replies) == 1:
            reply, plain = frame.replies[0], ServerFrame()
            values = plain.replies.add(id=reply.id, busy_ns=reply.busy_ns).values
            tensors = _copy_tensors(reply.values, values)
            if reply.values.roots or len(tensors) != 1:
                values.table.add().adt.fields.extend(range(len(tensors)))
                values.roots.append(len(tensors))
        else:
            return None
        try:
            layout = cls(plain, tensors) if tensors and plain == frame else None
        except Error:  # Whoever decodes the frame reports that.
            return None
        return None if layout is None or any(kind[0] == STRING for kind in layout.kinds) else layout


def _copy_tensors(source: Values, destination: Values) -> list[NDArray]:
    copies = []
    for entry in source.table[:_MOST_TENSORS]:
        if (tensor := entry.tensor).data:
            copy = NDArray(dtype=tensor.dtype, shape=tensor.shape, data=tensor.data)
            copies.append(destination.table.add(tensor=copy).tensor)
    return copies


def _filled(frame: Frame, tensors: list[NDArray], number: int, byte: bytes) -> Any:
    if isinstance(frame, ClientFrame):
        frame.requests[0].id = frame.acknowledged = number
    else:
        frame.replies[0].id = frame.replies[0].busy_ns = number
    for tensor in tensors:
        tensor.data = byte * len(tensor.data)
    return np.frombuffer(frame.SerializeToString(), np.uint8)


def _struct(fixed: list[str], holes: list[str]) -> struct.Struct:
    parts = itertools.chain(*itertools.zip_longest(fixed, holes, fillvalue=""))
    return struct.Struct("<" + "".join(parts))


class WrittenLayouts:
    """A sender's layouts, by a key of its own. One is made when its key comes a second time."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Layout | None] = {}
        self._seen: set[Hashable] = set()

    def learn(self, key: Hashable, kinds: Kinds, frame: Frame) -> None:
        """Call this with each frame for which `by_key` had no layout."""
        if len(self._seen) >= _MOST_LAYOUTS:
            self._seen.clear()
            self.by_key.clear()
        if key not in self._seen:
            self._seen.add(key)
        elif key not in self.by_key:
            layout = Layout.of(frame)
            # The kinds differ where encoding converts a tensor, as from the other byte order.
            self.by_key[key] = layout if layout is not None and layout.kinds == kinds else None


class ReadLayouts:
    """A receiver's layouts, learnt from frames that their sender wrote from one."""

    def __init__(self, largest: int = _LARGEST_FRAME) -> None:
        self._largest = largest
        self._by_length: dict[int, list[Layout]] = {}

    def find(self, data: bytes) -> Layout | None:
        for layout in self._by_length.get(len(data), ()):
            if layout.rest.unpack(data) == layout.fixed:
                return layout
        return None

    def learn(self, frame: Frame, data: bytes) -> None:
        """Call this with each frame that `find` did not know."""
        is_padded = len(data) <= self._largest and frame.ByteSize() < len(data)
        if is_padded and (layout := Layout.of(frame)) and layout.rest.size == len(data):
            if len(self._by_length) >= _MOST_LAYOUTS // _MOST_OF_A_LENGTH:
                self._by_length.clear()
            known = self._by_length.get(len(data), [])
            self._by_length[len(data)] = [layout, *known[: _MOST_OF_A_LENGTH - 1]]
