"""Instructions as protobuf messages, by way of each opcode's declared operands."""

from typing import Any

from farcall_protos.v1 import executable_pb2 as pb
from farcall_vm.bytecode.instructions import OPCODES, Instruction
from farcall_vm.bytecode.operands import LIST_ROLES, Role
from farcall_vm.context import checkpoint
from farcall_vm.dtypes import dtype_from_proto, dtype_to_proto
from farcall_vm.errors import InvalidExecutable

_FIELDS = {
    number: pb.Instruction.DESCRIPTOR.fields_by_number[number + 1].name for number in OPCODES
}
_CLASSES = {field: OPCODES[number] for number, field in _FIELDS.items()}


def encode_instruction(instruction: Instruction, message: pb.Instruction) -> None:
    body = getattr(message, _FIELDS[instruction.op])
    body.SetInParent()
    for operand in instruction.operands:
        value = getattr(instruction, operand.attribute)
        if operand.role is Role.DTYPE:
            getattr(body, operand.name).CopyFrom(dtype_to_proto(value))
        elif operand.role in LIST_ROLES:
            getattr(body, operand.name).extend(value)
        elif value is not None or not operand.optional:
            setattr(body, operand.name, value)


def decode_instruction(message: pb.Instruction) -> Instruction:
    checkpoint()
    field = message.WhichOneof("op")
    if field is None:
        raise InvalidExecutable("an instruction has no opcode that this version of farcall knows")
    body, opcode = getattr(message, field), _CLASSES[field]
    values: list[Any] = []
    for operand in opcode.operands:
        value = getattr(body, operand.name)
        if operand.role is Role.DTYPE:
            value = dtype_from_proto(value)
        elif operand.role in LIST_ROLES:
            value = tuple(value)
        elif operand.optional and not body.HasField(operand.name):
            value = None
        values.append(value)
    return opcode(*values)
