"""numpy in the place of NVIDIA's compiled libraries."""

import ctypes
import functools
import math
import sys
import types

import ml_dtypes
import numpy as np

from emulated_cuda import kernels

# By cudaDataType.
_DTYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "c8", 5: "c16", 10: "i4", 14: ml_dtypes.bfloat16}


def _at(address, shape, dtype):
    memory = ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, memory.from_address(address))


def _matrix(address, kind, lead, rows, columns, transposed=False):
    """cuBLAS keeps columns together."""
    if transposed:
        return _matrix(address, kind, lead, columns, rows).T
    return _at(address, (columns, lead), _DTYPES[kind]).T[:rows]


def _gemm(handle, turn_a, turn_b, m, n, k, one, a, a_kind, a_lead, b, b_kind, b_lead, zero, *c):
    left = _matrix(a, a_kind, a_lead, m, k, turn_a)
    right = _matrix(b, b_kind, b_lead, k, n, turn_b)
    wide = np.promote_types(left.dtype, np.float32)
    _matrix(*c[:3], m, n)[...] = left.astype(wide) @ right.astype(wide)


def _gemm_strided(*args):
    def operand(start, index):
        address, kind, lead, stride = args[start : start + 4]
        return address + index * stride * np.dtype(_DTYPES[kind]).itemsize, kind, lead

    for index in range(args[20]):
        _gemm(*args[:7], *operand(7, index), *operand(11, index), 0, *operand(16, index))


def _gemm_listed(kind, *args):
    def operand(start, index):
        return int(_at(args[start], (index + 1,), "u8")[index]), kind, args[start + 1]

    for index in range(args[14]):
        _gemm(*args[:7], *operand(7, index), *operand(9, index), 0, *operand(12, index))


class _Cublas(types.ModuleType):
    CUBLASError = type("CUBLASError", (RuntimeError,), {})
    gemmEx = staticmethod(_gemm)
    gemmStridedBatchedEx = staticmethod(_gemm_strided)
    sgemmBatched, dgemmBatched, cgemmBatched, zgemmBatched = (
        staticmethod(functools.partial(_gemm_listed, kind)) for kind in (0, 1, 4, 5)
    )
    create = destroy = setMathMode = staticmethod(lambda *args: 1)

    def __getattr__(self, name):
        if not name.startswith("CUBLAS_"):
            raise AttributeError(name)
        return {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1}.get(name, 2 + sum(name.encode()))


def _order(data):
    keys = data.astype("f4") if data.dtype == ml_dtypes.bfloat16 else data
    return np.argsort(keys, kind="stable")


def _sort(dtype, data, keys, shape):
    data = _at(data, tuple(shape), dtype)
    data[...] = np.take_along_axis(data, _order(data), -1)


def _argsort(dtype, indices, data, keys, shape):
    _at(indices, tuple(shape), "i8")[...] = _order(_at(data, tuple(shape), dtype))


def install():
    import cupy_backends.cuda.libs as libs
    from cupy.cuda import compiler, thrust

    compiler._compile_module_with_cache = kernels.compile_module
    thrust.sort, thrust.argsort = _sort, _argsort
    libs.cublas = sys.modules[f"{libs.__name__}.cublas"] = _Cublas("cublas")
