"""`farcall.padded`, which declares beside a model how its calls of different lengths are joined."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.errors import InvalidArgument

_PAD = "pad is {input: (axis, value)} or {input: (axis, value, side)}"
_CUT = "cut is {output: (axis, padded input)}"


def padded(
    model: Executable,
    pad: Mapping[str, Sequence[Any]],
    cut: Mapping[str, Sequence[Any]] | None = None,
    *,
    side: str = "right",
) -> Executable:
    """The same ONNX model, whose calls from a published script can be joined at any lengths.

    `pad` is `{input: (axis, value)}`, and a third item overrides `side`. `cut` is
    `{output: (axis, input)}`: that axis loses as much as that input was padded, on the same side.
    In a name, `*` stands for any text.
    """
    # These load onnx, which `import farcall` must not.
    from farcall_vm.engines.graphs.padding import Cut, Pad, Padding, write_padding
    from farcall_vm.engines.graphs.structure import parse_model

    kernel = model.kernels.get(model.entry) if isinstance(model, Executable) else None
    if kernel is None or kernel.format != "onnx" or model.entry not in model.signatures:
        raise InvalidArgument(
            f"padded takes an ONNX model from load or from_torch, not {model!r:.200}"
        )
    signature = model.signatures[model.entry]
    pads, cuts = {}, {}
    for position, rule in _by_position(pad, signature.inputs, _PAD):
        match rule:
            case [axis, value, *own] if len(own) < 2:
                pads[position] = Pad(_plain(axis), _plain(value), own[0] if own else side)
            case _:
                raise InvalidArgument(f"{_PAD}, but {rule!r:.200} came")
    for position, rule in _by_position({} if cut is None else cut, signature.outputs, _CUT):
        match rule:
            case [axis, str(name)]:
                cuts[position] = Cut(_plain(axis), _matches(name, signature.inputs)[0])
            case _:
                raise InvalidArgument(f"{_CUT}, but {rule!r:.200} came")
    graph = parse_model(kernel.code)
    write_padding(graph, Padding(pads, cuts).checked(signature))
    kernel = replace(kernel, code=Blob(graph.SerializeToString(deterministic=True)))
    return replace(model, kernels={**model.kernels, model.entry: kernel})


def _by_position(rules: object, specs: Sequence[ValueSpec], form: str) -> Iterator[tuple[int, Any]]:
    if not isinstance(rules, Mapping) or not all(isinstance(name, str) for name in rules):
        raise InvalidArgument(f"{form}, but {rules!r:.200} came")
    named: dict[int, str] = {}
    for name, rule in rules.items():
        for position in _matches(name, specs):
            if named.setdefault(position, name) != name:
                raise InvalidArgument(
                    f"both {named[position]!r} and {name!r} name {specs[position].name!r}"
                )
            yield position, rule


def _matches(name: str, specs: Sequence[ValueSpec]) -> list[int]:
    pattern = re.compile(".*".join(map(re.escape, name.split("*"))))
    if not (found := [at for at, spec in enumerate(specs) if pattern.fullmatch(spec.name)]):
        names = ", ".join(spec.name for spec in specs)
        raise InvalidArgument(f"{name!r:.200} names none of {names:.400}")
    return found


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
