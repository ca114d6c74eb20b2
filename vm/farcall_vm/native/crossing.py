"""How Python's values become words for native code, and words become values again."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import NoneType
from typing import Any

import numpy as np

from farcall_vm.kernels.library.control import ABSENT, is_absent
from farcall_vm.native.ir import GREATEST, LEAST
from farcall_vm.native.values import (
    HALVES,
    LLVM_TYPES,
    MAX_MEMBERS,
    MAX_RANK,
    PYTHON_KINDS,
    SORTS,
    Array,
    Cursor,
    Form,
    Group,
    Keyed,
    Known,
    Opaque,
    Scalar,
)
from farcall_vm.objects.records import Record, Row, items_of, new_row

# numpy's stable C interface puts the pointer to an array's data first.
DATA_OFFSET = object.__basicsize__
MAX_RANGE = 2**61  # so that sums and differences of a range's bounds fit
DTYPES = {np.dtype(kind): kind for kind in LLVM_TYPES if kind not in PYTHON_KINDS}
_RANGE_ITERATOR, _ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.zeros(1)))
_POINTER_AT = ctypes.c_void_p.from_address
_FORMATS = {"b": "q", "i": "q", "u": "Q", "f": "d", "c": "dd"}


def word_format(kinds: Iterable[type]) -> str:
    """For `struct`. Each word takes eight bytes, and a complex number two words."""
    return "".join([_FORMATS[SORTS[kind]] for kind in kinds])


def data_address(array: Any) -> int:
    return _POINTER_AT(id(array) + DATA_OFFSET).value or 0


def _memory(array: Any) -> Any:
    """The dense array that this one is a view of, or None."""
    base = array.base
    if type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject:
        return base
    return array if array.flags.forc else None


class Arguments:
    """Values as an entry of `key` for each one and its members, and their numbers in `words`."""

    __slots__ = ("_names", "key", "objects", "words")

    def __init__(self, values: Iterable[Any], names: Sequence[str] = ()) -> None:
        self._names = names  # Only these are taken from a dict or a record.
        self.key: list[Any] = []
        self.words: list[Any] = []
        self.objects: list[Any] = []  # one for each entry
        for value in values:
            self._add(value, len(self.key) + MAX_MEMBERS, True)

    def _add(self, value: Any, limit: int, outermost: bool = False) -> None:
        kind, key, words = type(value), self.key, self.words
        self.objects.append(value)
        if kind is np.ndarray:
            flags, element, rank = value.flags, DTYPES.get(value.dtype), value.ndim
            dense = flags.c_contiguous
            if element is None:
                key.append((Opaque, f"a tensor of {value.dtype.name}"))
            elif rank > MAX_RANK or not flags.aligned or not (dense or _memory(value) is not None):
                key.append((Opaque, "a tensor of such a rank or layout"))
            else:
                key.append((Array, element, rank, dense))
                words += (id(value), flags.writeable, *value.shape)
                if not dense:
                    words += value.strides
        elif kind is int and not LEAST <= value <= GREATEST:
            key.append((Opaque, "an integer of more than 64 bits"))
        elif kind in HALVES:
            key.append((Scalar, kind))
            words += value.real, value.imag
        elif kind in LLVM_TYPES:
            key.append((Scalar, kind))
            words.append(bool(value) if kind is np.bool_ else value)
        elif kind is NoneType or value is ...:
            key.append((Known, value))
        elif kind is slice or (kind is range and _is_modest(value)):
            self._add_group(kind, (value.start, value.stop, value.step), limit)
        elif (kind is tuple or kind is list) and len(key) + len(value) < limit:
            self._add_group(kind, value, limit)
        elif isinstance(value, np.dtype) and value in DTYPES:
            key.append((np.dtype, DTYPES[value]))
        elif is_absent(value):
            key.append((Known, ABSENT))
        elif (kind is dict or kind is Record or isinstance(value, Row)) and self._add_keyed(
            value, limit
        ):
            pass
        elif not (outermost and self._add_iterator(value, limit)):
            key.append((Opaque, f"a value of type {kind.__name__}"))

    def _add_keyed(self, value: Any, limit: int) -> bool:
        if isinstance(value, Row):
            kind, items = Keyed(value.type, value.type.fields), items_of(value)
        else:
            of, table = (dict, value) if type(value) is dict else (value.type, value.fields)
            names = tuple([name for name in self._names if name in table])
            kind = Keyed(of, names, list(map(id, self.objects)).index(id(value)))
            items = tuple([table[name] for name in names])
        if len(self.key) + len(items) >= limit:
            return False
        self._add_group(kind, items, limit)
        return True

    def _add_group(self, kind: Any, items: Sequence[Any], limit: int) -> None:
        self.key.append((Group, kind, len(items)))
        for item in items:
            self._add(item, limit)

    def _add_iterator(self, value: Any, limit: int) -> bool:
        if type(value) not in (_RANGE_ITERATOR, _ARRAY_ITERATOR):
            return False
        if list(map(id, self.objects)).count(id(value)) > 1:
            return False
        _, (over,), *position = value.__reduce__()
        if type(over) is range and _is_modest(over):
            rest = over[position[0] or 0 :]
            self.key.append((Cursor, range))
            self.words += (len(rest), rest.start, rest.step)
        elif type(over) is np.ndarray and over.ndim:
            self.key.append((Cursor, Array))
            self.words.append(position[0])
            self._add(over, limit)
        else:
            return False
        return True


def _is_modest(numbers: range) -> bool:
    return max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) < MAX_RANGE


class Results:
    """Makes the values that native code describes as it leaves."""

    __slots__ = ("_arrays", "_buffers", "_objects", "_words")

    def __init__(self, words: Iterator[Any], objects: list[Any], buffers: Sequence[Any]) -> None:
        self._words = words
        self._objects = objects
        self._buffers = buffers
        self._arrays: dict[object, Any] = {}

    def make(self, form: Form) -> Any:
        sort = form[0]
        if sort is Scalar:
            word = next(self._words)
            return form[1](complex(word, next(self._words)) if form[1] in HALVES else word)
        if sort is Array:
            return self._array(form[1], form[2])
        if sort is Opaque:
            return self._objects[form[1]]
        if sort is Known:
            return form[1].value
        if sort is Cursor:
            return self._iterator(form[1], form[2])
        items = [self.make(item) for item in form[3:]]
        if form[2] is not None:
            return self._objects[form[2]]
        if isinstance(form[1], Keyed):
            return new_row(form[1].of, items)
        return form[1](*items) if form[1] in (slice, range) else form[1](items)

    def _array(self, kind: type, rank: int) -> Any:
        words = tuple(islice(self._words, 3 + 2 * rank))
        if (array := self._arrays.get((kind, words))) is None:
            address, owner, writable = words[:3]
            shape, strides = words[3 : 3 + rank], words[3 + rank :]
            if owner < 0:
                memory = _memory(self._objects[~owner])
            else:
                memory = self._buffers[owner.bit_length() - 1]
            if 0 in shape:
                array = np.empty(shape, kind)
            else:  # numpy checks that it lies within the memory.
                array = np.ndarray(shape, kind, memory, address - data_address(memory), strides)
            if not writable:
                array.setflags(write=False)
            self._arrays[kind, words] = array
        return array

    def _iterator(self, source: int | None, array_form: Form | None) -> Any:
        position, count, start, step = islice(self._words, 4)
        over = self.make(array_form) if array_form else range(start, start + count * step, step)
        iterator: Any = iter(over) if source is None else self._objects[source]
        # From Python 3.12, a range's iterator has no position, and this advances it.
        before = 0 if array_form else iterator.__reduce__()[2] or 0
        iterator.__setstate__(before + position)
        return iterator
