"""Writing a call's result, or a stream's value, in a layout where one fits."""

from collections.abc import Iterable
from operator import call
from typing import Any

from farcall_session.exchange import Exchange
from farcall_session.holes import LARGEST_PADDED, NOT_PLACED, kinds_of, padded
from farcall_session.layouts import Layout, WrittenLayouts
from farcall_vm.wire.tensors import Payload


def write_result(
    exchange: Exchange,
    layouts: WrittenLayouts,
    padded_id: bytes,
    busy_ns: int,
    result: Any,
    *,
    is_begun: bool = False,
    more: bool = False,
) -> None:
    """Leave the reply `encoded` if one of the layouts fits it, or else in the frame.

    The layouts are either all for replies with `more`, or all for those without.
    """
    values = result if type(result) is tuple else (result,)
    kinds = kinds_of(values)
    key = kinds, values is result, not (rows := exchange.batch_rows)
    may_fit = exchange.news is None and exchange.id <= LARGEST_PADDED
    layout = layouts.by_key.get(key) if may_fit else None
    if layout is not None and not (len(layout.arrays) > 1 and _has_twins(values, layout)):
        exchange.reply = layout.reply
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
    exchange.reply.more = more
    if kinds is not None:
        exchange.reply.batch_rows = rows
        if exchange.outgoing is not None and exchange.outgoing.parts:
            exchange.reply.payload.size = exchange.outgoing.size
        layouts.learn(key, kinds, exchange.frame)


def _has_twins(values: tuple[Any, ...], layout: Layout) -> bool:
    """An array that is returned twice reaches the caller as one, which holes cannot say."""
    return len({id(values[at]) for at in layout.arrays}) < len(layout.arrays)
