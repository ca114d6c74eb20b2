"""Calls that came in a known layout, whose checks and bindings are worked out once."""

import time

import numpy as np

from farcall_session.exchange import Exchange
from farcall_session.layouts import WrittenLayouts, kinds_of, padded
from farcall_session.operations import check_keywords

_MOST_PLANS = 256
_BRIEF_NS = 500_000


class Plan:
    """How to run the calls of one layout on their machine, and to write their results."""

    def __init__(self, exchange: Exchange) -> None:
        call = exchange.request.call
        machine = exchange.workspace.machine(call.machine)
        exchange.context.check()  # Its executable may have had to be loaded again.
        check_keywords(call, len(exchange.args))
        self._device = machine.device
        self._run = machine.plan(call.function, exchange.args, list(call.keywords))
        self._results = WrittenLayouts()
        self._brief_ns = _BRIEF_NS if machine.is_bounded(call.function) else 0
        self.is_brief = False  # Nobody would have had time to stop its last call.

    def perform(self, exchange: Exchange, start: int) -> None:
        """Leave the reply `encoded`, or else in the frame, as any other call does."""
        exchange.workspace.host.take_turn(self._device, exchange.context)
        result = self._run(exchange.context, exchange.args)
        busy_ns = time.perf_counter_ns() - start
        self.is_brief = busy_ns < self._brief_ns
        arrays = result if type(result) is tuple else (result,)
        kinds = kinds_of(arrays)
        key = kinds, arrays is result
        if (layout := self._results.by_key.get(key)) is not None:
            exchange.encoded = layout.template % (
                exchange.padded_id.to_bytes(8, "little"),
                padded(busy_ns),
                *map(np.ndarray.tobytes, arrays),
            )
            return
        exchange.write([result], exchange.begin_reply())
        if kinds is not None:
            self._results.learn(key, kinds, exchange.frame)


def repeat(exchange: Exchange, start: int) -> None:
    plans = exchange.workspace.plans
    if (plan := plans.get(exchange.layout)) is None:
        plan = Plan(exchange)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[exchange.layout] = plan
    plan.perform(exchange, start)
