"""Decides when lazy values are computed, in what order of axes, and on how many threads."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from farcall_vm.native import elements
from farcall_vm.native.ir import Code, Word
from farcall_vm.native.nests import PARAMETERS, SPACING, Axis, Nest, calls_numpy, identity
from farcall_vm.native.path import Path, dense_strides
from farcall_vm.native.runtime import Field, routine_address
from farcall_vm.native.values import (
    HALVES,
    SIZES,
    Array,
    Lazy,
    Operand,
    Scalar,
    Unsupported,
    Value,
    members,
    nodes,
    settled,
    shape_of,
)

_WORTH_SHARING = 25_000  # nanoseconds
_PARTS = 16  # of a reduction to one number, however many threads there are: it rounds the same
_SLOW = (np.divide, np.sqrt, np.reciprocal, np.remainder, np.floor_divide)
_QUICK = (np.add, np.subtract, np.multiply, np.square)
_SHORT_ROW = 32
NOT_ROW_MAJOR = "numpy would not lay its result out in rows"


def force(path: Path, value: Operand) -> Array:
    """The array or the lazy value, in memory."""
    if isinstance(value, Lazy) and value.stored is None:
        _prepare(path, value)
        path.require(is_row_major(path.code, value), otherwise=NOT_ROW_MAJOR)
        array = path.allocate(value.kind, value.shape)
        _run(path, value, array, value.shape)
        value.stored = array
    stored: Array = settled(value)
    return stored


def force_all(path: Path, values: Iterable[Value]) -> None:
    wanted = dict.fromkeys(members(values))
    for node in nodes(wanted):
        if isinstance(node, Lazy) and node in wanted:
            force(path, node)


def _prepare(path: Path, root: Operand) -> None:
    """Compute first the parts that are wanted later too, or that numpy's loops want in bulk."""
    inner = [node for node in nodes([root]) if isinstance(node, Lazy) and node is not root]
    held = set(members(path.lasting))
    used = set(nodes(held - {root}))
    extents = [extent for extent in shape_of(root) if extent != 1]
    in_short_rows = len(extents) > 1 and path.code.bound(extents[-1]) < _SHORT_ROW
    for node in inner:
        if node in held or (calls_numpy(node) and (in_short_rows or node in used)):
            force(path, node)


def is_row_major(code: Code, value: Operand, done: dict[Operand, Word] | None = None) -> Word:
    """Whether numpy, which follows its operands' layout, would keep the axes in order."""
    value, done = settled(value), {} if done is None else done
    axes = [axis for axis, extent in enumerate(shape_of(value)) if extent != 1]
    if isinstance(value, Scalar) or len(axes) < 2 or getattr(value, "operation", "") == "copy":
        return 1
    if isinstance(value, Array):
        steps = [*(code.magnitude(value.strides[axis]) for axis in axes), 1]
        return code.all(*(code.compare("sge", a, b) for a, b in itertools.pairwise(steps)))
    if value not in done:
        tests = [is_row_major(code, operand, done) for operand in value.operands]
        # Where operands disagree, one that has all the axes in order decides.
        deciding = [
            test
            for test, operand in zip(tests, value.operands, strict=True)
            if sum(extent != 1 for extent in shape_of(operand)) == len(axes)
        ]
        done[value] = code.any(code.all(*tests), *deciding)
    return done[value]


def is_unread(value: Value, path: Path, *others: Value) -> TypeGuard[Lazy]:
    """Whether it is not in memory yet, and nothing that lasts or is in `others` is made of it."""
    if not isinstance(value, Lazy) or value.stored:
        return False
    users = (node for node in nodes(members([*path.lasting, *others])) if isinstance(node, Lazy))
    return value not in others and not any(value in user.operands for user in users)


def assign(path: Path, out: Array, value: Operand) -> None:
    """Write as if all of the value, which has the output's kind, had been read first."""
    code = path.code
    path.require(code.compare("ne", out.writable, 0), otherwise="it writes to a read-only tensor")
    force_all(path, path.lasting)
    _prepare(path, value := settled(value))
    path.size(out.shape)
    inputs = [node for node in nodes([value]) if isinstance(node, Array)]
    hazard = code.any(*(may_clash(path, out, array) for array in inputs))
    if hazard == 0:
        _run(path, value, out, out.shape)
    else:
        spare = code.table([("i64", out.address)])
        size = code.mul(path.size(out.shape), SIZES[out.kind])
        with code.when(hazard):
            code.store(spare, path.buffer(size)[0])
        dense = dense_strides(code, out.kind, out.shape)
        strides = [code.select(hazard, a, b) for a, b in zip(dense, out.strides, strict=True)]
        target = replace(out, address=code.load(spare), strides=tuple(strides))
        _run(path, value, target, out.shape, order_by=out)
        with code.when(code.all(hazard, code.compare("ne", size, 0))):
            _scatter(code, out, target.address)
    path.wrote = True


def _scatter(code: Code, out: Array, source: Word) -> None:
    axes = _merged(code, [Axis(n, {out: s}) for n, s in zip(out.shape, out.strides, strict=True)])
    axes = axes or [Axis(1, {out: 0})]
    table = code.table(("i64", word) for a in axes for word in (a.extent, a.strides[out]))
    pointers = [("ptr", at) for at in (code.pointer(out.address), code.pointer(source), table)]
    sizes = ("i64", len(axes)), ("i64", SIZES[out.kind])
    code.call("ptr", routine_address("scatter"), ("ptr", "%frame"), *pointers, *sizes)


def may_clash(path: Path, out: Array, array: Array) -> Word:
    """Whether writing `out` could change an element of `array` before it is read."""
    code = path.code
    owners = (out.owner, array.owner)
    certain = [owner in path.unit.new_owners or isinstance(owner, int) for owner in owners]
    if owners[0] != owners[1] and all(certain) and path.unit.new_owners.intersection(owners):
        return 0
    distance = code.sub(array.address, out.address)
    axes = [axis for axis, extent in enumerate(out.shape) if extent != 1]
    theirs = _broadcast_strides(array, out.shape)
    identical = code.all(
        int(SIZES[array.kind] == SIZES[out.kind]),
        code.compare("eq", distance, 0),
        *(code.compare("eq", out.strides[axis], theirs[axis]) for axis in axes),
    )
    if identical == 1:
        return 0
    interleaved: Word = 0
    if axes and out.strides[axes[-1]] != SIZES[out.kind]:  # as two columns of one matrix are
        period = code.greatest(code.magnitude(out.strides[axes[-1]]), 1)
        strides = [code.magnitude(s[axis]) for s in (out.strides, theirs) for axis in axes]
        phase = code.remainder(code.magnitude(distance), period)
        size = max(SIZES[out.kind], SIZES[array.kind])
        interleaved = code.all(
            *(code.compare("eq", code.remainder(stride, period), 0) for stride in strides),
            code.compare("sge", phase, size),
            code.compare("sle", phase, code.sub(period, size)),
        )
    return code.negate(code.any(identical, are_apart(code, out, array), interleaved))


def are_apart(code: Code, a: Array, b: Array) -> Word:
    """Whether one's memory ends before the other's starts."""
    distance = code.sub(b.address, a.address)
    (low, high), (their_low, their_high) = _span(code, a), _span(code, b)
    return code.any(
        code.compare("sge", distance, code.sub(high, their_low)),
        code.compare("sle", distance, code.sub(low, their_high)),
    )


def _span(code: Code, array: Array) -> tuple[Word, Word]:
    """From the array's address: where its memory starts and ends, unless it is empty."""
    low: Word = 0
    high: Word = SIZES[array.kind]
    for extent, stride in zip(array.shape, array.strides, strict=True):
        last = code.sub(extent, 1)
        low = code.add(low, code.mul(last, code.least(stride, 0)))
        high = code.add(high, code.mul(last, code.greatest(stride, 0)))
    return low, high


def reduce(
    path: Path, ufunc: np.ufunc, value: Array | Lazy, axes: Collection[int]
) -> Array | Scalar:
    """Gives an array that keeps the reduced axes with one element, or a number if none is left."""
    code, kind = path.code, value.kind
    if kind in HALVES:
        raise Unsupported("it is given complex numbers")
    _prepare(path, value)
    path.require(is_row_major(code, value), otherwise=NOT_ROW_MAJOR)
    path.size(value.shape)
    if len(axes) == len(value.shape):
        return _reduce_all(path, ufunc, value)
    out = path.allocate(kind, tuple(1 if a in axes else n for a, n in enumerate(value.shape)))
    long = [axis for axis, extent in enumerate(value.shape) if extent != 1]
    if not long or long[-1] not in axes:
        # Were the last axis to hold one element, numpy would add along another, with more care.
        path.require(*(code.compare("ne", value.shape[axis], 1) for axis in long[-1:]))
        _run(path, identity(code, ufunc, kind), out, out.shape)
    _run(path, value, out, value.shape, ufunc, axes)
    return out


def _reduce_all(path: Path, ufunc: np.ufunc, value: Array | Lazy) -> Scalar:
    code, kind, rank = path.code, value.kind, len(value.shape)
    memory = code.stack("i64", _PARTS)
    out = Array(kind, code.address(memory), 0, 1, (1,) * rank, (0,) * rank)
    elements.write(code, memory, kind, identity(code, ufunc, kind).word)
    # A product's parts could overflow where the whole does not.
    parts = _run(path, value, out, value.shape, ufunc, range(rank), ufunc is not np.multiply)
    if parts != 1:
        code.bounds[parts] = _PARTS
        partial = Array(kind, out.address, 0, 1, (parts,), (SIZES[kind],))
        _run(path, partial, out, (parts,), ufunc, [0])
    return Scalar(kind, elements.read(code, memory, kind))


def _broadcast_strides(array: Array, shape: Sequence[Word]) -> list[Word]:
    own = [0 if n == 1 else stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return [*[0] * len(shape), *own][len(own) :]


def _merged(code: Code, axes: Sequence[Axis]) -> list[Axis]:
    """Without axes of one element, and with those joined that every array steps through evenly."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        outer = merged[-1] if merged else None
        if (
            outer
            and outer.reduced == axis.reduced
            and all(
                outer.strides[array] in _row_lengths(code, array, stride, axis.extent)
                for array, stride in axis.strides.items()
            )
        ):
            extent = code.mul(outer.extent, axis.extent)
            if isinstance(extent, str):
                bound = code.bound(outer.extent) * code.bound(axis.extent)
                code.bounds[extent] = min(code.bound(extent), bound)
            merged[-1] = Axis(extent, axis.strides, axis.reduced)
        else:
            merged.append(axis)
    return merged


def _row_lengths(code: Code, array: Array, stride: Word, extent: Word) -> list[Word]:
    """The words for `stride * extent`, given the extents that have been checked to be equal."""
    twins = [n for n in array.shape if f"equal {n} {extent}" in code.computed]
    return [code.mul(stride, size) for size in (extent, *twins)]


def _run(
    path: Path,
    root: Operand,
    out: Array,
    shape: Sequence[Word],
    reduction: np.ufunc | None = None,
    reduced: Collection[int] = (),
    in_parts: bool = False,
    order_by: Array | None = None,
) -> Word:
    """Makes no check. Gives the number of results that a reduction `in_parts` has written."""
    code, tree = path.code, nodes([root])
    strides = {a: _broadcast_strides(a, shape) for a in (out, *tree) if isinstance(a, Array)}
    order = list(range(len(shape)))
    leading = (order_by or out).strides
    if reduction is None and SIZES[out.kind] in leading:
        order.sort(key=lambda axis: leading[axis] == SIZES[out.kind])
    axes = [Axis(shape[n], {a: s[n] for a, s in strides.items()}, n in reduced) for n in order]
    axes = _merged(code, axes) or [Axis(1, dict.fromkeys(strides, 0))]
    if axes[-1].reduced:
        axes = _merged(code, sorted(axes, key=lambda axis: axis.reduced))

    size: Word = 1
    for axis in axes:
        size = code.mul(size, axis.extent)
    most = math.prod(code.bound(axis.extent) for axis in axes)
    # In sixteenths of a nanosecond for each element.
    cost = sum(SIZES[a.kind] // 4 or 1 for a in strides) + sum(map(_cost, tree))
    cost += 3 * (reduction is not None)
    operations = sum(isinstance(node, Lazy) for node in tree) + (reduction is not None)
    path.credit(code.mul(code.quotient(size, 4), max(operations - 1, 0)))
    split = _splittable(code, axes, in_parts) if most * cost // 16 >= _WORTH_SHARING else None

    nest = Nest(code, root, out, axes, split, reduction)
    kernel = code.module.define(nest.code, PARAMETERS, "noinline" if most > 64 else "")
    table = ("ptr", code.table(nest.arguments, SPACING))
    if split is None:
        code.call("void", kernel, table, ("i64", 0), ("i64", 0), ("i64", 0))
        return 1
    extent, nanoseconds = axes[split].extent, code.mul(code.quotient(size, 16), cost)
    path.credit(code.quotient(nanoseconds, 4))
    large = code.compare("sge", nanoseconds, _WORTH_SHARING)
    parts: Word = _PARTS
    if not axes[split].reduced:
        threads = code.load(path.unit.field(Field.THREADS))
        # Many parts even out a late start, but make short rows of the innermost axis.
        fine = code.compare("sge", nanoseconds, 16 * _WORTH_SHARING)
        many = code.select(fine, 1 if split == len(axes) - 1 and split else 8, 1)
        parts = code.least(code.mul(threads, many), extent)
    with code.when(large):
        counts = ("i64", extent), ("i64", parts), ("i64", nanoseconds)
        path.unit.routine("spread", ("ptr", kernel), table, *counts)
    with code.when(code.negate(large)):
        code.call("void", kernel, table, ("i64", 0), ("i64", extent), ("i64", 0))
    return code.select(large, parts, 1) if axes[split].reduced else 1


def _cost(node: Value) -> int:
    if not isinstance(node, Lazy):
        return 0
    if node.operation in _QUICK:  # quick even where they call numpy
        return 4 if node.kind in HALVES else 1
    return 32 if calls_numpy(node) else 5 if node.operation in _SLOW else 1


def _splittable(code: Code, axes: Sequence[Axis], in_parts: bool) -> int | None:
    """The axis whose parts threads can share."""
    choices = [n for n, axis in enumerate(axes) if in_parts or not axis.reduced]
    if len(axes) > 1 and code.bound(axes[-1].extent) < 256:
        choices = [number for number in choices if number < len(axes) - 1]
    long = [number for number in choices if code.bound(axes[number].extent) >= 8]
    return next(iter(long or choices), None)
