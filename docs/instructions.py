"""Writes instructions.md from the opcode declarations: `python docs/instructions.py`."""

import inspect
from pathlib import Path

from farcall_vm.bytecode.instructions import OPCODES, Instruction
from farcall_vm.bytecode.operands import LIST_ROLES, Role

PAGE = Path(__file__).with_suffix(".md")

INTRODUCTION = """\
# Instructions

<!-- Generated from the opcode declarations by `python docs/instructions.py`. -->

The instruction set is that of TVM's Relay VM, with its opcode numbers and field names. Each call
has its own registers, with the arguments in `r0`, `r1` and so on. A register holds a reference to
any value: a tensor, a storage, an ADT, a closure, a number or a string. Only `DeviceCopy` copies
data.

Each entry gives the instruction's [text form](executables.md#the-text-form) and its constructor,
which `farcall.Builder` takes through `emit`. Where an instruction reads a size, an offset or a test
from a register, it takes a tensor's first element, or a Python number.
"""


def describe(opcode: type[Instruction]) -> str:
    name = opcode.__name__
    text, separator, rows = name, " ", ""
    for operand in opcode.operands:
        text += " -> " if operand.role is Role.WRITE else separator
        text += f"[{operand.name}...]" if operand.role in LIST_ROLES else operand.name
        separator = ", "
        rows += f"| `{operand.name}` | {operand.role}{'; or none' if operand.optional else ''} |\n"
    parameters = ", ".join(inspect.signature(getattr(Instruction, name)).parameters)
    return (
        f"## {name}\n\nOpcode {opcode.op}. {inspect.getdoc(opcode)}\n\n"
        f"```\n{text}\nInstruction.{name}({parameters})\n```\n"
    ) + (f"\n| Field | Kind |\n|---|---|\n{rows}" if rows else "")


def render() -> str:
    index = " · ".join(f"[{op.__name__}](#{op.__name__.lower()})" for op in OPCODES.values())
    return "\n".join([INTRODUCTION, f"{index}\n", *map(describe, OPCODES.values())])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
