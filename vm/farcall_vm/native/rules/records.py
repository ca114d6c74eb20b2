"""Fields of records and items of dicts, tests of a value's class, and `try`.

A field that a region sets lives in a register of its own, and is written back on leaving.
"""

from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.library.methods import class_has
from farcall_vm.kernels.library.records import is_subclass
from farcall_vm.native.path import Path
from farcall_vm.native.rules.table import fixed, refusal, rule
from farcall_vm.native.values import (
    Array,
    Group,
    Keyed,
    Known,
    Lazy,
    Scalar,
    Unsupported,
    Value,
    may_be_shared,
)
from farcall_vm.objects.records import RecordType, Row, record_type

# Native code hands a step that fails back to Python, which is where errors are caught.
rule("vm.try vm.catch")(lambda path: None)


def keyed(value: Value, *, is_dict: bool | None = None) -> Keyed | None:
    kind = value.kind if isinstance(value, Group) else None
    return kind if isinstance(kind, Keyed) and is_dict in (None, kind.of is dict) else None


def _name(key: Value) -> str:
    if not (isinstance(key, Known) and type(key.value) is str):
        raise Unsupported("its key is not a fixed string")
    return key.value


def read(path: Path, group: Any, key: Value) -> Value:
    kind, name = group.kind, _name(key)
    if name not in kind.names:
        raise Unsupported(f"there is no {name!r:.80}")
    if (register := path.unit.fields.get((kind.identity, name))) is not None:
        return path.registers[register]
    item: Value = group.items[kind.names.index(name)]
    return item


def write(path: Path, group: Any, key: Value, value: Value) -> None:
    register = path.unit.fields.get((group.kind.identity, _name(key)))
    if register is None or not may_be_shared(value):
        raise Unsupported("it adds a field, or stores a new list")
    path.registers[register] = value
    path.lasting.append(value)


@rule("op.attribute")
def _attribute(path: Path, value: Value, name: Value, is_method: Value | None = None) -> Value:
    if not keyed(value, is_dict=False):
        raise refusal(value)
    return read(path, value, name)


@rule("op.set_attribute")
def _set_attribute(path: Path, record: Value, name: Value, value: Value) -> None:
    of = kind.of if (kind := keyed(record)) else None
    if not isinstance(of, RecordType) or "frozen" in of.traits or f"{_name(name)}=" in of.defines:
        raise refusal(record)
    write(path, record, name, value)


@rule("op.get")
def _get(path: Path, mapping: Value, key: Value, default: Value | None = None) -> Value | None:
    if not (kind := keyed(mapping, is_dict=True)) or (default and not may_be_shared(default)):
        raise refusal(mapping)
    return read(path, mapping, key) if _name(key) in kind.names else default


@rule("op.contains")
def _contains(path: Path, mapping: Value, key: Value) -> Scalar:
    if not (kind := keyed(mapping, is_dict=True)):
        raise refusal(mapping)
    return Scalar(bool, int(_name(key) in kind.names))


@rule("op.new")
def _new(path: Path, described: Value, names: Value, values: Value) -> Group:
    kind = record_type(text) if type(text := fixed(described)) is str and _is_row(text) else None
    if not (kind and isinstance(values, Group) and len(values.items) == len(kind.fields)):
        raise Unsupported("it makes an object that is no namedtuple")
    if values.kind is not tuple:
        raise refusal(values)
    return Group(Keyed(kind, kind.fields), values.items)


def _is_row(text: str) -> bool:
    try:
        kind = record_type(text)
    except InvalidArgument:
        return False
    return "tuple" in kind.traits


def _class_of(value: Value) -> Any:
    if kind := keyed(value):
        return kind.of
    if isinstance(value, Scalar | Group):
        return value.kind
    if isinstance(value, Known):
        return type(value.value)
    if isinstance(value, Array | Lazy):
        return np.ndarray
    raise refusal(value)


@rule("op.check_has")
def _check_has(path: Path, value: Value, name: Value) -> None:
    if not (isinstance(of := _class_of(value), type) and class_has(of, _name(name))):
        raise refusal(value)


@rule("op.check_free")
def _check_free(path: Path, value: Value) -> None:
    if not isinstance(value, Scalar | Array | Lazy):
        raise refusal(value)


@rule("op.is_a")
def _is_a(path: Path, value: Value, key: Value, name: Value | None = None) -> Scalar:
    kind, of = keyed(value), _class_of(value)
    if not (kind and isinstance(of, RecordType) and of.lineage[0] == _name(key)):
        return Scalar(bool, 0)
    return Scalar(bool, int("tuple" in of.traits or not name or _name(name) not in kind.names))


@rule("op.has_record")
def _has_record(path: Path, items: Value, other: Value | None = None) -> Scalar:
    parts = [*(items.items if isinstance(items, Group) else [items]), *filter(None, [other])]
    if keyed(items) or not all(isinstance(part, Scalar | Array | Lazy | Known) for part in parts):
        raise refusal(items)
    return Scalar(bool, 0)


@rule("op.isinstance")
def _is_instance(path: Path, value: Value, keys: Value, exactly: Value | None = None) -> Scalar:
    if not (isinstance(keys, Known) and type(keys.value) is tuple):
        raise refusal(keys)
    return Scalar(bool, int(is_subclass(_class_of(value), keys.value, bool(fixed(exactly)))))


@rule("op.errstate")
def _errstate(path: Path, raising: Value, quiet: Value) -> Group:
    """Native code only runs where no fault raises."""
    is_valid = _is_empty(quiet) or (isinstance(quiet, Known) and type(quiet.value) is tuple)
    if not (_is_empty(raising) and is_valid):
        raise Unsupported("floating-point faults are to raise")
    return Group(tuple, ())


def _is_empty(value: Value) -> bool:
    return isinstance(value, Group) and value.kind is tuple and not value.items


def as_tuple(value: Value) -> Value:
    """A namedtuple as the plain one that it acts as, unless it has operators of its own."""
    of = kind.of if (kind := keyed(value)) else None
    if isinstance(value, Group) and isinstance(of, RecordType) and "tuple" in of.traits:
        return Group(tuple, value.items) if of.row_class is Row else value
    return value
