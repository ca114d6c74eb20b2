"""Runs calls as one and splits the result, checking that each gets what it would get alone."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farcall_session.models.joining import Joiner, Part
from farcall_vm.context import CallContext
from farcall_vm.devices.access import on_host
from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.objects.records import Record, Row, items_of, new_row
from farcall_vm.objects.values import ADT

Shapes: TypeAlias = list[tuple[int, ...]]  # of a call's results, without their rows
Growth: TypeAlias = list[tuple[int, int]]  # each padded input's length alone, and in the batch

# As a share of a result's largest value. Engines round differently at different batch sizes.
_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 5e-2
_NOISE = 1e-6
_REMEMBERED_CHECKS = 16_384


class CannotBatch(InvalidArgument):
    def __init__(self, function: str, reason: str) -> None:
        super().__init__(f"{function} cannot be batched: {reason}")


class CannotCheck(CannotBatch):
    """Nothing was seen to be wrong, but nothing could have been."""


class PaddingCheck(NamedTuple):
    """What calls of certain lengths give alone, and how far padding was seen to keep that."""

    shapes: Shapes
    longest: tuple[int, ...]
    # Of a linked model, whose checks cover a range of lengths. Its `longest` is of the padding.
    shortest: tuple[int, ...] = ()


class Batch(NamedTuple):
    """Calls that have run as one."""

    parts: Sequence[Part]
    spans: list[slice]  # each one's rows
    longest: tuple[int, ...]  # the length of each padded input
    kept: tuple[int, ...]  # the positions of the inputs that came joined from the last run
    result: Any
    outputs: list[Array]  # the tensors in the result


class Batcher:
    """Joins calls. Whatever no earlier check has covered is also run alone, and compared.

    A check counts only if it could have failed, for which the calls' results must differ. It
    covers their setting, the tensors that differed between them, and the very lengths that were
    padded. With `independent`, the publisher vouches for what no check can show.
    """

    def __init__(
        self, machine: VirtualMachine, joiner: Joiner, *, low_precision: bool, independent: bool
    ) -> None:
        self.joiner = joiner
        self._machine = machine
        self._low_precision = low_precision
        self._independent = independent
        # Keys are hashes, which keep no long argument in memory.
        self._varied: dict[int, set[int]] = {}  # by setting: inputs, and ~index for results
        self._padded: dict[int, PaddingCheck] = {}
        self._vouched: set[int] = set()  # the settings that made-up calls have proved

    def run(
        self, parts: Sequence[Part], context: CallContext, kept: Mapping[int, Array] | None = None
    ) -> list[Any] | None:
        """Each part's result, or None if they are to run alone, since no check could fail.

        Raises `CannotBatch` if joining them is seen to change a result.
        """
        args, setting = self.joiner.join(parts, kept or {}), hash(parts[0].setting)
        ends = list(itertools.accumulate(part.rows for part in parts))
        spans = list(map(slice, [0, *ends], ends))
        is_vouched = self._independent or setting in self._vouched
        is_proved, varied = setting in self._varied, self._varied.get(setting, set())
        news = {at for at in parts[0].stacked if at not in varied and _varies(args[at], spans)}
        if not (is_proved or is_vouched or news):
            return None
        result, outputs = self.invoke(args, context)
        self.check_rows(outputs, ends[-1])
        for index, output in enumerate(outputs):
            if ~index not in varied and _varies(output, spans, self._agree):
                news.add(~index)
        must_check = bool(news) or not is_proved
        longest = tuple(map(max, zip(*(part.lengths for part in parts), strict=True)))
        batch = Batch(parts, spans, longest, tuple(kept or ()), result, outputs)
        checks: dict[int, PaddingCheck] = {}
        results = self._split(batch, must_check, checks, context)
        if (must_check or checks) and (
            is_vouched or any(_varies(output, spans, self._agree) for output in outputs)
        ):
            if max(len(self._varied), len(self._padded)) >= _REMEMBERED_CHECKS:
                self._forget()
            self._varied[setting] = varied | news
            self._padded.update(checks)
        return results

    def has_checked_all(self, part: Part, results: int) -> bool:
        """Whether no batch of such calls, unless padded, could call for another check."""
        return len(self._varied.get(hash(part.setting), ())) == len(part.stacked) + results

    def end_trial(self) -> None:
        """The calls so far were made up, so real ones are still to be checked."""
        self._vouched = set(self._varied)
        self._forget()

    def invoke(self, args: list[Any], context: CallContext) -> tuple[Any, list[Array]]:
        """The result, and the tensors in it."""
        outputs: list[Array] = []

        def collect(value: Any) -> None:
            if isinstance(value, np.ndarray | np.generic):
                return outputs.append(np.asarray(value))
            for device in self._machine.devices:
                if device.holds(value):
                    return outputs.append(device.to_host(value))
            raise self._refusal(self._why_no_rows(position, member, value))

        result = self._machine.invoke("", args, None, context)
        for position, member in enumerate(result if type(result) is tuple else [result]):  # noqa: B007
            _map_leaves(member, collect)
        return result, outputs

    def check_rows(self, outputs: list[Array], rows: int) -> None:
        for index, output in enumerate(outputs):
            if output.shape[:1] != (rows,):
                shape = list(output.shape)
                raise self._refusal(f"result {index} has shape {shape} for a batch of {rows}")

    def _split(
        self, batch: Batch, must_check: bool, checks: dict[int, PaddingCheck], context: CallContext
    ) -> list[Any]:
        """Each part's result. What this has checked of the padding is added to `checks`."""
        results, longest = [], batch.longest
        for part, span in zip(batch.parts, batch.spans, strict=True):
            pieces = [output[span] for output in batch.outputs]
            if must_check or part.lengths != longest:
                growth = list(zip(part.lengths, longest, strict=True))
                key = hash((part.key, part.lengths, *(a < b for a, b in growth)))
                trimmed = None if must_check else self._recall(key, pieces, growth)
                if trimmed is None:
                    trimmed = self._compare(part, pieces, growth, part.lengths != longest, context)
                    if self._independent or not self.joiner.is_all_padding(part):
                        checks[key] = PaddingCheck([t.shape[1:] for t in trimmed], longest)
                pieces = trimmed
            results.append(_refill(batch.result, pieces))
        return results

    def _forget(self) -> None:
        self._varied.clear()
        self._padded.clear()

    def _recall(self, key: int, pieces: list[Array], growth: Growth) -> list[Array] | None:
        """The pieces without their padding, if a check covers them."""
        check = self._padded.get(key)
        if check is None or any(g[1] > most for g, most in zip(growth, check.longest, strict=True)):
            return None
        if len(check.shapes) != len(pieces):
            return None
        trimmed = [_trim(p, shape, growth) for p, shape in zip(pieces, check.shapes, strict=True)]
        whole = [piece for piece in trimmed if piece is not None]
        return whole if len(whole) == len(pieces) else None

    def _compare(
        self, part: Part, pieces: list[Array], growth: Growth, padded: bool, context: CallContext
    ) -> list[Array]:
        """The pieces without their padding, if they are what the call gets alone."""
        _, alone = self.invoke(part.args, context)
        if [array.ndim for array in alone] != [piece.ndim for piece in pieces]:
            raise self._refusal("the number or the rank of its results changes in a batch")
        trimmed = []
        for index, (wanted, piece) in enumerate(zip(alone, pieces, strict=True)):
            if len(wanted) != len(piece) or (cut := _trim(piece, wanted.shape[1:], growth)) is None:
                raise self._refusal(
                    f"a call's result {index} has shape {list(wanted.shape)} alone, "
                    f"but {list(piece.shape)} in a batch"
                )
            trimmed.append(cut)
            if self._agree(wanted, cut):
                continue
            if self._agree(wanted, self.invoke(part.args, context)[1][index]):
                cause = "padding or other rows" if padded else "other calls' rows"
                raise self._refusal(f"{cause} change the values of result {index}")
            if not self._independent:
                raise CannotCheck(
                    self.joiner.info.name,
                    f"result {index} differs from run to run, so it cannot be checked; "
                    "if its rows are independent, publish it with independent=True",
                )
        return trimmed

    def _why_no_rows(self, position: int, member: Any, leaf: Any) -> str:
        declared = self.joiner.signature.outputs if self.joiner.signature else ()
        name = declared[position].name if position < len(declared) else ""
        output = f"its output {name!r}" if name else f"its result {position}"
        if isinstance(member, list) and member and isinstance(member[0], dict):
            return (
                f"{output} is a list of maps, and not a tensor with rows; "
                "skl2onnx gives a tensor with the option zipmap=False"
            )
        return f"{output} holds a value of type {type(leaf).__name__}, which has no rows"

    def _agree(self, alone: Array, other: Array) -> bool:
        if alone.shape != other.shape or alone.dtype != other.dtype:
            return False
        alone, other = on_host(alone), on_host(other)
        if not alone.dtype.name.startswith(("float", "bfloat", "complex")):
            return np.array_equal(alone, other)
        if np.array_equal(alone, other):
            return True
        coarse = self._low_precision or alone.dtype.itemsize < 4
        tolerance = _LOW_PRECISION_TOLERANCE if coarse else _TOLERANCE
        if alone.dtype == np.float32:  # Other callers wait meanwhile, and a cache is large.
            with np.errstate(all="ignore"):
                if np.isfinite(gap := np.abs(alone - other).max()):
                    return bool(gap <= np.abs(alone).max() * tolerance + _NOISE)
        wide = np.complex128 if alone.dtype.kind == "c" else np.float64
        alone, other = alone.astype(wide), other.astype(wide)
        scale = np.abs(alone[np.isfinite(alone)]).max(initial=0)
        allowed = scale * tolerance + _NOISE
        return np.allclose(other, alone, rtol=0, atol=allowed, equal_nan=True)

    def _refusal(self, reason: str) -> CannotBatch:
        return CannotBatch(self.joiner.info.name, reason)


def _varies(
    joined: Array, spans: list[slice], agree: Callable[[Array, Array], bool] = np.array_equal
) -> bool:
    """Whether the calls differ in this tensor, as far as they all have rows."""
    rows = max(spans, key=lambda span: span.stop - span.start)
    longest = (joined := on_host(joined))[rows]
    if len(spans) == len(joined):
        return not agree(np.broadcast_to(longest, joined.shape), joined)
    return not all(agree(longest[: span.stop - span.start], joined[span]) for span in spans)


def _trim(piece: Array, shape: tuple[int, ...], growth: Growth) -> Array | None:
    """The piece with rows of that shape. None unless each axis is so, or grew as an input did."""
    if piece.shape[1:] == shape:
        return piece
    if piece.ndim != 1 + len(shape):
        return None
    if any(a != b and (a, b) not in growth for a, b in zip(shape, piece.shape[1:], strict=True)):
        return None
    return piece[(slice(None), *map(slice, shape))]


def _refill(result: Any, pieces: list[Array]) -> Any:
    remaining = iter(pieces)
    return _map_leaves(result, lambda _: next(remaining))


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_map_leaves(member, change) for member in value])
    if isinstance(value, dict):
        return {key: _map_leaves(member, change) for key, member in value.items()}
    if isinstance(value, Row):
        return new_row(value.type, _map_leaves(items_of(value), change))
    if isinstance(value, Record):
        return Record(value.type, _map_leaves(value.fields, change))
    if isinstance(value, ADT):
        return ADT(value.tag, [_map_leaves(member, change) for member in value.fields])
    return None if value is None else change(value)
