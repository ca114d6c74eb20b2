"""The operations between the syntax tree and bytecode. Registers are plain integers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from farcall_vm.bytecode.executable import SourceLine
from farcall_vm.bytecode.signature import Signature

if TYPE_CHECKING:
    from farcall_vm.script.source import Refusal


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
    "site",  # where the arms of its Site go
    "yield",  # in a generator that the script loops over
    "resume",  # gives a generator's next item; detail: its Function
    "check",  # the variable named by detail must have a value
    "unbind",
    "own",  # the register's value came from outside; detail: whether to copy it, and its members
    "captured",  # the register holds the Known in detail, which must not be changed
]


class Handler(NamedTuple):
    """Where to go on when an operation raises, and the register that then holds the error."""

    label: Label
    error: int


@dataclass(eq=False)
class Site:
    """A place whose code depends on the class of a value. Its arms set `result` and go to `end`."""

    end: Label
    result: int = 0
    expand: Callable[[Any], None] | None = None  # emits a token's arm; operators need none
    judge: Callable[[set[Any]], None] | None = None  # may refuse it, if it gets no arm
    is_required: bool = False  # whether it can only fail without an arm
    is_replaced: bool = False  # whether one arm stands for all classes
    fallback: "Op | None" = None  # its call of a closure
    arms: "list[Op]" = field(default_factory=list)
    # For each arm: the functions that it calls, and whether its class is only a guess.
    needs: "list[tuple[set[Function], bool]]" = field(default_factory=list)
    problems: "list[Refusal]" = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Op:
    kind: Kind
    dst: int | None
    args: tuple[int, ...]
    detail: Any
    source: SourceLine
    # For the analyses: the Variable of a cell, a field's name, the sort of an index, and the like.
    about: Any = None
    handler: Handler | None = None
    site: Site | None = None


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
    # For a generator that the script loops over: what advances it, and its records' key.
    resumer: "Function | None" = None
    key: str = ""
    needs: "set[Function]" = field(default_factory=set)
    refusals: "list[Refusal]" = field(default_factory=list)
    # In a library: where the user's code called into it, and what it called.
    entered: tuple[SourceLine, str] | None = None


@dataclass(eq=False)
class Variable:
    name: str
    is_cell: bool  # whether nested functions share it
    # What it always stands for, if it is bound just once: a module, say, or a nested function.
    alias: Known | None = None
    function: Function | None = None
