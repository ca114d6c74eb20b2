"""The state of one function while its operations are emitted."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from farcall_vm.errors import InvalidExecutable
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.script import captures
from farcall_vm.script.ir import Function, Kind, Known, Label, Op, Operand, Variable
from farcall_vm.script.scopes import Definition, free_names, own_nodes
from farcall_vm.script.source import NotDefinedYet, Source, refusal

if TYPE_CHECKING:
    from farcall_vm.script.program import Program


class Slot(NamedTuple):
    """A variable, and the register that holds it, or its cell, in this function."""

    variable: Variable
    register: int


class Loop(NamedTuple):
    again: Label
    out: Label


class Body:
    def __init__(
        self, program: Program, function: Function, source: Source, statements: Sequence[ast.stmt]
    ) -> None:
        self.program = program
        self.function = function
        self.source = source
        self.line = source.definition.lineno
        self.slots: ChainMap[str, Slot] = ChainMap()
        self.loops: list[Loop] = []
        # Captured containers are built once, ahead of `function.ops`.
        self.prologue: list[Op] = []
        self.hoisted: dict[int, tuple[Known, int]] = {}
        # The statements that run exactly once, and bind a name that nothing else binds.
        self.sole_bindings: set[ast.stmt] = set()
        nodes = list(own_nodes(statements))
        self._shared = {name for n in nodes if isinstance(n, Definition) for name in free_names(n)}
        self._volatile = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(self.source.line(self.line), reason)

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        outer, self.line = self.line, node.lineno
        yield
        self.line = outer

    def register(self) -> int:
        self.function.register_count += 1
        return self.function.register_count - 1

    def emit(
        self,
        kind: Kind,
        operands: Iterable[Operand] = (),
        detail: Any = None,
        *,
        dst: int | None = None,
        about: Any = None,
    ) -> None:
        args = tuple([self.held(operand) for operand in operands])
        self.function.ops.append(Op(kind, dst, args, detail, self.source.line(self.line), about))

    def produce(
        self, kind: Kind, operands: Iterable[Operand] = (), detail: Any = None, about: Any = None
    ) -> int:
        self.emit(kind, operands, detail, dst=(dst := self.register()), about=about)
        return dst

    def kernel(self, name: str, *operands: Operand, about: Any = None) -> int:
        return self.produce("kernel", operands, name, about)

    def held(self, operand: Operand) -> int:
        """A register that holds the operand."""
        return captures.load(self, operand) if isinstance(operand, Known) else operand

    def move(self, operand: Operand, dst: int) -> None:
        self.emit("move", [operand], dst=dst)

    def settled(self, operand: Operand) -> Operand:
        """The operand's present value, whatever is assigned to variables from now on."""
        return operand if isinstance(operand, Known) else self.produce("move", [operand])

    def place(self, label: Label) -> None:
        self.emit("label", detail=label)

    def goto(self, label: Label) -> None:
        self.emit("goto", detail=(label,))

    def leave_if(self, test: int, label: Label, *, equals: bool = True) -> None:
        """Jump to `label` if the Python bool in `test` has that value."""
        onward = Label()
        self.emit("branch", [test], (label, onward) if equals else (onward, label))
        self.place(onward)

    def fail(self, kind: str, message: Operand) -> None:
        self.kernel("op.raise", Known(kind), message)
        self.emit("stop")

    def declare(self, name: str, value: int | None = None) -> None:
        """Start a variable in the innermost scope, in the register of its first value if any."""
        variable = Variable(name, name in self._shared)
        if variable.is_cell:
            value = self.kernel(
                "op.cell", Known(ABSENT) if value is None else value, about=variable
            )
        self.slots[name] = Slot(variable, self.register() if value is None else value)

    def peek(self, name: str) -> Known | None:
        """What a name stands for, unless that depends on the run."""
        if name in self.slots:
            return self.slots[name].variable.alias
        if (own := self.program.own_name(self.source, name)) is not None:
            return Known(own, name)
        try:
            return Known(self.source.captured(name), name)
        except KeyError:
            kind = NotDefinedYet if self.source.binds_later(name) else InvalidExecutable
            where = self.source.line(self.line)
            raise refusal(where, f"the name {name!r} is not defined", kind) from None

    def read(self, name: str, *, calling: bool = False) -> Operand:
        if known := self.peek(name):
            return known
        variable, register = self.slots[name]
        if variable.function and variable.function.is_generator and not calling:
            self.refuse(f"{name} is a generator, which a script can only call with `yield from`")
        if variable.is_cell:
            return self.kernel("op.cell_get", register, Known(name), about=variable)
        self.emit("check", [register], name)
        return self.settled(register) if name in self._volatile else register

    def write(self, name: str, value: Operand) -> None:
        if name not in self.slots:
            self.refuse(f"{name!r} lives outside the script, so it is a constant and cannot be set")
        variable, register = self.slots[name]
        if variable.is_cell:
            self.kernel("op.cell_set", register, value, about=variable)
        elif isinstance(value, Known) and value.value is ABSENT:
            self.emit("unbind", dst=register)
        else:
            self.move(value, register)
