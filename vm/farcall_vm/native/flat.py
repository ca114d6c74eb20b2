"""A region of bytecode as the compiler takes it: one list of steps, with small callees inlined."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.verifier import VerifiedExecutable
from farcall_vm.kernels.declaring import LibraryKernel

MAX_STEPS = 6000
_MAX_DEPTH = 8
PLAIN_INSTRUCTIONS = (
    *(op.Move, op.Ret, op.Invoke, op.AllocADT, op.GetField),
    *(op.If, op.LoadConst, op.Goto, op.Fatal, op.KillRegister),
)


class Place(NamedTuple):
    function: int
    pc: int


@dataclass(slots=True)
class Step:
    """`leave` ends the region: its detail is where the function goes on, and it reads what for."""

    kind: Literal["constant", "move", "adt", "field", "call", "if", "jump", "fatal", "leave"]
    origin: tuple[Place, ...]  # the calls that led here, and then the instruction
    dst: int | None = None
    args: tuple[int, ...] = ()
    detail: Any = None  # the index of a constant, a field or a function, or a tag
    targets: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Host:
    """What a region needs to know of the machine that it is part of."""

    verified: VerifiedExecutable
    kernels: Mapping[int, LibraryKernel]  # the entries of the function table that are built in
    suspending: Set[int]
    constants: Any  # by index: the value, and whether each load needs its own copy of it

    def can_inline(self, index: int) -> bool:
        if index not in self.verified.flows or index in self.suspending:
            return False
        executable = self.verified.executable
        info = executable.functions[index]
        return info.end_instr - info.start_instr < MAX_STEPS and all(
            isinstance(instruction, PLAIN_INSTRUCTIONS)
            for instruction in executable.instructions[info.start_instr : info.end_instr]
        )


class Flat:
    """The function's own registers keep their numbers, and each inlined call gets new ones.

    `leaving` has the registers to hand back at each place where the function may go on.
    """

    def __init__(
        self, host: Host, function: int, pcs: Sequence[int], leaving: Mapping[int, tuple[int, ...]]
    ) -> None:
        self.host = host
        self.steps: list[Step] = []
        self._executable = host.verified.executable
        self._registers = self._executable.functions[function].register_file_size
        self._room = MAX_STEPS - len(pcs)
        positions, jumps = self._add(function, pcs, 0, (), None)
        # Loops' heads, at which the translation can take over.
        self.resumes = {positions[pc]: pc for pc in leaving if pc in positions}
        self._inputs: dict[int, list[int]] = {}
        last = (Place(function, pcs[-1]),)
        for pc in sorted(leaving.keys() - positions.keys()):
            positions[pc] = len(self.steps)
            self.steps.append(Step("leave", last, args=leaving[pc], detail=pc))
        for step in jumps:
            step.targets = [positions[pc] for pc in step.targets]

    def successors(self, position: int) -> Sequence[int]:
        step = self.steps[position]
        return step.targets if step.kind in ("if", "jump", "fatal", "leave") else [position + 1]

    @cached_property
    def loops(self) -> dict[int, int]:
        """By the head of each loop: its last step."""
        return {target: position for position, target in self._edges() if target <= position}

    @cached_property
    def joins(self) -> set[int]:
        seen, joins = {0}, set[int]()
        for _, target in self._edges():
            (joins if target in seen else seen).add(target)
        return joins | self.loops.keys()

    @cached_property
    def live(self) -> list[frozenset[int]]:
        """The registers that matter before each step."""
        live: list[frozenset[int]] = [frozenset()] * len(self.steps)
        pending = dict.fromkeys(range(len(self.steps)))
        predecessors: list[list[int]] = [[] for _ in self.steps]
        for position, target in self._edges():
            predecessors[target].append(position)
        while pending:
            position, _ = pending.popitem()
            step = self.steps[position]
            after = frozenset[int]().union(*(live[at] for at in self.successors(position)))
            before = after.difference([step.dst]).union(step.args)
            if before != live[position]:
                live[position] = before
                pending.update(dict.fromkeys(predecessors[position]))
        return live

    @cached_property
    def _texts(self) -> dict[int | None, str]:
        """The constant strings, by register."""
        loads = (step for step in self.steps if step.kind == "constant")
        values = ((step.dst, self.host.constants[step.detail][0]) for step in loads)
        return {register: value for register, value in values if type(value) is str}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Whatever may be a field's name or a dict's key."""
        loads = (self.host.constants[s.detail][0] for s in self.steps if s.kind == "constant")
        return tuple(dict.fromkeys(value for value in loads if type(value) is str))

    @cached_property
    def stored_names(self) -> set[str | None]:
        stores = ("op.set_attribute", "op.setitem")
        steps = (s for s in self.steps if s.args[1:] and (k := self.kernel(s)) and k.name in stores)
        return {self._texts.get(step.args[1]) for step in steps}

    def catch_of(self, position: int) -> int | None:
        """The step that catches an error of this one, in its function or in an inlined caller."""
        origin, catches = self.steps[position].origin, self.host.verified.catches
        for depth, (function, pc) in reversed(list(enumerate(origin))):
            if pc in catches:
                wanted = (*origin[:depth], Place(function, catches[pc]))
                later = range(position, len(self.steps))
                return next((at for at in later if self.steps[at].origin == wanted), None)
        return None

    def inputs(self, position: int) -> list[int]:
        if position not in self._inputs:
            self._inputs[position] = sorted(self.live[position])
        return self._inputs[position]

    def kernel(self, step: Step) -> LibraryKernel | None:
        return self.host.kernels.get(step.detail) if step.kind == "call" else None

    def advances(self, step: Step) -> bool:
        """Whether the step moves on the iterator that is its first argument."""
        return bool(step.args and (kernel := self.kernel(step)) and kernel.name == "op.next")

    def written(self, start: int, end: int) -> set[int]:
        steps = self.steps[start : end + 1]
        advanced = {step.args[0] for step in steps if self.advances(step)}
        return {step.dst for step in steps if step.dst is not None} | advanced

    def _edges(self) -> Iterator[tuple[int, int]]:
        for position in range(len(self.steps)):
            yield from ((position, target) for target in self.successors(position))

    def _add(
        self,
        function: int,
        pcs: Sequence[int],
        base: int,
        calls: tuple[Place, ...],
        dst: int | None,
    ) -> tuple[dict[int, int], list[Step]]:
        """Gives the position of each instruction, and the steps whose targets are still pcs."""
        positions, jumps = {}, []
        for pc, following in zip(pcs, [*pcs[1:], None], strict=True):
            instruction = self._executable.instructions[pc]
            positions[pc], origin = len(self.steps), (*calls, Place(function, pc))
            args = tuple([base + register for register in instruction.reads()])
            written = instruction.writes()
            step = Step("move", origin, None if written is None else base + written, args)
            match instruction:
                case op.Invoke(func_index=callee):
                    step.kind, step.detail = "call", callee
                case op.LoadConst(const_index=index):
                    step.kind, step.detail = "constant", index
                case op.AllocADT(constructor_tag=tag):
                    step.kind, step.detail = "adt", tag
                case op.GetField(field_index=index):
                    step.kind, step.detail = "field", index
                case op.Fatal():
                    step.kind = "fatal"
                case op.If() | op.Goto():
                    step.kind = "if" if args else "jump"
                    step.targets = [pc + offset for offset in instruction.jumps()]
                    jumps.append(step)
                case op.Ret():
                    self.steps.append(Step("move", origin, dst, args))
                    jumps.append(step := Step("jump", origin, targets=[-1]))
            inlined = step.kind == "call" and self._inline(step.detail, step)
            if not (inlined or isinstance(instruction, op.KillRegister)):
                self.steps.append(step)
            if instruction.falls_through and following != pc + 1:
                jumps.append(step := Step("jump", origin, targets=[pc + 1]))
                self.steps.append(step)
        return positions, jumps

    def _inline(self, callee: int, call: Step) -> bool:
        info = self._executable.functions[callee]
        size = info.end_instr - info.start_instr + info.num_args
        if size > self._room or len(call.origin) > _MAX_DEPTH or not self.host.can_inline(callee):
            return False
        base = self._registers
        self._registers += info.register_file_size
        self._room -= size
        self.steps += [Step("move", call.origin, base + n, (a,)) for n, a in enumerate(call.args)]
        if not call.args:  # A loop at the callee's start must not share its head with the caller's.
            self.steps.append(Step("jump", call.origin, targets=[len(self.steps) + 1]))
        blocks = self.host.verified.flows[callee].blocks
        pcs = [pc for block in blocks for pc in range(block.start, block.end)]
        positions, jumps = self._add(callee, pcs, base, call.origin, call.dst)
        positions[-1] = len(self.steps)
        for step in jumps:
            step.targets = [positions[pc] for pc in step.targets]
        return True
