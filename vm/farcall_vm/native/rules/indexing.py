"""Reading and writing elements and slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from farcall_vm.native import elements, fusion, masks
from farcall_vm.native.ir import Word
from farcall_vm.native.path import Path
from farcall_vm.native.rules import arithmetic, numbers, records
from farcall_vm.native.rules.arithmetic import apply, tensor
from farcall_vm.native.rules.table import is_none, refusal, rule
from farcall_vm.native.values import (
    LLVM_TYPES,
    MAX_RANK,
    SORTS,
    Array,
    Group,
    Known,
    Lazy,
    Operand,
    Scalar,
    Unsupported,
    Value,
    settled,
)

_MAX_STEP = 2**31


def in_memory(path: Path, value: Value) -> Array:
    if not isinstance(value, Array | Lazy):
        raise refusal(value)
    return fusion.force(path, value)


def _position(path: Path, key: Value, extent: Word) -> Word:
    code, given = path.code, numbers.index(path, key)
    position = code.select(code.compare("slt", given, 0), code.add(given, extent), given)
    path.require(code.compare("ult", position, extent), otherwise="an index is out of range")
    return position


def _slice(path: Path, bounds: Sequence[Value], extent: Word) -> tuple[Word, Word, Word]:
    """The first position, the number of them, and the step."""
    code = path.code
    start, stop, step = (None if is_none(b) else numbers.index(path, b) for b in bounds)
    step = 1 if step is None else step
    within = code.compare("ult", code.add(step, _MAX_STEP), 2 * _MAX_STEP)
    path.require(code.compare("ne", step, 0), within)
    backwards = code.compare("slt", step, 0)
    lower = code.select(backwards, -1, 0)
    upper = code.add(extent, lower)

    def clamped(bound: Word | None, forwards: Word, otherwise: Word) -> Word:
        if bound is None:
            return code.select(backwards, otherwise, forwards)
        if bound == 0 and lower == 0:
            return 0
        negative = code.compare("slt", bound, 0)
        from_end = code.greatest(code.add(bound, extent), lower) if negative != 0 else 0
        return code.select(negative, from_end, code.least(bound, upper) if negative != 1 else 0)

    first, end = clamped(start, lower, upper), clamped(stop, upper, lower)
    if (start, stop) == (None, None) and step in (1, -1):
        return first, extent, step
    span = code.select(backwards, code.sub(first, end), code.sub(end, first))
    stride = code.magnitude(step)
    count = code.quotient(code.greatest(code.add(span, code.sub(stride, 1)), 0), stride)
    if isinstance(count, str):
        code.bounds[count] = min(code.bound(count), code.bound(extent))
        if step == 1 and (length := _usual_length(path, start, stop)):
            if length == 1:  # which may be there to be stretched
                path.require(code.compare("eq", count, 1))
                return first, 1, 1
            code.bounds[count] = min(code.bound(count), length)
    return first, count, step


def _usual_length(path: Path, start: Word | None, stop: Word | None) -> int | None:
    """For a slice such as `i : i + 3`: its length, unless an end cuts it short."""
    if isinstance(stop, str):
        origin, distance = path.code.sums.get(stop, (None, 0))
        return distance if origin == start and distance > 0 else None
    if isinstance(start, str):
        return None
    start, stop = start or 0, stop if stop is not None else 0 if (start or 0) < 0 else -1
    return stop - start if stop > start and (start >= 0 or stop <= 0) else None


def view(path: Path, array: Array, key: Value) -> tuple[Array, bool]:
    """What a basic index selects, and whether that is one element rather than a 0-d array."""
    code = path.code
    keys = list(key.items) if isinstance(key, Group) and key.kind is tuple else [key]
    ellipses = [n for n, k in enumerate(keys) if isinstance(k, Known) and k.value is ...]
    spare = len(array.shape) - sum(not is_none(k) for k in keys) + len(ellipses)
    if spare < 0 or len(ellipses) > 1:
        raise Unsupported("its index does not suit the tensor's rank")
    at = ellipses[0] if ellipses else len(keys)
    keys[at : at + 1] = [Group(slice, (path.unit.known(None),) * 3)] * spare
    address, axes, kept = array.address, zip(array.shape, array.strides, strict=True), []
    for part in keys:
        extent, stride = (1, 0) if is_none(part) else next(axes)
        first: Word = 0
        if isinstance(part, Group) and part.kind is slice:
            first, count, step = _slice(path, part.items, extent)
            kept.append((count, code.mul(stride, step)))
        elif is_none(part):
            kept.append((extent, stride))
        elif isinstance(part, Array | Lazy):
            raise Unsupported("its index is a tensor")
        else:
            first = _position(path, part, extent)
        address = code.add(address, code.mul(first, stride))
    path.credit(100)
    return with_axes(replace(array, address=address), kept), not kept and not ellipses


def with_axes(array: Array, axes: Sequence[tuple[Word, Word]]) -> Array:
    if len(axes) > MAX_RANK:
        raise Unsupported(f"it gives more than {MAX_RANK} axes")
    return replace(array, shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))


@rule("op.getitem")
def get_item(path: Path, container: Value, key: Value) -> Value:
    if records.keyed(container, is_dict=True):
        return records.read(path, container, key)
    container = records.as_tuple(container)
    if isinstance(container, Group) and container.kind in (tuple, list):
        return _member(path, container, key)
    array = in_memory(path, container)
    if isinstance(key, Array | Lazy) and SORTS[key.kind] in "iu" and len(key.shape) == 1:
        return _gather(path, array, key)
    if _is_mask(key):
        return masks.read(path, array, _matching(path, array, key))
    selected, is_element = view(path, array, key)
    return numbers.number(path, selected) if is_element else selected


def _gather(path: Path, array: Array, indices: Array | Lazy) -> Array:
    """Done at once, since a lazy value could not tell that a later write changes what it reads."""
    if len(array.shape) != 1 or indices.kind is np.uint64:
        raise Unsupported("its index is a tensor")
    code, (extent,) = path.code, array.shape
    path.require(code.compare("sgt", extent, 0))
    wide = arithmetic.cast(path, fusion.force(path, indices), np.int64)
    low, high = Scalar(np.int64, code.sub(0, extent)), Scalar(np.int64, extent)
    tests = [apply(path, np.greater_equal, wide, low), apply(path, np.less, wide, high)]
    valid = tensor(apply(path, np.bitwise_and, *tests))
    path.require(numbers.number(path, fusion.reduce(path, np.logical_and, valid, [0])).word)
    table = (Scalar(int, word) for word in (array.address, array.strides[0], extent))
    return fusion.force(path, Lazy("gather", (wide, *table), array.kind, indices.shape))


def _member(path: Path, group: Group, key: Value) -> Value:
    code, items = path.code, group.items
    if isinstance(key, Group) and key.kind is slice and group.kind is tuple:
        bounds: list[Any] = [None if is_none(b) else numbers.index(path, b) for b in key.items]
        if any(isinstance(bound, str) for bound in bounds) or bounds[2] == 0:
            raise Unsupported("the slice of a tuple varies")
        return Group(tuple, items[slice(*bounds)])
    position = _position(path, key, len(items))
    if isinstance(position, int):
        return items[position]
    scalars = [item for item in items if isinstance(item, Scalar)]
    if len(scalars) < len(items) or len({each.kind for each in scalars}) != 1:
        raise Unsupported("it picks among values of different types")
    kind, word = scalars[0].kind, scalars[0].word
    for at, each in enumerate(scalars):
        word = code.select(code.compare("eq", position, at), each.word, word, LLVM_TYPES[kind])
    return Scalar(kind, word)


@rule("op.setitem", passes=True)
def set_item(path: Path, container: Value, key: Value, value: Value) -> None:
    if records.keyed(container, is_dict=True):
        return records.write(path, container, key, value)
    if _is_everything(key) and fusion.is_unread(container, path, value):
        return _redefine(path, container, arithmetic.operand(path, value))
    code, array, key = path.code, in_memory(path, container), settled(key)
    source = arithmetic.operand(path, value)
    if isinstance(source, Scalar):
        source = numbers.convert(path, source, array.kind)
    if _is_mask(key):
        return _set_masked(path, array, _matching(path, array, key), source)
    target, _ = view(path, array, key)
    writable = code.compare("ne", array.writable, 0)
    path.require(writable, otherwise="it writes to a read-only tensor")
    if isinstance(source, Array) and vars(source) == vars(target):
        return None  # the end of `a[i] += b`
    if not target.shape:
        word = numbers.number(path, source).word
        fusion.force_all(path, path.lasting)
        elements.write(code, code.pointer(target.address), array.kind, word)
        path.wrote = True
        return None
    source = arithmetic.fitted(path, source, target.shape)
    if isinstance(source, Array) and len(target.shape) == 1:
        (ours,), (theirs,) = target.strides, source.strides
        opposed = code.compare("slt", code.mul(ours, theirs), 0)
        _require_order_free(path, target, source, code.compare("eq", ours, theirs), opposed)
    path.credit(300)
    return fusion.assign(path, target, arithmetic.cast(path, source, array.kind))


def _is_everything(key: Value) -> bool:
    is_whole_slice = isinstance(key, Group) and key.kind is slice and all(map(is_none, key.items))
    return is_whole_slice or (isinstance(key, Known) and key.value is ...)


def _redefine(path: Path, out: Lazy, value: Operand) -> None:
    """For `a = np.empty(...)` and then `a[:] = value`. What it held before is never computed."""
    path.require(fusion.is_row_major(path.code, out), otherwise=fusion.NOT_ROW_MAJOR)
    if isinstance(value, Scalar):
        value = numbers.convert(path, value, out.kind)
    value = arithmetic.cast(path, arithmetic.fitted(path, value, out.shape), out.kind)
    out.operation, out.operands = "copy", (arithmetic.shallow(path, value),)
    path.credit(300)


def _require_order_free(path: Path, out: Array, array: Array, *exceptions: Word) -> None:
    """For an array that numpy does not copy first, so that an overlap shows its order of work."""
    if (excused := path.code.any(*exceptions)) != 1:
        safe = path.code.any(excused, path.code.negate(fusion.may_clash(path, out, array)))
        path.require(safe, otherwise="what it reads overlaps what it writes")


def _is_mask(key: Value) -> TypeGuard[Array | Lazy]:
    return isinstance(key, Array | Lazy) and key.kind is np.bool_ and bool(key.shape)


def _matching(path: Path, array: Array, mask: Array | Lazy) -> Array | Lazy:
    if len(mask.shape) != len(array.shape):
        raise Unsupported("its index is a tensor")
    for extent, wanted in zip(mask.shape, array.shape, strict=True):
        arithmetic.require_equal(path, wanted, extent)
    return mask


def _set_masked(path: Path, array: Array, mask: Array | Lazy, value: Operand) -> None:
    if isinstance(mask := settled(mask), Array):
        _require_order_free(path, array, mask)
    if isinstance(value, Scalar):
        fusion.assign(path, array, Lazy("where", (mask, value, array), array.kind, array.shape))
    elif len(value.shape) == 1:
        if isinstance(value, Array):  # Where they overlap numpy's order shows, even through a cast.
            path.require(fusion.are_apart(path.code, array, value))
        masks.write(path, array, mask, tensor(arithmetic.cast(path, value, array.kind)))
    else:
        raise refusal(value)
