"""The state of one function while its operations are emitted."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.script.ir import Function, Handler, Kind, Known, Label, Op, Operand, Site, Variable
from farcall_vm.script.scopes import Definition, as_function, free_names, own_nodes
from farcall_vm.script.source import NotDefinedYet, Refusal, Source

if TYPE_CHECKING:
    from farcall_vm.script.program import Program


class Slot(NamedTuple):
    """A variable, and the register that holds it, or its cell, in this function."""

    variable: Variable
    register: int


class Loop(NamedTuple):
    again: Label
    out: Label


@dataclass
class Cleanup:
    """A `finally`, and the ways to go on after it. `reason` holds the number of the one to take."""

    label: Label
    reason: int
    loops: int  # how many are around it
    has_effects: bool  # whether it matters to a generator that is dropped before it
    exits: list[Callable[[], None]] = field(default_factory=list)

    def enter(self, body: Body, go_on: Callable[[], None]) -> None:
        body.move(Known(len(self.exits)), self.reason)
        body.goto(self.label)
        self.exits.append(go_on)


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
        self.cleanups: list[Cleanup] = []
        self.handler: Handler | None = None
        self.handling: list[int] = []  # the errors of the `except` clauses that are open
        self.needs = function.needs  # gets the functions that the present code calls
        self._depth = 0  # of arms
        # Captured containers are built once, ahead of `function.ops`.
        self.prologue: list[Op] = []
        self.hoisted: dict[int, tuple[Known, int]] = {}
        # The statements that run exactly once, and bind a name that nothing else binds.
        self.sole_bindings: set[ast.stmt] = set()
        nodes = list(own_nodes(statements))
        nested = [node for node in nodes if isinstance(node, Definition)]
        lazy = [node for node in nodes if isinstance(node, ast.GeneratorExp)]
        nested += [as_function(node) for node in lazy if source.place_of(node) in program.learnt]
        self._shared = {name for node in nested for name in free_names(node)}
        self._volatile = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}

    def refuse(self, reason: str, *, for_now: bool = False) -> NoReturn:
        refusal = Refusal(self.source.line(self.line), reason)
        raise NotDefinedYet(str(refusal)) if for_now else refusal

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """A refusal in the block is noted, its code is dropped, and compiling goes on."""
        ops, count, slots, line = self.function.ops, len(self.function.ops), self.slots, self.line
        try:
            yield
        except Refusal as refusal:
            self.function.refusals.append(refusal)
            self.function.ops, self.slots, self.line = ops, slots, line
            del ops[count:]

    @contextmanager
    def aside(
        self, ops: list[Op], at: Op | None, needs: set[Function], depth: int
    ) -> Iterator[None]:
        """Emit into `ops`, as if at that operation, or ahead of all of them."""
        outer = self.function.ops, self.line, self.handler, self.needs, self._depth
        self.function.ops, self.needs, self._depth = ops, needs, depth
        self.line, self.handler = (at.source.line, at.handler) if at else (self.line, None)
        try:
            yield
        finally:
            self.function.ops, self.line, self.handler, self.needs, self._depth = outer

    def open_site(self, value: int, expand: Callable[[Any], None]) -> Site:
        """What is emitted until `close_site` is for the values that no arm takes."""
        self.emit("site", [value])
        site = self.function.ops[-1].site = Site(Label(), self.function.register_count, expand)
        return site

    def close_site(self, site: Site, result: Operand) -> int:
        is_new = isinstance(result, int) and site.result <= result == self.function.ops[-1].dst
        site.result = self.held(result) if is_new else self.produce("move", [result])
        self.place(site.end)
        return site.result

    @contextmanager
    def at(self, node: ast.expr | ast.stmt | ast.ExceptHandler) -> Iterator[None]:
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
        op = Op(kind, dst, args, detail, self.source.line(self.line), about, self.handler)
        self.function.ops.append(op)
        self.program.dispatcher.fresh.append((self, op, self._depth))
        if isinstance(detail, Function):
            self.needs.add(detail)

    def produce(
        self, kind: Kind, operands: Iterable[Operand] = (), detail: Any = None, about: Any = None
    ) -> int:
        self.emit(kind, operands, detail, dst=(dst := self.register()), about=about)
        return dst

    def kernel(self, name: str, *operands: Operand, about: Any = None) -> int:
        return self.produce("kernel", operands, name, about)

    def held(self, operand: Operand) -> int:
        """A register that holds the operand."""
        return self.program.load(self, operand) if isinstance(operand, Known) else operand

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

    def fail(self, kind: str, *message: Operand) -> None:
        self.program.may_stop |= kind == "StopIteration"
        self.kernel("op.raise", Known(kind), *message)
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
            is_later = self.source.binds_later(name)
        self.refuse(f"the name {name!r} is not defined", for_now=is_later)

    def read(self, name: str) -> Operand:
        if known := self.peek(name):
            return known
        variable, register = self.slots[name]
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
