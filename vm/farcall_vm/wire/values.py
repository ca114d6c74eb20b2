"""Nested values to and from the flat `Values` table, without recursion."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from farcall_protos.v1.values_pb2 import Handle, Value, Values
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.objects import classes
from farcall_vm.objects.containers import flavour_of, new_map
from farcall_vm.objects.records import Row, check_key, items_of, new_row, record_type
from farcall_vm.objects.values import ADT, ShapeTuple
from farcall_vm.wire.objects import put_together, take_apart
from farcall_vm.wire.tensors import Payload, decode_tensor, encode_tensor, encode_text

_LEAVES = frozenset({type(None), np.ndarray, ShapeTuple, *np.ScalarType})
_CONTAINERS = ("adt", "list", "map", "object")


def refuse_value(value: object) -> Array | Handle:
    raise InvalidArgument(f"a value of type {type(value).__name__} cannot be sent or stored")


def _refuse_handle(handle: Handle) -> object:
    raise InvalidArgument("a handle cannot be used here")


def encode_values(
    values: Sequence[object],
    message: Values,
    payload: Payload | None = None,
    convert: Callable[[object], Array | Handle] = refuse_value,
    max_nesting: int = DEFAULT_LIMITS.max_nesting,
    *,
    instances: bool = False,
) -> None:
    """Fill `message`. Without a payload every tensor is inline. `convert` gets unknown types.

    With `instances`, those of this process's own classes are written as records.
    """
    table = message.table
    for value in values:
        if type(value) is not np.ndarray:
            break
    else:
        for array in values:
            encode_tensor(array, table.add().tensor, payload)  # type: ignore[arg-type]
        return
    if len(values) == 1 and type(value) in _LEAVES:  # such as a stream's token
        _encode_leaf(value, table.add(), payload, convert)
        return message.roots.append(0)

    # Each object is written once, or a tuple that holds one member twice could double per level.
    positions: dict[int, int] = {}
    depths: list[int] = []
    opened: dict[int, Sequence[object]] = {}  # It keeps the parts alive, and so their ids apart.
    roots: list[int] = []
    stack: list[tuple[object, str, Iterator[object], list[int]]] = [(None, "", iter(values), roots)]
    while stack:
        container, kind, members, found = stack[-1]
        for value in members:
            if id(value) not in positions:
                if type(value) not in _LEAVES and (inner := _open(value, instances, kind)):
                    if id(value) in opened:
                        raise InvalidArgument("a value that contains itself cannot be sent")
                    opened[id(value)] = inner[1]
                    stack.append((value, inner[0], iter(inner[1]), []))
                    break
                _encode_leaf(value, table.add(), payload, convert)
                positions[id(value)] = len(depths)
                depths.append(0)
            found.append(positions[id(value)])
        else:
            stack.pop()
            if stack:
                _encode_container(container, kind, found, table.add())
                positions[id(container)] = len(depths)
                stack[-1][3].append(len(depths))
                depths.append(_depth(found, depths, max_nesting))
    message.roots.extend(roots)


def _open(value: Any, instances: bool, within: str) -> tuple[str, Sequence[object]] | None:
    """A container's kind and what it holds, or None for any other value."""
    if isinstance(value, Row):
        return "row", [value.type.text, *items_of(value)]
    if isinstance(value, tuple):
        if instances and hasattr(value, "_fields") and classes.is_user_class(type(value)):
            return "row", [classes.describe(type(value)).text, *items_of(value)]
        return "adt", value
    if isinstance(value, list):
        return "list", value
    if isinstance(value, ADT):
        return "adt", value.fields
    if isinstance(value, dict):
        return "map", [*value, *value.values()]
    if isinstance(value, str | bytes | int | float | np.ndarray):
        return None
    return take_apart(value, instances, within == "record")


def _depth(members: Sequence[int], depths: list[int], max_nesting: int) -> int:
    depth = 1 + max((depths[member] for member in members), default=0)
    if depth > max_nesting:
        raise ResourceExhausted(f"a value is nested deeper than the limit of {max_nesting}")
    return depth


def _encode_container(value: Any, kind: str, members: list[int], entry: Value) -> None:
    if kind == "map":
        keys, values = members[: len(value)], members[len(value) :]
        entry.map.CopyFrom(Value.Map(keys=keys, values=values, flavour=flavour_of(value)))
    elif kind == "list":
        entry.list.CopyFrom(Value.List(items=members))
    elif kind == "adt":
        tag = value.tag if isinstance(value, ADT) else 0
        entry.adt.CopyFrom(Value.ADT(tag=tag, fields=members))
    elif kind == "row":
        entry.adt.CopyFrom(Value.ADT(type=members[0], fields=members[1:]))
    else:
        entry.object.CopyFrom(Value.Object(kind=kind, parts=members))


def _encode_leaf(
    value: object,
    entry: Value,
    payload: Payload | None,
    convert: Callable[[object], Array | Handle],
) -> None:
    if isinstance(value, str):
        encode_text(value)
        entry.text = value
    elif isinstance(value, bytes):
        entry.binary = bytes(value)
    elif isinstance(value, np.ndarray | np.generic):
        encode_tensor(np.asarray(value), entry.tensor, payload)
        entry.tensor.scalar = isinstance(value, np.generic)
    elif value is None:
        entry.none.SetInParent()
    elif isinstance(value, bool):
        entry.boolean = value
    elif isinstance(value, int):
        if -(2**63) <= value < 2**63:
            entry.integer = value
        else:
            entry.big_integer = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    elif isinstance(value, float):
        entry.real = value
    elif isinstance(value, complex):
        entry.complex.CopyFrom(Value.Complex(real=value.real, imag=value.imag))
    elif isinstance(value, ShapeTuple):
        entry.shape.CopyFrom(Value.Shape(dims=value))
    elif isinstance(converted := convert(value), Handle):
        entry.handle.CopyFrom(converted)
    else:
        encode_tensor(converted, entry.tensor, payload)


def decode_values(
    message: Values,
    payload: memoryview | None = None,
    resolve: Callable[[Handle], object] = _refuse_handle,
    max_nesting: int = DEFAULT_LIMITS.max_nesting,
    *,
    writable: bool = False,
    instances: bool = False,
) -> list[Any]:
    """Tensors are read-only views. `writable` copies those not in a writable payload.

    With `instances`, records become instances of this process's own classes.
    """
    if payload is not None and not writable:
        payload = payload.toreadonly()
    decoded: list[Any] = []
    depths: list[int] = []
    for entry in message.table:
        kind, depth = entry.WhichOneof("kind"), 0
        if kind == "tensor":
            array = decode_tensor(tensor := entry.tensor, payload)
            flags = array.flags
            if not array.ndim and tensor.scalar:
                array = array[()]
            elif (writable and not flags.writeable) or not flags.aligned:
                array = array.copy()
                array.setflags(write=writable)
            decoded.append(array)
        elif kind in _CONTAINERS:
            members = _member_positions(entry, kind)
            decoded.append(_decode_container(entry, kind, _look_up(members, decoded), instances))
            depth = _depth(members, depths, max_nesting)
        else:
            decoded.append(_decode_leaf(entry, kind, resolve))
        depths.append(depth)
    return _look_up(roots, decoded) if (roots := message.roots) else decoded


def _member_positions(entry: Value, kind: str) -> Sequence[int]:
    if kind == "map":
        return [*entry.map.keys, *entry.map.values]
    if kind == "adt":
        adt = entry.adt
        return [adt.type, *adt.fields] if adt.HasField("type") else adt.fields
    return entry.list.items if kind == "list" else entry.object.parts


def _look_up(positions: Sequence[int], decoded: list[Any]) -> list[Any]:
    try:
        return [decoded[position] for position in positions]
    except IndexError:
        raise InvalidArgument(
            f"a value refers to entry {max(positions)}, but only {len(decoded)} come before it"
        ) from None


def _decode_container(entry: Value, kind: str, members: list[Any], instances: bool) -> object:
    if kind == "object":
        return put_together(entry.object.kind, members, instances)
    if kind == "adt" and entry.adt.HasField("type"):
        row = new_row(record_type(members[0]), members[1:])
        return classes.new_tuple(row.type, row) if instances else row
    if kind == "adt":
        return ADT(entry.adt.tag, members) if entry.adt.tag else tuple(members)
    if kind == "list":
        return members
    count = len(entry.map.keys)
    if len(members) != 2 * count:
        raise InvalidArgument(f"a map has {count} keys but {len(members) - count} values")
    mapping = new_map(entry.map.flavour, is_public=True)
    try:
        for key, value in zip(members[:count], members[count:], strict=True):
            mapping[check_key(key)] = value
    except TypeError as error:
        raise InvalidArgument(f"a map has a value that is no key: {error}") from None
    return mapping


def _decode_leaf(entry: Value, kind: str | None, resolve: Callable[[Handle], object]) -> object:
    match kind:
        case None:
            raise InvalidArgument("a value has no kind that this version of farcall knows")
        case "none":
            return None
        case "handle":
            return resolve(entry.handle)
        case "shape":
            return ShapeTuple(entry.shape.dims)
        case "big_integer":
            return int.from_bytes(entry.big_integer, "little", signed=True)
        case "complex":
            return complex(entry.complex.real, entry.complex.imag)
        case _:
            return getattr(entry, kind)
