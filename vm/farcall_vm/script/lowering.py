"""Emits a function's instructions, and frees each value as soon as it is dead."""

from collections import defaultdict
from dataclasses import replace

from farcall_vm.building.builder import Builder, FunctionBuilder
from farcall_vm.building.builder import Label as Target
from farcall_vm.bytecode import instructions
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.script.flow import Block, find_liveness
from farcall_vm.script.ir import Function, Label, Op

# Kernels whose results are too small to be worth an instruction that frees them.
_SMALL_RESULTS = {
    *(f"op.{name}" for name in ("append", "bool", "cell_set", "contains", "float", "is", "len")),
    *(f"op.{name}" for name in ("is_absent", "not", "raise", "range", "setitem", "slice")),
    *("dtype", "dtype_of", "ndim", "shape", "size", "vm.yield", "vm.try", "vm.print"),
    *(
        f"op.{name}"
        for name in ("check_free", "check_has", "is_a", "isinstance", "set_add", "set_attribute")
    ),
}
# Kernels that give an array in new memory, and keep no reference to an array that they read.
_ARITHMETIC = {f"op.{name}" for name in ("add", "sub", "mul", "truediv", "pow", "matmul", "neg")}


def lower(builder: Builder, function: Function, blocks: list[Block]) -> None:
    names = [spec.name for spec in function.signature.inputs]
    code = builder.function(function.index, names, function.signature)
    if not blocks:  # It is defined in an arm that is never compiled.
        code.emit(instructions.Fatal())
        return
    for block in blocks:
        block.ops = [op for op in block.ops if not _is_idle(op)]
    find_liveness(blocks)
    for block in blocks:
        _merge_moves(block)
    large = set(code.params) | {
        op.dst for block in blocks for op in block.ops if op.dst is not None and _is_large(op)
    }

    code.register_count = function.register_count
    emitter = _Emitter(code, with_lines=not function.is_link)
    for block in blocks:
        arriving = [other.live_out for other in block.predecessors] or [set(code.params)]
        stale = (set().union(*arriving) - block.live_in) & large
        dying = {op: {*op.args, op.dst} - live for op, live in block.backwards()}
        _reuse_storage(block, dying)
        ops = block.ops
        if ops and ops[0].kind == "label":
            emitter.emit(ops.pop(0))
        code.kill(*sorted(stale))
        for op in ops:
            emitter.emit(op)
            if op.kind not in ("return", "branch"):
                code.kill(*sorted(large & dying[op]))


def _is_idle(op: Op) -> bool:
    return op.kind == "captured" or (op.kind == "own" and not any(op.detail))


def _is_large(op: Op) -> bool:
    return op.kind not in ("constant", "unbind") and not (
        op.kind == "kernel" and op.detail in _SMALL_RESULTS
    )


def _merge_moves(block: Block) -> None:
    """Write a result straight to the register that it would be moved to."""
    kept: list[Op] = []
    mergeable = False
    for op, live in block.backwards():
        if mergeable and kept[-1].args == (op.dst,):
            kept[-1], mergeable = replace(op, dst=kept[-1].dst), False
        else:
            kept.append(op)
            mergeable = op.kind == "move" and op.args[0] not in live
    block.ops = kept[::-1]


def _reuse_storage(block: Block, dying: dict[Op, set[int | None]]) -> None:
    """Let arithmetic overwrite an intermediate result that nothing else refers to."""
    unshared: set[int | None] = set()
    for op in block.ops:
        name = op.detail if op.kind == "kernel" else None
        if name not in _ARITHMETIC:
            unshared -= {*op.args, op.dst}
            kernel = LIBRARY.get(name or "")
            is_fresh = kernel and kernel.shares == "new" and kernel.writes == len(op.args)
            if not (kernel and is_fresh and not kernel.is_operator):
                continue  # It is not a kernel whose output was left out.
        elif op.args[0] in unshared and op.args[0] in dying[op] | {op.dst}:
            op.detail = f"{name}_over" if f"{name}_over" in LIBRARY else name
        unshared.add(op.dst)


class _Emitter:
    def __init__(self, code: FunctionBuilder, *, with_lines: bool) -> None:
        self._code = code
        self._with_lines = with_lines
        self._targets: defaultdict[Label, Target] = defaultdict(code.label)

    def emit(self, op: Op) -> None:
        code, dst, args, detail = self._code, op.dst, op.args, op.detail
        code.source = op.source if self._with_lines else None
        match op.kind:
            case "constant":
                assert dst is not None
                code.emit(instructions.LoadConst(detail, 0, dst))
            case "unbind":
                code.constant(ABSENT, dst=dst)
            case "move":
                code.move(args[0], dst=dst)
            case "tuple":
                code.adt(args, dst=dst)
            case "field":
                code.field(args[0], detail, dst=dst)
            case "kernel":
                code.call(detail, args, dst=dst)
            case "call":
                code.invoke(detail.index, args, dst=dst)
            case "resume":
                code.invoke(detail.resumer.index, args, dst=dst)
            case "linked":
                code.invoke(detail, args, dst=dst)
            case "closure":
                index = code.builder.packed(detail) if isinstance(detail, str) else detail.index
                code.closure(index, args, dst=dst)
            case "apply":
                code.invoke_closure(args[0], args[1:], dst=dst)
            case "check":
                code.call("op.check_bound", [args[0], code.constant(detail)])
            case "own":
                code.call("op.own", [args[0], *map(code.constant, detail)], dst=dst)
            case "label":
                code.place(self._targets[detail])
            case "goto":
                code.goto(self._targets[detail[0]])
            case "branch":
                code.branch(args[0], code.constant(True), *(self._targets[to] for to in detail))
            case "return":
                code.ret(args[0])
            case "stop":
                code.emit(instructions.Fatal())
