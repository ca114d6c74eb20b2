"""Timing and profiling a call where it runs."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from farcall_protos.v1.session_pb2 import Call, CallProfile, Timings
from farcall_vm.context import CallContext, Span
from farcall_vm.devices import Device
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.objects.values import Closure
from farcall_vm.runtime.nested import map_host_tensors
from farcall_vm.runtime.workspace import Workspace

# Totals go on counting past this, so that a long loop's profile stays small.
MAX_SPANS = 100_000
_PAUSE_STEP = 0.02


class Invocation:
    """A call that can be repeated, with its inputs already on the device."""

    def __init__(
        self,
        machine: VirtualMachine,
        function: str | Closure,
        args: list[Any],
        kwargs: dict[str, Any],
        context: CallContext,
    ) -> None:
        self.machine = machine
        self.context = context
        self._function = function
        device, executable = machine.devices[0], machine.executable
        move = device.to_device
        kernel = isinstance(function, str) and executable.kernels.get(function or executable.entry)
        if kernel and kernel.format == "tvm":
            # Its engine copies read-only arguments, to refuse writes to them. That is done once.
            machine.invoke(function, args, kwargs, context)
            move = partial(_writable_on, device)
        self._args, self._kwargs = map_host_tensors((args, kwargs), move)

    def warm_up(self) -> Callable[[], object]:
        """Run once, and return the cheapest way to run again."""
        machine, call = self.machine, (self._function, self._args, self._kwargs, self.context)
        yields = sum(1 for _ in machine.start(*call))
        self.synchronize()
        if yields:
            return lambda: deque(machine.start(*call), maxlen=0)
        return lambda: machine.invoke(*call)

    def synchronize(self) -> None:
        for device in self.machine.devices:
            device.synchronize()


def _writable_on(device: Device, array: Array) -> Array:
    return device.to_device(array) if array.flags.writeable else device.copy_in(array)


def measure(call: Invocation, workspace: Workspace, plan: Call.Measure, timings: Timings) -> None:
    if not (plan.number and plan.repeat):
        raise InvalidArgument("number and repeat must be at least 1")
    if not all(0 <= ms < math.inf for ms in (plan.min_repeat_ms, plan.cooldown_interval_ms)):
        raise InvalidArgument("min_repeat_ms and cooldown_interval_ms must be 0 or more")
    with workspace.surroundings.alone_on(call.machine.devices[0], call.context):
        run, number, shortest = call.warm_up(), plan.number, plan.min_repeat_ms / 1000
        for repeat in range(plan.repeat):
            if repeat:
                _pause(plan.cooldown_interval_ms / 1000, call.context)
            while (elapsed := _time(run, number, call)) < shortest:
                number = math.ceil(number * max(1.1 * shortest / max(elapsed, 1e-7), 1.5))
            timings.seconds.append(elapsed / number)
    timings.contended = call.context.contended


def _time(run: Callable[[], object], number: int, call: Invocation) -> float:
    context = call.context
    start = time.perf_counter()
    for _ in range(number):
        context.check()
        run()
    call.synchronize()
    return time.perf_counter() - start


def _pause(seconds: float, context: CallContext) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        context.check()
        time.sleep(min(left, _PAUSE_STEP))


def profile(call: Invocation, workspace: Workspace, report: CallProfile) -> None:
    spans: list[Span] = []
    calls: Counter[tuple[str, str]] = Counter()
    total_ns: Counter[tuple[str, str]] = Counter()

    def record(span: Span) -> None:
        calls[span.kind, span.name] += 1
        total_ns[span.kind, span.name] += span.end_ns - span.start_ns
        if len(spans) < MAX_SPANS:
            spans.append(span)

    # The warm-up records too, so that the machine and the engines build their instrumented forms.
    call.context.record = lambda span: None
    began = time.perf_counter_ns()
    with call.machine.profiling():
        run = call.warm_up()
        call.context.record = record
        workspace.budget.reset_peak()
        workspace.surroundings.reset_peak_memory()
        start = time.perf_counter_ns()
        run()
        call.synchronize()
        report.compute_ns, report.warm_up_ns = time.perf_counter_ns() - start, start - began
        report.peak_memory = workspace.surroundings.peak_memory()
    report.peak_tensor_memory = workspace.budget.peak
    for kind, name, start_ns, end_ns in spans:
        report.spans.add(kind=kind, name=name, start_ns=start_ns - start, end_ns=end_ns - start)
    for (kind, name), count in calls.items():
        report.totals.add(kind=kind, name=name, calls=count, total_ns=total_ns[kind, name])
