import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from farcall_vm.context import CallContext
from farcall_vm.engines.base import EngineOptions, profiling
from farcall_vm.errors import (
    Cancelled,
    ExecutionError,
    InvalidArgument,
    InvalidExecutable,
    ResourceExhausted,
)
from tests.support.onnx_models import counting_loop, dense_layer, parse, prepare, random_floats, run

WEIGHT = random_floats(64, 32)
X = random_floats(3, 64, seed=1)
Y = np.maximum(X.astype(float) @ WEIGHT, 0)


def test_runs_any_batch_and_layout(target):
    kernel = prepare(dense_layer(WEIGHT), target)
    frozen = X.copy()
    frozen.flags.writeable = False
    for x, y in [(frozen, Y), (X[::-2], Y[::-2]), (np.asfortranarray(X), Y), (X[:0], Y[:0])]:
        np.testing.assert_allclose(
            kernel.call([x], CallContext()), y.astype("f"), atol=1e-4, strict=True
        )


def test_results_belong_to_the_caller(target):
    graph = (
        "g (float[64, 32] x) => (float[64, 32] x, float[64, 32] w, float[64, 32] y) { y = Neg(x) }"
    )
    kernel = prepare(parse(graph, w=WEIGHT), target)
    x = np.ones((64, 32), "f")
    first = kernel.call([x], CallContext())
    for scribbled in kernel.call([x * 2], CallContext()):
        scribbled[...] = 7
    for results in (first, kernel.call([x], CallContext())):
        np.testing.assert_equal(results, (x, WEIGHT, -x))
        assert not np.shares_memory(results[0], x)


def test_scalars_stay_scalars(target):
    result = run(parse("g (float x) => (float y) { y = Neg(x) }"), np.float32(2), target=target)
    np.testing.assert_array_equal(result, np.array(-2, "f"), strict=True)
    assert result.shape == ()


def test_fills_outputs_of_the_right_type_only(target):
    kernel, out = prepare(dense_layer(WEIGHT), target), np.zeros((3, 32), "f")
    kernel.fill([X], [out], CallContext())
    np.testing.assert_allclose(out, Y, atol=1e-4)
    with pytest.raises(
        InvalidArgument, match=r"float32\[1, 32\], which cannot fill float32\[3, 32"
    ):
        kernel.fill([X[:1]], [out], CallContext())
    with pytest.raises(InvalidArgument, match="1 outputs, but 2 came"):
        kernel.fill([X], [out, out], CallContext())


def test_a_failed_run_is_named_quiet_and_harmless(target, capfd):
    kernel = prepare(parse("g (float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }"), target)
    with pytest.raises(ExecutionError, match="Add") as caught:
        kernel.call([X[0, :2], X[0, :3]], CallContext())
    assert ".cc:" not in str(caught.value) and ".h:" not in str(caught.value)
    np.testing.assert_array_equal(kernel.call([X[0], X[0]], CallContext()), 2 * X[0])
    assert capfd.readouterr() == ("", "")


def test_an_impossible_allocation_is_resource_exhausted():
    model = parse("g (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }")
    with pytest.raises(ResourceExhausted):
        run(model, np.array([2**58]))


@pytest.mark.parametrize(
    ("node", "opsets", "named"),
    [
        ("Frobnicate(x)", '"" : 21', "Frobnicate"),
        ("example.Twiddle(x)", '"" : 21, "example" : 1', "Twiddle"),
    ],
)
def test_a_missing_operator_is_refused_by_name(target, capfd, node, opsets, named):
    with pytest.raises(InvalidExecutable, match=named):
        prepare(parse(f"g (float[1] x) => (float[1] y) {{ y = {node} }}", opsets), target)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("versions", "named"),
    [
        ({"opsets": '"" : 99'}, "99"),
        ({"opsets": '"" : 5'}, r"Add\(1\)"),
        ({"ir_version": 77}, "77"),
    ],
)
def test_a_missing_version_is_refused_by_name(versions, named):
    with pytest.raises(InvalidExecutable, match=named):
        prepare(parse("g (float[1] x) => (float[1] y) { y = Add(x, x) }", **versions))


def stop_soon(kernel, args):
    context = CallContext()
    timer = threading.Timer(0.05, context.stop, [Cancelled("enough")])
    timer.start()
    with pytest.raises(Cancelled, match="enough"):
        kernel.call(args, context)
    timer.join()
    assert context.interrupt is None


def test_stops_inside_a_loop_and_runs_again():
    kernel = prepare(counting_loop())
    stop_soon(kernel, [np.int64(2**62), np.zeros(1, "f")])
    assert kernel.call([np.int64(5), np.zeros(1, "f")], CallContext()) == [5]


def test_stops_between_operators_and_runs_again(target):
    chain = " ".join(f"x{n + 1} = MatMul(x{n}, x0)" for n in range(300))
    kernel = prepare(parse(f"g (float[N, N] x0) => (float[N, N] x300) {{ {chain} }}"), target)
    stop_soon(kernel, [np.eye(1024, dtype="f")])
    np.testing.assert_array_equal(kernel.call([np.eye(2, dtype="f")], CallContext()), np.eye(2))


def test_a_stop_that_came_first_prevents_the_run(target):
    context = CallContext()
    context.stop(Cancelled("early"))
    with pytest.raises(Cancelled, match="early"):
        prepare(dense_layer(WEIGHT), target).call([X], context)


def test_reports_operators_within_the_recorded_call_only(target):
    kernel, spans = prepare(dense_layer(WEIGHT), target), []
    x = random_floats(2000, 64)
    with profiling([kernel]):
        kernel.call([x], CallContext())
        start = time.perf_counter_ns()
        kernel.call([x], CallContext(spans.append))
        end = time.perf_counter_ns()
        kernel.call([x], CallContext())
    products = [s for s in spans if any(n in s.name for n in ("MatMul", "Gemm", "FullyConnected"))]
    assert len(products) == 1
    assert all(s.kind == "operator" and start <= s.start_ns <= s.end_ns <= end for s in spans)

    again = []
    np.testing.assert_allclose(kernel.call([X], CallContext(again.append)), Y, atol=1e-4)
    assert [span.name for span in again].count(products[0].name) == 1


@pytest.mark.parametrize("cores", [1, 3])
def test_threads_follow_the_target_and_end_with_the_kernel(cores):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    kernels = [prepare(dense_layer(WEIGHT), f"llvm -num-cores={cores}") for _ in range(10)]
    assert len(threads() - before) == 10 * (cores - 1)
    kernels.clear()
    time.sleep(0.05)
    assert not threads() - before


def test_preloading_starts_no_thread_and_turns_telemetry_off():
    program = """
import os, sys, numpy, psutil
from farcall_vm import engines
assert not {"onnx", "onnxruntime"} & set(sys.modules)
before = psutil.Process().num_threads()
engines.preload()
print(psutil.Process().num_threads() - before, os.environ["ORT_DISABLE_TELEMETRY"])
assert {"onnx", "onnxruntime"} <= set(sys.modules)
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["0", "1"]


def test_onnx_runtime_does_not_pretend_to_lower_precision():
    with pytest.raises(InvalidArgument, match="-libs=openvino"):
        prepare(dense_layer(WEIGHT), precision="bfloat16")
    with pytest.raises(InvalidArgument, match="'float32', 'bfloat16', 'tf32', not 'int8'"):
        EngineOptions(precision="int8")
