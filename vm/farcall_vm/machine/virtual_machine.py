"""An executable, loaded on its devices and ready to call."""

import contextvars
import reprlib
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from farcall_vm import engines
from farcall_vm.bytecode.executable import Executable, FuncKind, VMFuncInfo
from farcall_vm.bytecode.instructions import Invoke, InvokePacked
from farcall_vm.bytecode.signature import after_captured, bind
from farcall_vm.bytecode.verifier import verify
from farcall_vm.context import CallContext, checkpoint
from farcall_vm.devices import Device
from farcall_vm.devices.access import frozen
from farcall_vm.devices.base import CPU
from farcall_vm.engines.base import EngineOptions, PreparedKernel, RepeatableKernel, profiling
from farcall_vm.errors import InvalidArgument, InvalidExecutable, NotFound
from farcall_vm.kernels.registry import find_packed, is_packed
from farcall_vm.limits import DEFAULT_LIMITS, Limits
from farcall_vm.machine.boundary import Lease
from farcall_vm.machine.callees import YIELD, Callee, compiled_kernel, packed_kernel, timed_kernel
from farcall_vm.machine.frames import Entry, Frame, ModelCall, advance, release
from farcall_vm.machine.hot.regions import Regions
from farcall_vm.machine.placement import bind_devices, main_device, place
from farcall_vm.machine.translation.call_graph import analyse_calls
from farcall_vm.machine.translation.program import Program
from farcall_vm.machine.translation.scope import Constants
from farcall_vm.native import llvm
from farcall_vm.native.flat import Host
from farcall_vm.objects import Closure
from farcall_vm.objects.nested import FLAT, rebuild

_DEFAULT_OPTIONS = EngineOptions()
_MAX_NAMES_LISTED = 30
_MODEL_FORMATS = ("onnx", "tvm")

# Calls run in a copy of this, where numpy overflows silently. np.errstate costs ten times as much.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class VirtualMachine:
    """`devices` has one entry for each virtual device, or one for all. Threads may share it.

    Its memory is freed as soon as it, its closures and its streams have been dropped. One that
    several sessions call is not `private`, and pays a little to show no call another's values.
    With `jit`, hot regions of its bytecode are compiled to native code. One that `pauses` lets
    `start` stop before each call of a linked model, so that other calls can run or join it.
    """

    def __init__(
        self,
        executable: Executable,
        devices: Sequence[Device],
        limits: Limits = DEFAULT_LIMITS,
        options: EngineOptions = _DEFAULT_OPTIONS,
        *,
        private: bool = True,
        jit: bool = True,
        pauses: bool = False,
    ) -> None:
        self.executable = executable
        self.limits = limits
        self._private = private
        self._verified = verify(executable, limits, lambda name: name == YIELD or is_packed(name))
        self.devices = bind_devices(executable, devices)
        self.device = main_device(self.devices)
        self._kernels: dict[int, Callee] = {}
        self._prepared: dict[int, PreparedKernel] = {}
        for index, info in enumerate(executable.functions):
            checkpoint()
            if info.kind == FuncKind.VM_TIR_FUNC:
                body = executable.kernels[info.name]
                prepared = engines.prepare(body, info, self.device, options)
                self._prepared[index] = prepared
                signature = executable.signatures.get(info.name)
                self._kernels[index] = replace(
                    compiled_kernel(info, signature, prepared),
                    pauses=pauses and body.format in _MODEL_FORMATS,
                )
            elif info.kind == FuncKind.PACKED_FUNC and info.name == YIELD:
                _check_yields(executable, index)
            elif info.kind == FuncKind.PACKED_FUNC:
                packed = find_packed(info.name, self.device.xp)
                self._kernels[index] = packed_kernel(info.name, packed, self.device)
        # A compiled kernel checks its own signature.
        described = map(executable.function_indexes.__getitem__, executable.signatures)
        self._has_checks = set(described) - self._prepared.keys()
        # Results are then copied: a plugin may keep a view of one, or write to its buffer again.
        self.has_plugins = any(kernel.is_plugin for kernel in self._kernels.values())
        self._moves_arguments = self.device.device_type != CPU or len(set(self.devices)) > 1
        self._constants = Constants(executable, self.devices)
        yield_index = executable.function_indexes.get(YIELD)
        if yield_index in self._verified.flows or yield_index in self._kernels:
            yield_index = None
        models = {index for index, kernel in self._kernels.items() if kernel.pauses}
        self.models = [executable.functions[index].name for index in sorted(models)]
        self._calls = analyse_calls(self._verified, yield_index, models, limits.max_call_depth)
        self._regions = None
        if jit and not self._moves_arguments and llvm.is_available():
            built_in = {n: each.declared for n, each in self._kernels.items() if each.declared}
            host = Host(self._verified, built_in, self._calls.suspending, self._constants)
            self._regions = Regions(host, self.device)
        self._program = self._translate(self._kernels, timed=False)

    @property
    def keeps_state(self) -> bool:
        """Whether a call may change what a later one gives. Unless an engine knows, it may."""
        kernels = self._prepared.values()
        return self.has_plugins or any(getattr(each, "keeps_state", True) for each in kernels)

    def is_bounded(self, name: str) -> bool:
        """Whether the function has no loop and no effect, and threads may run it at once."""
        index = self.executable.function_indexes[name or self.executable.entry]
        return getattr(self._prepared.get(index), "is_bounded", False)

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
        if context is None:
            context = CallContext()
        program = self._program if context.record is None else self._timed_program
        entry, values, lease = self._prepare(program, function, args, kwargs)
        if entry.suspends:
            run = self._run(program, entry, values, lease, context)
            try:
                next(run)
            except StopIteration as finished:
                return finished.value
            run.close()
            raise must_stream(entry.name)
        result = _QUIET.copy().run(_run_plain, program, entry, values, lease, context)
        return result if lease is None and not self.has_plugins else self._detach(result, lease)

    def start(
        self,
        function: str | Closure = "",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        context: CallContext | None = None,
        pause: Callable[[ModelCall], bool] | None = None,
    ) -> Generator[Any, None, Any]:
        """Like `invoke`, giving each yielded value. Other calls may run while it is suspended.

        In a machine that pauses, it also gives each `ModelCall` for which `pause` is true.
        """
        if context is None:
            context = CallContext()
        program = self._program if context.record is None else self._timed_program
        return self._run(program, *self._prepare(program, function, args, kwargs), context, pause)

    def run_model(self, name: str, args: Sequence[Any], context: CallContext) -> Any:
        """Run one of the `models` as a frame would, so that neither side's tensors are copied."""
        self.device.select()
        return self._kernels[self.executable.function_indexes[name]].call(context, *args)

    def plan(
        self, name: str, args: Sequence[Any], keywords: Sequence[str]
    ) -> Callable[[CallContext, Sequence[Any]], Any]:
        """Like `invoke`, for any read-only arrays of these dtypes and shapes, checked here once.

        The last of them are passed by those keywords.
        """
        first = len(args) - len(keywords)

        def invoke(context: CallContext, args: Sequence[Any]) -> Any:
            kwargs = dict(zip(keywords, args[first:], strict=True))
            return self.invoke(name, args[:first], kwargs, context)

        program, kwargs = self._program, dict(zip(keywords, args[first:], strict=True))
        entry, values, _ = self._prepare(program, name, args[:first], kwargs)
        index = self.executable.function_indexes[name or self.executable.entry]
        if (prepared := self._prepared.get(index)) is not None:
            values = bind(
                self.executable.functions[index], self.executable.signatures.get(entry.name), values
            )
            entry = entry._replace(run=lambda context, *args: prepared.call(args, context))
        positions = {id(value): position for position, value in enumerate(args)}
        order = [positions.get(id(value), -1) for value in values]
        # Defaults, conversions, copies and moves are left to each call.
        if -1 in order or entry.suspends or self.has_plugins or self._moves_arguments:
            return invoke
        is_in_order = order == list(range(len(args)))

        def run(context: CallContext, args: Sequence[Any]) -> Any:
            values = args if is_in_order else [args[position] for position in order]
            return _QUIET.copy().run(_run_plain, program, entry, values, None, context)

        return run

    def repeater(self, name: str, args: Sequence[Any]) -> Callable[[], object]:
        """The cheapest way to run a compiled kernel again, for timing it."""
        prepared = self._prepared[self.executable.function_indexes[name]]
        if isinstance(prepared, RepeatableKernel):
            return prepared.repeater(args)
        return lambda: self.invoke(name, args)

    def profiling(self) -> AbstractContextManager[None]:
        """A block for profiled calls. Their operators' spans are recorded when it ends."""
        return profiling(self._prepared.values())

    @cached_property
    def _timed_program(self) -> Program:
        kernels = {index: timed_kernel(each, self.device) for index, each in self._kernels.items()}
        return self._translate(kernels, timed=True)

    def _translate(self, kernels: Mapping[int, Callee], *, timed: bool) -> Program:
        return Program(
            self,
            self._verified,
            self.devices,
            self._constants,
            kernels,
            self.limits,
            timed=timed,
            private=self._private,
            regions=self._regions,
            calls=self._calls,
        )

    def _prepare(
        self,
        program: Program,
        function: str | Closure,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
    ) -> tuple[Entry, Sequence[Any], Lease | None]:
        """The entry and its arguments, with a lease if any of them is writable."""
        executable = self.executable
        captured: Sequence[Any] = ()
        if isinstance(function, str):
            index = executable.function_indexes.get(function or executable.entry)
            if index is None:
                raise self._not_found(function or executable.entry)
            info = executable.functions[index]
            if kwargs or len(args) != info.num_args or index in self._has_checks:
                args = bind(info, executable.signatures.get(info.name), args, kwargs)
        else:
            if function.machine is not self:
                raise InvalidArgument("the closure was made by another loaded executable")
            index, captured = function.func_index, rebuild(function.captured, frozen)
            info = executable.functions[index]
            signature = executable.signatures.get(info.name)
            args = bind(*after_captured(len(captured), info, signature), args, kwargs)

        if self._moves_arguments:
            self.device.select()
        entry, lease = program.entries[index], None
        if entry.name == YIELD and (count := len(captured) + len(args)) != entry.num_args:
            raise InvalidArgument(f"{YIELD} takes 1 argument, but {count} came")
        # Only a compiled kernel knows which of its arguments are outputs.
        if index not in self._prepared:
            args, lease = self._admit(info, args, len(captured))
        return entry, [*captured, *args] if captured else args, lease

    def _admit(
        self, info: VMFuncInfo, args: Sequence[Any], first: int
    ) -> tuple[Sequence[Any], Lease | None]:
        if self._moves_arguments:
            lease = Lease()
            indexes = self.executable.param_device_indexes.get(info.name, ())[first:]
            placed = zip(args, indexes or [0] * len(args), strict=True)
            args = [place(value, self.devices[index], lease.admit) for value, index in placed]
        else:
            for value in args:
                if value.flags.writeable if type(value) is np.ndarray else type(value) not in FLAT:
                    break
            else:
                return args, None
            lease = Lease()
            args = rebuild(tuple(args), lease.admit)
        return args, lease if lease.originals else None

    def _detach(self, result: Any, lease: Lease | None) -> Any:
        if self.has_plugins:
            return rebuild(result, (lease or Lease()).snapshot)
        return result if lease is None else rebuild(result, lease.detach)

    def _not_found(self, name: str) -> NotFound:
        names = [f.name for f in self.executable.functions if f.kind != FuncKind.PACKED_FUNC]
        listed = ", ".join(names[:_MAX_NAMES_LISTED]) or "none"
        if len(names) > _MAX_NAMES_LISTED:
            listed += f" and {len(names) - _MAX_NAMES_LISTED} more"
        return NotFound(f"the executable has no function {reprlib.repr(name)}; it has {listed}")

    def _run(
        self,
        program: Program,
        entry: Entry,
        values: Sequence[Any],
        lease: Lease | None,
        context: CallContext,
        pause: Callable[[ModelCall], bool] | None = None,
    ) -> Generator[Any, None, Any]:
        quietly = _QUIET.copy().run
        if not entry.suspends:
            return self._detach(quietly(_run_plain, program, entry, values, lease, context), lease)
        results: list[Any] = []
        stack: list[Frame] = []
        snapshot = (lease or Lease()).snapshot
        if lease:
            program.lend(lease)
        try:
            stack.append(entry.run(context, results, *values))
            while streamed := quietly(_advance, program, entry, stack, context):
                if type(streamed[0]) is not ModelCall:
                    # The function goes on, and may write to what it has yielded.
                    yield rebuild(streamed[0], snapshot)
                elif pause is not None and pause(streamed[0]):
                    yield streamed[0]
                self.device.select()
        finally:
            release(stack, context)
            if lease:
                program.take_back(lease)
        return self._detach(results.pop(), lease)


def must_stream(name: str) -> InvalidArgument:
    return InvalidArgument(f"{name} yields values, so call it with stream")


def _run_plain(
    program: Program, entry: Entry, values: Sequence[Any], lease: Lease | None, context: CallContext
) -> Any:
    if lease:
        program.lend(lease)
    try:
        if context.stopped is not None:
            raise context.stopped
        return entry.run(context, *values)
    except (Exception, SystemExit) as error:
        raise program.diagnostics.explain(error, entry.name, (), context) from error
    finally:
        if lease:
            program.take_back(lease)


def _advance(
    program: Program, entry: Entry, stack: list[Frame], context: CallContext
) -> tuple[Any] | None:
    try:
        return advance(stack, context, program.depth_limit)
    except (Exception, SystemExit) as error:
        raise program.diagnostics.explain(error, entry.name, stack, context) from error


def _check_yields(executable: Executable, index: int) -> None:
    for instruction in executable.instructions:
        if (isinstance(instruction, InvokePacked) and instruction.packed_index == index) or (
            isinstance(instruction, Invoke)
            and instruction.func_index == index
            and instruction.num_args != 1
        ):
            raise InvalidExecutable(f"{YIELD} must be called by Invoke, with one argument")
