"""Reads the bytecode that TVM's Relay compiler saves (`Executable.save()`, usually .ro)."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from farcall_vm.bytecode.constants import Constant
from farcall_vm.bytecode.executable import Executable, FuncKind, VirtualDevice, VMFuncInfo
from farcall_vm.bytecode.instructions import OPCODES, Instruction, InvokePacked
from farcall_vm.bytecode.operands import LIST_ROLES, Role
from farcall_vm.dtypes import STRING, Array, dtype_from_dlpack
from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.formats.tvm_stream import Reader
from farcall_vm.wire.tensors import count_bytes

MAGIC = struct.pack("<Q", 0xD225DE2F4214151D)
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_RELEASE = "0.19"
# DLPack's types. TVM keeps the tensors of its simulated device, VPI, in host memory.
_CPU, _SIMULATED = 1, 9

# Opcodes with a list are saved in this order, where `#` is the length of the list, which is last.
# The others are saved in the order of their declared operands.
_LIST_LAYOUTS = {
    "Invoke": "func_index # dst invoke_args_registers",
    "InvokeClosure": "closure # dst closure_args",
    "InvokePacked": "packed_index # output_size packed_args",
    "AllocTensor": "storage offset dtype # dst shape",
    "AllocADT": "constructor_tag # dst datatype_fields",
    "AllocClosure": "clo_index # dst free_vars",
    "AllocStorage": "allocation_size alignment dtype_hint device_index # dst shape",
}


def read_relay(data: memoryview, kernels: Mapping[str, str] | None = None) -> Executable:
    """Each primitive becomes a packed function, under its own name or the one in `kernels`."""
    reader = Reader(data, "Relay file")
    if reader.take(len(MAGIC)) != MAGIC:
        raise InvalidExecutable("the file does not start like Relay bytecode")
    try:
        exe, primitives = _read_executable(reader)
    except (InvalidArgument, ValueError) as error:
        raise InvalidExecutable(
            f"the Relay file is malformed before byte {reader.position}: {error}"
        ) from None
    return _bind_primitives(exe, primitives, kernels or {})


def _read_executable(reader: Reader) -> tuple[Executable, list[str]]:
    version = reader.text()
    if not version.startswith(f"{_RELEASE}."):
        raise InvalidExecutable(
            f"the file is from TVM {version[:40]!r}, but farcall reads those of TVM {_RELEASE}"
        )
    devices = reader.items(lambda: _read_device(reader))
    (host,) = reader.unpack("<i")
    names = reader.items(reader.text)
    tensors = reader.items(lambda: _read_constant(reader))
    placements = reader.integers()
    if len(placements) != len(tensors):
        raise ValueError(f"{len(tensors)} constants have {len(placements)} devices")
    primitives = reader.items(reader.text)
    # Notes on each primitive, which running does not need.
    reader.items(lambda: (reader.count(), reader.items(lambda: (reader.text(), reader.text()))))
    saved = reader.items(lambda: _read_function(reader))
    if reader.position != len(reader.data):
        raise ValueError("more bytes follow the last function")
    bodies = {info.name: (info, placed, code) for info, placed, code in saved}
    if not names or len(bodies) != len(saved) or sorted(bodies) != sorted(names):
        raise ValueError("the functions do not match the list of their names")

    functions: list[VMFuncInfo] = []
    instructions: list[Instruction] = []
    for name in names:
        info, _, code = bodies[name]
        start = len(instructions)
        instructions += code
        functions.append(replace(info, start_instr=start, end_instr=len(instructions)))
    exe = Executable(
        tuple(functions),
        tuple(instructions),
        tuple(map(Constant, tensors, placements)),
        entry="main" if "main" in names else names[0],
        virtual_devices=tuple(devices),
        host_device_index=host,
        param_device_indexes={info.name: placed for info, placed, _ in saved if placed},
    )
    return exe, primitives


def _read_device(reader: Reader) -> VirtualDevice:
    device_type, device_id = reader.unpack("<ii")
    return VirtualDevice(
        _CPU if device_type == _SIMULATED else device_type, device_id, reader.text()
    )


def _read_constant(reader: Reader) -> Array:
    (form,) = reader.unpack("<I")
    if form == 1:
        raise InvalidExecutable(
            f"constant {reader.text()[:80]!r} is late-bound, so the file lacks its value; "
            "save the executable without calling move_late_bound_consts"
        )
    magic, _, _, _, rank, code, bits, lanes = reader.unpack("<QQiiIBBH")
    dtype = dtype_from_dlpack(code, bits, lanes)
    if form != 0 or magic != _TENSOR_MAGIC or dtype == STRING:
        raise ValueError("a constant is no saved tensor")
    shape = reader.integers(rank)
    wanted, size = count_bytes(dtype, shape), reader.count()
    if size != wanted:
        raise ValueError(f"a constant of shape {list(shape)} takes {wanted} bytes, not {size}")
    return np.ndarray(shape, dtype, reader.take(size))


def _read_function(reader: Reader) -> tuple[VMFuncInfo, tuple[int, ...], list[Instruction]]:
    name, registers, length = reader.items(reader.text)
    params = tuple(reader.items(reader.text))
    placed = reader.integers()
    code = [_read_instruction(reader.integers()) for _ in range(int(length))]
    return (
        VMFuncInfo(FuncKind.VM_FUNC, name, 0, 0, len(params), int(registers), params),
        placed,
        code,
    )


def _read_instruction(saved: Sequence[int]) -> Instruction:
    if len(saved) < 2 or saved[0] % 2**64 != checksum(saved[1], saved[2:]):
        raise ValueError("an instruction does not match its checksum")
    if saved[1] not in OPCODES:
        raise ValueError(f"no opcode has the number {saved[1]}")
    opcode = OPCODES[saved[1]]
    roles = {operand.attribute: operand.role for operand in opcode.operands}
    layout = _LIST_LAYOUTS.get(opcode.__name__, " ".join(roles))
    numbers = iter(saved[2:])
    values: dict[str, Any] = {}
    for name in layout.split():
        if roles.get(name) is Role.DTYPE:
            values[name] = dtype_from_dlpack(*_next_operands(numbers, 3))
        elif roles.get(name) in LIST_ROLES:
            values[name] = _next_operands(numbers, values.pop("#"))
        else:
            (values[name],) = _next_operands(numbers, 1)
    if next(numbers, None) is not None:
        raise ValueError(f"{opcode.__name__} has too many operands")
    return opcode(**values)


def _next_operands(numbers: Iterator[int], count: int) -> tuple[int, ...]:
    found = tuple(islice(numbers, max(count, 0)))
    if len(found) != count:
        raise ValueError("an instruction has too few operands")
    return found


def checksum(opcode: int, operands: Sequence[int]) -> int:
    state = opcode % 2**64
    for operand in operands:
        state ^= (operand + 0x9E3779B9 + (state << 6) + (state >> 2)) % 2**64
    return state


def _bind_primitives(
    exe: Executable, primitives: list[str], kernels: Mapping[str, str]
) -> Executable:
    """Append the primitives to the function table, and point each InvokePacked there."""
    if unknown := sorted(kernels.keys() - primitives):
        raise InvalidArgument(
            f"kernels names {unknown[0]!r}, but the primitives are: {', '.join(primitives)}"
        )
    indexes: dict[str, int] = {}
    renumbered = [
        indexes.setdefault(kernels.get(name, name), len(exe.functions) + len(indexes))
        for name in primitives
    ]

    def rebind(instruction: Instruction) -> Instruction:
        if not isinstance(instruction, InvokePacked):
            return instruction
        if not 0 <= instruction.packed_index < len(primitives):
            raise InvalidExecutable(
                f"primitive {instruction.packed_index} is called, of only {len(primitives)}"
            )
        return replace(instruction, packed_index=renumbered[instruction.packed_index])

    return replace(
        exe,
        functions=(*exe.functions, *(VMFuncInfo(FuncKind.PACKED_FUNC, name) for name in indexes)),
        instructions=tuple(map(rebind, exe.instructions)),
    )
