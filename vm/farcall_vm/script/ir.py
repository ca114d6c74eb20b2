"""The operations between the syntax tree and bytecode. Registers are plain integers."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from farcall_vm.bytecode.executable import SourceLine
from farcall_vm.bytecode.signature import Signature


@dataclass(frozen=True, eq=False)
class Known:
    """A value that is known while compiling: a literal, or something captured under `name`."""

    value: Any
    name: str = ""


Operand: TypeAlias = int | Known


class Label:
    """A place to jump to."""


Kind: TypeAlias = Literal[
    "constant",  # detail: its index in the pool
    "move",
    "tuple",
    "field",  # detail: the position
    "kernel",  # detail: a packed function's name
    "call",  # detail: a Function
    "linked",  # detail: the index of another executable's entry
    "closure",  # detail: a Function, or a packed function's name
    "apply",  # calls the closure in the first argument; detail: its Function, where known
    "label",  # detail: the Label
    "goto",  # detail: one Label in a tuple
    "branch",  # tests a Python bool; detail: the Labels for true and for false
    "return",
    "stop",  # follows a kernel that always raises
    # The rest are settled by later passes.
    "check",  # the variable named by detail must have a value
    "unbind",
    "own",  # the register's value came from outside; detail: whether to copy it, and its members
    "captured",  # the register holds the Known in detail, which must not be changed
]


@dataclass(eq=False, slots=True)
class Op:
    kind: Kind
    dst: int | None
    args: tuple[int, ...]
    detail: Any
    source: SourceLine
    # For `writes`: the Variable of a cell, or the sort of an index or a constant.
    about: Any = None


@dataclass(eq=False)
class Function:
    name: str
    index: int  # in the function table
    parameters: inspect.Signature  # a default is the operand that a caller passes
    is_generator: bool = False
    is_link: bool = False  # whether it only calls another executable
    # A nested function's cells and defaults, which come before its parameters.
    leading: int = 0
    signature: Signature = field(default_factory=Signature)
    ops: list[Op] = field(default_factory=list)
    register_count: int = 0


@dataclass(eq=False)
class Variable:
    name: str
    is_cell: bool  # whether nested functions share it
    # What it always stands for, if it is bound just once: a module, say, or a nested function.
    alias: Known | None = None
    function: Function | None = None
