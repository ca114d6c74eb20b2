"""A plain interpreter of the instruction set. It shares no code with the engine that it checks."""

import math
from typing import NamedTuple

import numpy as np

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import FuncKind
from farcall_vm.kernels.registry import find_packed
from farcall_vm.objects import ADT


class Trap(Exception):
    """A run failed. The message is the function and instruction."""


class Closure(NamedTuple):
    function: int
    captured: list


def first(value):
    return np.asarray(value).ravel()[0].item()


def tag_and_fields(value):
    return (0, value) if type(value) is tuple else (value.tag, value.fields)


def view(storage, offset, shape, dtype):
    start, size = first(offset), math.prod(shape) * dtype.itemsize
    assert isinstance(storage, bytearray) and 0 <= start <= len(storage) - size
    return np.frombuffer(storage, np.uint8)[start : start + size].view(dtype).reshape(shape)


class Interpreter:
    def __init__(self, executable):
        self.executable = executable
        self.yielded = []
        self.opcodes_run = set()

    def call(self, index, args):
        info = self.executable.functions[index]
        if info.name == "vm.yield":
            return self.yielded.append(args[0].copy())
        if info.kind == FuncKind.PACKED_FUNC:
            return find_packed(info.name, np).call(*args)
        assert len(args) == info.num_args
        registers, pc = dict(enumerate(args)), info.start_instr
        while not isinstance(instruction := self.executable.instructions[pc], op.Ret):
            self.opcodes_run.add(instruction.op)
            try:
                pc += self.step(instruction, registers)
            except Trap:
                raise
            except Exception as error:
                raise Trap(f"{info.name}, instruction {pc - info.start_instr} ") from error
        self.opcodes_run.add(instruction.op)
        return registers[instruction.result]

    def step(self, i, r):
        match i:
            case op.If():
                return i.true_offset if first(r[i.test]) == first(r[i.target]) else i.false_offset
            case op.Goto():
                return i.pc_offset
            case op.Fatal():
                raise RuntimeError
            case op.KillRegister():
                r.pop(i.dst, None)
            case op.InvokePacked():
                self.fill(i, [r[register] for register in i.packed_args])
            case _:
                r[i.dst] = self.evaluate(i, r)
        return 1

    def fill(self, i, operands):
        last = operands[-1]
        if i.output_size == 1 and isinstance(last, np.ndarray) and last.size == 0:
            return
        tensors = []
        for operand in operands:
            tensors += tag_and_fields(operand)[1] if isinstance(operand, tuple | ADT) else [operand]
        assert all(isinstance(tensor, np.ndarray | np.generic) for tensor in tensors)
        find_packed(self.executable.functions[i.packed_index].name, np).fill(*tensors)

    def evaluate(self, i, r):
        match i:
            case op.Move():
                return r[i.from_]
            case op.Invoke():
                return self.call(i.func_index, [r[a] for a in i.invoke_args_registers])
            case op.InvokeClosure():
                function, captured = r[i.closure]
                return self.call(function, captured + [r[a] for a in i.closure_args])
            case op.AllocClosure():
                return Closure(i.clo_index, [r[a] for a in i.free_vars])
            case op.AllocStorage() if i.shape:
                return bytearray(math.prod(i.shape) * i.dtype_hint.itemsize)
            case op.AllocStorage():
                return bytearray(first(r[i.allocation_size]))
            case op.AllocTensor():
                return view(r[i.storage], r[i.offset], i.shape, i.dtype)
            case op.AllocTensorReg():
                shape = r[i.shape_register].tolist() if r[i.shape_register].ndim else []
                return view(r[i.storage], r[i.offset], shape, i.dtype)
            case op.AllocADT():
                fields = tuple(r[a] for a in i.datatype_fields)
                return ADT(i.constructor_tag, fields) if i.constructor_tag else fields
            case op.GetField():
                return tag_and_fields(r[i.object])[1][i.field_index]
            case op.GetTag():
                return np.array([tag_and_fields(r[i.object])[0]], np.int32)
            case op.LoadConst():
                return self.executable.constants[i.const_index].value
            case op.LoadConsti():
                return np.array([i.val], np.int64)
            case op.ShapeOf():
                return np.array(r[i.tensor].shape, np.int64)
            case op.ReshapeTensor():
                shape = r[i.newshape].tolist()
                return r[i.tensor].ravel()[: math.prod(shape)].reshape(shape)
            case op.DeviceCopy():
                return r[i.src].copy()
        raise NotImplementedError(i)
