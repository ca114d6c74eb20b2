"""Inputs that an export has not seen, near enough to its example for the module to accept them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from farcall_vm.bytecode.signature import Signature
from farcall_vm.importers.pytorch.forward import FlatForward

# Past these, a trial could take more time and memory than the export did.
_MAX_SIZE = 1025
_MAX_ELEMENTS = 2**22


def fresh(example: Any, random: Any) -> Any:
    """Other values within the example's range, so that indices and probabilities stay valid."""
    if not isinstance(example, torch.Tensor) or not example.numel() or example.is_complex():
        return example
    values = example.detach().cpu()
    if values.is_floating_point():
        values = values.double()
        low, high = values.nan_to_num(0, 0, 0).aminmax()
        if low == high:
            low, high = (low / 2, low) if low else (-1, 1)
        elif ((values == low) | (values == high) | values.isinf()).all() and low * high == 0:
            return example  # a mask
        drawn = low + (high - low) * torch.rand(values.shape, generator=random, dtype=values.dtype)
        values = torch.where(values.isfinite(), drawn, values)
    elif not values.any():
        values = torch.randint(2, values.shape, generator=random) * (values.dtype != torch.bool)
    elif values.ndim and len(values.unique()) > 2 and not values.equal(values.sort().values):
        # Not masks, positions or offsets, whose order has a meaning.
        values = values[..., torch.randperm(values.shape[-1], generator=random)]
    return values.to(example)


def resized(forward: FlatForward, program: Any, signature: Signature) -> Iterator[list[Any]]:
    """The example with one dynamic axis at a time changed, and past where the trace holds."""
    examples = [item.example for item in forward.inputs]
    axes: dict[str, list[tuple[int, int]]] = {}
    for at, spec in enumerate(signature.inputs):
        for axis, name in enumerate(spec.shape or ()):
            if isinstance(name, str):
                axes.setdefault(name, []).append((at, axis))
    traced = program.graph.find_nodes(op="placeholder")[-len(examples) :]
    for name, places in axes.items():
        # An axis such as 2*n cannot change alone, nor can n.
        if any(name in other for other in axes if not other.isidentifier()):
            continue
        if not all(examples[at].numel() for at, _ in places):
            continue
        at, axis = places[0]
        size = examples[at].shape[axis]
        sizes = {1, size + 1}
        symbol = getattr(traced[at].meta["val"].shape[axis], "node", None)
        if symbol and (holds := program.range_constraints.get(symbol.expr)):
            sizes |= {max(1, int(holds.lower) - 1), int(min(holds.upper, _MAX_SIZE)) + 1}
        low, high = _declared_range(forward.inputs[at].axes, axis)
        high = min(
            high, max(size + 1, min(_MAX_SIZE, size * _MAX_ELEMENTS // examples[at].numel()))
        )
        for other in sorted(sizes - {size}):
            if low <= other <= high:
                yield _with_size(examples, places, other)


def _declared_range(axes: Any, axis: int) -> tuple[float, float]:
    declared = axes.get(axis) if isinstance(axes, Mapping) else axes[axis]
    return getattr(declared, "min", None) or 0, getattr(declared, "max", None) or math.inf


def _with_size(examples: Sequence[Any], places: list[tuple[int, int]], size: int) -> list[Any]:
    inputs = list(examples)
    for at, axis in places:
        picks = torch.arange(size, device=inputs[at].device) % inputs[at].shape[axis]
        inputs[at] = inputs[at].index_select(axis, picks)
    return inputs
