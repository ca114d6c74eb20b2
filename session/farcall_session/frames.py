"""What both ends of a session's stream agree on: sizes, chunks and length prefixes."""

import io
import struct
from collections.abc import Iterator, Sequence

from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import Payload, raw_bytes

PROTOCOL_VERSION = 1
CHUNK_SIZE = 1 << 20
# A frame holds small tensors and the table of values. Large tensors go in chunks.
MAX_FRAME_SIZE = 256 << 20
# Requests, credits and cancellations.
MAX_FRAME_ENTRIES = 65_536
# For one `recv`. From 128 KiB, malloc maps fresh pages for each, which costs more than the read.
READ_SIZE = 64 << 10
# Queued messages are joined into frames of about this size.
COALESCE_SIZE = 256 << 10
# A client acknowledges with each request, and by itself once this many bytes of replies have come.
ACKNOWLEDGE_SIZE = 1 << 20
# Counted for each reply, besides its bytes.
REPLY_OVERHEAD = 128
# Past this many bytes of unacknowledged replies, a worker is made to wait.
REPLY_WINDOW = 16 << 20
# As a dead worker's last request: it never came up, so no request is tried on another.
EVERY_ID = 2**64 - 1
# Of each part of a ticket for a socket.
TICKET_SIZE = 32

LENGTH = struct.Struct("<I")
_CHUNK_TAG, _RELEASED_TAG = 15 << 3 | 2, 8 << 3 | 2
# Handles in a frame's `released`, whose length then takes one byte.
MOST_RELEASED = 7


def chunk_header(size: int, tag: int = _CHUNK_TAG) -> bytes:
    """Put before `size` bytes, this makes a frame's `chunk` field without protobuf's copies."""
    header = bytearray([tag])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def payload_bytes(payload: Payload) -> Iterator[bytes | memoryview]:
    """The payload's bytes in order, padding included."""
    position = 0
    for offset, array in payload.parts:
        if offset > position:
            yield bytes(offset - position)
        yield raw_bytes(array)
        position = offset + array.nbytes


def chunk_frames(payload: Payload) -> Iterator[bytes]:
    """The payload as frames that hold only a chunk."""
    pending: list[bytes | memoryview] = []
    room = CHUNK_SIZE
    for piece in payload_bytes(payload):
        while len(piece) >= room:
            yield b"".join([chunk_header(CHUNK_SIZE), *pending, piece[:room]])
            piece, pending, room = piece[room:], [], CHUNK_SIZE
        pending.append(piece)
        room -= len(piece)
    if room < CHUNK_SIZE:
        yield b"".join([chunk_header(CHUNK_SIZE - room), *pending])


def bare_chunk(frame: bytes) -> memoryview | None:
    """The chunk of a frame that holds nothing else, without a copy."""
    if frame and frame[0] == _CHUNK_TAG:
        for start in range(2, min(len(frame), 6)):
            if frame[:start] == chunk_header(len(frame) - start):
                return memoryview(frame)[start:]
    return None


def with_released(numbers: Sequence[int], frame: bytes) -> bytes:
    """A client's frame with its `released` in front, where it leaves the layout as it is."""
    return struct.pack(f"<BB{len(numbers)}Q", _RELEASED_TAG, 8 * len(numbers), *numbers) + frame


def split_released(frame: bytes) -> tuple[Sequence[int], bytes]:
    """The inverse of `with_released`. Any other frame is left whole, for protobuf to judge."""
    if len(frame) < 2 or frame[0] != _RELEASED_TAG or frame[1] & 0x8F or frame[1] + 2 > len(frame):
        return (), frame
    return struct.unpack_from(f"<{frame[1] >> 3}Q", frame, 2), frame[2 + frame[1] :]


def check_entries(count: int) -> None:
    if count > MAX_FRAME_ENTRIES:
        raise InvalidArgument(
            f"a message has {count:,} requests, credits and cancellations, "
            f"and the limit is {MAX_FRAME_ENTRIES:,}"
        )


def with_length(frame: bytes) -> bytes:
    return LENGTH.pack(len(frame)) + frame


class FrameSplitter:
    """A byte stream, cut into the frames that `with_length` wrote and the bare bytes between."""

    __slots__ = ("_data", "_large", "_max_size", "_missing", "_pieces", "_position")

    def __init__(self, max_size: int = 2 * MAX_FRAME_SIZE) -> None:
        self._max_size = max_size
        self._data = b""
        self._position = 0
        # What has come since, which is joined only once a whole frame is there.
        self._pieces: list[bytes] = []
        self._missing = 0
        # A large frame grows here instead, and so is never copied all at once.
        self._large: io.BytesIO | None = None

    def feed(self, data: bytes) -> bytes | None:
        """Take in what has come, and give the first frame if it is all there."""
        if self._position < len(self._data) or self._pieces:
            if self._large is not None:
                return self._grow(self._large, data)
            self._pieces.append(data)
            self._missing -= len(data)
        elif data[:4] == LENGTH.pack(len(data) - 4 & 0xFFFFFFFF):  # The usual case: just one.
            return data[4:]
        else:
            self._data, self._position, self._missing = data, 0, 0
        return self.next()

    def frames(self, data: bytes) -> Iterator[bytes]:
        """Take in what has come, and give every whole frame."""
        frame = self.feed(data)
        while frame is not None:
            yield frame
            frame = self.next()

    def next(self) -> bytes | None:
        """The next frame, if it is all there."""
        if self._pieces:
            if self._missing > 0:
                return None
            self._join()
        data, start = self._data, self._position + 4
        if start > len(data):
            return None
        end = start + LENGTH.unpack_from(data, start - 4)[0]
        if end > len(data):
            if end - start > self._max_size:
                raise InvalidArgument(f"a frame of {end - start} bytes passes the limit")
            if self._large is None:
                self._missing = end - len(data)
                if self._missing > CHUNK_SIZE:
                    self._large = io.BytesIO()
                    self._large.write(memoryview(data)[start:])
            return None
        self._position = end
        return data[start:end]

    def move_into(self, destination: memoryview) -> int:
        """Hand over bytes that are no frame, and say how many there were."""
        piece = memoryview(self._data)[self._position : self._position + len(destination)]
        destination[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _grow(self, frame: io.BytesIO, data: bytes) -> bytes | None:
        taken = frame.write(data[: self._missing])
        self._missing -= taken
        if self._missing:
            return None
        self._data, self._position, self._large = data, taken, None
        return frame.getvalue()

    def _join(self) -> None:
        self._data = b"".join([self._data[self._position :], *self._pieces])
        self._position, self._pieces, self._missing = 0, [], 0
