"""Adds the checks and copies that `writes` finds a need for."""

from collections.abc import Mapping

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.script.body import Body
from farcall_vm.script.flow import Block, find_liveness
from farcall_vm.script.ir import Function, Known, Op
from farcall_vm.script.writes import plan_copies


def insert(
    entry: Function, bodies: Mapping[Function, Body], blocks: Mapping[Function, list[Block]]
) -> None:
    checked, keys = plan_copies(blocks), dict[int, int]()
    for function, body in bodies.items():
        for block in blocks[function]:
            ops, block.ops = block.ops, []
            for op in ops:
                if op in checked:
                    with body.aside(block.ops, op, set(), 0):
                        _check(entry, body, op, keys)
                block.ops.append(op)
        _copy_together(body, blocks[function])
        find_liveness(blocks[function])


def _check(entry: Function, body: Body, op: Op, keys: dict[int, int]) -> None:
    """`keys` numbers the captured values by id. The entry tells them from a linked script's."""
    if op.kind == "captured":
        key, script = (
            keys.setdefault(id(op.detail.value), len(keys)),
            body.produce("closure", detail=entry),
        )
        operands = op.args[0], script, Known(key), Known(op.detail.name)
        body.emit("kernel", operands, "op.capture", dst=op.dst)
    elif (position := LIBRARY[op.detail].writes) is not None:
        body.kernel("op.check_free", op.args[position])


def _copy_together(body: Body, blocks: list[Block]) -> None:
    """A script's arguments may share an object, which their copies must then do too."""
    owned = [op for block in blocks for op in block.ops if (op.kind, op.about) == ("own", "all")]
    if len(owned) < 2 or not any(any(op.detail) for op in owned):
        return
    ops: list[Op] = []
    with body.aside(ops, owned[0], set(), 0):
        arguments = body.produce("tuple", [op.args[0] for op in owned])
        copies = body.kernel("op.own_all", arguments, Known(tuple(op.detail for op in owned)))
        for position, op in enumerate(owned):
            body.emit("field", [copies], position, dst=op.dst)
            op.detail = False, False
    first = next(block for block in blocks if owned[0] in block.ops)
    at = first.ops.index(owned[0])
    first.ops[at:at] = ops
