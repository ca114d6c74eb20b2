"""The runtime types. Where Python or numpy has a class for one, registers hold that, unwrapped."""

import operator
import reprlib
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.registry import Object


class NDArray(
    Object, type_key="runtime.NDArray", index=2, final=True, natives=(np.ndarray, np.generic)
):
    """The type of tensors: arrays on any device, and numpy scalars."""


class String(Object, type_key="runtime.String", index=3, final=True, natives=(str, bytes)):
    """The type of text and byte strings."""


class List(Object, type_key="Array", index=4, final=True, natives=(list,)):
    """The type of lists, which are also ONNX sequences."""


class Map(Object, type_key="Map", index=5, final=True, natives=(dict,)):
    """The type of dicts, which are also ONNX maps."""


class Number(Object, type_key="runtime.Number", final=True, natives=(int, float, complex)):
    """The type of Python's numbers, which numpy promotes differently from tensors."""


class Null(Object, type_key="runtime.None", final=True, natives=(NoneType,)):
    """The type of None."""


class ShapeTuple(tuple[int, ...], Object, type_key="runtime.ShapeTuple", index=6, final=True):
    """A tensor's shape as a value."""

    __slots__ = ()


class ADT(Object, type_key="runtime.ADT", index=11, final=True, natives=(tuple,)):
    """A constructor's tag and its fields. Inside the machine, tag 0 is always a plain tuple."""

    __slots__ = ("fields", "tag")
    __match_args__ = ("tag", "fields")

    def __init__(self, tag: int, fields: Iterable[object] = ()) -> None:
        try:
            self.tag = operator.index(tag)
            self.fields = tuple(fields)
        except TypeError as error:
            raise InvalidArgument(f"an ADT takes an integer tag and its fields: {error}") from None
        if not -(2**31) <= self.tag < 2**31:
            raise InvalidArgument(f"an ADT's tag is a signed 32-bit integer, but got {tag}")

    def __repr__(self) -> str:
        return f"ADT({self.tag}, {_FIELDS.repr(self.fields)})"


class _FieldsRepr(reprlib.Repr):
    """Stops a few levels down, since a linked list can be nested 100,000 deep."""

    def repr_ADT(self, value: ADT, level: int) -> str:
        return f"ADT({value.tag}, {self.repr1(value.fields, level)})"


_FIELDS = _FieldsRepr()
_FIELDS.maxother = 200


class ClosureBase(Object, type_key="runtime.Closure", index=10):
    """Any function with captured values."""

    __slots__ = ()


class Closure(ClosureBase, type_key="vm.Closure", final=True):
    """An entry of one machine's function table, and the values that precede its arguments."""

    __slots__ = ("captured", "func_index", "machine")

    def __init__(self, machine: object, func_index: int, captured: tuple[object, ...]) -> None:
        self.machine = machine
        self.func_index = func_index
        self.captured = captured

    def __eq__(self, other: object) -> bool:
        """Each function that names a plain function makes a closure of its own for it."""
        if type(other) is not Closure or self.captured or other.captured:
            return self is other
        return self.machine is other.machine and self.func_index == other.func_index

    def __hash__(self) -> int:
        return id(self) if self.captured else self.func_index


class Storage(Object, type_key="vm.Storage", final=True):
    """Bytes on a device. They return to its pool when this and every view of them are gone."""

    __slots__ = ("data", "device")

    def __init__(self, device: Any, data: Array) -> None:
        self.device = device
        self.data = data
