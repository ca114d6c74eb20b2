"""Elementwise kernels and operators, with numpy's promotion. On tensors they give lazy values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farcall_vm.errors import Error
from farcall_vm.kernels.arguments import as_dtype
from farcall_vm.kernels.declaring import LibraryKernel
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.native import elements, fusion
from farcall_vm.native.crossing import DTYPES
from farcall_vm.native.ir import Word, double
from farcall_vm.native.numpy_loops import find_loop
from farcall_vm.native.path import Path, is_dense
from farcall_vm.native.rules import numbers
from farcall_vm.native.rules.table import fixed, is_none, refusal, rule
from farcall_vm.native.values import (
    HALVES,
    LLVM_TYPES,
    PYTHON_KINDS,
    SORTS,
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

_MAX_NODES = 64  # in one loop
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)
# Whether `np.power` takes the short cuts of `**` for real numbers. For complex ones it never does.
_LOOP_TAKES_SHORTCUTS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
_CLIP: np.ufunc = np._core.umath.clip  # type: ignore[attr-defined]


def operand(path: Path, value: Value) -> Operand:
    """A 0-d array is read at once, as what numpy makes of it is a number."""
    value = settled(value)
    return value if isinstance(value, Array | Lazy) and value.shape else numbers.number(path, value)


def tensor(value: Value) -> Array | Lazy:
    if not (isinstance(value, Array | Lazy) and value.shape):
        raise refusal(value)
    return value


def kind_of(dtype: Any) -> type:
    if dtype not in DTYPES:
        raise Unsupported(f"it gives {np.dtype(dtype).name}")
    return DTYPES[dtype]


def named_kind(dtype: Value | None, default: type | None = None) -> type:
    if is_none(dtype) and default:
        return default
    try:
        return kind_of(as_dtype(fixed(dtype)) or np.dtype(object))
    except Error as error:
        raise Unsupported("it is given no dtype") from error


def require_equal(path: Path, a: Word, b: Word) -> Word:
    """Gives the more telling of two extents."""
    code = path.code
    path.require(code.compare("eq", a, b), otherwise="the shapes of its operands do not match")
    code.computed[f"equal {a} {b}"] = code.computed[f"equal {b} {a}"] = ""
    return b if isinstance(b, int) or code.bound(b) < code.bound(a) else a


def broadcast(path: Path, operands: Sequence[Operand]) -> tuple[Word, ...]:
    """Only an extent that is always 1 is stretched."""
    shape: list[Word] = [1] * max(len(shape_of(each)) for each in operands)
    for each in operands:
        for axis, extent in enumerate(shape_of(each), len(shape) - len(shape_of(each))):
            if extent != 1:
                shape[axis] = (
                    extent if shape[axis] == 1 else require_equal(path, shape[axis], extent)
                )
    return tuple(shape)


def fitted(path: Path, value: Operand, shape: Sequence[Word]) -> Operand:
    """The value for broadcasting to the shape, without computing any element twice."""
    own = shape_of(value)
    if len(own) > len(shape):
        raise Unsupported("the shapes of its operands do not match")
    for extent, wanted in zip(reversed(own), reversed(shape), strict=False):
        if extent != 1:
            require_equal(path, wanted, extent)
    stretched = sum(n != 1 for n in own) < sum(n != 1 for n in shape)
    return fusion.force(path, value) if stretched and isinstance(value, Lazy) else value


def lazy(path: Path, operation: np.ufunc | str, operands: Sequence[Operand], kind: type) -> Lazy:
    shape = broadcast(path, operands)
    result = Lazy(operation, tuple(fitted(path, each, shape) for each in operands), kind, shape)
    if len(nodes([result])) > _MAX_NODES:
        fusion.force_all(path, result.operands)
    path.credit(400)
    return result


def shallow(path: Path, value: Operand) -> Operand:
    """The value, computed now if one more operation would make its tree too large."""
    return fusion.force(path, value) if len(nodes([value])) >= _MAX_NODES else value


def cast(path: Path, value: Operand, kind: type) -> Operand:
    """As `astype` does."""
    if value.kind is kind:
        return value
    elements.check_cast(value.kind, kind)
    to_integer = SORTS[value.kind] == "f" and SORTS[kind] in "iu"
    if isinstance(value, Scalar):
        if to_integer or value.kind in PYTHON_KINDS:
            return numbers.convert(path, value, kind)
        return Scalar(kind, elements.cast(path.code, value.kind, value.word, kind))
    if to_integer:  # What becomes of a float that does not fit depends on the processor.
        value = fusion.force(path, value)
        below, above = (Scalar(np.float64, double(x)) for x in numbers.float_limits(kind))
        fits = [apply(path, np.greater, value, below), apply(path, np.less, value, above)]
        every = tensor(apply(path, np.bitwise_and, *fits))
        answer = fusion.reduce(path, np.logical_and, every, range(len(value.shape)))
        path.require(numbers.number(path, answer).word)
    return Lazy("cast", (value,), kind, value.shape)


def common_kind(operands: Sequence[Operand]) -> type:
    """Python's numbers give way to a tensor's dtype."""
    return kind_of(
        np.result_type(*(o.kind() if o.kind in PYTHON_KINDS else o.kind for o in operands))
    )


def apply(path: Path, ufunc: np.ufunc, *values: Value) -> Operand:
    operands = [operand(path, value) for value in values]
    weak = [each for each in operands if each.kind in (int, float, complex)]
    if weak and ufunc in _LOGICAL:
        raise refusal(*weak)
    common = common_kind(operands)
    for each in weak:
        if SORTS[common] in "biu":
            cast(path, each, common)  # numpy refuses an integer that does not fit.
    dtypes = [np.dtype(common if each in weak else each.kind) for each in operands]
    try:
        *kinds, kind = map(kind_of, ufunc.resolve_dtypes((*dtypes, None)))
    except TypeError:
        raise refusal(*values) from None
    if ufunc is np.divide and kind in HALVES and shape_of(operands[0]):
        dividend, divisor = operands
        if isinstance(divisor, Scalar) and divisor.kind not in HALVES:
            divisor = numbers.number(path, cast(path, divisor, HALVES[kind]))
            path.require(elements.truth(path.code, divisor.kind, divisor.word))
            return lazy(path, "scale", [cast(path, dividend, kind), divisor], kind)
    operands = [cast(path, each, wanted) for each, wanted in zip(operands, kinds, strict=True)]
    if ufunc is np.power and SORTS[kind] in "biu":
        return _integer_power(path, *operands)
    if not elements.find_emitter(ufunc, kinds):
        find_loop(ufunc, (*kinds, kind))
    if _rounds_by_layout(ufunc, operands):
        _require_vectorised(path, operands)
    scalars = [each for each in operands if isinstance(each, Scalar)]
    if len(scalars) == len(operands):
        return elements.compute(path.code, ufunc, scalars, kind)
    return lazy(path, ufunc, operands, kind)


def _rounds_by_layout(operation: object, operands: Sequence[Operand]) -> bool:
    """numpy's vector code for these rounds otherwise than its plain code."""
    return operation in (np.multiply, np.square, np.absolute) and operands[0].kind in HALVES


def _require_vectorised(path: Path, operands: Sequence[Operand]) -> None:
    """Native code always reaches the vector code, so numpy must be sure to."""
    code = path.code
    strides = [s for each in operands if isinstance(each, Array) for s in each.strides]
    path.require(
        code.compare("ne", path.size(broadcast(path, operands)), 1),
        *(code.compare("sge", stride, 0) for stride in strides),
        otherwise="its complex numbers are single, or in reverse",
    )


def _integer_power(path: Path, base: Operand, exponent: Operand) -> Operand:
    """numpy's loop raises on a negative exponent, so this multiplies."""
    count = numbers.exponent(exponent.word if isinstance(exponent, Scalar) else "")
    if count == 0:
        return apply(path, np.add, apply(path, np.multiply, base, exponent), Scalar(base.kind, 1))
    result = apply(path, np.positive, base)
    for bit in f"{count:b}"[1:]:
        result = apply(path, np.square, result)
        result = apply(path, np.multiply, result, base) if bit == "1" else result
    return result


def _power(path: Path, a: Value, b: Value) -> Operand:
    """`**` has short cuts for tensors, and calls libm for numpy's numbers."""
    if any(isinstance(x, Array) and not x.shape for x in (a, b)):
        raise refusal(a, b)
    base, exponent = operand(path, a), operand(path, b)
    kind = common_kind([base, exponent])
    if base.kind is np.bool_:
        raise refusal(a)
    if isinstance(exponent, Scalar) and SORTS[kind] in "fc":
        if isinstance(base, Scalar):
            t = LLVM_TYPES[kind]
            words = [(t, numbers.number(path, cast(path, x, kind)).word) for x in (base, exponent)]
            return Scalar(kind, path.code.call(t, "pow" if t == "double" else "powf", *words))
        shortcuts = {(int, 2): np.square, (int, -1): np.reciprocal, (float, double(0.5)): np.sqrt}
        if base.kind is kind and (shortcut := shortcuts.get((exponent.kind, exponent.word))):
            return apply(path, shortcut, base)
        if exponent.kind not in HALVES and (kind in HALVES or not _LOOP_TAKES_SHORTCUTS):
            word = numbers.as_float(path, exponent).word
            tests = (f"fcmp une double {word}, {double(n)}" for n in (-1, 0, 0.5, 1, 2))
            path.require(*map(path.code.pure, tests))
    return apply(path, np.power, base, exponent)


def operate(path: Path, ufunc: np.ufunc, *values: Value) -> Operand:
    """Python's operator."""
    has_tensor = any(isinstance(each, Array | Lazy) and each.shape for each in values)
    if not has_tensor and any(getattr(each, "kind", None) in HALVES for each in values):
        return numbers.on_complex(path, ufunc, *values)
    plain = [each for each in values if isinstance(each, Scalar) and each.kind in PYTHON_KINDS]
    if len(plain) == len(values):
        return numbers.operate(path, ufunc, *plain)
    return _power(path, *values) if ufunc is np.power else apply(path, ufunc, *values)


def store(path: Path, out: Array | Lazy, result: Operand) -> Array | Lazy:
    """Put a ufunc's result in its output."""
    if not np.can_cast(result.kind, out.kind, "same_kind"):
        raise Unsupported("its result does not fit its output's dtype")
    out = settled(out)
    if isinstance(result, Lazy) and _rounds_by_layout(result.operation, result.operands):
        _require_vectorised(path, [out])
        if isinstance(out, Array) and result.operation is not np.multiply:
            path.require(is_dense(path.code, out), otherwise="its complex numbers are strided")
        for each in map(settled, result.operands):
            if isinstance(each, Array) and isinstance(out, Array) and vars(each) != vars(out):
                path.require(fusion.are_apart(path.code, out, each))
    result = cast(path, fitted(path, result, out.shape), out.kind)
    if isinstance(out := settled(out), Lazy) and out not in set(members(path.lasting)):
        # Nothing else refers to the output, so it need not exist yet.
        path.require(fusion.is_row_major(path.code, out), otherwise=fusion.NOT_ROW_MAJOR)
        return Lazy("copy", (result,), out.kind, out.shape)
    fusion.assign(path, array := fusion.force(path, out), result)
    return array


def _elementwise(kernel: LibraryKernel, path: Path, *values: Value) -> Operand:
    ufunc = kernel.elementwise
    assert ufunc is not None
    inputs, out = values[: ufunc.nin], None
    if kernel.writes is not None and kernel.writes < len(values) and not kernel.may_not_write:
        out = values[kernel.writes]
    if kernel.is_operator:
        result = operate(path, ufunc, *inputs)
        return store(path, out, result) if isinstance(out, Array | Lazy) else result
    result = apply(path, ufunc, *inputs)
    return result if out is None or is_none(out) else store(path, tensor(out), result)


for _kernel in LIBRARY.values():
    if _kernel.elementwise:
        rule(_kernel.name, passes=True)(functools.partial(_elementwise, _kernel))


@rule("where", passes=True)
def where(path: Path, condition: Value, x: Value, y: Value) -> Lazy:
    test, *choices = (operand(path, value) for value in (condition, x, y))
    if all(isinstance(each, Scalar) for each in (test, *choices)):
        raise refusal(condition)  # It would give a 0-d array.
    kind = common_kind(choices)
    operands = [cast(path, test, np.bool_), *(cast(path, each, kind) for each in choices)]
    return lazy(path, "where", operands, kind)


@rule("clip", passes=True)
def _clip(
    path: Path,
    a: Value,
    low: Value | None = None,
    high: Value | None = None,
    out: Value | None = None,
) -> Operand:
    given = {np.maximum: low, np.minimum: high}
    bounds = {ufunc: bound for ufunc, bound in given.items() if bound and not is_none(bound)}
    if not bounds or (isinstance(a, Scalar) and a.kind in PYTHON_KINDS):
        raise refusal(a)
    if len(bounds) == 2:
        result = apply(path, _CLIP, a, *bounds.values())
    else:
        result = apply(path, *bounds, a, *bounds.values())  # type: ignore[arg-type]
    return result if out is None or is_none(out) else store(path, tensor(out), result)


def _copied(path: Path, value: Operand) -> Operand:
    """A new tensor, laid out as this one is."""
    return value if isinstance(value, Scalar) else lazy(path, "cast", [value], value.kind)


@rule("astype", passes=True)
def _astype(path: Path, x: Value, dtype: Value) -> Operand:
    value = x if isinstance(x, Scalar) and x.kind not in PYTHON_KINDS else tensor(x)
    return _copied(path, cast(path, value, named_kind(dtype)))


@rule("cast", passes=True)
def _call_type(path: Path, value: Value, dtype: Value) -> Operand:
    if isinstance(value, Scalar):
        return numbers.convert(path, value, named_kind(dtype))
    if (source := tensor(value)).kind is named_kind(dtype):
        return fusion.force(path, source)
    return cast(path, source, named_kind(dtype))


rule("copy", passes=True)(lambda path, a: _copied(path, tensor(a)))
rule("op.copy", passes=True)(lambda path, a: lazy(path, "copy", [tensor(a)], a.kind))
