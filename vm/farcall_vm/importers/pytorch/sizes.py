"""Sizes at which an export may part from its module.

A trace takes one side of each branch on a size, and notes the condition. ONNX drops those notes.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from farcall_vm.bytecode.signature import Signature
from farcall_vm.importers.pytorch.forward import FlatForward

# Past these, a trial could take more time and memory than the export did.
_MAX_SIZE = 1025
_MAX_ELEMENTS = 2**22
# Conditions past this are about the width of an index.
_UNLIKELY_SIZE = 2**24


class _Place(NamedTuple):
    """A dynamic axis of one input, or a dynamic integer."""

    at: int
    axis: int | None
    size: int
    traced: Any  # a symbol, or an expression such as 2*n
    declared: Any  # its part of `dynamic_shapes`


def resized(forward: FlatForward, program: Any, signature: Signature) -> Iterator[list[Any]]:
    """The example with one dynamic size at a time changed, and past where the trace holds."""
    examples = [item.example for item in forward.inputs]
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    groups: dict[str, list[_Place]] = {}
    conditions: set[Any] = set()
    for name, place, trace in _places(forward, values[-len(examples) :], signature):
        groups.setdefault(name, []).append(place)
        conditions = conditions or _conditions(program, trace)
    every = [place for places in groups.values() for place in places]
    known = {place.traced: place.size for place in every if place.traced.is_Symbol}

    for name, places in groups.items():
        symbols = {place.traced for place in places}
        if not symbols <= known.keys():
            continue
        sizes = {1, places[0].size + 1, *_breaking(conditions, symbols, known)}
        allowed = [size for size in sizes if all(_allows(p.declared, size) for p in places)]
        for size in sorted({*allowed} - {places[0].size}):
            if size > _reach(examples[places[0].at], places[0]):
                doubt = f"the export of {forward.name} may not hold where {name} is {size} or more"
                warnings.warn(f"{doubt}, which is too large to check", stacklevel=5)
                break
            now = known | dict.fromkeys(symbols, size)
            moved = [place for place in every if place.traced.free_symbols & symbols]
            if all(place.traced.free_symbols <= now.keys() for place in moved):
                yield _with_sizes(examples, {p[:2]: int(p.traced.subs(now)) for p in moved})
        # The trace may have taken for one size what the caller named as two.
        labels = [getattr(place.declared, "__name__", place.declared) for place in places]
        for label in sorted({label for label in labels if isinstance(label, str)})[1:]:
            apart = [place for place, its in zip(places, labels, strict=True) if its == label]
            for size in 1, places[0].size + 1:
                if _allows(apart[0].declared, size):
                    yield _with_sizes(examples, {place[:2]: size for place in apart})


def _places(
    forward: FlatForward, values: Sequence[Any], signature: Signature
) -> Iterator[tuple[str, _Place, Any]]:
    """Each with its name, and the trace's record of sizes."""
    for at, (item, value) in enumerate(zip(forward.inputs, values, strict=False)):
        if isinstance(value, torch.SymInt):
            place = _Place(at, None, item.example, value.node.expr, item.axes)
            yield item.name, place, value.node.shape_env
        elif isinstance(value, torch.Tensor) and item.example.numel():
            for axis, name in enumerate(signature.inputs[at].shape or ()):
                if isinstance(name, str) and (node := getattr(value.shape[axis], "node", None)):
                    by_axis = isinstance(item.axes, Mapping)
                    declared = item.axes.get(axis) if by_axis else item.axes[axis]
                    place = _Place(at, axis, item.example.shape[axis], node.expr, declared)
                    yield name, place, node.shape_env


def _conditions(program: Any, trace: Any) -> set[Any]:
    noted = [
        *trace.guards,
        *(one for some in trace.deferred_runtime_asserts.values() for one in some),
    ]
    conditions = {note.expr.xreplace(trace.replacements) for note in noted}
    for size, holds in program.range_constraints.items():
        if holds.lower.is_Integer:
            conditions.add(size >= holds.lower)
        if holds.upper.is_Integer:
            conditions.add(size <= holds.upper)
    return conditions


def _breaking(conditions: set[Any], symbols: set[Any], known: dict[Any, int]) -> Iterator[int]:
    """For each condition, a size near the example's that breaks it, if its numbers suggest one."""
    size = known[next(iter(symbols))]
    for condition in conditions:
        involved = condition.free_symbols
        if not involved & symbols or not involved <= known.keys():
            continue
        numbers = {abs(int(number)) for number in condition.atoms(sympy.Integer)}
        numbers = (numbers | {known[symbol] for symbol in involved}) - {0}
        guesses = {near for n in numbers for near in (n, size + n, size - size % n + n)}
        guesses |= {guess + step for guess in guesses for step in (-1, 1)}
        for guess in sorted(guesses, key=lambda guess: (abs(guess - size), -guess)):
            now = known | dict.fromkeys(symbols, guess)
            if 0 < guess < _UNLIKELY_SIZE and _is_false(condition, now):
                yield guess
                break


def _is_false(condition: Any, sizes: dict[Any, int]) -> bool:
    try:
        return not condition.xreplace({key: sympy.Integer(n) for key, n in sizes.items()})
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # It divides by zero, say.
        return False


def _allows(declared: Any, size: int) -> bool:
    low, high = getattr(declared, "min", None), getattr(declared, "max", None)
    return bool((low or 0) <= size <= (high or math.inf))


def _reach(example: Any, place: _Place) -> int:
    elements = 1 if place.axis is None else example.numel()
    return max(2 * place.size + 1, min(_MAX_SIZE, (place.size or 1) * _MAX_ELEMENTS // elements))


def _with_sizes(examples: Sequence[Any], sizes: dict[tuple[int, int | None], int]) -> list[Any]:
    inputs = list(examples)
    for (at, axis), size in sizes.items():
        if axis is None:
            inputs[at] = size
        else:
            picks = torch.arange(max(size, 0), device=inputs[at].device) % inputs[at].shape[axis]
            inputs[at] = inputs[at].index_select(axis, picks)
    return inputs
