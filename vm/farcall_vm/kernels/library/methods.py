"""Declaring a method that several of Python's containers have, as one kernel."""

from collections.abc import Iterable
from typing import Any, NoReturn

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.declaring import Function, value_kernel
from farcall_vm.objects.containers import PUBLIC
from farcall_vm.objects.records import Record, Row


def class_has(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)


def lacking(value: object, name: str) -> NoReturn:
    """Raise Python's error if the value has no such method, and farcall's if only we lack it."""
    shown = type(value).__name__
    if isinstance(value, Record | Row):
        shown = value.type.name
        if name in value.type.defines or name in getattr(value, "fields", value.type.fields):
            value.type.refuse(name)
    elif class_has(type(value), name):
        raise InvalidArgument(f"a script cannot use .{name} of a value of type {shown}")
    raise AttributeError(f"{shown!r} object has no attribute {name!r}")


def method_kernel(
    name: str,
    stub: Function,
    kinds: Iterable[type],
    special: dict[type, Function] | None = None,
    **traits: Any,
) -> None:
    """`op.NAME` calls that method of a value of one of `kinds`, or what `special` has instead."""
    table = {kind: getattr(kind, name) for kind in kinds} | (special or {})
    table |= {own: table[kind] for own, kind in PUBLIC.items() if kind in table}

    def call(receiver: Any, *args: Any) -> Any:
        if (method := table.get(type(receiver))) is None:
            lacking(receiver, name)
        return method(receiver, *args)

    value_kernel(f"op.{name}", stub, **traits)(call)
