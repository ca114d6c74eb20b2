"""Which write each read sees, as far as one pass over a function can tell."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farcall_vm.bytecode.instructions import Instruction, KillRegister, Ret
from farcall_vm.context import checkpoint

# CPython's compiler needs time and memory out of proportion on huge functions, so a longer one is
# translated in pieces of about this many operands.
PIECE_SIZE = 8000


class Block(NamedTuple):
    start: int
    end: int
    piece: int


def split_blocks(
    code: Sequence[Instruction], spans: Sequence[tuple[int, int]], catches: Mapping[int, int]
) -> list[Block]:
    """Basic blocks, cut where a piece is full, but not between a `vm.try` and its `vm.catch`."""
    blocks = []
    piece = size = 0
    for start, end in spans:
        for pc in range(start, end):
            checkpoint()
            if size >= PIECE_SIZE and catches.get(pc - 1, 0) < pc:
                if pc > start:
                    blocks.append(Block(start, pc, piece))
                start, piece, size = pc, piece + 1, 0
            size += 1 + len(code[pc].reads())
        blocks.append(Block(start, end, piece))
    return blocks


class Dataflow:
    """Writes are named by their instruction's index.

    A read's source is known when it is in the same block, or is the register's only write: the
    verifier has shown that every read follows a write. A write is `open` when reads with no known
    source may see it.
    """

    def __init__(self, code: Sequence[Instruction], blocks: list[Block], num_args: int) -> None:
        self.sources: dict[tuple[int, int], int] = {}  # by instruction and register
        self.uses: defaultdict[int, list[int]] = defaultdict(list)
        self.writes: dict[int, int] = {}  # the register of each write
        distant_reads: list[tuple[int, int]] = []
        outlasting: list[int] = []
        for block in blocks:
            latest: dict[int, int] = {}
            for pc in range(block.start, block.end):
                checkpoint()
                instruction = code[pc]
                for register in instruction.reads():
                    if register in latest:
                        self._link(pc, register, latest[register])
                    else:
                        distant_reads.append((pc, register))
                if isinstance(instruction, KillRegister):
                    latest.pop(instruction.dst, None)
                elif (written := instruction.writes()) is not None:
                    latest[written], self.writes[pc] = pc, written
            if not isinstance(code[block.end - 1], Ret):
                outlasting += latest.values()

        counts = Counter(self.writes.values())
        only = {r: pc for pc, r in self.writes.items() if counts[r] == 1 and r >= num_args}
        unresolved = set()
        for pc, register in distant_reads:
            if register in only:
                self._link(pc, register, only[register])
            else:
                unresolved.add(register)
        self.open = {pc for pc in outlasting if self.writes[pc] in unresolved}

    def _link(self, pc: int, register: int, source: int) -> None:
        if (pc, register) not in self.sources:
            self.sources[pc, register] = source
            self.uses[source].append(pc)
