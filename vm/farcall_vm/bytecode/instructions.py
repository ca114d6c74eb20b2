"""The instruction set of TVM's Relay VM, with each opcode declared once.

The codec, the text form, the verifier's operand checks and the reference page all follow from
these fields. Opcode numbers are stored in files, and never change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar, dataclass_transform

from numpy.typing import DTypeLike

from farcall_vm.bytecode.operands import (
    ConstantIndex,
    Count,
    DeviceIndex,
    ElementType,
    FunctionIndex,
    HasOperands,
    Integer,
    Jump,
    Kill,
    OptionalRead,
    Read,
    Reads,
    Shape,
    Tag,
    Write,
    as_shape,
    counted,
    declared_operands,
)
from farcall_vm.dtypes import parse_dtype


class Instruction(HasOperands):
    """The base of every opcode's class. Its static methods are TVM's constructors."""

    __slots__ = ()

    op: ClassVar[int]
    falls_through: ClassVar[bool] = True

    @staticmethod
    def Move(src: int, dst: int) -> "Instruction":
        return Move(src, dst)

    @staticmethod
    def Ret(return_reg: int) -> "Instruction":
        return Ret(return_reg)

    @staticmethod
    def Invoke(func_index: int, args: Sequence[int], dst: int) -> "Instruction":
        return Invoke(func_index, tuple(args), dst)

    @staticmethod
    def InvokeClosure(closure: int, args: Sequence[int], dst: int) -> "Instruction":
        return InvokeClosure(closure, tuple(args), dst)

    @staticmethod
    def InvokePacked(
        packed_index: int, arity: int, output_size: int, args: Sequence[int]
    ) -> "Instruction":
        return InvokePacked(packed_index, output_size, counted("arity", arity, args))

    @staticmethod
    def AllocTensor(
        storage: int, offset: int, shape: Sequence[int], dtype: DTypeLike, dst: int
    ) -> "Instruction":
        return AllocTensor(storage, offset, as_shape(shape), parse_dtype(dtype), dst)

    @staticmethod
    def AllocTensorReg(
        storage: int, offset: int, shape_register: int, dtype: DTypeLike, dst: int
    ) -> "Instruction":
        return AllocTensorReg(storage, offset, shape_register, parse_dtype(dtype), dst)

    @staticmethod
    def AllocADT(tag: int, num_fields: int, fields: Sequence[int], dst: int) -> "Instruction":
        return AllocADT(tag, counted("num_fields", num_fields, fields), dst)

    @staticmethod
    def AllocClosure(
        func_index: int, num_freevar: int, free_vars: Sequence[int], dst: int
    ) -> "Instruction":
        return AllocClosure(func_index, counted("num_freevar", num_freevar, free_vars), dst)

    @staticmethod
    def GetField(object_reg: int, field_index: int, dst: int) -> "Instruction":
        return GetField(object_reg, field_index, dst)

    @staticmethod
    def If(test: int, target: int, true_branch: int, false_branch: int) -> "Instruction":
        return If(test, target, true_branch, false_branch)

    @staticmethod
    def LoadConst(const_index: int, device_index: int, dst: int) -> "Instruction":
        return LoadConst(const_index, device_index, dst)

    @staticmethod
    def Goto(pc_offset: int) -> "Instruction":
        return Goto(pc_offset)

    @staticmethod
    def GetTag(object_reg: int, dst: int) -> "Instruction":
        return GetTag(object_reg, dst)

    @staticmethod
    def LoadConsti(val: int, dst: int) -> "Instruction":
        return LoadConsti(val, dst)

    @staticmethod
    def Fatal() -> "Instruction":
        return Fatal()

    @staticmethod
    def AllocStorage(
        size: int | None,
        alignment: int,
        dtype_hint: DTypeLike,
        device_index: int,
        shape: Sequence[int],
        dst: int,
    ) -> "Instruction":
        return AllocStorage(
            size, alignment, parse_dtype(dtype_hint), device_index, as_shape(shape), dst
        )

    @staticmethod
    def ShapeOf(tensor: int, dst: int) -> "Instruction":
        return ShapeOf(tensor, dst)

    @staticmethod
    def ReshapeTensor(tensor: int, newshape: int, dst: int) -> "Instruction":
        return ReshapeTensor(tensor, newshape, dst)

    @staticmethod
    def DeviceCopy(
        src: int, src_device_index: int, dst_device_index: int, dst: int
    ) -> "Instruction":
        return DeviceCopy(src, src_device_index, dst_device_index, dst)

    @staticmethod
    def KillRegister(dst: int) -> "Instruction":
        return KillRegister(dst)


OPCODES: dict[int, type[Instruction]] = {}
_Class = TypeVar("_Class", bound=type[Instruction])


@dataclass_transform(frozen_default=True)
def opcode(number: int) -> Callable[[_Class], _Class]:
    def declare(plain: _Class) -> _Class:
        declared: _Class = dataclass(frozen=True, slots=True)(plain)  # type: ignore[assignment]
        declared.op = number
        declared.operands = declared_operands(declared)
        OPCODES[number] = declared
        return declared

    return declare


@opcode(0)
class Move(Instruction):
    """Make `dst` refer to the value in `from`, which keeps it."""

    from_: Read
    dst: Write


@opcode(1)
class Ret(Instruction):
    """Return the value in `result` to the caller."""

    result: Read
    falls_through = False


@opcode(2)
class Invoke(Instruction):
    """Call a function of any kind and write what it returns to `dst`."""

    func_index: FunctionIndex
    invoke_args_registers: Reads
    dst: Write

    @property
    def num_args(self) -> int:
        return len(self.invoke_args_registers)


@opcode(3)
class InvokeClosure(Instruction):
    """Call a closure's function with its captured values and then the arguments."""

    closure: Read
    closure_args: Reads
    dst: Write

    @property
    def num_closure_args(self) -> int:
        return len(self.closure_args)


@opcode(4)
class InvokePacked(Instruction):
    """Call a packed function or compiled kernel, which fills the last `output_size` arguments.

    An ADT among the arguments is replaced by its fields, one level deep.
    """

    packed_index: FunctionIndex
    output_size: Count
    packed_args: Reads

    @property
    def arity(self) -> int:
        return len(self.packed_args)


@opcode(5)
class AllocTensor(Instruction):
    """Make a tensor that views `storage`, starting at the byte that register `offset` gives."""

    storage: Read
    offset: Read
    shape: Shape
    dtype: ElementType
    dst: Write

    @property
    def ndim(self) -> int:
        return len(self.shape)


@opcode(6)
class AllocTensorReg(Instruction):
    """Like AllocTensor, with the shape read from a vector of integers."""

    storage: Read
    offset: Read
    shape_register: Read
    dtype: ElementType
    dst: Write


@opcode(7)
class AllocADT(Instruction):
    """Build an ADT from a tag and fields. Tag 0 makes a tuple."""

    constructor_tag: Tag
    datatype_fields: Reads
    dst: Write

    @property
    def num_fields(self) -> int:
        return len(self.datatype_fields)


@opcode(8)
class AllocClosure(Instruction):
    """Pair a function with the present values of `free_vars`, its first arguments."""

    clo_index: FunctionIndex
    free_vars: Reads
    dst: Write

    @property
    def num_freevar(self) -> int:
        return len(self.free_vars)


@opcode(9)
class GetField(Instruction):
    """Read a field of an ADT, counting from 0."""

    object: Read
    field_index: Count
    dst: Write


@opcode(10)
class If(Instruction):
    """Jump by `true_offset` if `test` and `target` hold equal scalars, else by `false_offset`.

    This tests equality, not truth. An offset of 1 goes to the next instruction, and 0 is refused.
    """

    test: Read
    target: Read
    true_offset: Jump
    false_offset: Jump
    falls_through = False


@opcode(11)
class LoadConst(Instruction):
    """Load a constant, which is read-only. The pool's own entry says which device holds it."""

    const_index: ConstantIndex
    device_index: DeviceIndex
    dst: Write


@opcode(12)
class Goto(Instruction):
    """Jump by `pc_offset`, forward or back."""

    pc_offset: Jump
    falls_through = False


@opcode(13)
class GetTag(Instruction):
    """Give an ADT's tag as an int32 tensor of shape (1,) on the host."""

    object: Read
    dst: Write


@opcode(14)
class LoadConsti(Instruction):
    """Give `val` as an int64 tensor of shape (1,) on the host."""

    val: Integer
    dst: Write


@opcode(15)
class Fatal(Instruction):
    """End the whole call with an error."""

    falls_through = False


@opcode(16)
class AllocStorage(Instruction):
    """Allocate bytes on a device: as many as register `allocation_size` gives.

    With a `shape`, the size is that of such a tensor of `dtype_hint`, and no register is read.
    """

    allocation_size: OptionalRead
    alignment: Count
    dtype_hint: ElementType
    device_index: DeviceIndex
    shape: Shape
    dst: Write

    def __post_init__(self) -> None:
        if self.shape:
            object.__setattr__(self, "allocation_size", None)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@opcode(17)
class ShapeOf(Instruction):
    """Give a tensor's shape as an int64 vector on the host."""

    tensor: Read
    dst: Write


@opcode(18)
class ReshapeTensor(Instruction):
    """Make a view of a tensor with the shape that the vector `newshape` gives."""

    tensor: Read
    newshape: Read
    dst: Write


@opcode(19)
class DeviceCopy(Instruction):
    """Copy a tensor from one device into new memory on another."""

    src: Read
    src_device_index: DeviceIndex
    dst_device_index: DeviceIndex
    dst: Write


@opcode(20)
class KillRegister(Instruction):
    """Empty a register. Its value is freed once nothing else refers to it."""

    dst: Kill

    def writes(self) -> None:
        return None
