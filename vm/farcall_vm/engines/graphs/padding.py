"""How a graph's calls of different lengths are joined: the declaration, and its stored form.

It is JSON in the graph's own metadata, so it goes wherever the graph goes, and readers that do not
know of it lose nothing else. Inputs and outputs are named by their positions.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from farcall_vm.bytecode.signature import Signature, ValueSpec, convert_data
from farcall_vm.errors import InvalidArgument

METADATA_KEY = "farcall.padding"
FORMAT_VERSION = 1


class Pad(NamedTuple):
    """How an input is made longer."""

    axis: int
    value: Any
    side: str = "right"


class Cut(NamedTuple):
    """An output's axis that loses as much as `input` was padded, on the same side."""

    axis: int
    input: int


@dataclass(frozen=True)
class Padding:
    """One graph's declaration, by the positions of its inputs and of its outputs."""

    pads: Mapping[int, Pad] = field(default_factory=dict)
    cuts: Mapping[int, Cut] = field(default_factory=dict)

    def checked(self, signature: Signature) -> "Padding":
        """The same with no negative axis, if it fits the signature."""
        pads, cuts = {}, {}
        for position, pad in self.pads.items():
            spec = _tensor_at(signature.inputs, position)
            pads[position] = pad._replace(axis=_free_axis("pad", spec, pad.axis))
            if pad.side not in ("left", "right"):
                raise InvalidArgument(f"a side is 'left' or 'right', not {pad.side!r:.80}")
            try:
                if not isinstance(pad.value, int | float | str):
                    raise TypeError("it is not a number or a string")
                convert_data(pad.value, spec.dtype)
            except (TypeError, ValueError) as error:
                raise InvalidArgument(
                    f"cannot pad {spec} with {pad.value!r:.80}: {error}"
                ) from None
        for position, cut in self.cuts.items():
            spec = _tensor_at(signature.outputs, position)
            cuts[position] = cut._replace(axis=_free_axis("cut", spec, cut.axis))
            if cut.input not in pads:
                name = _tensor_at(signature.inputs, cut.input).name
                raise InvalidArgument(f"{spec.name!r} is cut as {name!r}, which is not padded")
        return Padding(pads, cuts)


def _tensor_at(specs: tuple[ValueSpec, ...], position: object) -> ValueSpec:
    if type(position) is not int or not 0 <= position < len(specs):
        raise InvalidArgument(f"the graph has no input or output {position!r:.80}")
    if (spec := specs[position]).kind != "tensor":
        raise InvalidArgument(f"only tensors are padded and cut, and not {spec}")
    return spec


def _free_axis(verb: str, spec: ValueSpec, axis: object) -> int:
    shape, why = spec.shape, ""
    if type(axis) is not int:
        raise InvalidArgument(f"an axis is a whole number, not {axis!r:.80}")
    if shape is None:
        why = "" if 0 < axis < 64 else "its rank is unknown, so count from its second axis, 1"
    elif not -len(shape) <= axis < len(shape):
        why = "it has no such axis"
    elif (axis := axis % len(shape)) == 0:
        why = "that has its rows"
    elif isinstance(shape[axis], int):
        why = "its size must be free"
    if why:
        raise InvalidArgument(f"cannot {verb} {spec} along axis {axis}: {why}")
    return axis


def write_padding(model: onnx.ModelProto, padding: Padding) -> None:
    contents = {
        "format": FORMAT_VERSION,
        "pad": [{"input": at, **pad._asdict()} for at, pad in sorted(padding.pads.items())],
        "cut": [{"output": at, **cut._asdict()} for at, cut in sorted(padding.cuts.items())],
    }
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {METADATA_KEY: json.dumps(contents)})


def read_padding(model: onnx.ModelProto, signature: Signature) -> Padding:
    """Empty if the graph declares none."""
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if text is None:
        return Padding()
    try:
        contents = json.loads(text)
        if contents["format"] != FORMAT_VERSION:
            raise InvalidArgument(
                f"its padding is declared in format version {contents['format']!r:.20}, "
                f"and this farcall reads version {FORMAT_VERSION}"
            )
        return Padding(
            {pad["input"]: Pad(pad["axis"], pad["value"], pad["side"]) for pad in contents["pad"]},
            {cut["output"]: Cut(cut["axis"], cut["input"]) for cut in contents["cut"]},
        ).checked(signature)
    except InvalidArgument:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InvalidArgument(f"its metadata {METADATA_KEY!r} is malformed") from None
