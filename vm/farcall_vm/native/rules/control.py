"""Ranges, iterators, tuples, variables, and choosing among numbers."""

import functools
from dataclasses import replace

import numpy as np

from farcall_vm.kernels.library.control import ABSENT, is_absent
from farcall_vm.native import fusion
from farcall_vm.native.crossing import MAX_RANGE
from farcall_vm.native.path import Path
from farcall_vm.native.rules import arithmetic, indexing, numbers, records
from farcall_vm.native.rules.table import Choice, fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    LLVM_TYPES,
    Array,
    Cursor,
    Group,
    Known,
    Lazy,
    Scalar,
    Unsupported,
    Value,
)


@rule("op.slice")
def _slice(path: Path, start: Value, stop: Value, step: Value | None = None) -> Group:
    bounds = start, stop, step or path.unit.known(None)
    if not all(isinstance(bound, Scalar) or is_none(bound) for bound in bounds):
        raise refusal(*bounds)
    return Group(slice, bounds)


rule("op.ellipsis")(lambda path: path.unit.known(...))


@rule("op.range")
def _range(path: Path, start: Value, stop: Value | None = None, step: Value | None = None) -> Group:
    if stop is None or is_none(stop):
        start, stop, step = Scalar(int, 0), start, None
    code = path.code
    words = [numbers.index(path, bound) for bound in (start, stop, step or Scalar(int, 1))]
    modest = [code.compare("ult", code.add(word, MAX_RANGE), 2 * MAX_RANGE) for word in words]
    path.require(*modest, code.compare("ne", words[2], 0))
    return Group(range, tuple(Scalar(int, word) for word in words))


def _over_range(path: Path, bounds: Group) -> Cursor:
    code = path.code
    start, stop, step = (numbers.index(path, bound) for bound in bounds.items)
    span = code.select(code.compare("slt", step, 0), code.sub(start, stop), code.sub(stop, start))
    stride = code.magnitude(step)
    count = code.quotient(code.greatest(code.add(span, code.sub(stride, 1)), 0), stride)
    return Cursor(0, count, start, step)


@rule("op.iter")
def _iterate(path: Path, iterable: Value) -> Cursor:
    if isinstance(iterable, Group) and iterable.kind is range:
        return _over_range(path, iterable)
    if isinstance(iterable, Cursor) and iterable.source is None and iterable not in path.lasting:
        return iterable
    array = fusion.force(path, arithmetic.tensor(iterable))
    return Cursor(0, array.shape[0], array=array)


@rule("op.reversed")
def _reversed(path: Path, sequence: Value) -> Cursor:
    if not (isinstance(sequence, Group) and sequence.kind is range):
        raise refusal(sequence)
    code, forwards = path.code, _over_range(path, sequence)
    last = code.add(forwards.start, code.mul(code.sub(forwards.count, 1), forwards.step))
    return Cursor(0, forwards.count, last, code.sub(0, forwards.step))


@rule("op.next")
def _next(path: Path, cursor: Value) -> Choice:
    if not isinstance(cursor, Cursor):
        raise Unsupported("it loops over something other than a range or a tensor")

    def item(path: Path) -> Value:
        code = path.code
        moved = replace(cursor, position=code.pure(f"add nuw nsw i64 {cursor.position}, 1"))
        path.registers = {r: moved if v is cursor else v for r, v in path.registers.items()}
        if not (array := cursor.array):
            return Scalar(int, code.add(cursor.start, code.mul(cursor.position, cursor.step)))
        address = code.add(array.address, code.mul(cursor.position, array.strides[0]))
        row = replace(array, address=address, shape=array.shape[1:], strides=array.strides[1:])
        return row if row.shape else numbers.number(path, row)

    more = path.code.compare("slt", cursor.position, cursor.count)
    return Choice(more, item, lambda path: path.unit.known(ABSENT))


@rule("op.is_absent")
def _is_absent(path: Path, value: Value) -> Scalar:
    return Scalar(bool, int(isinstance(value, Known) and is_absent(value.value)))


@rule("op.check_bound")
def _check_bound(path: Path, value: Value, name: Value) -> None:
    if _is_absent(path, value).word:
        raise Unsupported("a variable has no value yet")


@rule("op.cell_get")
def _cell_get(path: Path, cell: Value, name: Value) -> Value:
    value = indexing.get_item(path, _sequence(cell), Scalar(int, 0))
    _check_bound(path, value, name)
    return value


@rule("op.is")
def _is(path: Path, a: Value, b: Value) -> Scalar:
    if not (is_none(a) or is_none(b)):
        raise refusal(a, b)
    return Scalar(bool, int(is_none(a) and is_none(b)))


def _sequence(value: Value) -> Group:
    value = records.as_tuple(value)
    if not (isinstance(value, Group) and value.kind in (tuple, list)):
        raise refusal(value)
    return value


@rule("op.list")
def _list(path: Path, values: Value) -> Group:
    return Group(list, _sequence(values).items)


@rule("op.len")
def _length(path: Path, value: Value) -> Scalar:
    if isinstance(value, Array | Lazy):
        return Scalar(int, arithmetic.tensor(value).shape[0])
    return Scalar(int, len(_sequence(value).items))


@rule("op.unpack")
def _unpack(path: Path, values: Value, count: Value) -> Group:
    wanted = fixed(count)
    if isinstance(values, Array) and values.shape and type(wanted) is int and 0 < wanted <= 8:
        arithmetic.require_equal(path, values.shape[0], wanted)
        rows = [indexing.get_item(path, values, Scalar(int, at)) for at in range(wanted)]
        return Group(tuple, tuple(rows))
    if type(wanted) is not int or len(_sequence(values).items) != wanted:
        raise Unsupported("the number of values is wrong")
    return Group(tuple, _sequence(values).items)


def _extreme(better: np.ufunc, path: Path, values: Value) -> Scalar | Choice:
    items = [item for item in _sequence(values).items if isinstance(item, Scalar)]
    if not items or len(items) < len(_sequence(values).items):
        raise refusal(values)
    best, *others = items
    for other in others:
        test = numbers.truth(path, arithmetic.operate(path, better, other, best)).word
        if other.kind is not best.kind:
            if len(items) > 2:
                raise Unsupported("it picks among values of different types")
            return Choice(test, lambda _: items[1], lambda _: items[0])
        word = path.code.select(test, other.word, best.word, LLVM_TYPES[best.kind])
        best = Scalar(best.kind, word)
    return best


rule("op.max")(functools.partial(_extreme, np.greater))
rule("op.min")(functools.partial(_extreme, np.less))
