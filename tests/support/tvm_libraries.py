"""Libraries that the installed TVM compiles for tests, each once in a process."""

import functools
import os
import tempfile
from pathlib import Path
from typing import TypeVar

import pytest

KERNELS = """
n = TypeVar("n")

@I.ir_module
class Kernels:
    @T.prim_func(s_tir=True)
    def add(A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"),
            C: T.Buffer((n,), "float32")):
        for i in T.parallel(n):
            C[i] = A[i] + B[i]

    @T.prim_func(s_tir=True)
    def scale_in_place(A: T.Buffer((n,), "float32"), k: T.float32):
        for i in range(n):
            A[i] = A[i] * k

    @T.prim_func(s_tir=True)
    def double_wide(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
        for i in T.vectorized(64):
            B[i] = A[i] * T.float32(2)

    @T.prim_func(s_tir=True)
    def split(A: T.Buffer((n,), "int32"), odd: T.Buffer((n,), "bool"),
              total: T.Buffer((), "int32")):
        total[()] = 0
        for i in range(n):
            odd[i] = A[i] % 2 == 1
            total[()] = total[()] + A[i]

    @T.prim_func(s_tir=True)
    def address(A: T.Buffer((n,), "float32")) -> T.int64:
        return T.call_extern("int64", "labs", A.data)

    @T.prim_func(s_tir=True)
    def successor(a: T.int32) -> T.int32:
        return a + 1

    @T.prim_func(s_tir=True)
    def crash():
        T.call_extern("int32", "raise", 11)

    @T.prim_func(s_tir=True)
    def hang():
        while T.call_extern("int32", "sleep", 1) >= 0:
            T.evaluate(0)
"""

MODEL = """
n = TypeVar("n")

@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((n, 2), "float32")):
        y = R.matmul(x, R.const([[1, 2, 3], [4, 5, 6]], "float32"))
        shape = R.shape_of(y)
        return (y, (shape, R.prim_value(3)))

    @R.function
    def weights():
        return R.const([1, 2], "float32")

    @R.function
    def same(x: R.Tensor):
        return x

    @R.function
    def ones(shape: R.Shape([n, 2])):
        return R.ones(R.shape([n, 2]), "int32")

    @R.function
    def pair_sum(pair: R.Tuple(R.Tensor((n,), "float32"), R.Tensor((n,), "float32"))):
        return R.add(pair[0], pair[1])

    @R.function
    def twice(x: R.Tensor((n,), "bfloat16")):
        return R.add(x, x)
"""

ADD_ONE = """
@T.prim_func(s_tir=True)
def add_one(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
    for i in range(64):
        B[i] = A[i] + T.float32(1)
"""
ADD_ONE_ON_GPU = ADD_ONE.replace("range(64)", 'T.thread_binding(64, thread="threadIdx.x")')

_folder = tempfile.TemporaryDirectory(prefix="farcall-test-")


def import_tvm():
    # Otherwise, where PyTorch is installed, importing TVM compiles an extension for it.
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    return pytest.importorskip("tvm", reason="the extra 'tvm' is not installed")


def parse(source):
    tvm = import_tvm()
    from tvm.script import ir, relax, tirx

    return tvm.script.from_source(source, {"TypeVar": TypeVar, "I": ir, "T": tirx, "R": relax})


def export(compiled, name="library.so"):
    path = Path(tempfile.mkdtemp(dir=_folder.name), name)
    compiled.export_library(str(path))
    return path


@functools.cache
def library(source, kind="llvm"):
    tvm = import_tvm()
    target = {"kind": kind, "arch": "sm_75", "host": "llvm"} if kind == "cuda" else kind
    return export(tvm.compile(parse(source), tvm.target.Target(target)))


def runner_input(source):
    """A candidate as MetaSchedule's builder leaves it, with ADD_ONE's parameters."""
    tvm = import_tvm()
    from tvm.s_tir import meta_schedule as ms

    archive = export(tvm.compile(parse(source), "llvm"), "candidate.tar")
    return ms.runner.RunnerInput(str(archive), "cpu", [ms.arg_info.TensorInfo("float32", [64])] * 2)
