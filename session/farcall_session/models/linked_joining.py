"""Joining the calls of a linked model, and cutting its results back, as it declares."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, groupby
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np

from farcall_session.models.joining import Joiner, Part, may_have_rows
from farcall_vm.bytecode.signature import Signature, ValueSpec, bind
from farcall_vm.dtypes import STRING, Array
from farcall_vm.engines.graphs.padding import read_padding
from farcall_vm.engines.graphs.structure import parse_model
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine

_ALL = slice(None)
_FORM = attrgetter("shape", "dtype")


class Share(NamedTuple):
    """One call's part of a batch's results. Its `pieces` are views of the `joined` tensors."""

    pieces: list[Array]  # as the script gets them
    joined: list[Array]  # with their rows first
    place: int  # among the batch's calls
    calls: int


class LinkedJoiner(Joiner):
    """A joiner for an ONNX graph that a script calls.

    A tensor whose rows lie along a later axis, as an LSTM's state does, is seen with them first.
    """

    def __init__(self, machine: VirtualMachine, name: str) -> None:
        super().__init__(machine.executable, name)
        if (signature := self.signature) is None or not signature.outputs:
            raise InvalidArgument("its inputs and outputs are not declared")
        for spec in signature.outputs:
            if spec.kind != "tensor" or spec.optional:
                raise InvalidArgument(f"its output {spec} is not always a tensor")
        self.xp = machine.device.xp
        padding = read_padding(parse_model(machine.executable.kernels[name].code), signature)
        self.pads, self.cuts = dict(padding.pads), padding.cuts
        self.input_axes, self.output_axes = _row_axes(signature)
        if any(self.input_axes.get(at) == pad.axis for at, pad in self.pads.items()):
            raise InvalidArgument("it is padded along its rows")
        self.inputs = tuple(
            _rows_first(spec, self.input_axes.get(at)) for at, spec in enumerate(self.inputs)
        )
        self._may_have_rows = list(map(may_have_rows, self.inputs))
        self._runs = self._find_runs()
        self.may_stay = cache(self._lies_alike)
        # Outputs that are cut alike share the work of finding where.
        self._ways = list(dict.fromkeys([None, *self.cuts.values()]))
        self._way_of = [self._ways.index(self.cuts.get(at)) for at in range(len(signature.outputs))]

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Part | None:
        # Arrays are checked once they are joined: one that does not fit is joined only to its like.
        if len(args) != len(self.inputs) or set(map(type, args)) != {np.ndarray}:
            args = bind(self.info, self.signature, args)
        args = swapped(list(args), self.input_axes)
        part = self.part_of(args, self._alike(args) if self._runs else None)
        # A result is cut by a padded input, which must then be there.
        return part if part is not None and len(part.lengths) == len(self.pads) else None

    def _find_runs(self) -> list[range]:
        """A decoder has dozens of caches of one form, which need not be looked at one by one."""

        def kind(at: int) -> object:
            spec = self.inputs[at]
            is_plain = self._may_have_rows[at] and not spec.has_default and spec.dtype != STRING
            return (self.pads[at], spec.dtype, spec.shape) if at in self.pads and is_plain else at

        groups = [list(group) for _, group in groupby(range(len(self.inputs)), kind)]
        runs = [range(group[0], group[-1] + 1) for group in groups]
        return runs if len(runs) < len(self.inputs) else []

    def _alike(self, args: list[Any]) -> list[range] | None:
        """Those runs, if these arrays are indeed alike within each."""
        try:
            forms = list(map(_FORM, args))
        except AttributeError:  # An optional input is None.
            return None
        is_alike = all(forms[r.start : r.stop].count(forms[r.start]) == len(r) for r in self._runs)
        return self._runs if is_alike else None

    def count_rows(self, args: Sequence[Any]) -> int:
        """Without the cost of `prepare`."""
        at = self._may_have_rows.index(True)
        shape, axis = getattr(args[at], "shape", ()), self.input_axes.get(at, 0)
        return int(shape[axis]) if axis < len(shape) else 1

    def cut(self, outputs: list[Array], rows: slice, padding: Mapping[int, int]) -> list[Array]:
        """One call's pieces. `padding` says by how much each of its inputs was made longer."""
        indexes: list[Any] = [rows]
        for axis, position in filter(None, self._ways):
            extra = padding[position]
            own = (
                slice(extra, None) if self.pads[position].side == "left" else slice(-extra or None)
            )
            indexes.append((rows, *[_ALL] * (axis - 1), own))
        return list(map(getitem, outputs, map(indexes.__getitem__, self._way_of)))

    def still_joined(
        self, calls: Sequence[Sequence[Any]], shares: Sequence[Share]
    ) -> dict[int, Array]:
        """By position: the last batch's results that all of its calls now pass back, uncopied."""
        first, kept = shares[0], {}
        if first.calls != len(shares) or any(
            share.joined is not first.joined or share.place != at for at, share in enumerate(shares)
        ):
            return {}
        found = list(map(dict(zip(map(id, first.pieces), count())).get, map(id, calls[0])))
        pairs = [(position, at) for position, at in enumerate(found) if at is not None]
        if not pairs:
            return {}
        passed, given = (itemgetter(*each, each[0]) for each in zip(*pairs, strict=True))
        for args, share in zip(calls, shares, strict=True):
            if not all(map(is_, passed(args), given(share.pieces))):
                pairs = [pair for pair in pairs if args[pair[0]] is share.pieces[pair[1]]]
        # The last call is the longest, and padding goes no further than that.
        joined, last = first.joined, shares[-1].pieces
        for position, at in filter(self.may_stay, pairs):
            cut = self.cuts.get(at)
            if cut is None or last[at].shape[cut.axis] == joined[at].shape[cut.axis]:
                kept[position] = joined[at]
        return kept

    def _lies_alike(self, pair: tuple[int, int]) -> bool:
        """Whether an input, and an output that is passed for it, are joined in the same way."""
        position, at = pair
        if self.input_axes.get(position) != self.output_axes.get(at):
            return False
        if (cut := self.cuts.get(at)) is None:
            return True
        pad = self.pads.get(position)
        return pad is not None and (pad.axis, pad.side) == (cut.axis, self.pads[cut.input].side)

    def _bucket(self, length: int) -> int:
        """Lengths that grow would part at the end of each bucket."""
        return 0


def swapped(values: list[Any], axes: Mapping[int, int]) -> list[Any]:
    """With those axes first, or back in their places."""
    if not axes:
        return values
    return [
        value.swapaxes(0, axes[at]) if at in axes and value is not None else value
        for at, value in enumerate(values)
    ]


def _row_axes(signature: Signature) -> tuple[dict[int, int], dict[int, int]]:
    """For inputs and for outputs: where the one size is that they all name, unless it is first."""
    free = [s.shape for s in signature.inputs if not all(type(n) is int for n in s.shape or ())]
    shapes = [shape or () for shape in (*free, *(spec.shape for spec in signature.outputs))]
    names = [n for n in shapes[0] if type(n) is str and all(s.count(n) == 1 for s in shapes)]
    if len(names) != 1:
        names = [name for name in names if "batch" in name.lower()]
    if len(names) != 1:
        return {}, {}

    def axes(specs: Sequence[ValueSpec]) -> dict[int, int]:
        shapes = enumerate(spec.shape or () for spec in specs)
        return {at: shape.index(names[0]) for at, shape in shapes if names[0] in shape[1:]}

    return axes(signature.inputs), axes(signature.outputs)


def _rows_first(spec: ValueSpec, axis: int | None) -> ValueSpec:
    if axis is None:
        return spec
    shape = list(spec.shape or ())
    shape[0], shape[axis] = shape[axis], shape[0]
    return replace(spec, shape=tuple(shape))
