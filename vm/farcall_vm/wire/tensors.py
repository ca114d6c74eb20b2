"""Tensors as `NDArray` messages, with large ones set aside in a payload."""

import math
import struct
from functools import lru_cache

import numpy as np

from farcall_protos.v1.values_pb2 import DataType, NDArray
from farcall_vm.dtypes import (
    STRING,
    Array,
    DType,
    dtype_from_dlpack,
    dtype_name,
    dtype_to_proto,
)
from farcall_vm.errors import InvalidArgument

ALIGNMENT = 64
MAX_RANK = 64
_LENGTH = struct.Struct("<I")


class Payload:
    """The bytes that go beside a message: references to its large tensors, until they are sent."""

    __slots__ = ("inline_budget", "inline_limit", "parts", "size")

    def __init__(self, inline_limit: int = 32 << 10, inline_budget: int = 512 << 10) -> None:
        self.inline_limit = inline_limit  # for one tensor
        self.inline_budget = inline_budget  # for all of them
        self.parts: list[tuple[int, Array]] = []
        self.size = 0

    @classmethod
    def of(cls, data: memoryview) -> "Payload":
        payload = cls()
        payload.append(np.frombuffer(data, np.uint8))
        return payload

    def append(self, array: Array) -> int:
        offset = -(-self.size // ALIGNMENT) * ALIGNMENT
        self.parts.append((offset, array))
        self.size = offset + array.nbytes
        return offset

    def write_into(self, destination: memoryview) -> None:
        """Gaps are cleared, since the memory may last have held another client's tensors."""
        end = 0
        for offset, array in self.parts:
            if end < offset:
                destination[end:offset] = bytes(offset - end)
            np.ndarray(array.shape, array.dtype, destination, offset)[...] = array
            end = offset + array.nbytes

    def to_buffer(self) -> memoryview:
        """A private copy of the payload."""
        buffer = np.zeros(self.size, np.uint8).data
        self.write_into(buffer)
        return buffer

    def snapshot(self) -> None:
        """Copy the tensors, so that their owner may change them before they are sent."""
        self.parts = [(offset, array.copy()) for offset, array in self.parts]


def raw_bytes(array: Array) -> memoryview:
    """The elements in row-major order, copied only if they do not lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@lru_cache(maxsize=1024)
def describe_tensor(dtype: DType, shape: tuple[int, ...]) -> NDArray:
    """A message without contents. It is shared, so copy it before changing it."""
    return NDArray(dtype=dtype_to_proto(dtype), shape=shape)


def encode_tensor(array: Array, message: NDArray, payload: Payload | None) -> None:
    dtype = array.dtype
    if dtype.kind in "OUST":
        message.shape.extend(array.shape)
        message.dtype.code, data = pack_strings(array)
        array = np.frombuffer(data, np.uint8)
    else:
        if not dtype.isnative:
            array = array.astype(dtype.newbyteorder())
        message.CopyFrom(describe_tensor(array.dtype, array.shape))
    size = array.nbytes
    if payload is None:
        message.data = array.tobytes()
    elif size <= payload.inline_limit and size <= payload.inline_budget:
        payload.inline_budget -= size
        message.data = array.tobytes()
    else:
        message.payload.offset = payload.append(array)
        message.payload.size = size


def decode_tensor(message: NDArray, payload: memoryview | None) -> Array:
    """A view of the message's bytes or of the payload, writable only if the payload is."""
    element = message.dtype
    dtype = dtype_from_dlpack(element.code, element.bits, element.lanes)
    shape = tuple(message.shape)
    data: bytes | memoryview = message.data
    if not data and message.HasField("payload"):
        start, size = message.payload.offset, message.payload.size
        available = 0 if payload is None else len(payload)
        if payload is None or start + size > available:
            raise InvalidArgument(
                f"a tensor lies at bytes {start} to {start + size} of a payload of {available}"
            )
        data = payload[start : start + size]
    if dtype is STRING:
        return unpack_strings(data, shape, as_text=element.code == DataType.STRING)
    wanted = count_bytes(dtype, shape)
    if wanted != len(data):
        raise InvalidArgument(
            f"a {dtype_name(dtype)} tensor of shape {list(shape)} takes {wanted} bytes, "
            f"but {len(data)} came"
        )
    return np.ndarray(shape, dtype, data)


@lru_cache(maxsize=1024)
def count_bytes(dtype: DType, shape: tuple[int, ...]) -> int:
    """The size of a tensor, or `InvalidArgument` if none can have that shape."""
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"a tensor has at most {MAX_RANK} dimensions, but {len(shape)} came")
    if any(size < 0 for size in shape):
        raise InvalidArgument(f"dimensions must be 0 or more, but shape {list(shape)} came")
    if math.prod(size or 1 for size in shape) * dtype.itemsize >= 2**63:
        raise InvalidArgument(f"a tensor must be under 2**63 bytes, but shape {list(shape)} came")
    return math.prod(shape) * dtype.itemsize


def pack_strings(array: Array) -> tuple[DataType.Code.ValueType, bytes]:
    items = array.ravel().tolist()
    if all(isinstance(item, str) for item in items):
        code, items = DataType.STRING, [encode_text(item) for item in items]
    elif all(isinstance(item, bytes) for item in items):
        code = DataType.BYTES
    else:
        raise InvalidArgument("an array of objects must hold only str or only bytes")
    return code, b"".join(_LENGTH.pack(len(item)) + item for item in items)


def unpack_strings(data: bytes | memoryview, shape: tuple[int, ...], *, as_text: bool) -> Array:
    count = count_bytes(STRING, shape) // STRING.itemsize
    items: list[str | bytes] = []
    position = 0
    try:
        while position < len(data) and len(items) <= count:
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(data, position)[0]
            item = bytes(data[start:position])
            items.append(item.decode() if as_text else item)
    except (struct.error, UnicodeDecodeError) as error:
        raise InvalidArgument(f"element {len(items)} of a string tensor is bad: {error}") from None
    if position > len(data):
        raise InvalidArgument(
            f"the last element of a string tensor ends past its {len(data)} bytes"
        )
    if len(items) != count:
        came = "more" if position < len(data) else len(items)
        raise InvalidArgument(
            f"a string tensor of shape {list(shape)} has {count} elements, but {came} came"
        )
    return np.array(items, STRING).reshape(shape)


def encode_text(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"a string is not valid Unicode: {error}") from None
