"""Values that are part of an executable."""

import sys
from typing import Any

import numpy as np

from farcall_protos.v1.values_pb2 import DataType, Value, Values
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.context import checkpoint
from farcall_vm.errors import InvalidArgument
from farcall_vm.limits import DEFAULT_LIMITS, Limits
from farcall_vm.wire.tensors import ALIGNMENT, Payload, raw_bytes
from farcall_vm.wire.values import decode_values, encode_values

# Tensors above this many bytes lie in a blob. Changing it changes digests.
INLINE_LIMIT = 32 << 10


class Constant:
    """A snapshot of a value, exactly as it reads back from a file: its tensors are read-only."""

    __slots__ = ("device_index", "payload", "table", "value")

    table: Values
    payload: Blob | None
    device_index: int
    value: Any

    def __init__(self, value: object, device_index: int = 0) -> None:
        large = Payload(INLINE_LIMIT, inline_budget=sys.maxsize)
        self.table = encode_one(value, large)
        self.payload = _snapshot(large)
        if not all(map(_can_be_viewed, self.table.table)):
            self.table, self.payload = encode_one(value), None
        self.device_index = device_index
        self.value = decode_one(self.table, self.payload)

    @classmethod
    def from_stored(
        cls, table: Values, payload: Blob | None, device_index: int, limits: Limits = DEFAULT_LIMITS
    ) -> "Constant":
        """The constant that `table` describes, with views of `payload` for its large tensors."""
        # Otherwise a small message could ask for any number of copies of one large blob.
        if not all(map(_can_be_viewed, table.table)):
            raise InvalidArgument(f"a tensor in a blob must be numeric and aligned to {ALIGNMENT}")
        constant = cls.__new__(cls)
        constant.table, constant.payload, constant.device_index = table, payload, device_index
        constant.value = decode_one(table, payload, limits)
        return constant

    def __repr__(self) -> str:
        return f"Constant({self.value!r}, device_index={self.device_index})"


def encode_one(value: object, payload: Payload | None = None) -> Values:
    """A value's table. Equal immutable parts are merged, so their identity changes no digest."""
    plain = Values()
    encode_values([value], plain, payload)
    _check_storable(plain)
    if len(plain.table) == 1:
        return Values(table=plain.table)
    merged = Values()
    known: dict[bytes | int, int] = {}
    positions: list[int] = []
    for position, entry in enumerate(plain.table):
        for members in member_lists(entry):
            members[:] = [positions[member] for member in members]
        mutable = entry.WhichOneof("kind") in ("list", "map")
        key = position if mutable else entry.SerializeToString()
        positions.append(known.setdefault(key, len(known)))
        if len(known) > len(merged.table):
            merged.table.append(entry)
    merged.roots.append(positions[-1])
    return merged


def _check_storable(values: Values) -> None:
    """Files hold fewer kinds than calls do. A script builds the others when it runs."""
    for entry in values.table:
        kind = entry.WhichOneof("kind")
        if kind == "object" or (kind == "adt" and entry.adt.HasField("type")):
            raise InvalidArgument(f"a {entry.object.kind or 'namedtuple':.80} cannot be stored")
        if kind == "map":
            entry.map.ClearField("flavour")
            keys = (values.table[at] for at in entry.map.keys if at < len(values.table))
            if any(key.WhichOneof("kind") in ("adt", "none", "complex", "shape") for key in keys):
                raise InvalidArgument("stored map keys are numbers or strings")


def member_lists(entry: Value) -> list[Any]:
    """The lists of table positions in a container's entry; none for other values."""
    match entry.WhichOneof("kind"):
        case "adt":
            return [entry.adt.fields]
        case "list":
            return [entry.list.items]
        case "map":
            return [entry.map.keys, entry.map.values]
    return []


def decode_one(table: Values, payload: Blob | None = None, limits: Limits = DEFAULT_LIMITS) -> Any:
    checkpoint()
    _check_storable(table)
    data = None if payload is None else payload.data
    values = decode_values(table, data, max_nesting=limits.max_nesting)
    if len(values) != 1:
        raise InvalidArgument(f"one value was wanted, but {len(values)} came")
    return values[0]


def _can_be_viewed(entry: Value) -> bool:
    tensor = entry.tensor
    return not tensor.HasField("payload") or (
        tensor.dtype.code not in (DataType.STRING, DataType.BYTES)
        and tensor.payload.offset % ALIGNMENT == 0
    )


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
