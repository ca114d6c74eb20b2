"""Tunes a matmul with MetaSchedule on a farcall server, although two candidates misbehave.

Needs the extra `tvm`. The second candidate is swapped for a kernel that crashes, and the third for
one that never returns.
"""

import itertools
import tempfile

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import farcall

SIZE = 128
TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})
Matrix = T.Buffer((SIZE, SIZE), "float32")


def matmul():
    a, b = te.placeholder((SIZE, SIZE), name="A"), te.placeholder((SIZE, SIZE), name="B")
    k = te.reduce_axis((0, SIZE), name="k")
    c = te.compute((SIZE, SIZE), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    return te.create_prim_func([a, b, c])


@T.prim_func(s_tir=True)
def crash(a: Matrix, b: Matrix, c: Matrix):
    T.call_extern("int32", "raise", 11)  # SIGSEGV


@T.prim_func(s_tir=True)
def hang(a: Matrix, b: Matrix, c: Matrix):
    while T.call_extern("int32", "sleep", 1) >= 0:
        T.evaluate(0)


@derived_object
class UnreliableBuilder(ms.builder.PyBuilder):
    def __init__(self):
        self.swaps = itertools.chain([None, crash, hang], itertools.repeat(None))

    def build(self, inputs):
        modules = (tvm.compile(next(self.swaps) or each.mod, each.target).mod for each in inputs)
        paths = map(ms.builder.local_builder.default_export, modules)
        return [ms.builder.BuilderResult(path, None) for path in paths]


@derived_object
class Report(ms.measure_callback.PyMeasureCallback):
    def apply(self, scheduler, task, candidates, builds, results):
        for result in results:
            print("candidate:", result.error_msg or f"{float(result.run_secs[0]) * 1e6:.0f} us")


def measure(session, function, path):
    tvm.compile(function, TARGET).export_library(path)
    vm = session.load(path)
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    c = session.empty((SIZE, SIZE))
    seconds = vm.time_evaluator(min_repeat_ms=50, repeat=3)(a, b, c).min
    np.testing.assert_allclose(c.numpy(), a @ b, atol=1e-3)
    return seconds


def main():
    with farcall.launch(allow_native=True) as session, tempfile.TemporaryDirectory() as folder:
        runner = farcall.meta_schedule_runner(session.address, token=session.token, timeout=3)
        database = ms.tune_tir(
            matmul(),
            TARGET,
            folder,
            max_trials_global=8,
            builder=UnreliableBuilder(),
            runner=runner,
            strategy="replay-trace",
            cost_model="random",
            measure_callbacks=[*ms.MeasureCallback.create("default"), Report()],
            seed=1,
        )
        best = ms.tir_integration.compile_tir(database, matmul(), TARGET).mod
        before = measure(session, matmul(), f"{folder}/plain.so")
        after = measure(session, best, f"{folder}/tuned.so")
        print(f"untuned {before * 1e6:.0f} us, tuned {after * 1e6:.0f} us; both agree with numpy")


if __name__ == "__main__":
    main()
