"""A function's basic blocks, and which registers are live or unbound in them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from farcall_vm.script.ir import Function, Label, Op

_ENDINGS = ("goto", "branch", "return", "stop")


@dataclass(eq=False)
class Block:
    ops: list[Op] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)
    predecessors: list["Block"] = field(default_factory=list)
    live_in: set[int] = field(default_factory=set)

    @property
    def live_out(self) -> set[int]:
        return set().union(*(successor.live_in for successor in self.successors))

    def backwards(self) -> Iterator[tuple[Op, set[int]]]:
        """Each operation, last first, with the registers that are live after it."""
        live = self.live_out
        for op in reversed(self.ops):
            yield op, live
            live.discard(op.dst)
            live.update(op.args)
        self.live_in = live


def find_blocks(function: Function) -> list[Block]:
    """The reachable blocks in order, with a check only where a variable may be unbound."""
    blocks = _reachable(_split(function.ops))
    find_liveness(blocks)
    _settle_checks(blocks, len(function.signature.inputs))
    find_liveness(blocks)
    return blocks


def _split(ops: list[Op]) -> list[Block]:
    blocks = [Block()]
    starts: dict[Label, Block] = {}
    for op in ops:
        if op.kind == "label" or (blocks[-1].ops and blocks[-1].ops[-1].kind in _ENDINGS):
            blocks.append(Block())
        if op.kind == "label":
            starts[op.detail] = blocks[-1]
        blocks[-1].ops.append(op)
    for position, block in enumerate(blocks):
        last = block.ops[-1] if block.ops else None
        if last is None or last.kind not in _ENDINGS:
            block.successors = [blocks[position + 1]]
        elif last.kind in ("goto", "branch"):
            block.successors = [starts[label] for label in last.detail]
    return blocks


def _reachable(blocks: list[Block]) -> list[Block]:
    seen, pending = {blocks[0]}, [blocks[0]]
    while pending:
        block = pending.pop()
        for successor in block.successors:
            successor.predecessors.append(block)
            if successor not in seen:
                seen.add(successor)
                pending.append(successor)
    return [block for block in blocks if block in seen]


def find_liveness(blocks: list[Block]) -> None:
    for block in blocks:
        block.live_in = set()
    pending = dict.fromkeys(blocks)
    while pending:
        block, _ = pending.popitem()
        before = block.live_in
        for _ in block.backwards():
            pass
        if block.live_in != before:
            pending.update(dict.fromkeys(block.predecessors))


def _settle_checks(blocks: list[Block], num_args: int) -> None:
    entry = blocks[0]
    source = next(op.source for block in blocks for op in block.ops)
    unset = sorted(register for register in entry.live_in if register >= num_args)
    entry.ops[:0] = [Op("unbind", register, (), None, source) for register in unset]

    needed: set[Op] = set()
    unbound_in: dict[Block, set[int]] = {block: set() for block in blocks}
    pending = dict.fromkeys(reversed(blocks))
    while pending:
        block, _ = pending.popitem()
        unbound = set(unbound_in[block])
        for op in block.ops:
            if op.kind == "check" and op.args[0] in unbound:
                needed.add(op)
                unbound.remove(op.args[0])
            elif op.dst is not None:
                (unbound.add if op.kind == "unbind" else unbound.discard)(op.dst)
        for successor in block.successors:
            if new := (unbound & successor.live_in) - unbound_in[successor]:
                unbound_in[successor] |= new
                pending[successor] = None
    for block in blocks:
        block.ops = [op for op in block.ops if op.kind != "check" or op in needed]
