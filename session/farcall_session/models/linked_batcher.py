"""The checks for a linked model, whose lengths may be new at every step."""

import operator
from typing import Any

from farcall_session.models.batcher import Batch, Batcher, PaddingCheck, Shapes
from farcall_session.models.linked_joining import LinkedJoiner, Share, swapped
from farcall_vm.context import CallContext
from farcall_vm.dtypes import Array


class LinkedBatcher(Batcher):
    """A batcher that cuts results as the model declares, and gives each call a `Share`.

    A check of padding covers calls no shorter than the one that ran alone, with up to twice its
    padding, until the batch's length passes a power of two, where models change if they do.
    Padding that the model wrote itself, in a result that stayed joined, is checked apart from
    fresh padding. So is a call whose inputs are padded unevenly, which may be no valid call alone.
    """

    joiner: LinkedJoiner

    def invoke(self, args: list[Any], context: CallContext) -> tuple[Any, list[Array]]:
        joiner = self.joiner
        args = swapped(args, joiner.input_axes)
        result = self._machine.run_model(joiner.info.name, args, context)
        outputs = list(result) if type(result) is tuple else [result]
        for at, axis in (
            *joiner.output_axes.items(),
            *((a, c.axis) for a, c in joiner.cuts.items()),
        ):
            if outputs[at].ndim <= axis:
                raise self._refusal(f"result {at} has no axis {axis}")
        return result, swapped(outputs, joiner.output_axes)

    def _split(
        self, batch: Batch, must_check: bool, checks: dict[int, PaddingCheck], context: CallContext
    ) -> list[Any]:
        joiner, longest, shares = self.joiner, batch.longest, []
        positions = sorted(joiner.pads)
        shapes = self._beyond_padding(batch.outputs, dict(zip(positions, longest, strict=True)))
        powers = [(length - 1).bit_length() for length in longest]
        circumstances = hash((batch.parts[0].key, batch.kept, *powers))
        for place, (part, span) in enumerate(zip(batch.parts, batch.spans, strict=True)):
            extras = list(map(operator.sub, longest, part.lengths))
            pieces = joiner.cut(batch.outputs, span, dict(zip(positions, extras, strict=True)))
            own = swapped(pieces, joiner.output_axes)
            shares.append(Share(own, batch.outputs, place, len(batch.parts)))
            if not any(extras):
                if must_check:
                    self._compare(part, pieces, [], False, context)
                continue
            key = hash((circumstances, *map([0, *extras].index, extras)))
            known = checks.get(key) or self._padded.get(key)
            known = known if known and known.shapes == shapes else None
            is_covered = (
                known is not None
                and all(map(operator.le, known.shortest, part.lengths))
                and all(map(operator.le, extras, known.longest))
            )
            if must_check or not is_covered:
                self._compare(part, pieces, [], True, context)
            if not is_covered and (self._independent or not joiner.is_all_padding(part)):
                least, most = part.lengths, tuple(2 * extra for extra in extras)
                if known is not None:
                    least = tuple(map(min, least, known.shortest))
                    most = tuple(map(max, most, known.longest))
                checks[key] = PaddingCheck(shapes, most, least)
        return shares

    def _beyond_padding(self, outputs: list[Array], lengths: dict[int, int]) -> Shapes:
        """The results' shapes, less what the declaration explains. They must not change."""
        shapes = [output.shape[1:] for output in outputs] if lengths else []
        for at, (axis, position) in self.joiner.cuts.items():
            shape = shapes[at]
            shapes[at] = *shape[: axis - 1], shape[axis - 1] - lengths[position], *shape[axis:]
        return shapes
