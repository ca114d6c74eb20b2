"""Timing a call where it runs."""

import math
import sys
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from farcall_protos.v1.session_pb2 import Call, Timings
from farcall_session.workspace import Workspace
from farcall_vm.bytecode.signature import bind
from farcall_vm.context import CallContext
from farcall_vm.devices import Device
from farcall_vm.devices.access import frozen, is_writable
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.objects.nested import map_host_tensors, rebuild
from farcall_vm.objects.values import Closure

_PAUSE_STEP = 0.02


class Invocation:
    """A call that can be repeated."""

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
        self._function = function or machine.executable.entry
        self._args = args
        self._kwargs = kwargs

    def warm_up(self) -> Callable[[], object]:
        """Put the inputs on their devices, run once, and return the cheapest way to run again."""
        machine, function = self.machine, self._function
        args, kwargs = self._placed_arguments()
        self.context.compiles = "all"
        yields = sum(1 for _ in machine.start(function, args, kwargs, self.context))
        self.context.compiles = "none"
        kernel_name = function if isinstance(function, str) else ""
        kernel = machine.executable.kernels.get(kernel_name)
        if kernel is not None and kernel.format == "tvm":
            # Its engine copies read-only arguments to catch writes. The warm-up made none.
            args = rebuild(args, partial(_writable, machine.device))
            if self.context.record is None:
                self.synchronize()
                return machine.repeater(kernel_name, args)
        self.synchronize()
        call = function, args, kwargs, self.context
        return (lambda: _finish(machine.start(*call))) if yields else partial(machine.invoke, *call)

    def synchronize(self) -> None:
        for device in self.machine.devices:
            device.synchronize()

    def _placed_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Binding turns Python data into tensors, which is no part of what is timed either."""
        machine, executable = self.machine, self.machine.executable
        name = self._function
        if not isinstance(name, str) or name not in executable.function_indexes:
            return self._args, self._kwargs
        info = executable.functions[executable.function_indexes[name]]
        args = bind(info, executable.signatures.get(name), self._args, self._kwargs)
        indexes = executable.param_device_indexes.get(name)
        default = machine.device if name in executable.kernels else machine.devices[0]
        devices = [machine.devices[at] for at in indexes] if indexes else [default] * len(args)
        placed = zip(args, devices, strict=True)
        return [map_host_tensors(value, partial(_settle, device)) for value, device in placed], {}


def _settle(device: Device, array: Array) -> Array:
    """A tensor inside a request may be unaligned, and an engine would copy it on every run."""
    if array.flags.writeable:  # A remote tensor, which a kernel may fill.
        return device.to_device(array)
    return frozen(device.copy_in(array))


def _writable(device: Device, array: Array) -> Array:
    return array if is_writable(array) else device.copy_in(array)


def _finish(stream: Generator[Any, None, Any]) -> Any:
    try:
        while True:
            next(stream)
    except StopIteration as end:
        return end.value


def measure(call: Invocation, workspace: Workspace, plan: Call.Measure, timings: Timings) -> None:
    if not (plan.number and plan.repeat):
        raise InvalidArgument("number and repeat must be at least 1")
    if not all(0 <= ms < math.inf for ms in (plan.min_repeat_ms, plan.cooldown_interval_ms)):
        raise InvalidArgument("min_repeat_ms and cooldown_interval_ms must be 0 or more")
    with workspace.host.alone_on(call.machine.device, call.context):
        run, number, shortest = call.warm_up(), plan.number, plan.min_repeat_ms / 1000
        for repeat in range(plan.repeat):
            if repeat:
                _pause(plan.cooldown_interval_ms / 1000, call.context)
            while (elapsed := _time(run, number, call)) < shortest:
                growth = max(1.1 * shortest / max(elapsed, 1e-7), 1.5)
                number = math.ceil(min(number * growth, sys.maxsize))
            timings.seconds.append(elapsed / number)
    timings.number, timings.contended = number, call.context.contended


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
