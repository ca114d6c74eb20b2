"""Joining the calls of a linked model, and cutting its results back, as it declares."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from farcall_session.models.joining import Joiner, Part, may_have_rows
from farcall_vm.bytecode.signature import Signature, ValueSpec, bind
from farcall_vm.dtypes import Array
from farcall_vm.engines.graphs.padding import read_padding
from farcall_vm.engines.graphs.structure import parse_model
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine

_ALL = slice(None)


class Share(NamedTuple):
    """One call's part of a batch's results. Its `pieces` are views of the `joined` tensors."""

    pieces: list[Array]
    joined: list[Array]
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
        # Outputs that are cut alike share the work of finding where.
        self._ways = list(dict.fromkeys([None, *self.cuts.values()]))
        self._way_of = [self._ways.index(self.cuts.get(at)) for at in range(len(signature.outputs))]

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Part | None:
        part = self.part_of(swapped(bind(self.info, self.signature, args), self.input_axes))
        # A result is cut by a padded input, which must then be there.
        return part if part is not None and len(part.lengths) == len(self.pads) else None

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
        return [output[indexes[way]] for output, way in zip(outputs, self._way_of, strict=True)]

    def still_joined(self, parts: Sequence[Part], shares: Sequence[Share]) -> dict[int, Array]:
        """By position: the last batch's results that all of its calls now pass back, uncopied."""
        first, kept = shares[0], {}
        if any(s.joined is not first.joined or s.place != at for at, s in enumerate(shares)):
            return {}
        outputs = {id(piece): at for at, piece in enumerate(first.pieces)}
        pairs = [(part.args, share.pieces) for part, share in zip(parts, shares, strict=True)]
        for position in parts[0].stacked if first.calls == len(shares) else ():
            at = outputs.get(id(parts[0].args[position]))
            if at is None or any(args[position] is not pieces[at] for args, pieces in pairs):
                continue
            if (cut := self.cuts.get(at)) is not None:
                pad, joined = self.pads.get(position), first.joined[at]
                if pad is None or (pad.axis, pad.side) != (cut.axis, self.pads[cut.input].side):
                    continue
                if all(pieces[at].shape[cut.axis] < joined.shape[cut.axis] for _, pieces in pairs):
                    continue
            kept[position] = first.joined[at]
        return kept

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
