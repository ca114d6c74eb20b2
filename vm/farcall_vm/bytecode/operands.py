"""The kinds of operand. An opcode's fields are annotated with these, and the rest follows."""

from enum import StrEnum
from typing import Annotated, NamedTuple, TypeAlias

from farcall_vm.dtypes import DType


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
