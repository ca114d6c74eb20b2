"""Calls that came in a known layout, whose checks and bindings are worked out once."""

import time
from collections.abc import Iterable
from operator import call
from typing import Any

from farcall_session.exchange import Exchange
from farcall_session.holes import NOT_PLACED, kinds_of, padded
from farcall_session.layouts import Layout, WrittenLayouts
from farcall_session.operations import arguments_for, check_keywords, with_handles
from farcall_vm.kernels.library.text import PRINT
from farcall_vm.wire.tensors import Payload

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


def write_result(
    exchange: Exchange,
    layouts: WrittenLayouts,
    padded_id: bytes,
    busy_ns: int,
    result: Any,
    *,
    is_begun: bool = False,
) -> None:
    """Leave the reply `encoded` if one of the layouts fits it, or else in the frame."""
    values = result if type(result) is tuple else (result,)
    kinds = kinds_of(values)
    key = kinds, values is result, not (rows := exchange.batch_rows)
    layout = layouts.by_key.get(key) if exchange.news is None else None
    if layout is not None and not (len(layout.arrays) > 1 and _has_twins(values, layout)):
        filling: Iterable[bytes] = map(call, layout.writers, values)
        if rows:
            filling = *filling, padded(rows)
        if not layout.large:
            exchange.encoded = layout.template % (padded_id, padded(busy_ns), *filling)
            return
        exchange.encoded = layout.template % (padded_id, NOT_PLACED, padded(busy_ns), *filling)
        exchange.outgoing = payload = Payload()
        for at in layout.large:
            payload.append(values[at])
        return
    exchange.write([result], exchange.reply if is_begun else exchange.begin_reply())
    if kinds is not None:
        exchange.reply.batch_rows = rows
        if exchange.outgoing is not None and exchange.outgoing.parts:
            exchange.reply.payload.size = exchange.outgoing.size
        layouts.learn(key, kinds, exchange.frame)


def _has_twins(values: tuple[Any, ...], layout: Layout) -> bool:
    """An array that is returned twice reaches the caller as one, which holes cannot say."""
    return len({id(values[at]) for at in layout.arrays}) < len(layout.arrays)


def repeat(exchange: Exchange, layout: Layout, start: int) -> None:
    plans = exchange.workspace.plans
    if (plan := plans.get(layout)) is None:
        plan = Plan(exchange, layout)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[layout] = plan
    plan.perform(exchange, start)
