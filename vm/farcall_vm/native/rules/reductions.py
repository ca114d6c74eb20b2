"""Reductions, which end a run of elementwise operations, and products."""

import functools
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.native import elements, fusion
from farcall_vm.native.ir import Code, Word
from farcall_vm.native.numpy_loops import call_loop
from farcall_vm.native.path import Path
from farcall_vm.native.rules import arithmetic, numbers
from farcall_vm.native.rules.arithmetic import apply, cast, kind_of, named_kind, tensor
from farcall_vm.native.rules.layout import axes_of, reshaped
from farcall_vm.native.rules.table import fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    SIZES,
    SORTS,
    Array,
    Group,
    Lazy,
    Operand,
    Scalar,
    Unsupported,
    Value,
)

_MAX_SEARCHED, _MAX_SCANNED = 1024, 1 << 16  # elements
_THIN, _LONG = 4, 256  # extents


class _Reduction:
    """A tensor, the axes to reduce, and the shape that the result is to have."""

    def __init__(self, path: Path, a: Value, axis: Value | None, keepdims: Value | None) -> None:
        self.path, self.value = path, tensor(a)
        rank = len(self.value.shape)
        self.axes = list(range(rank)) if axis is None or is_none(axis) else axes_of(axis, rank)
        self._keeps = fixed(keepdims, False)
        if type(self._keeps) is not bool or not self.axes:
            raise Unsupported("it has such options")
        self.count = path.size([self.value.shape[axis] for axis in self.axes])

    def require_elements(self) -> None:
        self.path.require(self.path.code.compare("sgt", self.count, 0))

    def reduce(self, ufunc: np.ufunc, value: Operand, kind: type) -> Array | Scalar:
        self.path.credit(1500)
        return fusion.reduce(self.path, ufunc, tensor(cast(self.path, value, kind)), self.axes)

    def shaped(self, result: Array | Scalar) -> Array | Scalar:
        if isinstance(result, Scalar):
            if self._keeps:
                array = self.path.allocate(result.kind, (1,) * len(self.axes))
                pointer = self.path.code.pointer(array.address)
                elements.write(self.path.code, pointer, result.kind, result.word)
                return array
        elif not self._keeps:
            kept = [axis for axis in range(len(result.shape)) if axis not in self.axes]
            shape, strides = ([words[n] for n in kept] for words in (result.shape, result.strides))
            return replace(result, shape=tuple(shape), strides=tuple(strides))
        return result

    def divided(self, total: Operand) -> Operand:
        """As numpy divides a sum by its count: in double precision."""
        quotient = apply(self.path, np.divide, total, Scalar(np.int64, self.count))
        return cast(self.path, quotient, total.kind)


def _reduce(name: str, path: Path, *args: Value) -> Array | Scalar:
    kernel = LIBRARY[name]
    given = dict(zip(kernel.signature.parameters, args, strict=False))
    if "initial" in given or "out" in given:
        raise Unsupported("it has such options")
    ufunc = kernel.reduces
    assert ufunc is not None
    reduction = _Reduction(path, given["a"], given.get("axis"), given.get("keepdims"))
    if ufunc.identity is None:
        reduction.require_elements()
    usual = kind_of(ufunc.reduce(np.ones(1, reduction.value.kind)).dtype)
    kind = named_kind(given.get("dtype"), usual)
    if isinstance(reduction.value, Array) and reduction.value.kind is kind is np.bool_:
        short = path.code.compare("sle", reduction.count, _MAX_SCANNED)
        path.require(short, otherwise="its mask is long, and numpy can stop early")
    return reduction.shaped(reduction.reduce(ufunc, reduction.value, kind))


for _kernel in LIBRARY.values():
    if _kernel.reduces:
        rule(_kernel.name, passes=True)(functools.partial(_reduce, _kernel.name))


def _averaging(
    path: Path, a: Value, axis: Value | None, dtype: Value | None, keepdims: Value | None
) -> tuple[_Reduction, type]:
    reduction = _Reduction(path, a, axis, keepdims)
    reduction.require_elements()
    if not is_none(dtype):
        raise Unsupported("it has such options")
    path.credit(3000)
    return reduction, reduction.value.kind if SORTS[reduction.value.kind] == "f" else np.float64


@rule("mean numpy.mean", passes=True)
def _mean(
    path: Path,
    a: Value,
    axis: Value | None = None,
    dtype: Value | None = None,
    keepdims: Value | None = None,
) -> Operand:
    reduction, kind = _averaging(path, a, axis, dtype, keepdims)
    return reduction.divided(reduction.shaped(reduction.reduce(np.add, reduction.value, kind)))


@rule("var numpy.var", passes=True)
def _variance(
    path: Path,
    a: Value,
    axis: Value | None = None,
    dtype: Value | None = None,
    ddof: Value | None = None,
    keepdims: Value | None = None,
) -> Operand:
    reduction, kind = _averaging(path, a, axis, dtype, keepdims)
    if fixed(ddof, 0) != 0:
        raise Unsupported("it has such options")
    value = fusion.force(path, reduction.value)
    mean = reduction.divided(reduction.reduce(np.add, value, kind))
    squares = apply(path, np.square, apply(path, np.subtract, value, mean))
    return reduction.divided(reduction.shaped(reduction.reduce(np.add, squares, kind)))


@rule("std numpy.std", passes=True)
@functools.wraps(_variance)  # for its parameters
def _deviation(path: Path, *args: Value) -> Operand:
    return apply(path, np.sqrt, _variance(path, *args))


@rule("linalg.norm", passes=True)
def _norm(
    path: Path,
    x: Value,
    order: Value | None = None,
    axis: Value | None = None,
    keepdims: Value | None = None,
) -> Operand:
    reduction = _Reduction(path, x, axis, keepdims)
    if SORTS[reduction.value.kind] != "f":
        raise refusal(x)
    if not is_none(order) or (isinstance(axis, Group) and len(axis.items) > 1):
        raise Unsupported("it has such options")
    squares = apply(path, np.square, x)
    return apply(path, np.sqrt, reduction.shaped(reduction.reduce(np.add, squares, squares.kind)))


def _position_of(better: np.ufunc, path: Path, a: Value, axis: Value | None = None) -> Scalar:
    code, vector = path.code, fusion.force(path, tensor(a))
    if len(vector.shape) != 1 or not (axis is None or is_none(axis) or axes_of(axis, 1)):
        raise Unsupported("its operand is no vector")
    (extent,), kind = vector.shape, vector.kind
    elements.check_cast(kind, float)
    short = code.compare("ult", code.sub(extent, 1), _MAX_SEARCHED)
    path.require(short, otherwise="its vector is empty, or so long that numpy is faster")
    first = code.pointer(vector.address)
    best = elements.spill(code, Scalar(kind, elements.read(code, first, kind)))
    found = code.table([("i64", 0)])
    with code.loop(1, extent) as index:
        place = code.offset(first, code.mul(index, vector.strides[0]))
        old, new = (Scalar(kind, elements.read(code, at, kind)) for at in (best, place))
        wins = elements.compute(code, better, [new, old], bool).word
        if SORTS[kind] == "f":  # The first NaN beats all.
            was, now = (elements.compute(code, np.isnan, [x], bool).word for x in (old, new))
            wins = code.any(wins, code.all(now, code.negate(was)))
        with code.when(wins):
            elements.write(code, best, kind, new.word)
            code.store(found, index)
    path.credit(300)
    return Scalar(np.int64, code.load(found))


rule("argmax")(functools.partial(_position_of, np.greater))
rule("argmin")(functools.partial(_position_of, np.less))


@rule("op.matmul matmul", passes=True)
def _product(path: Path, first: Value, second: Value) -> Operand:
    code, a, b = path.code, tensor(first), tensor(second)
    if len(b.shape) > 2:
        raise Unsupported("it multiplies by a stack of matrices")
    if len(a.shape) > 2:  # One large product, where numpy makes one for each matrix.
        stack = fusion.force(path, a)
        rows = path.size(stack.shape[:-1])
        path.credit(code.mul(path.size(stack.shape[:-2]), 200))
        product = _product(path, reshaped(path, stack, [rows, stack.shape[-1]]), b)
        return reshaped(path, fusion.force(path, product), [*stack.shape[:-1], *b.shape[1:]])
    kind = arithmetic.common_kind([a, b])
    inner = arithmetic.require_equal(path, a.shape[-1], b.shape[0])
    path.credit(700)
    if len(b.shape) == 1 and SORTS[kind] in ("iuf" if isinstance(a, Lazy) else "iu"):
        # BLAS would need the operand written out first, and has nothing for integers.
        terms = Scalar(bool, 0), apply(path, np.multiply, a, b)
        reduction = _Reduction(path, terms[1], Scalar(int, -1), terms[0])
        return reduction.shaped(reduction.reduce(np.add, terms[1], kind))
    left, right = (fusion.force(path, cast(path, each, kind)) for each in (a, b))
    if _is_thin(inner, code, left, right):
        return _by_terms(path, left, right, inner)
    shape = (*left.shape[:-1], *right.shape[1:])
    if shape:
        out = path.allocate(kind, shape)
    else:
        out = Array(kind, code.address(code.slot()), 0, 1, (), ())
    rows, columns = (*left.shape[:-1], 1)[0], (*right.shape[1:], 1)[0]
    row_strides = (left.strides[0], out.strides[0]) if len(left.shape) == 2 else (0, 0)
    column_strides = (right.strides[1], SIZES[kind]) if len(right.shape) == 2 else (0, 0)
    strides: list[Word] = [0, 0, 0, row_strides[0], left.strides[-1], right.strides[0]]
    strides += [column_strides[0], row_strides[1], column_strides[1]]
    pointers = [code.pointer(array.address) for array in (left, right, out)]
    call_loop(code, np.matmul, [kind] * 3, pointers, [1, rows, inner, columns], strides)
    path.elapse(code.quotient(code.mul(code.mul(rows, columns), inner), 16))
    return out if shape else numbers.number(path, out)


def _is_thin(inner: Word, code: Code, left: Array, right: Array) -> TypeGuard[int]:
    """Such a product only moves memory, and BLAS would make several passes of it."""
    if not (len(left.shape) == len(right.shape) == 2 and SORTS[left.kind] in "fc"):
        return False
    short, long = sorted(map(code.bound, (left.shape[0], right.shape[1])))
    return isinstance(inner, int) and 0 < inner <= _THIN and short <= _THIN and long >= _LONG


def _by_terms(path: Path, left: Array, right: Array, inner: int) -> Lazy:
    """The sum of each column of one matrix times that row of the other."""
    code, kind = path.code, left.kind
    total: Operand = elements.constant(code, kind, 0)
    for term in range(inner):
        column, row = (
            code.add(m.address, code.mul(term, m.strides[1 - n]))
            for n, m in enumerate((left, right))
        )
        factors = [
            replace(left, address=column, shape=(left.shape[0], 1)),
            replace(right, address=row, shape=(1, right.shape[1])),
        ]
        total = arithmetic.lazy(path, "multiply-add", [*factors, total], kind)
    return arithmetic.lazy(path, "copy", [total], kind)


@rule("dot", passes=True)
def _dot(path: Path, a: Value, b: Value) -> Operand:
    for value in (a, b):  # `dot` copies a matrix that BLAS cannot take, where `matmul` is slow.
        if isinstance(value, Array) and len(value.shape) == 2:
            dense = [path.code.compare("eq", step, SIZES[value.kind]) for step in value.strides]
            path.require(path.code.any(*dense), otherwise="its matrix is strided")
    return _product(path, a, b)


def _outer(path: Path, ufunc: np.ufunc, a: Value, b: Value) -> Operand:
    left, right = (fusion.force(path, tensor(value)) for value in (a, b))
    if len(left.shape) != 1 or len(right.shape) != 1:
        raise Unsupported("its operands are not vectors")
    column = replace(left, shape=(*left.shape, 1), strides=(*left.strides, 0))
    return apply(path, ufunc, column, right)


rule("outer", passes=True)(lambda path, a, b: _outer(path, np.multiply, a, b))


@rule("ufunc.outer", passes=True)
def _ufunc_outer(path: Path, name: Value, a: Value, b: Value) -> Operand:
    kernel = LIBRARY.get(text) if isinstance(text := fixed(name), str) else None
    if not (kernel and kernel.elementwise and kernel.elementwise.nin == 2) or kernel.is_operator:
        raise refusal(name)
    return _outer(path, kernel.elementwise, a, b)
