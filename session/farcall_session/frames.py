"""What both ends of a session's stream agree on: sizes, chunks and length prefixes."""

import struct
from collections.abc import Iterator

from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import Payload, raw_bytes

PROTOCOL_VERSION = 1
CHUNK_SIZE = 1 << 20
# A frame holds small tensors and the table of values. Large tensors go in chunks.
MAX_FRAME_SIZE = 256 << 20
# Requests, credits and cancellations. The front serves nobody else while it goes through them.
MAX_FRAME_ENTRIES = 65_536
# For one `recv`. From 128 KiB, malloc maps fresh pages for each, which costs more than the read.
READ_SIZE = 64 << 10
# Queued messages are joined into frames of about this size.
COALESCE_SIZE = 256 << 10
# A client acknowledges with each request, and by itself once this many bytes of replies have come.
ACKNOWLEDGE_SIZE = 1 << 20
# Counted for each reply, besides its bytes.
REPLY_OVERHEAD = 128

_LENGTH = struct.Struct("<I")
_CHUNK_TAG = 15 << 3 | 2


def chunk_header(size: int) -> bytes:
    """Put before `size` bytes, this makes a frame's `chunk` field without protobuf's copies."""
    header = bytearray([_CHUNK_TAG])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def chunk_frames(payload: Payload) -> Iterator[bytes]:
    """The payload's bytes in order, padding included, as frames that hold only a chunk."""
    pending: list[bytes | memoryview] = []
    room, position = CHUNK_SIZE, 0
    for offset, array in payload.parts:
        for piece in (bytes(offset - position), raw_bytes(array)):
            while len(piece) >= room:
                yield b"".join([chunk_header(CHUNK_SIZE), *pending, piece[:room]])
                piece, pending, room = piece[room:], [], CHUNK_SIZE
            pending.append(piece)
            room -= len(piece)
        position = offset + array.nbytes
    if room < CHUNK_SIZE:
        yield b"".join([chunk_header(CHUNK_SIZE - room), *pending])


def bare_chunk(frame: bytes) -> memoryview | None:
    """The chunk of a frame that holds nothing else, without a copy."""
    if frame and frame[0] == _CHUNK_TAG:
        for start in range(2, min(len(frame), 6)):
            if frame[:start] == chunk_header(len(frame) - start):
                return memoryview(frame)[start:]
    return None


def check_entries(count: int) -> None:
    if count > MAX_FRAME_ENTRIES:
        raise InvalidArgument(
            f"a message has {count:,} requests, credits and cancellations, "
            f"and the limit is {MAX_FRAME_ENTRIES:,}"
        )


def with_length(frame: bytes) -> bytes:
    return _LENGTH.pack(len(frame)) + frame


class FrameSplitter:
    """Cuts a byte stream into the frames that `with_length` wrote."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._needed = 0

    def feed(self, data: bytes) -> list[bytes]:
        if self._rest:
            self._rest += data
            if len(self._rest) < self._needed:
                return []
            data = bytes(self._rest)
        frames = []
        position, self._needed = 0, _LENGTH.size
        while (start := position + _LENGTH.size) <= len(data):
            (size,) = _LENGTH.unpack_from(data, position)
            if size > 2 * MAX_FRAME_SIZE:
                raise InvalidArgument(f"a frame of {size} bytes passes the limit")
            if start + size > len(data):
                self._needed += size
                break
            position = start + size
            frames.append(data[start:position])
        self._rest[:] = data[position:]
        return frames
