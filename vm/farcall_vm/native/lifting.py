"""The compiler's values for a region's arguments and constants."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from farcall_vm.native import elements
from farcall_vm.native.crossing import DATA_OFFSET, Arguments, data_address
from farcall_vm.native.ir import Word
from farcall_vm.native.path import Unit, dense_strides
from farcall_vm.native.runtime import Field
from farcall_vm.native.values import (
    HALVES,
    SORTS,
    Array,
    Cursor,
    Group,
    Keyed,
    Known,
    Opaque,
    Scalar,
    Value,
)

_WIDE = {"b": int, "i": int, "u": np.uint64, "f": float}


class Lifter:
    """Reads the words of `Arguments` from the frame, or builds in those that are `steady`.

    The objects are numbered from `first`. With `steady=None` they are constants.
    """

    def __init__(
        self, unit: Unit, arguments: Arguments, steady: Mapping[int, Any] | None, first: int = 0
    ) -> None:
        self.kinds: list[type] = []  # of the words
        self.fixed: dict[int, Any] = {}  # the words that were built in, by place
        self.sources: dict[Value, int] = {}
        self.stored_names: Container[object] = ()
        self.fields: dict[int, Value] = {}  # the registers of the fields that have those names
        self._unit, self._code = unit, unit.code
        self._entries: Iterator[tuple[int, Any]] = enumerate(arguments.key, first)
        self._is_constant = steady is None
        self._steady = dict(enumerate(arguments.words)) if steady is None else steady
        self._objects, self._first = arguments.objects, first

    def lift(self, changes: bool = False) -> Value:
        """The next value. One that `changes` in the region seldom comes in the same again."""
        source, (sort, *details) = next(self._entries)
        value: Value
        if sort is Scalar:
            value = self._scalar(details[0], details[0] in (int, bool) and not changes)
        elif sort is Array:
            value = self._array(source, *details)
        elif sort is Group and isinstance(details[0], Keyed):
            value = self._keyed(source, details[0], changes)
        elif sort is Group:
            items = tuple([self.lift(changes) for _ in range(details[1])])
            value = Group(details[0], items, source if details[0] is list else None)
        elif sort is Cursor:
            return self._cursor(source, details[0])
        elif sort is Opaque:
            value = Opaque(source, details[0])
        else:
            return self._unit.known(details[0] if sort is Known else np.dtype(details[0]))
        self.sources[value] = source
        return value

    def _keyed(self, source: int, kind: Keyed, changes: bool) -> Group:
        stored = self.stored_names if kind.identity is not None else ()
        items = {name: self.lift(changes or name in stored) for name in kind.names}
        for name in (name for name in kind.names if name in stored):
            register = self._unit.fields.setdefault((kind.identity, name), ~len(self._unit.fields))
            self.fields.setdefault(register, items[name])
        return Group(kind, tuple(items.values()), None if kind.identity is None else source)

    def _scalar(self, kind: type, may_fix: bool) -> Scalar:
        if half := HALVES.get(kind):
            parts = [self._scalar(half, False).word for _ in range(2)]
            return Scalar(kind, elements.paired(self._code, kind, *parts))
        place = len(self.kinds)
        self.kinds.append(kind)
        if place in self._steady and (may_fix or self._is_constant):
            self.fixed[place] = self._steady[place]
            return elements.constant(self._code, kind, self._steady[place])
        wide = _WIDE[SORTS[kind]]
        word = elements.read(self._code, self._unit.field(Field.EXCHANGE + place), wide)
        return Scalar(kind, elements.cast(self._code, wide, word, kind))

    def _word(self, may_fix: bool = True) -> Word:
        return self._scalar(int, may_fix).word

    def _array(self, source: int, kind: type, rank: int, dense: bool) -> Array:
        code, identity = self._code, self._word(may_fix=False)
        if self._is_constant:
            address: Word = data_address(self._objects[source - self._first])
        else:
            address = code.load(code.offset(code.pointer(identity), DATA_OFFSET))
        writable, shape = self._word(), tuple([self._word() for _ in range(rank)])
        strides = dense_strides(code, kind, shape) if dense else [self._word() for _ in shape]
        return Array(kind, address, ~source, writable, shape, tuple(strides))

    def _cursor(self, source: int, over: type) -> Cursor:
        if over is range:
            return Cursor(0, self._word(False), self._word(False), self._word(), source=source)
        position, array = self._word(False), self.lift()
        if isinstance(array, Array):
            return Cursor(position, array.shape[0], array=array, source=source)
        return Opaque(source, "an iterator")  # type: ignore[return-value]
