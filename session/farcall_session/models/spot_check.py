"""Looks for signs that a function's rows are not independent, before any caller depends on it."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from farcall_session.models.batcher import Batcher, CannotBatch, CannotCheck
from farcall_session.models.joining import Joiner, Part, may_have_rows
from farcall_session.models.linked_joining import LinkedJoiner
from farcall_vm.bytecode.signature import ValueSpec
from farcall_vm.context import CallContext
from farcall_vm.dtypes import STRING
from farcall_vm.errors import Error, InvalidArgument, Timeout

# A function may never end on made-up inputs.
_PATIENCE = 10.0
# The rows of each made-up call, and its lengths where inputs are padded. No two sizes are equal.
_CALLS = ((1, 3), (2, 7), (1, 6))
_LONGER_CALLS = ((1, 9), (2, 16), (1, 11))
_FREE_SIZE = 5


def spot_check(batcher: Batcher, context: CallContext) -> None:
    """Raises if they are not. One that rejects made-up inputs is judged on its first batch."""
    _check_signature(batcher.joiner)
    trial = CallContext()
    timer = threading.Timer(_PATIENCE, trial.stop, [Timeout()])
    context.interrupt = lambda: trial.stop(Timeout())
    timer.start()
    try:
        _try_batch(batcher, trial, [(rows, _FREE_SIZE) for rows, _ in _CALLS])
        for calls in (_CALLS, _LONGER_CALLS) if batcher.joiner.pads else ():
            _try_batch(batcher, trial, calls)
    except CannotCheck:
        raise
    except CannotBatch as refusal:
        if any(spec.shape is None and not spec.has_default for spec in batcher.joiner.inputs):
            hint = "its inputs were guessed to be matrices, so declare them if they are not"
            raise InvalidArgument(f"{refusal}; {hint}") from None
        raise
    finally:
        timer.cancel()
        context.interrupt = None
        batcher.end_trial()
    context.check()


def _check_signature(joiner: Joiner) -> None:
    name = joiner.info.name
    if not any(map(may_have_rows, joiner.inputs)):
        inputs = ", ".join(map(str, joiner.inputs))
        raise CannotBatch(name, f"none of its inputs ({inputs}) has a free first axis")


def _try_batch(batcher: Batcher, context: CallContext, calls: Sequence[tuple[int, int]]) -> None:
    joiner, random = batcher.joiner, np.random.default_rng(0)
    parts: list[Part] = []
    for rows, length in calls:
        args = []
        for position, spec in enumerate(joiner.inputs):
            axis = joiner.pads[position].axis if position in joiner.pads else None
            if isinstance(joiner, LinkedJoiner) and joiner.pads:
                made = _make_up_step(spec, rows, axis, length, random)
            else:
                made = _make_up(spec, rows, axis, length, random)
            args.append(joiner.xp.asarray(made) if isinstance(made, np.ndarray) else made)
        try:
            if (part := joiner.part_of(args)) is None:
                return
            batcher.check_rows(batcher.invoke(part.args, context)[1], rows)
        except CannotBatch:
            raise
        except Error:
            return
        parts.append(part)
    try:
        batcher.run(parts, context)
    except CannotBatch:
        raise
    except Error as error:
        if context.stopped is None:
            reason = f"calls that work alone fail when joined: {error}"
            raise CannotBatch(joiner.info.name, reason) from None


def _make_up_step(
    spec: ValueSpec, rows: int, axis: int | None, length: int, random: np.random.Generator
) -> Any:
    """As a decoder takes it: one token, caches of that length, and a full mask that covers both."""
    is_mask = axis is not None and spec.dtype is not None and spec.dtype.kind in "iub"
    made = _make_up(spec, rows, axis, length + is_mask, random, free_size=1)
    return np.ones_like(made) if is_mask and not spec.has_default else made


def _make_up(
    spec: ValueSpec,
    rows: int,
    axis: int | None,
    length: int,
    random: np.random.Generator,
    free_size: int = _FREE_SIZE,
) -> Any:
    """Integers are 0 or 1, which suits token ids and masks alike."""
    if spec.has_default:
        return spec.default
    declared = (None,) * (1 + abs(axis or 1)) if spec.shape is None else spec.shape
    shape = [size if isinstance(size, int) else free_size for size in declared]
    dtype = np.dtype(np.float32) if spec.dtype is None else spec.dtype
    if not may_have_rows(spec):
        return np.full(shape, "a" if dtype == STRING else 1, dtype)
    shape[0] = rows
    if axis is not None:
        shape[axis] = length
    if dtype == STRING:
        return random.choice(["a", "b", "c"], shape).astype(STRING)
    exact = dtype.name.startswith(("int", "uint", "bool"))
    array = (random.integers(0, 2, shape) if exact else random.standard_normal(shape)).astype(dtype)
    if axis is not None:  # A mask that hides everything would let the padding through.
        np.moveaxis(array, axis, 0)[0] = 1
    return array
