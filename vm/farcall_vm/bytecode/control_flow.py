"""A function's reachable basic blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.context import checkpoint


class Flaw(Exception):
    """What is wrong with the instruction at `position` in the executable."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


class BasicBlock(NamedTuple):
    start: int  # in the executable's instructions
    end: int  # exclusive
    successors: tuple[int, ...]  # in `ControlFlow.blocks`; for an If, true and then false


class ControlFlow(NamedTuple):
    """The blocks that can be reached, in the order of the code. The first is the entry."""

    blocks: tuple[BasicBlock, ...]

    def predecessors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.blocks]
        for index, block in enumerate(self.blocks):
            for successor in block.successors:
                found[successor].append(index)
        return found

    def postorder(self) -> list[int]:
        """The blocks, each after its successors except where an edge closes a loop."""
        order: list[int] = []
        seen = {0}
        stack = [(0, iter(self.blocks[0].successors))]
        while stack:
            for successor in stack[-1][1]:
                if successor not in seen:
                    seen.add(successor)
                    stack.append((successor, iter(self.blocks[successor].successors)))
                    break
            else:
                order.append(stack.pop()[0])
        return order


def find_control_flow(code: Sequence[Instruction], start: int, end: int) -> ControlFlow:
    """The flow of the function at `start` to `end`, whose jumps are known to stay inside it."""
    leaders = {start}
    pending = [start]
    visited = bytearray(end - start)
    while pending:
        checkpoint()
        position = pending.pop()
        while not visited[position - start]:
            visited[position - start] = True
            if not code[position].falls_through:
                targets = [position + offset for offset in code[position].jumps()]
                leaders.update(targets)
                pending += targets
            elif position + 1 == end:
                raise Flaw(position, "runs past the function's end, where Ret or a jump is needed")
            else:
                position += 1

    indexes = {leader: index for index, leader in enumerate(sorted(leaders))}
    blocks = []
    for leader in indexes:
        checkpoint()
        last = leader
        while code[last].falls_through and last + 1 not in indexes:
            last += 1
        offsets = (1,) if code[last].falls_through else code[last].jumps()
        blocks.append(BasicBlock(leader, last + 1, tuple(indexes[last + o] for o in offsets)))
    return ControlFlow(tuple(blocks))
