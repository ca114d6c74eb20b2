"""A function's loops and straight runs of arithmetic, and the registers that cross their edges."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.catching import CATCH, TRY
from farcall_vm.bytecode.control_flow import ControlFlow
from farcall_vm.context import checkpoint
from farcall_vm.machine.translation.dataflow import Block
from farcall_vm.native.flat import MAX_STEPS, PLAIN_INSTRUCTIONS, Host
from farcall_vm.native.rules import PASSES, RULES

# These keep the search's time in proportion to the function's length.
_MAX_INSTRUCTIONS, _MAX_SWEEPS, _MAX_OVERLAP = 50_000, 20, 10
_MAX_CALL_DEPTH, _MAX_VARIABLES = 4, 512
_END_A_RUN = ("op.next", "op.iter", TRY, CATCH)


class Extent(NamedTuple):
    """Where a region is. It is entered only at the first of its `pcs`."""

    function: int
    pcs: Sequence[int]
    is_loop: bool
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    # For each place at which the function may go on: the outputs that are live there.
    leaving: Mapping[int, tuple[int, ...]] = {}
    obstacle: tuple[int, str] | None = None  # an instruction that rules it out, and why


class Finder:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._executable = host.verified.executable
        self._code = self._executable.instructions
        self._passes: dict[int, int | None] = {}

    def find(self, function: int, blocks: Sequence[Block]) -> list[Extent]:
        info, flow = self._executable.functions[function], self._host.verified.flows[function]
        if info.end_instr - info.start_instr > _MAX_INSTRUCTIONS:
            return []
        in_pieces = blocks[-1].piece > 0
        found = list(self._loops(function, flow, in_pieces))
        if all(isinstance(self._code[pc], PLAIN_INSTRUCTIONS) for pc in _pcs(blocks)):
            found += [run for block in blocks for run in self._runs(function, block)]
            live = _live_registers(self._code, blocks) if found else None
            if live is not None:
                heads = {
                    extent.pcs[0] for extent in found if extent.is_loop and not extent.obstacle
                }
                edges = _Edges(self._code, blocks, live, heads)
                found = [extent if extent.obstacle else edges.complete(extent) for extent in found]
                return [extent for extent in found if extent.is_loop or not extent.obstacle]
        why = "its function uses instructions that are not compiled"
        return [e._replace(obstacle=e.obstacle or (e.pcs[0], why)) for e in found if e.is_loop]

    def _loops(self, function: int, flow: ControlFlow, in_pieces: bool) -> Iterator[Extent]:
        blocks, sources = flow.blocks, flow.predecessors()
        room = _MAX_OVERLAP * (blocks[-1].end - blocks[0].start)
        for head, last in enumerate(max(each, default=-1) for each in sources):
            checkpoint()
            if last < head or (room := room - (blocks[last].end - blocks[head].start)) < 0:
                continue
            if all(head <= s <= last for each in sources[head + 1 : last + 1] for s in each):
                body = [blocks[at] for at in self._without_detours(flow, sources, head, last)]
                pcs = list(_pcs([b for b in body if not isinstance(self._code[b.end - 1], op.Ret)]))
                obstacle = next(filter(None, map(self._obstacle, pcs)), None)
                if in_pieces or len(pcs) > MAX_STEPS:
                    obstacle = pcs[0], "its function is too long"
                yield Extent(function, pcs, True, obstacle=obstacle)

    def _without_detours(
        self, flow: ControlFlow, sources: Sequence[Sequence[int]], head: int, last: int
    ) -> Sequence[int]:
        """A loop's blocks, less the calls that may recurse, if it can get round without them.

        One may be the method of a class that never arrives. The translation takes over there.
        """
        whole, kept = range(head, last + 1), dict[int, None]()
        for at in whole:
            steps = (self._code[pc] for pc in _pcs([flow.blocks[at]]))
            calls = (step.func_index for step in steps if isinstance(step, op.Invoke))
            is_reached = at == head or any(source in kept for source in sources[at])
            if is_reached and self._host.suspending.isdisjoint(calls):
                kept[at] = None
        returns = ([source for source in sources[at] if source >= at] for at in kept)
        gets_round = all(any(source in kept for source in each) for each in returns if each)
        return list(kept) if kept and gets_round else whole

    def _obstacle(self, pc: int) -> tuple[int, str] | None:
        """For an instruction that may suspend its function, which only the translation can do."""
        match self._code[pc]:
            case op.InvokeClosure():
                return pc, "calls of nested functions and of function values are not compiled"
            case op.Invoke(func_index=index) if index in self._host.suspending:
                return pc, "calls that may recurse or yield are not compiled"
            case op.Invoke(func_index=index) if (
                self._executable.functions[index].name == "vm.yield"
            ):
                return pc, "yield is not compiled"
        return None

    def _runs(self, function: int, block: Block) -> Iterator[Extent]:
        passes = [(pc, self._count_passes(pc, 0)) for pc in range(block.start, block.end)]
        for is_native, group in groupby(passes, lambda pair: pair[1] is not None):
            run = list(group)
            if is_native and sum(count or 0 for _, count in run) >= 2:
                yield Extent(function, range(run[0][0], run[-1][0] + 1), False)

    def _count_passes(self, pc: int, depth: int) -> int | None:
        """The passes over tensors that the instruction may make, or None if it ends a run."""
        instruction = self._code[pc]
        if not isinstance(instruction, op.Invoke):
            return 0 if instruction.falls_through else None
        index = instruction.func_index
        if kernel := self._host.kernels.get(index):
            is_native = kernel.name in RULES and kernel.name not in _END_A_RUN
            return int(kernel.name in PASSES) if is_native else None
        if index not in self._passes:
            self._passes[index] = None
            if depth < _MAX_CALL_DEPTH and self._host.can_inline(index):
                block, *others = self._host.verified.flows[index].blocks
                if not others and isinstance(self._code[block.end - 1], op.Ret):
                    pcs = range(block.start, block.end - 1)
                    counts = [self._count_passes(pc, depth + 1) for pc in pcs]
                    self._passes[index] = None if None in counts else sum(filter(None, counts))
        return self._passes[index]


def _pcs(blocks: Sequence[tuple[int, int, object]]) -> Iterator[int]:
    return (pc for start, end, _ in blocks for pc in range(start, end))


def _successors(code: Sequence[op.Instruction], pc: int) -> list[int]:
    return [pc + 1] if code[pc].falls_through else [pc + offset for offset in code[pc].jumps()]


def _live_before(instruction: op.Instruction, live: int) -> int:
    if (dst := getattr(instruction, "dst", None)) is not None and live >> dst & 1:
        live ^= 1 << dst
    for register in instruction.reads():
        live |= 1 << register
    return live


def _live_registers(
    code: Sequence[op.Instruction], blocks: Sequence[Block]
) -> dict[int, int] | None:
    """By the start of each block, with one bit for each register."""
    if any(r > _MAX_INSTRUCTIONS for pc in _pcs(blocks) for r in code[pc].reads()):
        return None
    live = {block.start: 0 for block in blocks}
    for _ in range(_MAX_SWEEPS):
        before = dict(live)
        for block in reversed(blocks):
            checkpoint()
            live[block.start] = _live_at(code, live, block, block.start)
        if live == before:
            return live
    return None


def _live_at(code: Sequence[op.Instruction], live: Mapping[int, int], block: Block, pc: int) -> int:
    bits = 0
    for target in _successors(code, block.end - 1):
        bits |= live[target]
    for at in reversed(range(pc, block.end)):
        bits = _live_before(code[at], bits)
    return bits


class _Edges:
    def __init__(
        self,
        code: Sequence[op.Instruction],
        blocks: Sequence[Block],
        live: dict[int, int],
        heads: set[int],
    ) -> None:
        self._code, self._blocks, self._heads = code, blocks, heads
        self._live = live
        self._within: dict[int, int] = {}  # for each instruction of one block

    def _at(self, pc: int) -> int:
        if pc in self._live:
            return self._live[pc]
        if pc not in self._within:
            block = self._blocks[bisect_left(self._blocks, pc, key=lambda b: b.start) - 1]
            self._within = {}
            bits = _live_at(self._code, self._live, block, block.end)
            for at in reversed(range(block.start, block.end)):
                bits = self._within[at] = _live_before(self._code[at], bits)
        return self._within[pc]

    def complete(self, extent: Extent) -> Extent:
        code, pcs = self._code, extent.pcs
        inside = set(pcs)
        changed = {dst for pc in pcs if (dst := getattr(code[pc], "dst", None)) is not None}
        used = changed.union(*(code[pc].reads() for pc in pcs))
        at_entry = self._at(pcs[0])
        inputs = tuple(sorted(register for register in used if at_entry >> register & 1))
        places = {target for pc in pcs for target in _successors(code, pc)} - inside
        if extent.is_loop:
            places |= self._heads & inside
        leaving = {}
        for pc in sorted(places):
            bits = self._at(pc)
            leaving[pc] = tuple(sorted(register for register in changed if bits >> register & 1))
        outputs = changed.intersection(inputs).union(*leaving.values())
        if len(outputs.union(inputs)) > _MAX_VARIABLES:
            return extent._replace(obstacle=(pcs[0], "it has too many variables"))
        return extent._replace(inputs=inputs, outputs=tuple(sorted(outputs)), leaving=leaving)
