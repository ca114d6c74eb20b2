"""Objects: making records, their fields, and asking what a value is.

A field's name is a key into the record's own table. No name ever reaches `getattr`.
"""

import collections
import collections.abc
import copy
import dataclasses
import itertools
import operator
from typing import Any

import ml_dtypes
import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import is_array
from farcall_vm.kernels.declaring import Syntax, value_kernel
from farcall_vm.kernels.library.methods import class_has, lacking
from farcall_vm.objects.classes import STANDARD_ABCS
from farcall_vm.objects.containers import CHANGEABLE, MAPS, PUBLIC, Deque
from farcall_vm.objects.nested import mutable_parts, rebuild
from farcall_vm.objects.records import Record, Row, items_of, new_row, new_type, record_type
from farcall_vm.objects.values import Closure

_OF_TENSORS = "shape ndim size dtype real imag T mT nbytes itemsize"
_OF_OTHERS = {range: "start stop step", slice: "start stop step", Deque: "maxlen"}
_OF_OTHERS |= dict.fromkeys([int, float, complex, bool], "real imag")
_TENSOR_ATTRIBUTES = {name: operator.attrgetter(name) for name in _OF_TENSORS.split()}
_DTYPE_ATTRIBUTES = {name: operator.attrgetter(name) for name in ("kind", "name", "itemsize")}
_OTHER_ATTRIBUTES = {
    (kind, name): operator.attrgetter(name)
    for kind, names in _OF_OTHERS.items()
    for name in names.split()
}
PLAIN_ATTRIBUTES = {*_TENSOR_ATTRIBUTES, *_DTYPE_ATTRIBUTES, *(n for _, n in _OTHER_ATTRIBUTES)}

_TYPES: list[Any] = [
    *(object, type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset),
    *(range, slice, np.ndarray, np.dtype, np.random.Generator, ml_dtypes.bfloat16),
    *(collections.deque, collections.defaultdict, collections.Counter, collections.OrderedDict),
    *STANDARD_ABCS,
    *(
        kind
        for kind in vars(np).values()
        if isinstance(kind, type) and issubclass(kind, np.generic)
    ),
]
_BY_METHOD = {"Iterable": "__iter__", "Sized": "__len__", "Callable": "__call__"}
_TYPES += [vars(collections.abc)[name] for name in _BY_METHOD]
# What `op.isinstance` knows beside records, by key.
TYPES: dict[str, type] = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in _TYPES}


def bound_method_key(name: str) -> str:
    return f"method {name}"


@value_kernel("op.new", shares="holder")
def new(described: str, names: tuple[str, ...] = (), values: tuple[Any, ...] = ()) -> Any:
    kind = record_type(described)
    if "tuple" in kind.traits:
        return new_row(kind, values)
    return Record(kind, dict(zip(map(str.strip, names), values, strict=True)))


_GET = Syntax(
    "{dst} = {0}.fields[{1}] if type({0}) is {Record} and type({1}) is {str} "
    "and {1} in {0}.fields else {call}",
    is_instant=True,
    Record=Record,
    str=str,
)


@value_kernel("op.attribute", shares="any", syntax=_GET)
def attribute(value: Any, name: str, is_method: bool = False) -> Any:
    """With `is_method`, one of Python's or numpy's values gives that method, bound to it."""
    kind, name = type(value), str.strip(name)
    if kind is Record:
        return value.fields[name] if name in value.fields else lacking(value, name)
    if isinstance(value, Row):
        if (position := value.type.positions.get(name)) is not None:
            return tuple.__getitem__(value, position)
        return value.type.fields if name == "_fields" else lacking(value, name)
    if name in _TENSOR_ATTRIBUTES and (is_array(value) or isinstance(value, np.generic)):
        return _TENSOR_ATTRIBUTES[name](value)
    if name in _DTYPE_ATTRIBUTES and isinstance(value, np.dtype):
        return _DTYPE_ATTRIBUTES[name](value)
    if (kind, name) in _OTHER_ATTRIBUTES:
        return _OTHER_ATTRIBUTES[kind, name](value)
    if isinstance(value, tuple) and name in getattr(kind, "_fields", ()):  # one of numpy's results
        return value[kind._fields.index(name)]
    if is_method and class_has(kind, name):
        method = new_type("function", lineage=[bound_method_key(name)], traits=["internal"])
        return Record(method, {"0": value})
    lacking(value, name)


_HAS = Syntax("{dst} = None if type({0}) is ndarray else {call}", arity=2, is_instant=True)


@value_kernel("op.check_has", syntax=_HAS)
def check_has(value: Any, name: str) -> None:
    """Raise what Python does if the value, unlike a tensor, lacks that attribute or method."""
    if isinstance(value, Record | Row):
        attribute(value, name, True)
    elif not (class_has(type(value), str.strip(name)) or is_array(value)):
        lacking(value, name)


@value_kernel("op.set_attribute", writes=0)
def set_attribute(record: Any, name: str, value: Any, is_forced: bool = False) -> None:
    """`is_forced` is for the constructor of a frozen dataclass."""
    if type(record) is not Record or not is_forced:
        _check_settable(record, name)
    record.fields[str.strip(name)] = value


@value_kernel("op.del_attribute", writes=0)
def del_attribute(record: Any, name: str) -> None:
    _check_settable(record, name)
    if name not in record.fields:
        raise AttributeError(name)
    del record.fields[name]


def _check_settable(record: Any, name: str) -> None:
    if type(record) is not Record:
        if is_array(record) or (isinstance(record, Row) and "slots" not in record.type.traits):
            raise InvalidArgument("a script sets the attributes only of its own classes' objects")
        raise AttributeError(f"can't set attribute {str.strip(name)!r}")
    kind = record.type
    if "frozen" in kind.traits and ("open" not in kind.traits or name in kind.fields):
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {str.strip(name)!r}")
    if kind.defines and str.strip(name) + "=" in kind.defines:
        kind.refuse(name)
    if "slots" in kind.traits and name not in kind.fields:
        raise AttributeError(f"{kind.name!r} object has no attribute {str.strip(name)!r}")


@value_kernel("op.is_a")
def is_a(value: Any, key: str, name: str = "") -> bool:
    """Whether the value is of just that class, and has no field to hide the class's `name`."""
    if type(value) is Record:
        return value.type.lineage[0] == key and str.strip(name) not in value.fields
    return isinstance(value, Row) and value.type.lineage[0] == key


@value_kernel("op.has_record")
def has_record(items: Any, other: Any = None) -> bool:
    """Whether `other`, or one of the first few items, is a record or a tuple with one in it."""
    is_stored = isinstance(items, (tuple, *CHANGEABLE, type({}.keys()), type({}.values())))
    first = (
        itertools.islice(items_of(items) if isinstance(items, tuple) else items, 8)
        if is_stored
        else ()
    )
    for item in (other, *first):
        parts = item[:8] if type(item) is tuple else [item]
        if any(isinstance(part, Record | Row) for part in parts):
            return True
    return False


@value_kernel("op.isinstance")
def is_instance(value: Any, keys: tuple[str, ...], exactly: bool = False) -> bool:
    kind = np.ndarray if is_array(value) else type(value)
    return is_subclass(value.type if isinstance(value, Record | Row) else kind, keys, exactly)


def is_subclass(kind: Any, keys: tuple[str, ...], exactly: bool) -> bool:
    """`kind` is a class, or a RecordType."""
    wanted = [TYPES[key] for key in map(str.strip, keys) if key in TYPES]
    if isinstance(kind, type):
        if kind is Closure:
            return not exactly and bool({object, collections.abc.Callable}.intersection(wanted))
        return PUBLIC.get(kind, kind) in wanted if exactly else issubclass(kind, tuple(wanted))
    if exactly:
        return kind.lineage[0] in keys
    methods = [_BY_METHOD.get(each.__name__) for each in wanted]
    return (
        any(key in kind.lineage for key in keys)
        or issubclass(tuple if "tuple" in kind.traits else object, tuple(wanted))
        or any(name in kind.defines for name in methods)
        or (kind.name == "function" and "internal" in kind.traits and "__call__" in methods)
    )


@value_kernel("op.type_name")
def type_name(value: Any) -> str:
    if isinstance(value, Record | Row):
        return value.type.name
    return "function" if type(value) is Closure else type(value).__name__


@value_kernel("op.same")
def same(first: Any, second: Any) -> bool:
    """`is`. Numbers and tensors are copied at will, so their identity means nothing."""
    for side in (first, second):
        if side is None or type(side) in CHANGEABLE or type(side) in (Record, bool):
            return first is second
    if type(first) is not type(second):
        return False
    raise InvalidArgument(f"`is` cannot compare values of type {type_name(first)}; use ==")


@value_kernel("op.fields", shares="holder")
def fields(record: Any) -> dict[str, Any]:
    """A namedtuple's `_asdict`, or the declared fields of a dataclass."""
    if isinstance(record, Row):
        return dict(zip(record.type.fields, items_of(record), strict=True))
    if type(record) is not Record or "dataclass" not in record.type.traits:
        raise TypeError(f"a {type_name(record)} is no namedtuple or dataclass")
    return {name: attribute(record, name) for name in record.type.fields}


@value_kernel("op.asdict", shares="holder")
def as_dict(record: Any) -> Any:
    def converted(value: Any) -> Any:
        if type(value) is Record and "dataclass" in value.type.traits:
            value = fields(value)
        if isinstance(value, Row):
            return new_row(value.type, [converted(item) for item in items_of(value)])
        if type(value) in (list, tuple):
            return type(value)([converted(item) for item in value])
        if type(value) in MAPS:
            mapping = value.copy()
            for key, item in value.items():
                mapping[key] = converted(item)
            return mapping
        return clone(value, True)

    return converted(fields(record))


@value_kernel("op.replace", shares="holder")
def replace(record: Any, changes: dict[str, Any]) -> Any:
    """A namedtuple's `_replace`, or what `dataclasses.replace` gives where no code runs."""
    values = fields(record)
    if unknown := dict.keys(changes) - values.keys():
        raise (ValueError if isinstance(record, Row) else TypeError)(
            f"Got unexpected field names: {sorted(map(str.strip, unknown))}"
        )
    values |= changes
    if isinstance(record, Row):
        return new_row(record.type, values.values())
    if "constructed" in record.type.traits:
        record.type.refuse("__init__")
    return Record(record.type, values)


@value_kernel("op.clone", shares="holder")
def clone(value: Any, is_deep: bool = False) -> Any:
    """`copy.copy` and `copy.deepcopy`."""
    hooks = {"__deepcopy__" if is_deep else "__copy__", "__getstate__", "__setstate__"}
    for part in mutable_parts(value) if is_deep else [value]:
        for name in hooks.intersection(part.type.defines) if type(part) is Record else ():
            part.type.refuse(name)
    if type(value) is np.random.Generator and is_deep:
        return copy.deepcopy(value)
    if is_deep or is_array(value):
        return rebuild(value, lambda array: array.copy(order="K"), closures=False)
    if type(value) is Record:
        return Record(value.type, dict(value.fields))
    return value.copy() if type(value) in CHANGEABLE else value
