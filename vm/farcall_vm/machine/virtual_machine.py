"""An executable, loaded on its devices and ready to call."""

import reprlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from farcall_vm import engines
from farcall_vm.bytecode.executable import Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.instructions import Invoke, InvokePacked
from farcall_vm.bytecode.signature import Signature, bind
from farcall_vm.bytecode.verifier import verify
from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.devices.base import CPU
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import EngineOptions, PreparedKernel, profiling
from farcall_vm.errors import InvalidArgument, InvalidExecutable, NotFound
from farcall_vm.kernels.registry import find_packed
from farcall_vm.limits import DEFAULT_LIMITS, Limits
from farcall_vm.machine.boundary import frozen, rebuild, snapshot
from farcall_vm.machine.callees import YIELD, Kernel, compiled_kernel, packed_kernel, timed_kernel
from farcall_vm.machine.frames import Entry, Frame, advance
from farcall_vm.machine.placement import bind_devices, main_device, place
from farcall_vm.machine.translation.program import Program
from farcall_vm.machine.translation.scope import Constants
from farcall_vm.objects import Closure

_DEFAULT_OPTIONS = EngineOptions()
_MAX_NAMES_LISTED = 30


class VirtualMachine:
    """`devices` has one entry for each virtual device, or one for all. Threads may share it."""

    def __init__(
        self,
        executable: Executable,
        devices: Sequence[Device],
        limits: Limits = DEFAULT_LIMITS,
        options: EngineOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self.executable = executable
        self.limits = limits
        self._verified = verify(executable, limits, _is_packed)
        self.devices = bind_devices(executable, devices)
        self.device = main_device(self.devices)
        self._kernels: dict[int, Kernel] = {}
        self._prepared: list[PreparedKernel] = []
        for index, info in enumerate(executable.functions):
            if info.kind == FuncKind.VM_TIR_FUNC:
                body = executable.kernels[info.name]
                prepared = engines.prepare(body, info, self.device, options)
                self._prepared.append(prepared)
                signature = executable.signatures.get(info.name)
                self._kernels[index] = compiled_kernel(info, signature, prepared)
            elif info.kind == FuncKind.PACKED_FUNC and info.name == YIELD:
                _check_yields(executable, index)
            elif info.kind == FuncKind.PACKED_FUNC:
                packed = find_packed(info.name, self.device.xp)
                self._kernels[index] = packed_kernel(info.name, packed, self.device)
        # A plugin may keep a view of a result, or return a buffer that it will write again.
        self._copies_results = any(kernel.is_plugin for kernel in self._kernels.values())
        self._moves_arguments = self.device.device_type != CPU or len(set(self.devices)) > 1
        self._constants = Constants(executable, self.devices)
        self._program: Program | None = self._translate(timed=False)
        self._timed_program: Program | None = None

    def invoke(
        self,
        function: str | Closure = "",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        context: CallContext | None = None,
    ) -> Any:
        """Call a function by name, or a closure. "" is the default entry.

        A writable argument is written only as a kernel's explicit output.
        """
        context = context or CallContext()
        program = self._program_for(context)
        entry, values, outputs = self._prepare(program, function, args, kwargs)
        if not entry.suspends and not outputs:
            result = _run_plain(program, entry, values, context)
            return rebuild(result, snapshot) if self._copies_results else result
        run = self._run(program, entry, values, outputs, context)
        try:
            next(run)
        except StopIteration as finished:
            return finished.value
        run.close()
        raise InvalidArgument(f"{entry.name} yields values, so call it with stream")

    def start(
        self,
        function: str | Closure = "",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        context: CallContext | None = None,
    ) -> Generator[Any, None, Any]:
        """Like `invoke`, giving each yielded value. Other calls may run while it is suspended."""
        context = context or CallContext()
        program = self._program_for(context)
        return self._run(program, *self._prepare(program, function, args, kwargs), context)

    def profiling(self) -> AbstractContextManager[None]:
        """A block for profiled calls. Their operators' spans are recorded when it ends."""
        return profiling(self._prepared)

    def close(self) -> None:
        """Free the constants, kernels and scratch memory. Results stay valid."""
        for program in (self._program, self._timed_program):
            if program is not None:
                program.close()
        self._program = self._timed_program = None
        self._kernels, self._prepared = {}, []
        self._constants = Constants(self.executable, self.devices)

    def _translate(self, *, timed: bool) -> Program:
        kernels = self._kernels
        if timed:
            kernels = {index: timed_kernel(each, self.device) for index, each in kernels.items()}
        return Program(
            self, self._verified, self.devices, self._constants, kernels, self.limits, timed=timed
        )

    def _program_for(self, context: CallContext) -> Program:
        if self._program is None:
            raise NotFound("the executable has been unloaded")
        if context.record is None:
            return self._program
        if self._timed_program is None:
            self._timed_program = self._translate(timed=True)
        return self._timed_program

    def _prepare(
        self,
        program: Program,
        function: str | Closure,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
    ) -> tuple[Entry, Sequence[Any], dict[int, Array]]:
        """The entry, its arguments, and the writable tensor behind each one that has one."""
        executable = self.executable
        if isinstance(function, Closure):
            if function.machine is not self:
                raise InvalidArgument("the closure was made by another loaded executable")
            index, captured = function.func_index, function.captured
            info = executable.functions[index]
            given = bind(*_after(len(captured), info, executable), args, kwargs)
        else:
            index, captured = self._find(function), ()
            info = executable.functions[index]
            if index in self._kernels and not kwargs and len(args) == info.num_args:
                given = list(args)  # a compiled kernel checks its own signature
            else:
                given = bind(info, executable.signatures.get(info.name), args, kwargs)
        entry = program.entries[index]
        if entry.name == YIELD and len(captured) + len(given) != entry.num_args:
            raise InvalidArgument(f"{YIELD} takes 1 argument, but {len(given)} came")
        if index in self._kernels:
            # Only the kernel knows which of its arguments are outputs.
            return entry, [*rebuild(captured, frozen), *given] if captured else given, {}

        if not captured and not self._moves_arguments:
            for value in given:
                if type(value) is not np.ndarray or value.flags.writeable:
                    break
            else:
                return entry, given, {}
        values = self._admit(info, (*captured, *given))
        return entry, values, _writable_behind(values[len(captured) :], given)

    def _admit(self, info: VMFuncInfo, values: tuple[Any, ...]) -> Sequence[Any]:
        if self._moves_arguments:
            indexes = self.executable.param_device_indexes.get(info.name) or [0] * len(values)
            return [place(v, self.devices[i]) for v, i in zip(values, indexes, strict=True)]
        if any(isinstance(value, list | dict | Closure) for value in values):
            together: Sequence[Any] = rebuild(values, frozen)  # they may share members
            return together
        return [rebuild(value, frozen) for value in values]

    def _find(self, name: str) -> int:
        index = self.executable.function_indexes.get(name or self.executable.entry)
        if index is None:
            names = [f.name for f in self.executable.functions if f.kind != FuncKind.PACKED_FUNC]
            listed = ", ".join(names[:_MAX_NAMES_LISTED])
            if len(names) > _MAX_NAMES_LISTED:
                listed += f" and {len(names) - _MAX_NAMES_LISTED} more"
            wanted = reprlib.repr(name or self.executable.entry)
            raise NotFound(f"the executable has no function {wanted}; it has {listed or 'none'}")
        return index

    def _run(
        self,
        program: Program,
        entry: Entry,
        values: Sequence[Any],
        outputs: dict[int, Array],
        context: CallContext,
    ) -> Generator[Any, None, Any]:
        results: list[Any] = []
        stack: list[Frame] = []
        program.writable.update(outputs)
        try:
            if entry.suspends:
                stack.append(entry.run(context, results, *values))
                while streamed := _advance(program, entry, stack, context):
                    # The function goes on, and may write to what it has yielded.
                    yield rebuild(streamed[0], snapshot)
                    if self._program is None:
                        raise NotFound("the executable has been unloaded")
            else:
                results.append(_run_plain(program, entry, values, context))
        finally:
            stack.clear()
            for key in outputs:
                del program.writable[key]
        return rebuild(results.pop(), snapshot) if self._copies_results else results.pop()


@np.errstate(all="ignore")
def _run_plain(program: Program, entry: Entry, values: Sequence[Any], context: CallContext) -> Any:
    try:
        if context.stopped is not None:
            raise context.stopped
        return entry.run(context, *values)
    except (Exception, SystemExit) as error:
        raise program.diagnostics.explain(error, entry.name, ()) from error


@np.errstate(all="ignore")
def _advance(
    program: Program, entry: Entry, stack: list[Frame], context: CallContext
) -> tuple[Any] | None:
    try:
        return advance(stack, context, program.depth_limit)
    except (Exception, SystemExit) as error:
        raise program.diagnostics.explain(error, entry.name, stack) from error


def _is_packed(name: str) -> bool:
    try:
        return name == YIELD or find_packed(name, np) is not None
    except NotFound:
        return False


def _check_yields(executable: Executable, index: int) -> None:
    for instruction in executable.instructions:
        if (isinstance(instruction, InvokePacked) and instruction.packed_index == index) or (
            isinstance(instruction, Invoke)
            and instruction.func_index == index
            and instruction.num_args != 1
        ):
            raise InvalidExecutable(f"{YIELD} must be called by Invoke, with one argument")


def _after(
    captured: int, info: VMFuncInfo, executable: Executable
) -> tuple[VMFuncInfo, Signature | None]:
    """The parameters that a closure leaves to its caller."""
    signature = executable.signatures.get(info.name)
    if info.num_args < 0:
        return info, None
    rest = replace(info, num_args=info.num_args - captured, param_names=info.param_names[captured:])
    return rest, signature and replace(signature, inputs=signature.inputs[captured:])


def _writable_behind(admitted: Sequence[Any], given: Sequence[Any]) -> dict[int, Array]:
    """Looks as deep as InvokePacked does: at the arguments, and at the fields of a tuple."""
    outputs = {}
    for inside, outside in zip(admitted, given, strict=True):
        pairs = zip(inside, outside, strict=True) if type(outside) is tuple else [(inside, outside)]
        for view, original in pairs:
            if isinstance(original, np.ndarray) and original.flags.writeable:
                outputs[id(view)] = original
    return outputs
