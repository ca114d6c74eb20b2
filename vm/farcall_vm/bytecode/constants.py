"""Values that are part of an executable."""

from typing import Any

import numpy as np

from farcall_protos.v1.values_pb2 import Values
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import Payload, raw_bytes
from farcall_vm.wire.values import decode_values, encode_values

# Tensors above this many bytes lie in a blob of their own. Changing it changes digests.
INLINE_LIMIT = 32 << 10


class Constant:
    """A snapshot of a value, exactly as it reads back from a file: its tensors are read-only."""

    __slots__ = ("device_index", "payload", "table", "value")

    def __init__(self, value: object, device_index: int = 0) -> None:
        table, large = Values(), Payload(INLINE_LIMIT)
        encode_values([value], table, large)
        self._adopt(table, _snapshot(large), device_index)

    @classmethod
    def from_stored(cls, table: Values, payload: Blob | None, device_index: int) -> "Constant":
        """The constant that `table` describes, with views of `payload` for its large tensors."""
        constant = cls.__new__(cls)
        constant._adopt(table, payload, device_index)
        return constant

    def _adopt(self, table: Values, payload: Blob | None, device_index: int) -> None:
        self.table, self.payload, self.device_index = table, payload, device_index
        self.value: Any = decode_one(table, payload)

    def __repr__(self) -> str:
        return f"Constant({self.value!r}, device_index={self.device_index})"


def decode_one(table: Values, payload: Blob | None = None) -> Any:
    values = decode_values(table, None if payload is None else payload.data)
    if len(values) != 1:
        raise InvalidArgument(f"one value was wanted, but {len(values)} came")
    return values[0]


def _snapshot(large: Payload) -> Blob | None:
    if not large.parts:
        return None
    if len(large.parts) == 1 and _is_immutable(array := large.parts[0][1]):
        return Blob(raw_bytes(array))
    return Blob(large.to_buffer())


def _is_immutable(array: object) -> bool:
    """Whether the memory itself is read-only, and not only this view of it."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, bytes)
