"""Lays out a function's blocks as Python control flow.

A block with one way in is nested inside the block before it. Any other is a label: `if pc == N:`
inside one `while True:`. A forward jump sets `pc` and falls to its label, and a backward jump
starts the loop again. Labels sit in a binary tree of tests, so a jump costs their logarithm.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import VMFuncInfo
from farcall_vm.context import checkpoint
from farcall_vm.machine import operations
from farcall_vm.machine.translation.dataflow import Block
from farcall_vm.machine.translation.hooks import Hook
from farcall_vm.machine.translation.planning import Plan
from farcall_vm.machine.translation.scope import Scope
from farcall_vm.machine.translation.statements import POLL, Statements

RETURNED = -1  # what a piece gives in place of a label; the result is then last in `R`
_MAX_NESTING = 24  # Python allows 100 levels of indentation


class Line(NamedTuple):
    depth: int
    text: str
    pc: int


class Piece(NamedTuple):
    """The source of one Python function, and the labels at which it can be entered."""

    name: str
    lines: list[Line]
    labels: list[int]


class FunctionWriter:
    def __init__(self, scope: Scope, index: int, blocks: list[Block]) -> None:
        self._scope = scope
        self._code = scope.executable.instructions
        self._index = index
        self._info: VMFuncInfo = scope.executable.functions[index]
        self._suspends = index in scope.suspending
        self._blocks = {block.start: block for block in blocks}
        self.in_pieces = blocks[-1].piece > 0
        num_args = self._info.num_args
        plan = Plan(scope.executable, scope.kernels, scope.layout, blocks, num_args)
        self._statements = Statements(scope, plan, num_args, self.in_pieces)
        self.frame_size = len(self._statements.slots)

        ways_in = Counter([self._info.start_instr] * 2)
        for block in blocks:
            for target in self._successors(block):
                ways_in[target] += 1 if self._blocks[target].piece == block.piece else 2
        self._labels = {start for start, count in ways_in.items() if count > 1}
        regions = scope.regions.of(index, blocks) if scope.regions else []
        hooks = [
            Hook(scope, self._statements, region, number)
            for number, region in enumerate(regions)
            if scope.timed or not region.extent.obstacle
        ]
        self._runs = {hook.extent.pcs[0]: hook for hook in hooks if not hook.extent.is_loop}
        self._loops = {hook.extent.pcs[0]: hook for hook in hooks if hook.extent.is_loop}
        self._labels.update(*(hook.extent.leaving for hook in self._loops.values()))
        self._loops_to_entry = ways_in[self._info.start_instr] > 2
        self._pending: list[int] = []
        self._visited: list[Hook] = []  # in the present piece

    def pieces(self) -> Iterator[Piece]:
        for number, blocks in groupby(self._blocks.values(), lambda block: block.piece):
            self._pending = [block.start for block in blocks if block.start in self._labels]
            bodies: dict[int, list[Line]] = {}
            for label in self._pending:  # grows where nesting gets too deep
                bodies[label] = []
                if hook := self._loops.get(label):
                    self._visited.append(hook)
                    texts = [hook.visit()] + ([] if hook.extent.obstacle else [hook.taking()])
                    bodies[label] += [Line(0, text, label) for text in texts]
                self._write(self._blocks[label], label, 0, bodies[label])
            yield self._assemble(number, bodies)

    def _successors(self, block: Block) -> list[int]:
        last = self._code[block.end - 1]
        jumps = [block.end - 1 + offset for offset in last.jumps()]
        return [block.end] if last.falls_through else jumps

    def _assemble(self, number: int, bodies: dict[int, list[Line]]) -> Piece:
        start, labels = self._info.start_instr, sorted(bodies)
        name = f"f{self._index}_{number}"
        parameters = ["x", "b"] if self._suspends else ["x"]
        if self.in_pieces:
            parameters += ["R", "pc"]
        else:
            parameters += map(self._statements.register, range(self._info.num_args))
        lines = [Line(0, f"def {name}({', '.join(parameters)}):", start)]
        if self._suspends:
            lines.append(Line(1, "if False: yield", start))  # a generator, even if it never calls
        lines += [Line(1, f"{hook.variable} = False", start) for hook in self._visited]
        self._visited = []
        if self.in_pieces:
            lines.append(Line(1, POLL, labels[0]))
        elif labels == [start] and not self._loops_to_entry:
            return Piece(name, lines + _indented(bodies[start], 1), labels)
        else:
            lines.append(Line(1, f"pc = {start:d}", start))
        lines.append(Line(1, "while True:", start))
        _dispatch(labels, bodies, 2, lines)
        return Piece(name, lines, labels)

    def _write(self, first: Block, label: int, depth: int, lines: list[Line]) -> None:
        """Write a block and those nested in it. `label` is the one that they all sit under."""
        block: Block | None = first
        while block is not None:
            checkpoint()
            pc = block.end - 1
            last = self._code[pc]
            self._write_straight(block.start, block.end if last.falls_through else pc, depth, lines)
            lines += [Line(depth, text, pc) for text in self._statements.end_run()]
            match last:
                case op.Ret():
                    lines.append(Line(depth, self._return(pc, last.result), pc))
                    return
                case op.Fatal():
                    lines.append(Line(depth, f"{self._scope.name(operations.fatal)}()", pc))
                    return
                case op.If():
                    headers = f"if {self._statements.condition(pc, last)}:", "else:"
                    for header, target in zip(headers, self._successors(block), strict=True):
                        lines.append(Line(depth, header, pc))
                        if arm := self._jump(block, target, label, depth + 1, lines):
                            self._write(arm, label, depth + 1, lines)
                    return
            block = self._jump(block, self._successors(block)[0], label, depth, lines)

    def _write_straight(self, pc: int, end: int, depth: int, lines: list[Line]) -> None:
        while pc < end:
            if (catch := self._scope.catches.get(pc, end)) != end:
                before, after = self._statements.catching(pc, catch)
                lines += [Line(depth, text, pc) for text in before]
                self._write_straight(pc + 1, catch, depth + 1, lines)
                lines += [Line(depth, text, catch) for text in after]
                pc = catch + 1
                continue
            hook = self._runs.get(pc)
            if hook:
                self._visited.append(hook)
                lines += [Line(depth, text, pc) for text in (hook.visit(), hook.taking(), "else:")]
            for at in hook.extent.pcs if hook else [pc]:
                texts = self._statements.translate(at)
                lines += [Line(depth + bool(hook), text, at) for text in texts]
            if hook:
                lines.append(Line(depth + 1, hook.lap(), at))
            pc = at + 1

    def _jump(
        self, origin: Block, target: int, label: int, depth: int, lines: list[Line]
    ) -> Block | None:
        """Write a jump to a label, or give the block that is to be written here instead."""
        pc = origin.end - 1
        if target <= pc:
            lines.append(Line(depth, POLL, pc))
            if target in self._loops:
                lines.append(Line(depth, self._loops[target].lap(), pc))
        if target not in self._labels:
            if depth <= _MAX_NESTING:
                return self._blocks[target]
            self._labels.add(target)
            self._pending.append(target)
        if self._blocks[target].piece != origin.piece:
            text = f"return {target:d}"
        elif target == label:
            text = "continue"
        else:
            text = f"pc = {target:d}" if target > label else f"pc = {target:d}; continue"
        lines.append(Line(depth, text, pc))
        return None

    def _return(self, pc: int, register: int) -> str:
        value = self._statements.read(pc, register)
        if self.in_pieces:
            return f"R.append({value}); return {RETURNED}"
        return f"b.append({value}); return" if self._suspends else f"return {value}"


def _indented(lines: list[Line], by: int) -> list[Line]:
    return [Line(depth + by, text, pc) for depth, text, pc in lines]


def _dispatch(
    labels: Sequence[int], bodies: dict[int, list[Line]], depth: int, lines: list[Line]
) -> None:
    if len(labels) > 3:
        middle = len(labels) // 2
        lines.append(Line(depth, f"if pc < {labels[middle]:d}:", labels[0]))
        _dispatch(labels[:middle], bodies, depth + 1, lines)
        _dispatch(labels[middle:], bodies, depth, lines)
        return
    for label in labels:
        lines.append(Line(depth, f"if pc == {label:d}:", label))
        lines += _indented(bodies[label], depth + 1)
