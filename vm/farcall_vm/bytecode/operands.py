"""The kinds of operand. An opcode's fields are annotated with these, and the rest follows."""

import operator
from collections.abc import Iterable, Sequence
from enum import StrEnum
from types import NoneType
from typing import (
    Annotated,
    ClassVar,
    NamedTuple,
    SupportsIndex,
    TypeAlias,
    get_args,
    get_type_hints,
)

from farcall_vm.dtypes import DType
from farcall_vm.errors import InvalidArgument


class Role(StrEnum):
    READ = "register, read"
    READS = "registers, read"
    WRITE = "register, written"
    KILL = "register, emptied"
    FUNCTION = "index in the function table"
    CONSTANT = "index in the constant pool"
    DEVICE = "index of a virtual device"
    JUMP = "distance from this instruction"
    COUNT = "integer, 0 or more"
    INTEGER = "64-bit integer"
    TAG = "32-bit integer"
    SHAPE = "dimensions"
    DTYPE = "dtype"


class Operand(NamedTuple):
    attribute: str
    role: Role
    optional: bool

    @property
    def name(self) -> str:
        """TVM's name for the field, which may be a Python keyword."""
        return self.attribute.removesuffix("_")


REGISTER_ROLES = (Role.READ, Role.READS, Role.WRITE, Role.KILL)
LIST_ROLES = (Role.READS, Role.SHAPE)

Read: TypeAlias = Annotated[int, Role.READ]
OptionalRead: TypeAlias = Annotated[int | None, Role.READ]
Reads: TypeAlias = Annotated[tuple[int, ...], Role.READS]
Write: TypeAlias = Annotated[int, Role.WRITE]
Kill: TypeAlias = Annotated[int, Role.KILL]
FunctionIndex: TypeAlias = Annotated[int, Role.FUNCTION]
ConstantIndex: TypeAlias = Annotated[int, Role.CONSTANT]
DeviceIndex: TypeAlias = Annotated[int, Role.DEVICE]
Jump: TypeAlias = Annotated[int, Role.JUMP]
Count: TypeAlias = Annotated[int, Role.COUNT]
Integer: TypeAlias = Annotated[int, Role.INTEGER]
Tag: TypeAlias = Annotated[int, Role.TAG]
Shape: TypeAlias = Annotated[tuple[int, ...], Role.SHAPE]
ElementType: TypeAlias = Annotated[DType, Role.DTYPE]


def as_shape(sizes: Iterable[SupportsIndex]) -> tuple[int, ...]:
    return tuple(map(operator.index, sizes))


def counted(name: str, count: int, registers: Sequence[int]) -> tuple[int, ...]:
    if count != len(registers):
        raise InvalidArgument(f"{name} is {count}, but {len(registers)} registers came")
    return tuple(registers)


def declared_operands(opcode: type) -> tuple[Operand, ...]:
    return tuple(
        Operand(attribute, hint.__metadata__[0], NoneType in get_args(hint.__origin__))
        for attribute, hint in get_type_hints(opcode, include_extras=True).items()
        if hasattr(hint, "__metadata__")
    )


class HasOperands:
    """What follows from the roles of an instruction's operands."""

    __slots__ = ()

    operands: ClassVar[tuple[Operand, ...]]

    def reads(self) -> list[int]:
        """The registers whose values this instruction uses."""
        registers: list[int] = []
        for attribute, role, _ in self.operands:
            if role is Role.READS:
                registers += getattr(self, attribute)
            elif role is Role.READ and (register := getattr(self, attribute)) is not None:
                registers.append(register)
        return registers

    def writes(self) -> int | None:
        """The register that gets this instruction's result."""
        return getattr(self, "dst", None)

    def jumps(self) -> tuple[int, ...]:
        """The distances by which this instruction may jump."""
        return tuple(getattr(self, name) for name, role, _ in self.operands if role is Role.JUMP)
