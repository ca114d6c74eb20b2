"""A joined run that is like the last, and so needs no queueing, grouping or checks."""

from collections.abc import Sequence
from itertools import accumulate, chain, count
from operator import attrgetter, is_

from farcall_session.models.linked_batcher import LinkedBatcher
from farcall_session.models.linked_joining import Share
from farcall_vm.context import CallContext
from farcall_vm.devices.access import frozen
from farcall_vm.dtypes import Array
from farcall_vm.machine.frames import ModelCall

_FORM = attrgetter("__class__", "shape", "dtype")
_NAME, _ARGS = attrgetter("name"), attrgetter("args")


def forms_of(calls: Sequence[ModelCall | None]) -> object:
    """None unless each is a call, and passes nothing but tensors."""
    try:
        args = list(map(_ARGS, calls))
        return [*map(_NAME, calls), *map(len, args), *map(_FORM, chain(*args))]
    except AttributeError:
        return None


class Lockstep:
    """The batch that ran last, for as long as its calls come back with tensors of the same `forms`.

    It keeps their `shares` up to date, so that any later batch can go on from them.
    """

    def __init__(
        self, batcher: LinkedBatcher, forms: object, rows: list[int], shares: list[Share]
    ) -> None:
        self.forms = forms
        self.rows = sum(rows)
        self._batcher = batcher
        self._shares = shares
        ends = list(accumulate(rows))
        spans, axes = list(map(slice, [0, *ends], ends)), batcher.joiner.output_axes
        # Both by result: each call's piece, and where it lies.
        self._pieces = list(zip(*(share.pieces for share in shares), strict=True))
        self._places = [
            [(*[slice(None)] * axes.get(at, 0), span) for span in spans]
            for at in range(len(self._pieces))
        ]

    def run(self, calls: Sequence[ModelCall], context: CallContext) -> None:
        """Give the calls their results. If this raises, nothing has changed."""
        result, outputs = self._batcher.invoke(self._join(calls), context)
        self._batcher.check_rows(outputs, self.rows)
        self._shares[0].joined[:] = outputs
        whole = result if type(result) is tuple else (result,)
        cuts = zip(whole, self._places, strict=True)
        self._pieces = [tuple(map(each.__getitem__, places)) for each, places in cuts]
        by_call = zip(*self._pieces, strict=True)
        for call, share, pieces in zip(calls, self._shares, by_call, strict=True):
            share.pieces[:] = pieces
            call.result = pieces if whole is result else pieces[0]

    def _join(self, calls: Sequence[ModelCall]) -> list[Array]:
        """With their rows first. A result that all pass back is not copied."""
        joiner, first, joined = self._batcher.joiner, self._shares[0], []
        results, may_stay = dict(zip(map(id, first.pieces), count())), joiner.may_stay
        for position, arrays in enumerate(zip(*map(_ARGS, calls), strict=True)):
            at = results.get(id(arrays[0]), -1)
            if at >= 0 and all(map(is_, arrays, self._pieces[at])) and may_stay((position, at)):
                joined.append(first.joined[at])
            else:
                axis = joiner.input_axes.get(position, 0)
                joined.append(frozen(joiner.xp.concatenate(arrays, axis)).swapaxes(0, axis))
        return joined
