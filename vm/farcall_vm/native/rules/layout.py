"""Shapes, views that rearrange axes, and new tensors."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from farcall_vm.native import elements, fusion
from farcall_vm.native.ir import Code, Word
from farcall_vm.native.path import Path, dense_strides, is_dense
from farcall_vm.native.rules import numbers
from farcall_vm.native.rules.arithmetic import kind_of, named_kind, tensor
from farcall_vm.native.rules.indexing import in_memory, view, with_axes
from farcall_vm.native.rules.table import fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    HALVES,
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
    members,
    settled,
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


def _resolved(path: Path, array: Array, shape: list[Word]) -> list[Word]:
    code, size = path.code, path.size(array.shape)
    known = [extent for extent in shape if extent != -1]
    path.require(int(len(shape) - len(known) < 2), *(code.compare("sgt", n, 0) for n in known))
    if -1 in shape:
        shape[shape.index(-1)] = code.quotient(size, path.size(known))
    path.require(code.compare("eq", path.size(shape), size))
    return shape


def _in_rows(code: Code, array: Array, shape: list[Word]) -> Array:
    return with_axes(array, list(zip(shape, dense_strides(code, array.kind, shape), strict=True)))


def reshaped(path: Path, array: Array, shape: list[Word]) -> Array:
    """A view of a dense array."""
    path.require(is_dense(path.code, array), otherwise="it may have to copy")
    return _in_rows(path.code, array, _resolved(path, array, shape))


def _must_copy(code: Code, array: Array, shape: Sequence[Word]) -> Word:
    """As numpy decides: whether the strides break anywhere but between two of the new axes."""
    seams = [1, *itertools.accumulate(reversed(shape), code.mul)]
    inner: Word = 1
    expected: Word = 0
    breaks = []
    for extent, stride in reversed(_axes(array)):
        is_long = code.compare("sgt", extent, 1)
        within = (code.compare("ne", inner, seam) for seam in seams)
        breaks.append(code.all(is_long, code.compare("ne", stride, expected), *within))
        expected = code.select(is_long, code.mul(stride, extent), expected)
        inner = code.mul(inner, extent)
    return code.all(code.compare("ne", inner, 0), code.any(*breaks))


def _copied_if(path: Path, test: Word, array: Array) -> Array:
    """Gives the array whose memory is to be read in rows."""
    code, copy = path.code, Lazy("copy", (array,), array.kind, array.shape)
    if isinstance(test, int):
        return fusion.force(path, copy) if test else array
    memory = code.table([("i64", array.address), ("i64", array.owner)])
    with code.when(test):
        made = fusion.force(path, copy)
        code.store(memory, made.address)
        code.store(code.offset(memory, 8), made.owner)
    address, owner = code.load(memory), code.load(code.offset(memory, 8))
    writable = code.select(test, 1, array.writable)
    path.temporaries[-1] = replace(array, address=address, owner=owner, writable=writable)
    return path.temporaries[-1]  # in the place of `made`, whose words end with the branch


def _is_plain_copy(path: Path, value: Lazy) -> bool:
    """Of a dense array, whose reshaping can stand for the copy's."""
    source = settled(value.operands[0])
    if (
        value.operation != "copy"
        or not isinstance(source, Array)
        or is_dense(path.code, source) != 1
    ):
        return False
    pairs = zip(source.shape, value.shape, strict=False)
    alike = all(a == b or f"equal {a} {b}" in path.code.computed for a, b in pairs)
    return alike and len(source.shape) == len(value.shape)


@rule("reshape")
def _reshape(path: Path, a: Value, shape: Value) -> Array | Lazy:
    if isinstance(a, Lazy) and a not in members(path.lasting) and _is_plain_copy(path, a):
        source = _reshape(path, a.operands[0], shape)
        return Lazy("copy", (source,), a.kind, source.shape)
    code, array = path.code, in_memory(path, a)
    extents, dense = _resolved(path, array, _shape(path, shape)), is_dense(code, array)
    copies = 0 if dense == 1 else _must_copy(code, array, extents)
    path.require(code.any(dense, copies), otherwise="it gives a view with gaps")
    return _in_rows(code, _copied_if(path, copies, array), extents)


@rule("ravel")
def _ravel(path: Path, a: Value) -> Array:
    code, array = path.code, in_memory(path, a)
    size = path.size(array.shape)
    return _in_rows(code, _copied_if(path, code.negate(is_dense(code, array)), array), [size])


@rule("repeat")
def _repeat(path: Path, a: Value, repeats: Value, axis: Value | None = None) -> Array:
    code, array, count = path.code, in_memory(path, tensor(a)), numbers.index(path, repeats)
    path.require(code.compare("sgt", count, 0))
    axes, shape = _axes(array), list(array.shape)
    at = (
        len(axes) - 1
        if axis is None or is_none(axis)
        else axes_of(Group(tuple, (axis,)), len(axes))[0]
    )
    wide = with_axes(array, [*axes[: at + 1], (count, 0), *axes[at + 1 :]])
    size, shape[at] = path.size(wide.shape), code.mul(shape[at], count)
    return _in_rows(code, _copied_if(path, 1, wide), [size] if is_none(axis) else shape)


def _half(position: int, path: Path, z: Value) -> Array | Scalar:
    if not (isinstance(z, Scalar | Array | Lazy) and (half := HALVES.get(z.kind))):
        raise refusal(z)
    if isinstance(z, Scalar):
        return elements.halves(path.code, z.kind, z.word)[position]
    array = in_memory(path, z)
    return replace(array, kind=half, address=path.code.add(array.address, position * SIZES[half]))


for _position, _name in enumerate(["real", "imag"]):
    rule(_name)(functools.partial(_half, _position))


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
