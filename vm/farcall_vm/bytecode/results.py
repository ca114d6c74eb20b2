"""What the default entry returns or yields, judged from its code where nothing is declared."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from farcall_vm.bytecode.executable import Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.instructions import AllocADT, Invoke, Move, Ret
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.bytecode.streaming import entry_yields

Outputs: TypeAlias = tuple[ValueSpec, ...]
_Read: TypeAlias = tuple[int, int]  # an instruction's index, and a register as it is before it

# These give their first argument, or a copy of it.
_PASS_ON = ("op.own", "op.detach")
_MOST_STEPS = 100_000


def entry_outputs(executable: Executable) -> Outputs:
    """The declared outputs, or else unnamed ones: as many as the longest form shows."""
    signature = executable.signatures.get(executable.entry)
    if signature is not None and signature.outputs:
        return signature.outputs
    forms = result_forms(executable)
    if len(set(forms)) == 1 and forms[0]:
        return forms[0]
    return (ValueSpec(""),) * max((len(form or "?") for form in forms), default=1)


def result_forms(executable: Executable) -> list[Outputs | None]:
    """One for each place that makes a result: a tuple or a model's outputs, or else None."""
    entry = executable.functions[executable.function_indexes[executable.entry]]
    flow = _Flow(executable)
    pending = flow.yielded(entry) if entry_yields(executable) else flow.returned(entry)
    seen, forms = set(pending), list[Outputs | None]()
    while pending and len(seen) < _MOST_STEPS:
        for found in flow.origins(*pending.pop()):
            if not isinstance(found, list):
                forms.append(found)
            else:
                pending += set(found) - seen
                seen.update(found)
    return [*forms, None] if pending else forms


class _Flow:
    """Follows values backwards through an executable's functions."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._before: defaultdict[int, list[int]] = defaultdict(list)
        self._returns: dict[str, list[_Read]] = {}

    def returned(self, function: VMFuncInfo) -> list[_Read]:
        if function.name not in self._returns:
            returns = self._returns[function.name] = []
            for pc in range(function.start_instr, function.end_instr):
                instruction = self._executable.instructions[pc]
                for distance in instruction.jumps() or (1,) * instruction.falls_through:
                    self._before[pc + distance].append(pc)
                if isinstance(instruction, Ret):
                    returns.append((pc, instruction.result))
        return list(self._returns[function.name])

    def yielded(self, function: VMFuncInfo) -> list[_Read]:
        self.returned(function)
        functions, reads = self._executable.functions, []
        for pc in range(function.start_instr, function.end_instr):
            match self._executable.instructions[pc]:
                case Invoke(callee, [register]) if functions[callee].name == "vm.yield":
                    reads.append((pc, register))
        return reads

    def origins(self, pc: int, register: int) -> Iterator[list[_Read] | Outputs | None]:
        """For each way into an instruction: where to look next, or the value's form."""
        if not self._before[pc]:  # It is a parameter.
            yield None
        for previous in self._before[pc]:
            match self._executable.instructions[previous]:
                case other if other.writes() != register:
                    yield [(previous, register)]
                case Move(source):
                    yield [(previous, source)]
                case AllocADT(0, fields):
                    yield (ValueSpec(""),) * len(fields)
                case Invoke(callee, args):
                    yield self._result_of(self._executable.functions[callee], previous, args)
                case _:
                    yield None

    def _result_of(
        self, callee: VMFuncInfo, pc: int, args: tuple[int, ...]
    ) -> list[_Read] | Outputs | None:
        signature = self._executable.signatures.get(callee.name)
        if signature is not None and signature.outputs:
            return tuple(replace(spec, name="") for spec in signature.outputs)
        if callee.kind is FuncKind.VM_FUNC:
            return self.returned(callee)
        return [(pc, args[0])] if args and callee.name in _PASS_ON else None
