"""Whether a function streams, judged from its code."""

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.instructions import AllocClosure, Invoke


def entry_yields(executable: Executable) -> bool:
    """Whether `vm.yield` is among the functions that the default entry can come to call."""
    indexes = executable.function_indexes
    if "vm.yield" not in indexes:
        return False
    pending = [indexes[executable.entry]]
    reached = set(pending)
    while pending:
        info = executable.functions[pending.pop()]
        for instruction in executable.instructions[info.start_instr : info.end_instr]:
            match instruction:
                case Invoke(callee) | AllocClosure(callee) if callee not in reached:
                    reached.add(callee)
                    pending.append(callee)
    return indexes["vm.yield"] in reached
