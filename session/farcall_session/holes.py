"""The values that a layout has holes for, and their bytes as protobuf writes them."""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farcall_protos.v1.values_pb2 import Handle, Value

# For each value, all that is not in its hole: an array's dtype and shape, a number's type.
Kinds: TypeAlias = tuple[Hashable, ...]

# The least and the greatest number whose varint has 8 bytes. They have no byte in common.
EXTREMES = 2**49, 2**56 - 1
LARGEST_PADDED = EXTREMES[1]
_DOUBLE = struct.Struct("<d")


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
    """None unless a hole can take each of them."""
    kinds: list[Any] = []
    for value in values:
        if (kind := type(value)) is np.ndarray:
            kinds.append((value.dtype, value.shape))
        elif kind is Handle:
            kinds.append(_described(value) if value.type_key else (value.generation,))
        elif kind is float or (kind is int and -(2**55) <= value < 2**55):
            kinds.append(kind)
        elif value is None or kind is bool:
            kinds.append(value)
        elif isinstance(value, np.generic):
            kinds.append((value.dtype, "scalar"))
        else:
            return None
    return tuple(kinds)


def _described(handle: Handle) -> Hashable:
    tensor = handle.tensor.SerializeToString()
    return handle.generation, handle.type_key, tensor, handle.length, handle.tag


class Hole(NamedTuple):
    """How values of one kind become a hole's bytes, and come out of them."""

    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]
    is_empty: bool = False


IN_PAYLOAD = Hole(lambda _: b"", lambda _: None, True)
# Stands for a payload's offset until that is known. No id is as large, so it is found first.
NOT_PLACED = padded(EXTREMES[1])


def hole_for(value: Any) -> Hole:
    if isinstance(value, np.ndarray):
        read = partial(np.ndarray, value.shape, value.dtype)  # type: ignore[arg-type]
        return Hole(np.ndarray.tobytes, read, not value.nbytes)
    if isinstance(value, np.generic):
        dtype = value.dtype
        return Hole(np.generic.tobytes, lambda data: np.frombuffer(data, dtype)[0])
    if isinstance(value, Handle):
        return Hole(lambda handle: padded(handle.id), partial(_read_handle, value))
    if type(value) is float:
        return Hole(_DOUBLE.pack, lambda data: _DOUBLE.unpack(data)[0])
    if type(value) is int:
        return Hole(lambda number: padded(number << 1 ^ number >> 63), _read_integer)
    return Hole(lambda _: b"", lambda _: value, True)


def fill(entry: Value, extreme: int) -> None:
    """Give the entry one of two values that differ in each byte of its hole."""
    match entry.WhichOneof("kind"):
        case "tensor" if entry.tensor.data:
            entry.tensor.data = bytes([extreme]) * len(entry.tensor.data)
        case "handle":
            entry.handle.id = EXTREMES[extreme]
        case "real":
            (entry.real,) = _DOUBLE.unpack(bytes([extreme]) * 8)
        case "integer":
            entry.integer = _signed(EXTREMES[extreme])


def _signed(zigzag: int) -> int:
    return zigzag >> 1 ^ -(zigzag & 1)


def _read_integer(data: bytes) -> int:
    return _signed(unpadded(int.from_bytes(data, "little")))


def _read_handle(model: Handle, data: bytes) -> Handle:
    handle = Handle()
    handle.CopyFrom(model)
    handle.id = unpadded(int.from_bytes(data, "little"))
    return handle
