"""Python statements for the instructions that do not jump.

In them `x` is the call's context, `b` the list that carries a suspending function's result, `v`
the scratch views, `wN` an engine's form of a tensor, `fN` function N and `gN` a value from
`Scope.name`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from farcall_vm.bytecode import instructions as op
from farcall_vm.devices.access import frozen
from farcall_vm.kernels.library.exceptions import caught
from farcall_vm.machine import operations
from farcall_vm.machine.callees import share_input, share_output
from farcall_vm.machine.frames import guarded
from farcall_vm.machine.translation.planning import Plan
from farcall_vm.machine.translation.scope import Scope
from farcall_vm.machine.translation.sharing import SharedTensors
from farcall_vm.objects import ADT, Closure, Storage
from farcall_vm.objects.nested import rebuild

POLL = "if x.stopped is not None: raise x.stopped"


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _call(function: str, *args: str) -> str:
    return f"{function}({', '.join(args)})"


class Statements:
    """Registers are local variables, or items of the list `R` in a function with several pieces."""

    def __init__(self, scope: Scope, plan: Plan, num_args: int, in_pieces: bool) -> None:
        self._scope = scope
        self._code = scope.executable.instructions
        self._plan = plan
        self._in_pieces = in_pieces
        self._has_views = False  # whether `v` is this thread's scratch at the present instruction
        self._shared = SharedTensors()
        # For the writes that need no statement, what their readers say instead.
        self._aliases = {pc: alias for pc in plan.flow.writes if (alias := self._alias(pc))}
        stored = [register for pc, register in plan.flow.writes.items() if pc not in self._aliases]
        self.slots = {r: slot for slot, r in enumerate(dict.fromkeys([*range(num_args), *stored]))}

    def register(self, register: int) -> str:
        slot = self.slots[register]
        return f"R[{slot}]" if self._in_pieces else f"r{slot}"

    def read(self, pc: int, register: int) -> str:
        source = self._plan.flow.sources.get((pc, register), -1)
        return self._aliases.get(source) or self.register(register)

    def entering(self, pcs: Sequence[int], registers: Sequence[int]) -> list[str]:
        """The registers' values just before the first of these instructions."""
        names = {r: self.register(r) if r in self.slots else "None" for r in registers}
        sources, inside = self._plan.flow.sources, set(pcs)
        for pc in pcs:
            for register in names.keys() & self._code[pc].reads():
                source = sources.get((pc, register), -1)
                if source in self._aliases and source not in inside:
                    names[register] = self._aliases[source]
        return list(names.values())

    def condition(self, pc: int, branch: op.If) -> str:
        test, target = branch.test, branch.target
        if self._plan.number(pc, test) is not None:
            test, target = target, test
        wanted = self._plan.number(pc, target)
        equal = f"{self._scalar(pc, test)} == {self._scalar(pc, target)}"
        if wanted not in (0, 1):
            return equal
        value = self.read(pc, test)
        return f"{value} is {wanted == 1} or {value} is not {wanted != 1} and {equal}"

    def translate(self, pc: int) -> list[str]:
        instruction = self._code[pc]
        if self._plan.runs_other_code(instruction):
            return self.end_run() + self._statements(pc, instruction)
        dst = getattr(instruction, "dst", None)
        stale = self._shared.forget(self.register(dst)) if dst in self.slots else []
        return stale + self._statements(pc, instruction)

    def end_run(self) -> list[str]:
        """Before a jump or a call, after which another thread may be the one that goes on."""
        self._has_views = False
        return self._shared.forget_all()

    def catching(self, start: int, catch: int) -> tuple[list[str], list[str]]:
        """What stands for a `vm.try`, and for its `vm.catch`."""
        opened, error = (self.register(self._plan.flow.writes[pc]) for pc in (start, catch))
        return [*self.end_run(), "try:", f" {opened} = None"], [
            f" {error} = None",
            f"except {self._scope.name(Exception)} as E:",
            f" {error} = {self._apply(caught, 'E')}",
            f" if {error} is None: raise",
        ]

    def _descend(self, pc: int, frame: str) -> str:
        return f"yield {self._apply(guarded, frame) if pc in self._scope.catches else frame}"

    def _statements(self, pc: int, instruction: op.Instruction) -> list[str]:
        match instruction:
            case op.KillRegister():
                return self._clear(instruction.dst)
            case op.InvokePacked():
                lines = self._invoke_packed(pc, instruction)
                return lines if self._plan.is_brief(pc, instruction) else [POLL, *lines]
            case op.Invoke():
                return self._inline(pc, instruction) or [POLL, *self._invoke(pc, instruction)]
            case op.InvokeClosure():
                return [POLL, *self._invoke_closure(pc, instruction)]
        dst = self._plan.flow.writes[pc]
        if pc in self._aliases:
            return self._clear(dst) + self._enter_scratch(pc)
        assignment = f"{self.register(dst)} = {self._value(pc, instruction)}"
        may_be_slow = isinstance(instruction, op.AllocStorage | op.DeviceCopy | op.ReshapeTensor)
        return [POLL, assignment] if may_be_slow else [assignment]

    def _alias(self, pc: int) -> str | None:
        plan, instruction = self._plan, self._code[pc]
        if pc in plan.scratch:
            return f"v[{plan.scratch[pc]}]"
        if pc in plan.flow.open:
            return None
        if isinstance(instruction, op.LoadConsti) and pc in plan.numbers:
            return self._scope.name(instruction.val)
        if isinstance(instruction, op.LoadConst):
            value, needs_copy = self._scope.constants[instruction.const_index]
            return None if needs_copy else self._scope.name(value)
        return None

    def _clear(self, register: int) -> list[str]:
        return [f"{self.register(register)} = None"] if register in self.slots else []

    def _enter_scratch(self, pc: int) -> list[str]:
        if not isinstance(self._code[pc], op.AllocStorage):
            return []
        lines = [] if self._has_views else ["v = scratch.views"]
        self._has_views = True
        return lines if pc in self._plan.overwritten else [*lines, f"{self._aliases[pc]}.fill(0)"]

    def _reads(self, pc: int, registers: Sequence[int]) -> list[str]:
        return [self.read(pc, register) for register in registers]

    def _scalar(self, pc: int, register: int) -> str:
        if (number := self._plan.number(pc, register)) is not None:
            return self._scope.name(number)
        if self._holds_bare_tag(self._plan.flow.sources.get((pc, register), -1)):
            return self.read(pc, register)
        return self._apply(operations.scalar, self.read(pc, register))

    def _holds_bare_tag(self, pc: int) -> bool:
        return pc in self._plan.numbers and pc not in self._plan.flow.open

    def _apply(self, function: object, *args: str) -> str:
        return _call(self._scope.name(function), *args)

    def _value(self, pc: int, instruction: op.Instruction) -> str:
        name, apply, devices = self._scope.name, self._apply, self._scope.devices
        reads = self._reads(pc, instruction.reads())
        match instruction:
            case op.Move():
                return reads[0]
            case op.LoadConst(const_index=index):
                value, needs_copy = self._scope.constants[index]
                return apply(rebuild, name(value), name(frozen)) if needs_copy else name(value)
            case op.LoadConsti(val=value):
                return f"{name(np.array([value], np.int64))}.copy()"
            case op.AllocADT(constructor_tag=0):
                return _tuple(reads)
            case op.AllocADT(constructor_tag=tag):
                return apply(ADT, f"{tag:d}", _tuple(reads))
            case op.AllocClosure(clo_index=index):
                return apply(Closure, "machine()", f"{index:d}", _tuple(reads))
            case op.GetField(field_index=index):
                (adt,), at = reads, f"{index:d}"
                checked = apply(operations.field, adt, at)
                return f"{adt}[{at}] if type({adt}) is tuple and len({adt}) > {at} else {checked}"
            case op.GetTag():
                bare = self._holds_bare_tag(pc)
                return apply(operations.tag_of if bare else operations.tag_tensor, *reads)
            case op.AllocStorage():
                return self._alloc_storage(pc, instruction, reads)
            case op.AllocTensor(shape=shape, dtype=dtype) if pc in self._plan.offsets:
                view, offset = f"{reads[0]}.device.view", str(self._plan.offsets[pc])
                return _call(view, f"{reads[0]}.data", offset, name(shape), name(dtype))
            case op.AllocTensor(shape=shape, dtype=dtype):
                return apply(operations.tensor_view, *reads, name(shape), name(dtype))
            case op.AllocTensorReg(dtype=dtype):
                dimensions = apply(operations.read_shape, reads[2])
                return apply(operations.tensor_view, *reads[:2], dimensions, name(dtype))
            case op.ShapeOf():
                return apply(operations.shape_of, *reads)
            case op.ReshapeTensor():
                return apply(operations.reshape, *reads)
            case op.DeviceCopy(src_device_index=src, dst_device_index=dst):
                return apply(operations.device_copy, *reads, name(devices[src]), name(devices[dst]))
        raise AssertionError(f"{instruction} gives no value")

    def _alloc_storage(self, pc: int, storage: op.AllocStorage, reads: list[str]) -> str:
        name = self._scope.name
        device = name(self._scope.devices[storage.device_index])
        alignment = "1" if storage.shape else f"{storage.alignment:d}"
        if pc in self._plan.sizes:
            size, zeroed = str(self._plan.sizes[pc]), str(pc not in self._plan.overwritten)
            return self._apply(
                Storage, device, _call(f"{device}.allocate", size, alignment, zeroed)
            )
        if reads:
            return self._apply(operations.storage_of_size, device, *reads, alignment)
        shape, dtype = name(storage.shape), name(storage.dtype_hint)
        return self._apply(operations.storage_of_shape, device, shape, dtype)

    def _invoke(self, pc: int, call: op.Invoke) -> list[str]:
        index, dst = call.func_index, self.register(call.dst)
        args = self._reads(pc, call.invoke_args_registers)
        if index == self._scope.yield_index:
            return [f"yield {_tuple(args)}", f"{dst} = None"]
        if index in self._scope.suspending:
            return [self._descend(pc, _call(f"f{index:d}", "x", "b", *args)), f"{dst} = b.pop()"]
        kernel = self._scope.kernels.get(index)
        if kernel is None:
            return [f"{dst} = {_call(f'f{index:d}', 'x', *args)}"]
        if kernel.bare_call is None:
            return [f"{dst} = {self._apply(kernel.call, 'x', *args)}"]
        return [f"{dst} = {self._apply(kernel.bare_call, *args)}"]

    def _inline(self, pc: int, call: op.Invoke) -> list[str] | None:
        kernel = self._scope.kernels.get(call.func_index)
        syntax = kernel and kernel.bare_call and kernel.declared and kernel.declared.syntax
        if syntax and syntax.arity < call.num_args:
            syntax = syntax.longer
        if not (kernel and syntax) or syntax.arity != call.num_args:
            return None
        dst, args = self.register(call.dst), self._reads(pc, call.invoke_args_registers)
        if dst in args[1:] and "{dst} = {0}\n" in syntax.text:
            return None
        names = {name: self._scope.name(value) for name, value in syntax.names.items()}
        text = syntax.text.format(
            *args, dst=dst, call=self._apply(kernel.bare_call, *args), **names
        )
        lines = [line for line in text.split("\n") if line.strip() != f"{dst} = {dst}"]
        return lines if syntax.is_instant else [POLL, *lines]

    def _invoke_closure(self, pc: int, call: op.InvokeClosure) -> list[str]:
        closure, dst = self.read(pc, call.closure), self.register(call.dst)
        args = [f"*{closure}.captured", *self._reads(pc, call.closure_args)]
        return [
            f"e = entry_of({closure}, {call.num_closure_args})",
            f"if e.suspends: {self._descend(pc, _call('e.run', 'x', 'b', *args))}; {dst} = b.pop()",
            f"else: {dst} = {_call('e.run', 'x', *args)}",
        ]

    def _invoke_packed(self, pc: int, call: op.InvokePacked) -> list[str]:
        operands, inputs = self._reads(pc, call.packed_args), call.arity - call.output_size
        kernel = self._scope.kernels[call.packed_index]
        groups = _tuple(operands[:inputs]), _tuple(operands[inputs:])
        checked = _call("invoke_packed", "x", self._scope.name(kernel), *groups)
        fill = self._plan.direct_fill(call)
        # A long chain of conditions would be slow to compile, and no faster to run.
        if fill is None or call.arity > 16:
            return [checked]
        # For each operand: whether it is an output that could be read-only or empty.
        doubts = [
            position >= inputs and not self._plan.is_new_tensor(pc, register)
            for position, register in enumerate(call.packed_args)
        ]
        if kernel.share:
            lines: list[str] = []
            shared = self._share_all(pc, call, self._scope.name(kernel.share), doubts, lines)
            return [*lines, f"if {shared}: {self._apply(fill, f'*{shared}')}", f"else: {checked}"]
        guards = []
        for register, operand, may_be_unfit in zip(call.packed_args, operands, doubts, strict=True):
            if may_be_unfit or not self._plan.is_array(pc, register):
                guards.append(f"type({operand}) is ndarray")
            if may_be_unfit:
                guards.append(f"{operand}.flags.writeable and {operand}.size")
                guards.append(f"not {operand}.dtype.hasobject")
        direct = self._apply(fill, *operands)
        return [f"if {' and '.join(guards)}: {direct}", f"else: {checked}"] if guards else [direct]

    def _share_all(
        self, pc: int, call: op.InvokePacked, share: str, doubts: list[bool], lines: list[str]
    ) -> str:
        """A variable with the tuple of an engine's operands, or False if one cannot be shared."""
        operands = self._reads(pc, call.packed_args)
        tensors = [
            self._shared.variable(self._share(pc, register, share, may_be_unfit), [operand], lines)
            for register, operand, may_be_unfit in zip(
                call.packed_args, operands, doubts, strict=True
            )
        ]
        making = " and ".join([*(f"{tensor} is not None" for tensor in tensors), _tuple(tensors)])
        return self._shared.variable(making, operands, lines)

    def _share(self, pc: int, register: int, share: str, may_be_unfit: bool) -> str:
        view = self._plan.scratch.get(self._plan.flow.sources.get((pc, register), -1))
        if view is not None and not may_be_unfit:
            return f"scratch.shared({share}, {view:d})"
        function = share_output if may_be_unfit else share_input
        return self._apply(function, share, self.read(pc, register))
