"""The loop nest that computes a tree of elementwise operations in one pass, and may reduce it.

It is a function of its arguments' table, a range of one axis, and the number of that part.
Operations that call numpy's loops go through short buffers, a chunk of a row at a time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from farcall_vm.native import elements
from farcall_vm.native.ir import BARRIER, INPUT, OUTPUT, Code, Word, double
from farcall_vm.native.numpy_loops import call_loop
from farcall_vm.native.values import (
    LLVM_TYPES,
    SIZES,
    SORTS,
    Array,
    Lazy,
    Operand,
    Scalar,
    nodes,
    settled,
)

_BUFFERED, _UNBUFFERED = 1024, 32768  # elements in a chunk
_UNPOLLED = 1 << 14  # elements, which take milliseconds at most
_SHORT = 8  # numpy too adds fewer terms than this one by one
SPACING = 16  # bytes, in the table of arguments
PARAMETERS = "ptr noalias %arguments, i64 %start, i64 %stop, i64 %part"


@dataclass
class Axis:
    extent: Word
    strides: Mapping[Array, Word]  # of the output and of each input
    reduced: bool = False


def calls_numpy(node: object) -> bool:
    if not (isinstance(node, Lazy) and isinstance(node.operation, np.ufunc)):
        return False
    # numpy divides many integers by one number without dividing.
    if node.operation is np.floor_divide and not isinstance(
        getattr(node.operands[1], "word", None), int
    ):
        return True
    return not elements.find_emitter(node.operation, [each.kind for each in node.operands])


def identity(code: Code, ufunc: np.ufunc, kind: Any) -> Scalar:
    if ufunc.identity is not None:
        return elements.constant(code, kind, ufunc.identity)
    least, greatest = -math.inf, math.inf
    if SORTS[kind] != "f":
        least, greatest = (0, 1) if kind is np.bool_ else (np.iinfo(kind).min, np.iinfo(kind).max)
    return elements.constant(code, kind, least if ufunc is np.maximum else greatest)


class Nest:
    """`axes` are outermost first, and number `split` of them runs from %start to %stop.

    With a `reduction`, the output either holds its identity or lies outside all the reduced axes.
    Where `split` is a reduced axis, each part writes its own element.
    """

    def __init__(
        self,
        caller: Code,
        root: Operand,
        out: Array,
        axes: Sequence[Axis],
        split: int | None,
        reduction: np.ufunc | None,
    ) -> None:
        self.code = Code(caller.module)
        self.arguments: dict[tuple[str, Word], Word] = {}
        self._root, self._out, self._reduction, self._split = settled(root), out, reduction, split
        self._nodes = nodes([root])
        self._bounds = [caller.bound(axis.extent) for axis in axes]
        self.code.emit(BARRIER)
        self._limit = self._argument("%frame", "ptr")
        self._axes = [
            Axis(
                self._argument(axis.extent),
                {array: self._argument(stride) for array, stride in axis.strides.items()},
                axis.reduced,
            )
            for axis in axes
        ]
        self._scalars = {
            node: self._argument(node.word, LLVM_TYPES[node.kind])
            for node in self._nodes
            if isinstance(node, Scalar)
        }
        self._at = {a: self.code.pointer(self._argument(a.address)) for a in axes[0].strides}
        self._buffers: dict[Lazy, str] = {}
        self._folds = reduction is not None and axes[-1].reduced
        # The order and the care of numpy's sum, and its treatment of NaN, come with its loop.
        self._folds_by_numpy = self._folds and SORTS[out.kind] == "f" and self._bounds[-1] >= _SHORT
        self._write()

    def _argument(self, word: Word, kind: str = "i64") -> Word:
        if isinstance(word, int) or word[0] != "%":
            return word
        if (kind, word) not in self.arguments:
            place = self.code.offset("%arguments", SPACING * len(self.arguments))
            self.arguments[kind, word] = self.code.load(place, kind)
        return self.arguments[kind, word]

    def _write(self) -> None:
        kept = sum(not axis.reduced for axis in self._axes) if self._folds else 0
        with self._loops(range(kept)):
            total = _Total(self) if self._folds else None
            with self._loops(range(kept, len(self._axes) - 1)), self._chunks() as count:
                self._chunk(count, total)
            if total:
                in_parts = self._split is not None and self._axes[self._split].reduced
                offset = self.code.mul("%part", SIZES[self._out.kind]) if in_parts else 0
                place = self.code.offset(self._at[self._out], offset)
                elements.write(self.code, place, self._out.kind, total.result())
        self.code.jump("end")
        self.code.place("end")
        self.code.emit("ret void")

    def _range(self, number: int) -> tuple[Word, Word]:
        return ("%start", "%stop") if number == self._split else (0, self._axes[number].extent)

    @contextmanager
    def _advanced(self, number: int, index: Word) -> Iterator[None]:
        code, outer, strides = self.code, self._at, self._axes[number].strides
        self._at = {a: code.offset(at, code.mul(index, strides[a])) for a, at in outer.items()}
        yield
        self._at = outer

    def _poll(self) -> None:
        limit = self.code.value(f"load atomic i64, ptr {self._limit} monotonic, align 8")
        self.code.leave_unless(self.code.compare("ne", limit, 0), "end")

    @contextmanager
    def _loops(self, numbers: range) -> Iterator[None]:
        with ExitStack() as stack:
            for number in numbers:
                index = stack.enter_context(self.code.loop(*self._range(number)))
                stack.enter_context(self._advanced(number, index))
                if math.prod(self._bounds[number:]) > _UNPOLLED:
                    self._poll()
            yield

    @contextmanager
    def _chunks(self) -> Iterator[Word]:
        code, last = self.code, len(self._axes) - 1
        start, stop = self._range(last)
        computed = isinstance(self._root, Lazy) and self._folds_by_numpy
        size = _BUFFERED if computed or any(map(calls_numpy, self._nodes)) else _UNBUFFERED
        self._capacity = max(1, min(size, self._bounds[last]))
        if self._bounds[last] <= size:
            with self._advanced(last, start):
                yield code.sub(stop, start)
        else:
            with code.loop(start, stop, size) as first, self._advanced(last, first):
                self._poll()
                yield code.least(code.sub(stop, first), size)

    def _chunk(self, count: Word, total: "_Total | None") -> None:
        code, root, out, reduction = self.code, self._root, self._out, self._reduction
        for node in self._nodes:
            if isinstance(node, Lazy) and calls_numpy(node):
                assert isinstance(node.operation, np.ufunc)
                rows = [self._row(settled(operand), count) for operand in node.operands]
                # An input is either a dense output itself or apart from it, as numpy's loops ask.
                is_dense = self._axes[-1].strides[out] == SIZES[out.kind]
                if is_last := node is root and reduction is None and is_dense:
                    rows.append(self._row(out, count))
                else:
                    self._buffers[node] = self._buffer(node.kind)
                    rows.append(self._row(node, count))
                pointers, strides = zip(*rows, strict=True)
                kinds = [each.kind for each in (*node.operands, node)]
                call_loop(code, node.operation, kinds, pointers, [count], strides)
                if is_last:
                    return
        if total and self._folds_by_numpy:
            total.add_row(*self._row(root, count), count)
            return
        part = total.start_part() if total else ""
        with code.loop(0, count) as index:
            value = Scalar(out.kind, self._element(root, index, {}))
            place, marks = (part, "") if total else (self._place(out, index), OUTPUT)
            if reduction is not None:
                before = Scalar(out.kind, elements.read(code, place, out.kind, marks))
                value = elements.compute(code, reduction, [before, value], out.kind)
            elements.write(code, place, out.kind, value.word, marks)
        if total:
            total.end_part(part)

    def _buffer(self, kind: type) -> str:
        return self.code.stack("i64", -(-self._capacity * SIZES[kind] // 8))

    def _place(self, array: Array, index: Word) -> str:
        return self.code.offset(
            self._at[array], self.code.mul(index, self._axes[-1].strides[array])
        )

    def _row(self, node: Operand, count: Word) -> tuple[str, Word]:
        """Where the chunk's values are in memory, and their stride."""
        code, size = self.code, SIZES[node.kind]
        if isinstance(node, Scalar):
            return elements.spill(code, Scalar(node.kind, self._scalars[node])), 0
        if isinstance(node, Array):
            return self._at[node], self._axes[-1].strides[node]
        if node in self._buffers:
            return self._buffers[node], size
        buffer = self._buffer(node.kind)
        with code.loop(0, count) as index:
            place = code.offset(buffer, code.mul(index, size))
            elements.write(code, place, node.kind, self._element(node, index, {}), OUTPUT)
        return buffer, size

    def _element(self, node: Operand, index: Word, done: dict[Operand, Word]) -> Word:
        code, node = self.code, settled(node)
        if isinstance(node, Scalar):
            return self._scalars[node]
        if node not in done:
            if isinstance(node, Array):
                done[node] = elements.read(code, self._place(node, index), node.kind, INPUT)
            elif node in self._buffers:
                place = code.offset(self._buffers[node], code.mul(index, SIZES[node.kind]))
                done[node] = elements.read(code, place, node.kind, INPUT)
            else:
                operands = [Scalar(o.kind, self._element(o, index, done)) for o in node.operands]
                done[node] = _operate(code, node, operands)
        return done[node]


def _operate(code: Code, node: Lazy, operands: Sequence[Scalar]) -> Word:
    if isinstance(node.operation, np.ufunc):
        return elements.compute(code, node.operation, operands, node.kind).word
    if node.operation == "where":
        test, a, b = (operand.word for operand in operands)
        return code.select(test, a, b, LLVM_TYPES[node.kind])
    if node.operation == "multiply-add":
        return elements.multiply_add(code, node.kind, *(operand.word for operand in operands))
    if node.operation == "scale":
        return elements.divided_by_real(code, *operands)
    if node.operation == "gather":
        index, address, stride, extent = (operand.word for operand in operands)
        position = code.select(code.compare("slt", index, 0), code.add(index, extent), index)
        # The check that came before may have been stopped, or its indices changed since.
        position = code.intrinsic("umin", "i64", position, code.sub(extent, 1))
        place = code.offset(code.pointer(address), code.mul(position, stride))
        return elements.read(code, place, node.kind, INPUT)
    return elements.cast(code, operands[0].kind, operands[0].word, node.kind)


class _Total:
    """A reduction's running result. Sums of floats keep what each addition of a part lost."""

    def __init__(self, nest: Nest) -> None:
        assert nest._reduction is not None
        self._code, self._ufunc, self._kind = nest.code, nest._reduction, nest._out.kind
        self._start = identity(nest.code, self._ufunc, self._kind)
        self._compensates = self._ufunc is np.add and SORTS[self._kind] == "f"
        first = Scalar(float, double(0)) if self._compensates else self._start
        self._total, self._lost = (elements.spill(nest.code, first) for _ in range(2))

    def start_part(self) -> str:
        return elements.spill(self._code, self._start) if self._compensates else self._total

    def end_part(self, part: str) -> None:
        if self._compensates:  # Knuth's exact sum of two floats
            code, kind = self._code, self._kind
            term = elements.cast(code, kind, elements.read(code, part, kind), float)
            old = code.load(self._total, "double")
            new = code.value(f"fadd double {old}, {term}")
            added = code.value(f"fsub double {new}, {old}")
            kept = code.value(f"fsub double {new}, {added}")
            lost = code.load(self._lost, "double")
            for whole, share in ((old, kept), (term, added)):
                error = code.value(f"fsub double {whole}, {share}")
                lost = code.value(f"fadd double {lost}, {error}")
            code.store(self._total, new, "double")
            code.store(self._lost, lost, "double")

    def add_row(self, row: str, stride: Word, count: Word) -> None:
        part = self.start_part()
        kinds = [self._kind] * 3
        call_loop(self._code, self._ufunc, kinds, [part, row, part], [count], [0, stride, 0])
        self.end_part(part)

    def result(self) -> Word:
        code = self._code
        if not self._compensates:
            return elements.read(code, self._total, self._kind)
        total, lost = code.load(self._total, "double"), code.load(self._lost, "double")
        overflowed = code.value(f"fcmp uno double {lost}, {lost}")
        exact = code.select(overflowed, total, code.value(f"fadd double {total}, {lost}"), "double")
        return elements.cast(code, float, exact, self._kind)
