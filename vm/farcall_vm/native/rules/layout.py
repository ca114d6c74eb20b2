"""Shapes, views that rearrange axes, and new tensors."""

import functools
from collections.abc import Sequence

import numpy as np

from farcall_vm.native import elements, fusion
from farcall_vm.native.ir import Word
from farcall_vm.native.path import Path, dense_strides
from farcall_vm.native.rules import numbers
from farcall_vm.native.rules.arithmetic import kind_of, named_kind, tensor
from farcall_vm.native.rules.indexing import in_memory, view, with_axes
from farcall_vm.native.rules.table import fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    MAX_RANK,
    PYTHON_KINDS,
    SIZES,
    Array,
    Group,
    Known,
    Lazy,
    Scalar,
    Unsupported,
    Value,
    shape_of,
)

_MAX_FILLED = 32 << 20  # bytes. numpy leaves more zeros than this to the system, untouched.


def _extents(value: Value) -> tuple[Word, ...]:
    if not isinstance(value, Scalar | Array | Lazy):
        raise refusal(value)
    return shape_of(value)


rule("shape")(lambda path, a: Group(tuple, tuple(Scalar(int, n) for n in _extents(a))))
rule("ndim")(lambda path, a: Scalar(int, len(_extents(a))))
rule("size")(lambda path, a: Scalar(int, path.size(_extents(a))))
rule("dtype")(lambda path, dtype: path.unit.known(np.dtype(named_kind(dtype))))


@rule("dtype_of")
def _dtype_of(path: Path, a: Value) -> Known:
    if not isinstance(a, Scalar | Array | Lazy) or a.kind in PYTHON_KINDS:
        raise refusal(a)
    return path.unit.known(np.dtype(a.kind))


def axes_of(value: Value, rank: int) -> list[int]:
    """One axis or a tuple of them, counted from the front."""
    given = value.items if isinstance(value, Group) and value.kind is tuple else [value]
    axes = [fixed(item) for item in given]
    valid = all(type(axis) is int and -rank <= axis < rank for axis in axes)
    if not valid or len({axis % rank for axis in axes}) < len(axes):
        raise Unsupported("its axes do not suit the tensor")
    return [axis % rank for axis in axes]


@rule("transpose")
def _transpose(path: Path, a: Value, axes: Value | None = None) -> Array:
    array = in_memory(path, a)
    rank = len(array.shape)
    order = range(rank)[::-1] if axes is None or is_none(axes) else axes_of(axes, rank)
    if len(order) != rank:
        raise Unsupported("its axes do not suit the tensor")
    return with_axes(array, [(array.shape[axis], array.strides[axis]) for axis in order])


@rule("swapaxes")
def _swap_axes(path: Path, a: Value, first: Value, second: Value) -> Array:
    array = in_memory(path, a)
    axes = _axes(array)
    m, n = (axes_of(Group(tuple, (axis,)), len(axes))[0] for axis in (first, second))
    axes[m], axes[n] = axes[n], axes[m]
    return with_axes(array, axes)


@rule("expand_dims")
def _expand_dims(path: Path, a: Value, axis: Value) -> Array:
    array = in_memory(path, a)
    axes = _axes(array)
    axes.insert(axes_of(Group(tuple, (axis,)), len(axes) + 1)[0], (1, 0))
    return with_axes(array, axes)


@rule("flip")
def _flip(path: Path, a: Value, axis: Value | None = None) -> Array:
    array, none = in_memory(path, tensor(a)), path.unit.known(None)
    rank = len(array.shape)
    flipped = range(rank) if axis is None or is_none(axis) else axes_of(axis, rank)
    steps = [Scalar(int, -1 if each in flipped else 1) for each in range(rank)]
    return view(path, array, Group(tuple, tuple(Group(slice, (none, none, s)) for s in steps)))[0]


def _axes(array: Array) -> list[tuple[Word, Word]]:
    return list(zip(array.shape, array.strides, strict=True))


def _shape(path: Path, shape: Value) -> list[Word]:
    is_sequence = isinstance(shape, Group) and shape.kind in (tuple, list)
    extents = [numbers.index(path, n) for n in (shape.items if is_sequence else [shape])]  # type: ignore[union-attr]
    if not 0 < len(extents) <= MAX_RANK:
        raise Unsupported(f"it gives {len(extents)} axes")
    return extents


def reshaped(path: Path, array: Array, shape: list[Word]) -> Array:
    code, size = path.code, path.size(array.shape)
    dense = dense_strides(code, array.kind, array.shape)
    axes = zip(array.shape, array.strides, dense, strict=True)
    tests = [code.compare("eq", stride, wanted) for n, stride, wanted in axes if n != 1]
    path.require(*tests, otherwise="it may have to copy")
    known = [extent for extent in shape if extent != -1]
    path.require(int(len(shape) - len(known) < 2), *(code.compare("sgt", n, 0) for n in known))
    if -1 in shape:
        shape[shape.index(-1)] = code.quotient(size, path.size(known))
    path.require(code.compare("eq", path.size(shape), size))
    return with_axes(array, list(zip(shape, dense_strides(code, array.kind, shape), strict=True)))


rule("reshape")(lambda path, a, shape: reshaped(path, in_memory(path, a), _shape(path, shape)))
rule("ravel")(lambda path, a: reshaped(path, in_memory(path, a), [-1]))


def _filled(path: Path, shape: Sequence[Word], number: Scalar) -> Lazy:
    code = path.code
    path.require(*(code.compare("sge", extent, 0) for extent in shape))
    small = code.compare("sle", path.size(shape), _MAX_FILLED // SIZES[number.kind])
    path.require(small, otherwise="its tensor is very large")
    return Lazy("copy", (number,), number.kind, tuple(shape))


def _new(number: int, path: Path, shape: Value, dtype: Value | None = None) -> Lazy:
    kind = named_kind(dtype, np.float64)
    return _filled(path, _shape(path, shape), elements.constant(path.code, kind, number))


def _new_like(number: int, path: Path, a: Value, dtype: Value | None = None) -> Lazy:
    model = tensor(a)
    path.require(fusion.is_row_major(path.code, model), otherwise=fusion.NOT_ROW_MAJOR)
    kind = named_kind(dtype, model.kind)
    return _filled(path, model.shape, elements.constant(path.code, kind, number))


for _number, _name in enumerate(["zeros", "ones"]):
    rule(_name)(functools.partial(_new, _number))
    rule(f"{_name}_like")(functools.partial(_new_like, _number))


def _converted(path: Path, items: Sequence[Value], dtype: Value | None) -> list[Scalar]:
    """Numbers as the elements of a new tensor. Here Python's numbers do not give way."""
    scalars = [item for item in items if isinstance(item, Scalar)]
    if not scalars or len(scalars) < len(items):
        raise refusal(*items[:3]) if items else Unsupported("it is given no numbers")
    usual = functools.reduce(np.promote_types, [np.dtype(each.kind) for each in scalars])
    return [numbers.convert(path, each, named_kind(dtype, kind_of(usual))) for each in scalars]


@rule("full")
def _full(path: Path, shape: Value, number: Value, dtype: Value | None = None) -> Lazy:
    return _filled(path, _shape(path, shape), *_converted(path, [number], dtype))


@rule("array")
def _array(path: Path, members: Value, dtype: Value | None = None) -> Array:
    if not (isinstance(members, Group) and members.kind in (tuple, list)):
        raise refusal(members)
    code, scalars = path.code, _converted(path, members.items, dtype)
    array = path.allocate(scalars[0].kind, (len(scalars),))
    for at, each in enumerate(scalars):
        place = code.offset(code.pointer(array.address), at * SIZES[each.kind])
        elements.write(code, place, each.kind, each.word)
    path.credit(500)
    return array
