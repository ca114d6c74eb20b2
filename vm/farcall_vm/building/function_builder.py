"""Writing the body of one VM function."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import SourceLine
from farcall_vm.errors import InvalidArgument

if TYPE_CHECKING:
    from farcall_vm.building.builder import Builder


@dataclass(eq=False)
class Label:
    """A place to jump to, which may be used before it is placed."""

    owner: FunctionBuilder
    position: int | None = None


class FunctionBuilder:
    """Registers are plain integers. Methods that give a value take `dst=` or use a new register."""

    def __init__(self, builder: Builder, index: int, num_args: int) -> None:
        self.builder = builder
        self.index = index
        self.params = tuple(range(num_args))
        self.register_count = num_args
        # What is emitted is attributed to this line.
        self.source: SourceLine | None = None
        self.source_lines: dict[int, SourceLine] = {}
        self._code: list[op.Instruction] = []
        self._jumps: dict[int, tuple[Label | None, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """`with` only groups a function's lines: several functions may be open at once."""

    def register(self) -> int:
        self.register_count += 1
        return self.register_count - 1

    def label(self) -> Label:
        return Label(self)

    def place(self, label: Label) -> None:
        """Make `label` stand for the next instruction."""
        if label.owner is not self or label.position is not None:
            raise InvalidArgument("a label is placed once, in the function that made it")
        label.position = len(self._code)

    def emit(self, instruction: op.Instruction) -> None:
        """Append any instruction. The register file grows to hold its `dst`."""
        if not isinstance(instruction, op.Instruction):
            raise InvalidArgument(f"emit takes an Instruction, not {type(instruction).__name__}")
        operands = [_plain(getattr(instruction, name)) for name, _, _ in instruction.operands]
        instruction = type(instruction)(*operands)
        if self.source is not None:
            self.source_lines[len(self._code)] = self.source
        self.register_count = max(self.register_count, getattr(instruction, "dst", -1) + 1)
        self._code.append(instruction)

    def goto(self, label: Label) -> None:
        self._jumps[len(self._code)] = (label,)
        self.emit(op.Goto(0))

    def branch(
        self, test: int, target: int, if_equal: Label | None, otherwise: Label | None
    ) -> None:
        """Emit an If. None stands for the next instruction."""
        self._jumps[len(self._code)] = (if_equal, otherwise)
        self.emit(op.If(test, target, 0, 0))

    def ret(self, result: int) -> None:
        self.emit(op.Ret(result))

    def kill(self, *registers: int) -> None:
        for register in registers:
            self.emit(op.KillRegister(register))

    def move(self, source: int, *, dst: int | None = None) -> int:
        return self._produce(op.Move, dst, source)

    def constant(self, value: object, *, device_index: int = 0, dst: int | None = None) -> int:
        index = self.builder.constant(value, device_index)
        return self._produce(op.LoadConst, dst, index, device_index)

    def integer(self, value: int, *, dst: int | None = None) -> int:
        """Emit a LoadConsti, which gives an int64 tensor of shape (1,)."""
        return self._produce(op.LoadConsti, dst, operator.index(value))

    def invoke(self, function: int | str, args: Sequence[int], *, dst: int | None = None) -> int:
        """Call a function of this executable by name, or any by its index in the table."""
        return self._produce(op.Invoke, dst, self.builder.resolve(function), tuple(args))

    def call(self, packed_name: str, args: Sequence[int], *, dst: int | None = None) -> int:
        """Call a packed function and take what it returns."""
        return self.invoke(self.builder.packed(packed_name), args, dst=dst)

    def fill(self, function: int | str, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Emit an InvokePacked, of a packed function by name or a kernel by index."""
        index = self.builder.packed(function) if isinstance(function, str) else function
        self.emit(op.InvokePacked(index, len(outputs), (*inputs, *outputs)))

    def closure(
        self, function: int | str, captured: Sequence[int] = (), *, dst: int | None = None
    ) -> int:
        return self._produce(op.AllocClosure, dst, self.builder.resolve(function), tuple(captured))

    def invoke_closure(self, closure: int, args: Sequence[int], *, dst: int | None = None) -> int:
        return self._produce(op.InvokeClosure, dst, closure, tuple(args))

    def adt(self, fields: Sequence[int], *, tag: int = 0, dst: int | None = None) -> int:
        return self._produce(op.AllocADT, dst, tag, tuple(fields))

    def field(self, adt: int, index: int, *, dst: int | None = None) -> int:
        return self._produce(op.GetField, dst, adt, index)

    def _produce(self, opcode: type[op.Instruction], dst: int | None, *operands: object) -> int:
        register = self.register() if dst is None else dst
        self.emit(opcode(*(*operands, register)))
        return register

    def finish(self) -> list[op.Instruction]:
        """The instructions, with labels turned into distances."""
        code = list(self._code)
        for position, labels in self._jumps.items():
            offsets = [self._distance(position, label) for label in labels]
            jump = code[position]
            if isinstance(jump, op.If):
                code[position] = op.If(jump.test, jump.target, *offsets)
            else:
                code[position] = op.Goto(*offsets)
        return code

    def _distance(self, position: int, label: Label | None) -> int:
        if label is None:
            return 1
        if label.owner is not self or label.position is None:
            raise InvalidArgument(
                f"instruction {position} jumps to a label that is not placed in its function"
            )
        return label.position - position


def _plain(operand: object) -> object:
    if isinstance(operand, tuple):
        return tuple(map(_plain, operand))
    return int(operand) if isinstance(operand, np.integer) else operand
