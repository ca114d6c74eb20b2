"""Systems of linear equations, by numpy's own loops around LAPACK."""

import math

import numpy as np
from numpy.linalg import _umath_linalg

from farcall_vm.native import elements, fusion
from farcall_vm.native.ir import Word
from farcall_vm.native.numpy_loops import call_loop
from farcall_vm.native.path import Path
from farcall_vm.native.rules.arithmetic import cast, common_kind, require_equal, tensor
from farcall_vm.native.rules.table import refusal, rule
from farcall_vm.native.values import Array, Scalar, Value


def _solved(path: Path, ufunc: np.ufunc, *values: Value) -> Array:
    """The first is a square matrix, and the result has the last one's shape."""
    code, tensors = path.code, [tensor(value) for value in values]
    kind, shape = common_kind(tensors), tensors[-1].shape
    is_double = all(each.kind in (np.float64, np.complex128) for each in tensors)
    if not is_double or len(tensors[0].shape) != 2 or len(shape) > 2:
        raise refusal(*values)
    order = require_equal(path, require_equal(path, *tensors[0].shape), shape[0])
    path.require(code.compare("sgt", size := path.size(shape), 0))
    arrays = [fusion.force(path, cast(path, each, kind)) for each in tensors]
    arrays.append(out := path.allocate(kind, shape))
    # The loop gives NaN for a singular matrix, and nothing without memory. Python then says which.
    first = code.pointer(out.address)
    elements.write(code, first, kind, elements.constant(code, kind, math.nan).word)
    strides: list[Word] = [0] * len(arrays)
    for array in arrays:
        strides += (*array.strides, 0)[:2]
    pointers = [code.pointer(array.address) for array in arrays]
    call_loop(code, ufunc, [kind] * len(arrays), pointers, [1, order, (*shape, 1)[1]], strides)
    found = Scalar(kind, elements.read(code, first, kind))
    path.require(code.negate(elements.compute(code, np.isnan, [found], np.bool_).word))
    path.credit(5000)
    path.elapse(code.mul(code.add(size, code.mul(order, order)), order))
    return out


rule("linalg.solve")(lambda path, a, b: _solved(path, _umath_linalg.solve, a, b))
rule("linalg.inv")(lambda path, a: _solved(path, _umath_linalg.inv, a))
