"""Proves that no reachable instruction reads an empty register.

Most registers are settled by the shape of the code alone: one write comes before every read, and
no path leads from a kill to a read except through that write. The rest need liveness.

A register is live where some path goes on to read it before writing it. So a read can find a
register empty exactly when it is live just after a KillRegister, or on entry though no argument.
Liveness spreads backward as bit masks, for one group of registers at a time and only through
blocks where one of them is live. That keeps memory linear, and time too for ordinary code. No
linear method is known for every program, so the work is counted and has a linear limit.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from farcall_vm.bytecode.control_flow import BasicBlock, ControlFlow, Flaw
from farcall_vm.bytecode.dominators import Dominators
from farcall_vm.bytecode.instructions import Instruction, KillRegister
from farcall_vm.context import checkpoint
from farcall_vm.errors import ResourceExhausted

GROUP_SIZE = 2048
STEPS_PER_INSTRUCTION = 16
SPARE_STEPS = 200_000


class WorkLimit:
    """The steps left for one executable. A step carries one group's mask along one edge."""

    def __init__(self, instruction_count: int) -> None:
        self.limit = self._left = SPARE_STEPS + STEPS_PER_INSTRUCTION * instruction_count

    def spend(self, steps: int) -> None:
        checkpoint()
        self._left -= steps
        if self._left < 0:
            raise ResourceExhausted(
                f"too many registers stay in use across too many jumps to verify in {self.limit} "
                f"steps ({STEPS_PER_INSTRUCTION} per instruction); split the function"
            )


@dataclass(slots=True)
class _Uses:
    """The blocks that touch one register."""

    needing: list[int] = field(default_factory=list)  # read it before changing it
    filling: list[int] = field(default_factory=list)  # leave a new value in it
    killing: list[int] = field(default_factory=list)  # leave it empty


class _Shape:
    """Ranks are in postorder, so they fall along every edge except one that closes a loop."""

    def __init__(
        self,
        flow: ControlFlow,
        order: Sequence[int],
        ranks: dict[int, int],
        predecessors: Sequence[Sequence[int]],
    ) -> None:
        self._ranks = ranks
        self._dominators = Dominators(flow, predecessors)
        # By rank: the nearest rank at or above it that an edge from at or below it leads to.
        self._loop_heads = [len(order)] * len(order)
        loops: list[tuple[int, int]] = []
        for rank in reversed(range(len(order))):
            foot = min((ranks[block] for block in predecessors[order[rank]]), default=len(order))
            loops.append((rank, foot))
            while loops and loops[-1][1] > rank:
                loops.pop()
            if loops:
                self._loop_heads[rank] = loops[-1][0]

    def is_safe(self, use: _Uses, is_argument: bool) -> bool:
        """True proves that every read finds a value. False proves nothing."""
        checkpoint()
        ranks = self._ranks
        written = len(ranks)
        if not is_argument:
            writer = max(use.filling, key=ranks.__getitem__, default=None)
            if writer is None or not all(self._dominators.precedes(writer, b) for b in use.needing):
                return False
            written = ranks[writer]
        if not use.killing:
            return True
        # To get from a kill back up to a read, a path must enter a loop's head. If that is not
        # below the writer, the path passes the writer too.
        killed = max(ranks[block] for block in use.killing)
        return self._loop_heads[killed] >= written and all(ranks[b] >= killed for b in use.needing)


def check_register_use(
    code: Sequence[Instruction], flow: ControlFlow, num_args: int, work: WorkLimit
) -> None:
    uses = _collect_uses(code, flow)
    if all(register < num_args and not use.killing for register, use in uses.items()):
        return
    order = flow.postorder()
    ranks = {block: rank for rank, block in enumerate(order)}
    predecessors = flow.predecessors()
    shape = _Shape(flow, order, ranks, predecessors)
    # Registers come in the order of their first need, so that a group is live in few blocks.
    registers = [r for r, use in uses.items() if not shape.is_safe(use, r < num_args)]
    for first in range(0, len(registers), GROUP_SIZE):
        group = registers[first : first + GROUP_SIZE]
        live = _find_live([uses[r] for r in group], order, ranks, predecessors, work)
        for bit, register in enumerate(group):
            if register >= num_args and live.get(0, 0) >> bit & 1:
                position = _find_read(code, flow, 0, register)
                raise Flaw(position, f"reads r{register}, which is unwritten on some path")
            for block in uses[register].killing:
                for successor in flow.blocks[block].successors:
                    if live.get(successor, 0) >> bit & 1:
                        position = _find_read(code, flow, successor, register)
                        raise Flaw(position, f"reads r{register}, which is killed on some path")


def _collect_uses(code: Sequence[Instruction], flow: ControlFlow) -> dict[int, _Uses]:
    """The uses of each register that some block needs from another, or from the caller."""
    uses: defaultdict[int, _Uses] = defaultdict(_Uses)
    changes = []
    for index, block in enumerate(flow.blocks):
        filled: dict[int, bool] = {}
        for position in range(block.start, block.end):
            checkpoint()
            instruction = code[position]
            for register in instruction.reads():
                if register not in filled:
                    uses[register].needing.append(index)
                elif not filled[register]:
                    raise Flaw(position, f"reads r{register}, which is killed before it")
            if (changed := getattr(instruction, "dst", None)) is not None:
                filled[changed] = not isinstance(instruction, KillRegister)
        changes.append(filled)
    for index, filled in enumerate(changes):
        for register in filled.keys() & uses.keys():
            use = uses[register]
            (use.filling if filled[register] else use.killing).append(index)
    return uses


def _find_live(
    group: Sequence[_Uses],
    order: Sequence[int],
    ranks: dict[int, int],
    predecessors: Sequence[Sequence[int]],
    work: WorkLimit,
) -> dict[int, int]:
    """By block, a mask of the group's registers that are live where it starts."""
    live: defaultdict[int, int] = defaultdict(int)
    changed: defaultdict[int, int] = defaultdict(int)
    for bit, use in enumerate(group):
        for masks, blocks in ((live, use.needing), (changed, use.filling + use.killing)):
            for block in blocks:
                masks[block] |= 1 << bit

    # Sweeps in postorder. What flows around a loop waits for the next sweep, to be carried once.
    queued = set(live)
    queue = sorted((0, ranks[block]) for block in queued)
    while queue:
        sweep, rank = heapq.heappop(queue)
        block = order[rank]
        queued.remove(block)
        work.spend(len(predecessors[block]))
        for earlier in predecessors[block]:
            grown = live[earlier] | (live[block] & ~changed.get(earlier, 0))
            if grown != live[earlier]:
                live[earlier] = grown
                if earlier not in queued:
                    queued.add(earlier)
                    heapq.heappush(queue, (sweep + (ranks[earlier] <= rank), ranks[earlier]))
    return live


def _find_read(code: Sequence[Instruction], flow: ControlFlow, start: int, register: int) -> int:
    """The read that makes `register` live at the start of a block."""
    seen, pending = {start}, [start]
    while True:
        block = flow.blocks[pending.pop()]
        position = next(_touches(code, block, register), None)
        if position is None:
            pending += (successor for successor in block.successors if successor not in seen)
            seen.update(block.successors)
        elif register in code[position].reads():
            return position


def _touches(code: Sequence[Instruction], block: BasicBlock, register: int) -> Iterator[int]:
    for position in range(block.start, block.end):
        if register in code[position].reads() or register == getattr(code[position], "dst", None):
            yield position
