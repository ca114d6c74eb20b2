"""Runs calls as one and splits the result, checking that each gets what it would get alone."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from farcall_session.models.joining import Joiner, Part
from farcall_vm.context import CallContext
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.objects.values import ADT

# For each result: its axes that grow with padding, and the padded input that each follows.
Trims: TypeAlias = list[list[tuple[int, int]]]

# As a share of a result's largest value. Engines round differently at different batch sizes.
_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 5e-2
_NOISE = 1e-6
_REMEMBERED_CHECKS = 256


class CannotBatch(InvalidArgument):
    def __init__(self, function: str, reason: str) -> None:
        super().__init__(f"{function} cannot be batched: {reason}")


class Batcher:
    """The first calls with each setting, padded in each new way or not, are also run alone."""

    def __init__(self, machine: VirtualMachine, joiner: Joiner, *, low_precision: bool) -> None:
        self.joiner = joiner
        self._machine = machine
        self._low_precision = low_precision
        self._trims: dict[Hashable, Trims] = {}

    def run(self, parts: Sequence[Part], context: CallContext) -> list[Any]:
        """Each part's result. Raises `CannotBatch` if joining them is seen to change any."""
        result, outputs = self.invoke(self.joiner.join(parts), context)
        total = sum(part.rows for part in parts)
        self.check_rows(outputs, total)
        longest = tuple(map(max, zip(*(part.lengths for part in parts), strict=True)))
        learnt: dict[Hashable, Trims] = {}
        # A flag may change what the function does. A hash keeps no long argument in memory.
        setting = hash(parts[0].setting)
        results, start = [], 0
        for part in parts:
            pieces = [output[start : start + part.rows] for output in outputs]
            start += part.rows
            growth = list(zip(part.lengths, longest, strict=True))
            # Inputs that grow alike cannot be told apart in a result, and need not be.
            pattern = tuple([growth.index(g) if g[0] < g[1] else -1 for g in growth])
            trims = self._trims.get((setting, pattern))
            if trims is None:
                trims = learnt[setting, pattern] = self._compare(part, pieces, growth, context)
            results.append(_refill(result, self._trim(pieces, trims, growth)))
        if learnt and len(self._trims) >= _REMEMBERED_CHECKS:
            self.forget()
        self._trims.update(learnt)
        return results

    def forget(self) -> None:
        self._trims.clear()

    def invoke(self, args: list[Any], context: CallContext) -> tuple[Any, list[Array]]:
        """The result, and the tensors in it."""
        outputs: list[Array] = []

        def collect(value: Any) -> None:
            if isinstance(value, np.ndarray | np.generic):
                return outputs.append(np.asarray(value))
            for device in self._machine.devices:
                if device.holds(value):
                    return outputs.append(device.to_host(value))
            raise self._refusal(
                f"it returns a value of type {type(value).__name__}, which has no rows"
            )

        result = self._machine.invoke("", args, None, context)
        _map_leaves(result, collect)
        return result, outputs

    def check_rows(self, outputs: list[Array], rows: int) -> None:
        for index, output in enumerate(outputs):
            if output.shape[:1] != (rows,):
                shape = list(output.shape)
                raise self._refusal(f"result {index} has shape {shape} for a batch of {rows}")

    def _compare(
        self, part: Part, pieces: list[Array], growth: list[tuple[int, int]], context: CallContext
    ) -> Trims:
        _, alone = self.invoke(part.args, context)
        if [array.ndim for array in alone] != [piece.ndim for piece in pieces]:
            raise self._refusal("the number or the rank of its results changes in a batch")
        trims: Trims = []
        for index, (wanted, piece) in enumerate(zip(alone, pieces, strict=True)):
            sizes = enumerate(zip(wanted.shape, piece.shape, strict=True))
            changes = [(axis, change) for axis, change in sizes if change[0] != change[1]]
            if any(axis == 0 or change not in growth for axis, change in changes):
                raise self._refusal(
                    f"a call's result {index} has shape {list(wanted.shape)} alone, "
                    f"but {list(piece.shape)} in a batch"
                )
            trims.append([(axis, growth.index(change)) for axis, change in changes])
        for index, piece in enumerate(self._trim(pieces, trims, growth)):
            # A function that draws random numbers does not even agree with itself.
            if not self._agree(alone[index], piece) and self._agree(
                alone[index], self.invoke(part.args, context)[1][index]
            ):
                padded = any(length < longest for length, longest in growth)
                cause = "padding or other rows" if padded else "other calls' rows"
                raise self._refusal(f"{cause} change the values of result {index}")
        return trims

    def _trim(
        self, pieces: list[Array], trims: Trims, growth: list[tuple[int, int]]
    ) -> list[Array]:
        if not any(trims):
            return pieces
        trimmed = []
        for index, (piece, axes) in enumerate(zip(pieces, trims, strict=True)):
            for axis, source in axes:
                length, longest = growth[source]
                if piece.shape[axis] != longest:
                    raise self._refusal(f"axis {axis} of result {index} follows no padded input")
                piece = piece[(slice(None),) * axis + (slice(length),)]
            trimmed.append(piece)
        return trimmed

    def _agree(self, alone: Array, other: Array) -> bool:
        if alone.shape != other.shape or alone.dtype != other.dtype:
            return False
        if not alone.dtype.name.startswith(("float", "bfloat", "complex")):
            return np.array_equal(alone, other)
        coarse = self._low_precision or alone.dtype.itemsize < 4
        wide = np.complex128 if alone.dtype.kind == "c" else np.float64
        alone, other = alone.astype(wide), other.astype(wide)
        scale = np.abs(alone[np.isfinite(alone)]).max(initial=0)
        allowed = scale * (_LOW_PRECISION_TOLERANCE if coarse else _TOLERANCE) + _NOISE
        return np.allclose(other, alone, rtol=0, atol=allowed, equal_nan=True)

    def _refusal(self, reason: str) -> CannotBatch:
        return CannotBatch(self.joiner.info.name, reason)


def _refill(result: Any, pieces: list[Array]) -> Any:
    remaining = iter(pieces)
    return _map_leaves(result, lambda _: next(remaining))


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_map_leaves(member, change) for member in value])
    if isinstance(value, dict):
        return {key: _map_leaves(member, change) for key, member in value.items()}
    if isinstance(value, ADT):
        return ADT(value.tag, [_map_leaves(member, change) for member in value.fields])
    return None if value is None else change(value)
