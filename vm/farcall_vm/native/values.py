"""What the compiler knows of a register: a value's form, and words for what only a run can tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farcall_vm.native.ir import Word

# A number's kind is its class. Python's int lives in 64 bits for as long as it fits.
LLVM_TYPES: dict[type, str] = {
    bool: "i1",
    int: "i64",
    float: "double",
    np.bool_: "i1",
    np.float32: "float",
    np.float64: "double",
    complex: "<2 x double>",
    np.complex64: "<2 x float>",
    np.complex128: "<2 x double>",
    **{np.dtype(f"{u}int{n}").type: f"i{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
}
PYTHON_KINDS = (bool, int, float, complex)
# The kind of a complex number's real and imaginary parts.
HALVES: dict[type, type] = {complex: float, np.complex64: np.float32, np.complex128: np.float64}
SORTS = {kind: np.dtype(kind).kind for kind in LLVM_TYPES}  # "b", "i", "u", "f" or "c"
SIZES = {kind: np.dtype(kind).itemsize for kind in LLVM_TYPES}
MAX_RANK = 8
MAX_MEMBERS = 64  # of a tuple, counting those of the tuples in it


class Unsupported(Exception):
    """Why an operation is left to the translation."""


@dataclass(frozen=True, eq=False)
class Known:
    """A constant that is no number: None, a dtype, a string."""

    value: Any


@dataclass(frozen=True, eq=False)
class Opaque:
    """Something that native code only hands back."""

    source: int  # its place among the objects that came in
    description: str


@dataclass(frozen=True, eq=False)
class Scalar:
    kind: type
    word: Word


@dataclass(frozen=True, eq=False)
class Array:
    kind: type
    address: Word
    # What keeps its memory: the bit of a buffer, or `~source` of an array that came in.
    owner: Word
    writable: Word  # 0 or 1
    shape: tuple[Word, ...]
    strides: tuple[Word, ...]


@dataclass(eq=False)
class Lazy:
    """An elementwise result that has not been computed. It never outlives a block or a write."""

    # A ufunc, or "cast", "where", "gather", "multiply-add", "scale" or the row-major "copy".
    operation: np.ufunc | str
    operands: tuple[Operand, ...]
    kind: type
    shape: tuple[Word, ...]
    stored: Array | None = None


class Keyed(NamedTuple):
    """The kind of a dict, a record or a namedtuple, with those of its names that a region has."""

    of: Any  # dict, or a RecordType
    names: tuple[str, ...]
    identity: int | None = None  # for one that can change: where it first is among the objects


@dataclass(frozen=True, eq=False)
class Group:
    """A tuple, a slice, a range, a short list that is only read, or something `Keyed`."""

    kind: Any
    items: tuple[Value, ...]
    source: int | None = None


@dataclass(frozen=True, eq=False)
class Cursor:
    """An iterator over a range, or over an array's first axis."""

    position: Word
    count: Word
    start: Word = 0
    step: Word = 1
    array: Array | None = None
    source: int | None = None


Operand: TypeAlias = Scalar | Array | Lazy
Value: TypeAlias = Known | Opaque | Operand | Group | Cursor
Form: TypeAlias = tuple[Any, ...]


class Part(NamedTuple):
    kind: type
    word: Word
    steady: bool = False  # whether a loop is likely to leave it as it is


def may_be_shared(value: Value) -> bool:
    """Otherwise two registers that held it would get one each on leaving."""
    is_new_list = isinstance(value, Group) and value.kind is list and value.source is None
    return not (is_new_list or isinstance(value, Cursor))


def settled(value: Any) -> Any:
    return value.stored if isinstance(value, Lazy) and value.stored else value


def split(value: Value, parts: list[Part], sources: Mapping[Value, int] | None = None) -> Form:
    """The value's form. Its words go to `parts`. One in `sources` is only named by its place."""
    if sources and value in sources:
        return (Opaque, sources[value], "")
    match value := settled(value):
        case Known():
            return (Known, value)
        case Opaque():
            return (Opaque, value.source, value.description)
        case Scalar():
            parts.append(Part(value.kind, value.word))
            return (Scalar, value.kind)
        case Array():
            parts += [Part(int, value.address), Part(int, value.owner)]
            parts += [Part(int, w, True) for w in (value.writable, *value.shape, *value.strides)]
            return (Array, value.kind, len(value.shape))
        case Group():
            items = [split(item, parts, sources) for item in value.items]
            return (Group, value.kind, value.source, *items)
        case Cursor():
            parts.append(Part(int, value.position))
            parts += [Part(int, word, True) for word in (value.count, value.start, value.step)]
            return (Cursor, value.source, value.array and split(value.array, parts, sources))
    raise AssertionError("a lazy value has no form")


def join(form: Form, words: Iterator[Word]) -> Any:
    """The inverse of `split`."""
    sort, *details = form
    if sort is Known:
        return details[0]
    if sort is Opaque:
        return Opaque(*details)
    if sort is Scalar:
        return Scalar(details[0], next(words))
    if sort is Array:
        address, owner, writable = next(words), next(words), next(words)
        shape, strides = (tuple([next(words) for _ in range(details[1])]) for _ in range(2))
        return Array(details[0], address, owner, writable, shape, strides)
    if sort is Group:
        return Group(details[0], tuple([join(item, words) for item in details[2:]]), details[1])
    position, count, start, step = next(words), next(words), next(words), next(words)
    return Cursor(position, count, start, step, details[1] and join(details[1], words), details[0])


def members(values: Iterable[Value]) -> Iterator[Value]:
    """The values, with the contents of groups and cursors in their place."""
    for value in values:
        if isinstance(value, Group):
            yield from members(value.items)
        elif isinstance(value, Cursor) and value.array:
            yield value.array
        else:
            yield settled(value)


def nodes(roots: Iterable[Value]) -> list[Value]:
    """What computing the values takes, once each, with operands before their users."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if (value := settled(value)) not in found:
            for operand in value.operands if isinstance(value, Lazy) else ():
                visit(operand)
            found[value] = None

    for root in roots:
        visit(root)
    return list(found)


def shape_of(value: Operand) -> tuple[Word, ...]:
    return () if isinstance(value, Scalar) else value.shape


def describe(value: Value) -> str:
    match value:
        case Opaque():
            return value.description
        case Known():
            return f"a value of type {type(value.value).__name__}"
        case Group(Keyed(of)):
            return "a dict" if of is dict else f"a {of.name:.80}"
        case Scalar() | Group():
            return f"a value of type {value.kind.__name__}"
        case Cursor():
            return "an iterator"
    return f"a tensor of {np.dtype(value.kind).name}"
