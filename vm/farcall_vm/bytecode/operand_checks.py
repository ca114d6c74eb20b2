"""What can be checked about one instruction by looking only at it and at the tables."""

from typing import Any

import numpy as np

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.control_flow import Flaw
from farcall_vm.bytecode.executable import Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.operands import LIST_ROLES, REGISTER_ROLES, Operand, Role
from farcall_vm.context import checkpoint
from farcall_vm.dtypes import STRING, dtype_to_proto
from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.tensors import count_bytes

_FIXED_RANGES = {
    Role.COUNT: range(2**63),
    Role.SHAPE: range(2**63),
    Role.INTEGER: range(-(2**63), 2**63),
    Role.TAG: range(-(2**31), 2**31),
}
_TABLE_NOUNS = {Role.FUNCTION: "function", Role.CONSTANT: "constant", Role.DEVICE: "virtual device"}


def check_operands(exe: Executable, info: VMFuncInfo) -> None:
    """Check every instruction of a function, reachable or not."""
    allowed = {
        **_FIXED_RANGES,
        **dict.fromkeys(REGISTER_ROLES, range(info.register_file_size)),
        Role.FUNCTION: range(len(exe.functions)),
        Role.CONSTANT: range(len(exe.constants)),
        Role.DEVICE: range(len(exe.virtual_devices)),
    }
    for position in range(info.start_instr, info.end_instr):
        checkpoint()
        instruction = exe.instructions[position]
        allowed[Role.JUMP] = range(info.start_instr - position, info.end_instr - position)
        try:
            for operand in instruction.operands:
                value = getattr(instruction, operand.attribute)
                if operand.role is Role.DTYPE:
                    _check_dtype(operand, value)
                elif type(value) is int and operand.role not in LIST_ROLES:
                    if value not in allowed[operand.role]:
                        raise _out_of_range(operand, value, allowed[operand.role])
                elif value is not None or not operand.optional:
                    _check_list(operand, value, allowed[operand.role])
            _check_combination(instruction, exe)
        except InvalidArgument as error:
            raise Flaw(position, str(error)) from None


def _check_dtype(operand: Operand, value: object) -> None:
    if not isinstance(value, np.dtype):
        raise InvalidArgument(f"{operand.name} must be a numpy dtype, not {value!r}")
    dtype_to_proto(value)
    if value == STRING:
        raise InvalidArgument(f"{operand.name} must be numeric: strings cannot lie in a storage")


def _check_list(operand: Operand, values: Any, allowed: range) -> None:
    if operand.role not in LIST_ROLES:
        raise InvalidArgument(f"{operand.name} must be an int, not {values!r}")
    if not isinstance(values, tuple | list) or any(type(value) is not int for value in values):
        raise InvalidArgument(f"{operand.name} must be a tuple of ints, not {values!r}")
    for value in values:
        if value not in allowed:
            raise _out_of_range(operand, value, allowed)


def _out_of_range(operand: Operand, value: int, allowed: range) -> InvalidArgument:
    role, size = operand.role, allowed.stop - allowed.start
    if role in REGISTER_ROLES:
        problem = f"names r{value}, but the function has {plural(size, 'register')}"
    elif role in _TABLE_NOUNS:
        problem = f"is {value}, but the executable has {plural(size, _TABLE_NOUNS[role])}"
    elif role is Role.JUMP:
        problem = f"leads to instruction {value - allowed.start}, but the function has {size}"
    else:
        problem = f"has {value}, but must be from {allowed.start} to {allowed.stop - 1}"
    return InvalidArgument(f"{operand.name} {problem}")


def _check_combination(instruction: op.Instruction, exe: Executable) -> None:
    match instruction:
        case op.Invoke(index, args):
            callee = exe.functions[index]
            if 0 <= callee.num_args != len(args):
                raise InvalidArgument(f"{_takes(callee)}, but is given {len(args)}")
        case op.InvokePacked(index, output_size, args):
            if exe.functions[index].kind == FuncKind.VM_FUNC:
                name = exe.functions[index].name
                raise InvalidArgument(f"{name!r} is a VM function, which only Invoke can call")
            if output_size > len(args):
                raise InvalidArgument(f"output_size is {output_size}, but arity is {len(args)}")
        case op.AllocTensor(shape=shape, dtype=dtype):
            count_bytes(dtype, tuple(shape))
        case op.AllocStorage(size, alignment, dtype, shape=shape):
            count_bytes(dtype, tuple(shape))
            if size is None and not shape:
                raise InvalidArgument("needs a register for allocation_size, or a shape")
            if alignment & (alignment - 1):
                raise InvalidArgument(f"alignment is {alignment}, but must be a power of two")
        case op.AllocClosure(index, captured):
            callee = exe.functions[index]
            if 0 <= callee.num_args < len(captured):
                raise InvalidArgument(f"{_takes(callee)}, but {len(captured)} are captured")
        case op.If() if 0 in instruction.jumps():
            raise InvalidArgument("jumps by 0, to itself")


def _takes(info: VMFuncInfo) -> str:
    return f"{info.name!r} takes {plural(info.num_args, 'argument')}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
