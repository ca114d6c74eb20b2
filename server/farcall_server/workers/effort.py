"""A bound on the work that a codec does element by element."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from farcall_protos.v1.values_pb2 import DataType, Values
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_vm.errors import ResourceExhausted

# In bytes parsed and elements written: about a millisecond's worth.
ON_THE_LOOP = 8192
MAX_NESTING = 100
_FOR_A_VALUE = 8


class TooMuch(Exception):
    """The work must begin again in a converter."""


class Effort:
    """How much a codec may still do. It spends before it works."""

    __slots__ = ("_left",)

    def __init__(self, allowed: float = math.inf) -> None:
        self._left = allowed

    @property
    def is_bounded(self) -> bool:
        return self._left < math.inf

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise TooMuch

    def spend_on_decoding(self, values: Values) -> None:
        self.spend(_FOR_A_VALUE * len(table := values.table))
        for entry in table:
            if not entry.HasField("tensor"):
                self.spend(entry.ByteSize())
            elif (tensor := entry.tensor).dtype.code in (DataType.STRING, DataType.BYTES):
                self.spend(len(tensor.data) + tensor.payload.size)

    def spend_on_writing(self, value: Any) -> None:
        if (size := _written_size(value, {}, 0)) > MAX_FRAME_SIZE // 2:
            raise ResourceExhausted(
                f"a result of {size:,} elements passes the limit of {MAX_FRAME_SIZE:,} bytes "
                "for one message; use a session"
            )
        self.spend(size)


def _written_size(value: Any, known: dict[int, int], depth: int) -> int:
    """A member that is held many times is written that often, but looked at here only once."""
    if isinstance(value, np.ndarray):
        size = math.prod(size or 1 for size in value.shape)
        return size + sum(map(len, value.ravel())) // 16 if value.dtype.hasobject else size
    if isinstance(value, str | bytes):
        return 1 + len(value) // 16
    if id(value) not in known:
        if (members := _members(value)) is None:
            return 1
        if depth == MAX_NESTING:
            raise ResourceExhausted(f"a result is nested deeper than the limit of {MAX_NESTING}")
        known[id(value)] = 1 + sum(_written_size(each, known, depth + 1) for each in members)
    return known[id(value)]


def _members(value: Any) -> Iterable[Any] | None:
    value = getattr(value, "fields", value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, Collection) and not isinstance(value, range) else None
