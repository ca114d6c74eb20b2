"""The runs of instructions between `vm.try` and `vm.catch`, whose errors the second one gives."""

from collections.abc import Iterator

from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.control_flow import ControlFlow, Flaw
from farcall_vm.bytecode.executable import Executable, FuncKind

TRY, CATCH = "vm.try", "vm.catch"
MAX_RUN = 2000
# Storage is left out, since a skipped kernel would leave in it what it held before.
_COVERED = (op.Move, op.Invoke, op.InvokeClosure, op.AllocADT, op.AllocClosure, op.GetField)
_COVERED += (op.LoadConst, op.KillRegister)  # type: ignore[assignment]


def find_catches(exe: Executable, flow: ControlFlow) -> Iterator[tuple[int, int]]:
    """Each instruction from a `vm.try` to its `vm.catch`, both included, with that `vm.catch`."""
    indexes = ((exe.function_indexes.get(name), name) for name in (TRY, CATCH))
    marks = {
        index: name
        for index, name in indexes
        if index is not None and exe.functions[index].kind == FuncKind.PACKED_FUNC
    }
    for block in flow.blocks if marks else ():
        start = None
        for pc in range(block.start, block.end):
            instruction = exe.instructions[pc]
            mark = marks.get(instruction.func_index) if isinstance(instruction, op.Invoke) else None
            if mark and (instruction.reads() or (mark == TRY) != (start is None)):
                raise Flaw(pc, f"{TRY} and {CATCH} come in pairs, and take no arguments")
            if start is not None and (
                pc - start > MAX_RUN or not isinstance(instruction, _COVERED)
            ):
                raise Flaw(pc, f"only up to {MAX_RUN} calls and moves may follow {TRY}")
            if start is not None and mark:
                yield from ((covered, pc) for covered in range(start, pc + 1))
            if mark:
                start = pc if mark == TRY else None
        if start is not None:
            raise Flaw(start, f"{TRY} needs its {CATCH} in the same basic block")
