"""Instances of a user's classes, as data: a description of the class, and the fields by name.

A class's methods are compiled into the scripts that call them. Where one of Python's or numpy's
own functions would call a method instead, the record refuses, rather than act as if it had none.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from farcall_vm.errors import InvalidArgument, ResourceExhausted

_MAX_KEY_DEPTH, _MAX_KEY_PARTS = 32, 100_000
_MAX_TEXT = 1 << 16
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OTHERS = "eq ne lt le gt ge neg pos abs invert len getitem setitem delitem contains iter reversed"
_OPERATORS = [
    *(f"__{prefix}{name}__" for name in _ARITHMETIC.split() for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHERS.split()),
]
_GUARDED = frozenset({*_OPERATORS, "__bool__", "__hash__"})


@dataclass(frozen=True, eq=False)
class RecordType:
    """What the machine knows of a class. It travels, and is stored, as its `text`."""

    text: str
    name: str
    lineage: tuple[str, ...] = ()  # the keys of the class and of its bases
    fields: tuple[str, ...] = ()  # of a namedtuple or a dataclass
    compared: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()  # around a dataclass, which its repr names
    # Of "tuple", "dataclass", "error", "eq", "order", "frozen", "hash", "slots", "internal",
    # "unhashable", "constructed" for a dataclass whose fields are more than what it was given, and
    # "open" for a frozen one's plain subclass, which may set other attributes than the fields.
    traits: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()  # the class's own attributes, and "name=" for each property

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.fields)}

    @functools.cached_property
    def row_class(self) -> type["Row"]:
        is_guarded = _GUARDED.intersection(self.defines) or "unhashable" in self.traits
        return _GuardedRow if is_guarded else Row

    def refuse(self, name: str) -> NoReturn:
        raise InvalidArgument(self.why_not(name))

    def why_not(self, name: str) -> str:
        if "internal" in self.traits:
            return f"a {self.name} cannot be used in this way in a script"
        if name == "__hash__":
            return (
                f"a set or a dict cannot call {self.name}'s own __hash__ and __eq__; "
                "use a tuple, a namedtuple or a frozen dataclass as the key"
            )
        if self.lineage[0].startswith("builtins."):
            return f"a script cannot use .{name} of Python's {self.name}; use .args"
        return (
            f"{self.name}.{name} is needed here, but was not compiled in; call it in the script "
            "itself, and annotate the parameter that brings the object with its present class"
        )


def new_type(name: str, **parts: Iterable[str]) -> RecordType:
    filled = {key: items for key, part in parts.items() if (items := list(part))}
    return record_type(json.dumps({"name": name, **filled}, separators=(",", ":")))


def record_type(text: object) -> RecordType:
    if type(text) is not str or len(text) > _MAX_TEXT:
        raise InvalidArgument(f"a class is described by a text of up to {_MAX_TEXT} characters")
    return _parse(text)


@functools.lru_cache(maxsize=512)
def _parse(text: str) -> RecordType:
    try:
        parts = json.loads(text)
        name = parts.pop("name")
        known = {key: tuple(parts[key]) for key in RecordType.__match_args__[2:] if key in parts}
        words = [name, known["lineage"][0], *(word for part in known.values() for word in part)]
        if all(type(word) is str for word in words):
            return RecordType(text, name, **known)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    raise InvalidArgument(f"{text!r:.80} does not describe a class")


def check_key(key: Any, *, records: bool = True) -> Any:
    """Hashing a deep tuple overflows the C stack, and one with shared parts may never end."""
    if not isinstance(key, tuple | slice | Record):
        return key
    level, room = [key], _MAX_KEY_PARTS
    for _ in range(_MAX_KEY_DEPTH):
        inner: list[Any] = []
        for part in level:
            if isinstance(part, tuple):
                inner += part
                if len(inner) > room:
                    raise ResourceExhausted(f"a key has more than {_MAX_KEY_PARTS:,} parts")
            elif type(part) is slice:
                raise TypeError("unhashable type: 'slice'")
            elif type(part) is Record and not records:
                raise InvalidArgument(f"a frozenset cannot hold a {part.type.name}; use a set")
        if not inner:
            return key
        level, room = inner, room - len(inner)
    raise ResourceExhausted(f"a key is nested more than {_MAX_KEY_DEPTH} deep")


def frozen_set(items: Iterable[Any]) -> frozenset[Any]:
    """It could not be copied along with a record in it, which is filled in after its holders."""
    return frozenset([check_key(item, records=False) for item in items])


class Record:
    """An instance of a plain class, a dataclass or an exception."""

    __slots__ = ("cause", "fields", "type")

    def __init__(self, type: RecordType, fields: dict[str, Any]) -> None:
        self.type = type
        self.fields = fields
        self.cause: BaseException | None = None  # for an exception that has been raised

    def values(self, names: Iterable[str]) -> tuple[Any, ...]:
        return tuple([self.fields.get(name) for name in names])

    def __bool__(self) -> bool:
        _check_undefined(self.type, "__bool__", "__len__")
        return True

    def __hash__(self) -> int:
        _check_hash(self.type)
        if "hash" in self.type.traits:
            return hash(check_key(self.values(self.type.compared)))
        _check_identity(self.type)
        return object.__hash__(self)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise InvalidArgument(f"a tensor cannot hold a {self.type.name}, nor be made from one")

    def __repr__(self) -> str:
        kind = self.type
        if "error" in kind.traits:
            return f"{kind.name}({', '.join(map(repr, self.fields.get('args', ())))})"
        if "dataclass" in kind.traits:
            return _listing(
                ".".join((*kind.scopes, kind.name)), kind.shown, self.values(kind.shown)
            )
        return f"<{kind.name} object>"

    def __str__(self) -> str:
        if "error" not in self.type.traits:
            return repr(self)
        kind = KeyError if "builtins.KeyError" in self.type.lineage else Exception
        return str(kind(*self.fields.get("args", ())))


class Row(tuple[Any, ...]):
    """An instance of a namedtuple."""

    type: RecordType

    def __repr__(self) -> str:
        return _listing(self.type.name, self.type.fields, self)


class _GuardedRow(Row):
    """An instance of a namedtuple whose class has operators of its own."""

    def __bool__(self) -> bool:
        _check_undefined(self.type, "__bool__")
        return len(self) > 0

    def __hash__(self) -> int:
        _check_hash(self.type)
        return tuple.__hash__(self)


def new_row(kind: RecordType, items: Iterable[Any]) -> Row:
    row = kind.row_class(items)
    row.type = kind
    if tuple.__len__(row) != len(kind.fields):
        raise InvalidArgument(f"a {kind.name} has {len(kind.fields)} fields")
    return row


def items_of(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tuple's items, whatever its class makes of indexing and loops."""
    return value if type(value) is tuple else tuple.__getitem__(value, slice(None))


def _listing(name: str, names: Iterable[str], values: tuple[Any, ...]) -> str:
    pairs = zip(names, items_of(values), strict=False)
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in pairs)})"


def _check_undefined(kind: RecordType, *names: str) -> None:
    for name in names:
        if name in kind.defines:
            kind.refuse(name)


def _check_hash(kind: RecordType) -> None:
    if "unhashable" in kind.traits:
        raise TypeError(f"unhashable type: {kind.name!r}")
    if "__hash__" in kind.defines or "__eq__" in kind.defines:
        kind.refuse("__hash__")


def _check_identity(kind: RecordType) -> None:
    if kind.name == "function" and "internal" in kind.traits:  # Each mention makes a new record.
        raise InvalidArgument("a script cannot compare or hash a class, a method or a partial")


def _record_operator(name: str) -> Callable[..., Any]:
    word = name.strip("_")
    trait = {"eq": "eq", "ne": "eq", **dict.fromkeys(["lt", "le", "gt", "ge"], "order")}.get(word)
    is_binary = bool(trait) or any(word.endswith(each) for each in _ARITHMETIC.split())
    related = {"__ne__": "__eq__", "__iter__": "__getitem__", "__contains__": "__iter__"}

    def method(self: Record, *others: Any) -> Any:
        kind = self.type
        _check_undefined(kind, name, related.get(name, name))
        if not is_binary:
            raise TypeError(f"{kind.name!r} object has no {name}")
        (other,) = others
        if trait == "eq" and type(other) is Record and other is not self:
            _check_identity(kind)
        if trait in kind.traits and type(other) is Record and other.type.text == kind.text:
            return getattr(operator, word)(self.values(kind.compared), other.values(kind.compared))
        return NotImplemented

    return method


def _row_operator(name: str) -> Callable[..., Any]:
    inherited = vars(tuple).get(name)

    def method(self: Row, *others: Any) -> Any:
        _check_undefined(self.type, name)
        if inherited:
            return inherited(self, *others)
        if name == "__reversed__":
            return reversed(items_of(self))
        if others and not name.endswith("item__"):
            return NotImplemented
        raise TypeError(f"{self.type.name!r} object has no {name}")

    return method


def _tensor_like(name: str) -> property:
    """Code that was compiled for a tensor hands the record to numpy, which reads these."""

    def read(self: Any) -> Any:
        fields = self.fields if type(self) is Record else self.type.positions
        if name in self.type.defines or (name == "transpose" and "T" in fields):
            self.type.refuse("T" if name == "transpose" else name)
        if name not in fields:
            raise AttributeError(f"{self.type.name!r} object has no attribute {name!r}")
        return fields[name] if type(self) is Record else items_of(self)[fields[name]]

    return property(read)


for _name in ("shape", "ndim", "size", "dtype", "real", "imag", "transpose"):
    setattr(Record, _name, _tensor_like(_name))
    setattr(Row, _name, _tensor_like(_name))
for _name in ("index", "int", "float", "complex", "round", "divmod", "rdivmod"):
    setattr(Record, f"__{_name}__", _record_operator(f"__{_name}__"))
for _name in _OPERATORS:
    setattr(Record, _name, _record_operator(_name))
    setattr(_GuardedRow, _name, _row_operator(_name))
