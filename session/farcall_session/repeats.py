"""Calls that came in a known layout, whose checks and bindings are worked out once."""

import time
from typing import Any

from farcall_session.exchange import Exchange
from farcall_session.layouts import Layout, WrittenLayouts
from farcall_session.operations import arguments_for, check_keywords, with_handles
from farcall_session.results import write_result
from farcall_vm.kernels.library.text import PRINT

_MOST_PLANS = 256
_BRIEF_NS = 500_000


class Plan:
    """How to run the calls of one layout on their machine, and to write their results."""

    def __init__(self, exchange: Exchange, layout: Layout) -> None:
        request, workspace = exchange.request.call, exchange.workspace
        self._machine = machine = workspace.machine(request.machine)
        exchange.context.check()  # Its executable may have had to be loaded again.
        self._layout, self._function = layout, request.function
        self._resolve = workspace.handles.resolve
        self._keeps = request.HasField("keep")
        self._prints = request.prints and PRINT in machine.executable.function_indexes
        self._results = WrittenLayouts(payloads=exchange.is_direct)
        self._run, self._brief_ns = None, 0
        self.is_brief = False  # Nobody would have had time to stop its last call.
        # A layout does not say what a handle stands for, and a number's value may be checked.
        if len(layout.arrays) == len(layout.writers):
            args = layout.values(exchange.holes, self._resolve)
            check_keywords(request, len(args))
            self._run = machine.plan(request.function, args, list(request.keywords))
            if machine.is_bounded(request.function) and not self._keeps:
                self._brief_ns = _BRIEF_NS

    def perform(self, exchange: Exchange, start: int) -> None:
        """Leave the reply `encoded`, or else in the frame, as any other call does."""
        machine, context = self._machine, exchange.context
        args = self._layout.values(exchange.holes, self._resolve)
        exchange.workspace.host.take_turn(machine.device, context)
        if self._prints:
            exchange.forward_prints()
        result: Any
        if self._run is not None:
            result = self._run(context, args)
        else:
            result = machine.invoke(
                self._function, *arguments_for(machine, exchange, args), context
            )
        busy_ns = time.perf_counter_ns() - start
        self.is_brief = busy_ns < self._brief_ns
        if self._keeps:
            exchange.begin_reply()
            result = with_handles(exchange, result)
        request_id = exchange.holes[0].to_bytes(8, "little")
        write_result(exchange, self._results, request_id, busy_ns, result, is_begun=self._keeps)


def repeat(exchange: Exchange, layout: Layout, start: int) -> None:
    plans = exchange.workspace.plans
    if (plan := plans.get(layout)) is None:
        plan = Plan(exchange, layout)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[layout] = plan
    plan.perform(exchange, start)
