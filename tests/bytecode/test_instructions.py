import numpy as np
import pytest

from docs import instructions as reference
from farcall_protos.v1 import executable_pb2
from farcall_vm.bytecode.instructions import OPCODES, Instruction
from farcall_vm.errors import InvalidArgument
from farcall_vm.formats.instruction_messages import decode_instruction, encode_instruction

# In the order of TVM's opcode numbers: a constructor's arguments, and TVM's fields.
CONSTRUCTED = {
    "Move": ((1, 2), {"from_": 1, "dst": 2}),
    "Ret": ((1,), {"result": 1}),
    "Invoke": ((1, [2, 3], 4), {"func_index": 1, "num_args": 2, "invoke_args_registers": (2, 3)}),
    "InvokeClosure": ((1, [2], 3), {"closure": 1, "num_closure_args": 1, "closure_args": (2,)}),
    "InvokePacked": ((5, 2, 1, [3, 4]), {"packed_index": 5, "arity": 2, "output_size": 1}),
    "AllocTensor": (
        (1, 2, np.array([3, 4]), "int8", 5),
        {"storage": 1, "offset": 2, "ndim": 2, "shape": (3, 4), "dtype": np.int8},
    ),
    "AllocTensorReg": ((1, 2, 3, bool, 4), {"storage": 1, "offset": 2, "shape_register": 3}),
    "AllocADT": ((-7, 1, [2], 3), {"constructor_tag": -7, "num_fields": 1}),
    "AllocClosure": ((4, 1, [2], 3), {"clo_index": 4, "num_freevar": 1, "free_vars": (2,)}),
    "GetField": ((1, 2, 3), {"object": 1, "field_index": 2}),
    "If": ((1, 2, 3, -4), {"test": 1, "target": 2, "true_offset": 3, "false_offset": -4}),
    "LoadConst": ((1, 2, 3), {"const_index": 1, "device_index": 2}),
    "Goto": ((-1,), {"pc_offset": -1}),
    "GetTag": ((1, 2), {"object": 1}),
    "LoadConsti": ((-(2**63), 2), {"val": -(2**63)}),
    "Fatal": ((), {}),
    "AllocStorage": (
        (0, 64, "float32", 1, [], 2),
        {"allocation_size": 0, "alignment": 64, "dtype_hint": np.float32, "device_index": 1},
    ),
    "ShapeOf": ((1, 2), {"tensor": 1}),
    "ReshapeTensor": ((1, 2, 3), {"tensor": 1, "newshape": 2}),
    "DeviceCopy": ((1, 2, 3, 4), {"src": 1, "src_device_index": 2, "dst_device_index": 3}),
    "KillRegister": ((1,), {"dst": 1}),
}


def test_opcodes_have_tvms_numbers():
    assert {number: op.__name__ for number, op in OPCODES.items()} == dict(enumerate(CONSTRUCTED))


@pytest.mark.parametrize("name", CONSTRUCTED)
def test_a_constructor_fills_tvms_fields_and_its_message_keeps_them(name):
    args, fields = CONSTRUCTED[name]
    instruction = getattr(Instruction, name)(*args)
    assert {field: getattr(instruction, field) for field in fields} == fields
    if hasattr(instruction, "dst"):
        assert instruction.dst == args[-1]

    message = executable_pb2.Instruction()
    encode_instruction(instruction, message)
    body = getattr(message, message.WhichOneof("op")).DESCRIPTOR
    assert (body.name, *body.fields_by_name) == (name, *(o.name for o in instruction.operands))
    assert decode_instruction(message.FromString(message.SerializeToString())) == instruction


def test_a_count_must_match_its_list():
    with pytest.raises(InvalidArgument, match="arity is 3, but 2 registers came"):
        Instruction.InvokePacked(0, 3, 1, [0, 1])


def test_storage_with_a_shape_reads_no_register():
    assert Instruction.AllocStorage(99, 64, "int8", 0, [4], 1).reads() == []


def test_the_reference_page_is_current():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.render(), "run `python docs/instructions.py`"
