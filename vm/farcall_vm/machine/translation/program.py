"""Compiles the translated functions of one executable, and links them to their kernels."""

import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from farcall_vm.bytecode.verifier import VerifiedExecutable
from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.dtypes import Array
from farcall_vm.errors import ExecutionError, InvalidArgument
from farcall_vm.limits import Limits
from farcall_vm.machine.boundary import Lease
from farcall_vm.machine.callees import YIELD, Callee, invoke_packed, span
from farcall_vm.machine.diagnostics import Diagnostics, LineTable
from farcall_vm.machine.frames import DepthLimit, Entry, Frame, call_model, yield_value
from farcall_vm.machine.hot.regions import Regions
from farcall_vm.machine.operations import expect
from farcall_vm.machine.translation.call_graph import CallGraph
from farcall_vm.machine.translation.control import RETURNED, FunctionWriter, Piece
from farcall_vm.machine.translation.dataflow import split_blocks
from farcall_vm.machine.translation.scope import Constants, Scope
from farcall_vm.machine.translation.scratch import Layout, Scratch
from farcall_vm.objects import Closure

MAX_STACK_BYTES = 4 << 30  # where no memory limit is set
_FRAME_BYTES, _REGISTER_BYTES = 200, 8


class Program:
    """With `timed`, each VM function records a Span. The kernels come ready to do the same."""

    def __init__(
        self,
        machine: object,
        verified: VerifiedExecutable,
        devices: Sequence[Device],
        constants: Constants,
        kernels: Mapping[int, Callee],
        limits: Limits,
        *,
        timed: bool,
        private: bool,
        regions: Regions | None,
        calls: CallGraph,
    ) -> None:
        executable = verified.executable
        self.entries: dict[int, Entry] = {
            index: Entry(kernel.name, executable.functions[index].num_args, False, kernel.call)
            for index, kernel in kernels.items()
        }
        if (yield_index := calls.yield_index) is not None:
            self.entries[yield_index] = Entry(YIELD, 1, True, yield_value)

        self._leased: dict[int, tuple[Array, Array]] = {}
        self._machine = weakref.ref(machine)
        memory_limits = {limits.max_memory, devices[0].budget.limit}
        memory_limit = min((limit for limit in memory_limits if limit is not None), default=None)
        layout = Layout(memory_limit, private)
        self._namespace: dict[str, Any] = {
            # numpy's C code imports through its caller's built-ins, to raise some errors.
            "__builtins__": {f.__name__: f for f in (len, next, tuple, type, __import__)},
            "entries": self.entries,
            "entry_of": self.entry_of,
            "invoke_packed": partial(invoke_packed, self._leased),
            "machine": self._machine,
            "ndarray": np.ndarray,
            "scratch": Scratch(layout, devices),
        }
        for index, kernel in kernels.items():
            if kernel.pauses:
                self._namespace[f"f{index}"] = run = partial(call_model, kernel.name, kernel.call)
                self.entries[index] = self.entries[index]._replace(suspends=True, run=run)
        # The functions and their globals are a cycle, which would hold the weights for long.
        weakref.finalize(machine, self._namespace.clear).atexit = False
        self.diagnostics = Diagnostics(executable, self._namespace)

        scope = Scope(
            executable,
            devices,
            constants,
            kernels,
            calls.suspending,
            yield_index,
            layout,
            self._namespace,
            regions,
            timed,
            verified.catches,
        )
        widest = 0
        for index, flow in verified.flows.items():
            spans = [(block.start, block.end) for block in flow.blocks]
            blocks = split_blocks(executable.instructions, spans, verified.catches)
            writer = FunctionWriter(scope, index, blocks)
            self._define(scope, index, writer, timed)
            if index in calls.reentrant:
                widest = max(widest, writer.frame_size)
        self.depth_limit = _depth_limit(limits.max_call_depth, memory_limit, widest)

    def entry_of(self, closure: Any, num_args: int) -> Entry:
        """What to run for a closure that is called with this many arguments."""
        if type(closure) is not Closure or closure.machine is not self._machine():
            expect(closure, Closure, "the callee")
            raise InvalidArgument("the closure was made by another loaded executable")
        entry = self.entries[closure.func_index]
        if len(closure.captured) + num_args != entry.num_args >= 0:
            raise ExecutionError(
                f"{entry.name} takes {entry.num_args} arguments, but its closure captured "
                f"{len(closure.captured)} and was called with {num_args}"
            )
        return entry

    def lend(self, lease: Lease) -> None:
        """Let kernels write the lease's tensors when they are given as outputs."""
        self._leased.update(lease.originals)

    def take_back(self, lease: Lease) -> None:
        for key in lease.originals:
            del self._leased[key]

    def _define(self, scope: Scope, index: int, writer: FunctionWriter, timed: bool) -> None:
        info, suspends = scope.executable.functions[index], index in scope.suspending
        pieces: dict[int, Callable[..., Any]] = {}
        for piece in writer.pieces():
            pieces.update(dict.fromkeys(piece.labels, self._compile(index, piece)))
        run = pieces[info.start_instr]
        if writer.in_pieces:
            driver = _run_suspending_pieces if suspends else _run_pieces
            run = partial(driver, pieces, info.start_instr, writer.frame_size)
        if timed:
            run = partial(_time_suspending if suspends else _time_plain, info.name, run)
        self._namespace[f"f{index}"] = run
        self.entries[index] = Entry(info.name, info.num_args, suspends, run)

    def _compile(self, index: int, piece: Piece) -> Callable[..., Any]:
        source = "\n".join([" " * line.depth + line.text for line in piece.lines])
        exec(compile(source, "<farcall bytecode>", "exec"), self._namespace)
        instructions = array("i", [line.pc for line in piece.lines])
        self.diagnostics.line_tables[piece.name] = LineTable(index, instructions)
        function: Callable[..., Any] = self._namespace.pop(piece.name)
        return function


def _depth_limit(max_call_depth: int, memory_limit: int | None, registers: int) -> DepthLimit:
    room = MAX_STACK_BYTES if memory_limit is None else memory_limit
    fitting = room // (_FRAME_BYTES + _REGISTER_BYTES * registers)
    if max_call_depth <= fitting:
        return DepthLimit(max_call_depth, "which is the limit")
    return DepthLimit(fitting, f"which at {registers:,} registers each would fill {room:,} bytes")


def _run_pieces(
    pieces: Mapping[int, Callable[..., int]], pc: int, size: int, context: CallContext, *args: Any
) -> Any:
    registers = [*args, *[None] * (size - len(args))]
    while pc != RETURNED:
        pc = pieces[pc](context, registers, pc)
    return registers.pop()


def _run_suspending_pieces(
    pieces: Mapping[int, Callable[..., Any]],
    pc: int,
    size: int,
    context: CallContext,
    results: list[Any],
    *args: Any,
) -> Frame:
    registers = [*args, *[None] * (size - len(args))]
    while pc != RETURNED:
        pc = yield from pieces[pc](context, results, registers, pc)
    results.append(registers.pop())


def _time_plain(name: str, run: Callable[..., Any], context: CallContext, *args: Any) -> Any:
    with span(context, "function", name):
        return run(context, *args)


def _time_suspending(
    name: str, run: Callable[..., Frame], context: CallContext, *args: Any
) -> Frame:
    with span(context, "function", name):
        yield from run(context, *args)
