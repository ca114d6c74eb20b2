import copy
import json
import re

import numpy as np
import onnx
import pytest

import farcall
from farcall_vm.context import CallContext
from farcall_vm.engines.ort.cpu import CpuKernel
from farcall_vm.errors import ExecutionError, InvalidArgument, InvalidExecutable
from tests.support.onnx_cases import check_case, find_case
from tests.support.onnx_models import OPENVINO, dense_layer, parse, prepare, random_floats, run
from tests.support.servers import wait_until

openvino = pytest.importorskip("openvino")

HAS_BFLOAT16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
WEIGHT, X = random_floats(256, 64), random_floats(32, 256, seed=1)


def error_of(**options):
    result = run(dense_layer(WEIGHT), X, target=OPENVINO, **options)
    assert result.dtype == np.float32
    return np.abs(result - np.maximum(X.astype(float) @ WEIGHT, 0)).max()


def test_precision_is_kept_unless_asked():
    assert error_of() < 1e-4


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16")
def test_bfloat16_is_used_when_asked():
    assert 1e-3 < error_of(precision="bfloat16") < 1


@pytest.mark.skipif(HAS_BFLOAT16, reason="this CPU has bfloat16")
def test_bfloat16_is_refused_on_a_cpu_without_it():
    with pytest.raises(InvalidArgument, match="cannot compute in bfloat16"):
        error_of(precision="bfloat16")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (double[1] x) => (double[1] y) { y = Neg(x) }", "rather than float64"),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", "not x: string"),
        ("g (float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }", "not y: sequence"),
    ],
)
def test_refuses_what_it_cannot_do_faithfully(graph, message):
    with pytest.raises(InvalidExecutable, match=message):
        prepare(parse(graph), OPENVINO)


def test_refuses_integers_that_it_would_truncate():
    graph = "g (int64[1] x) => (int64[1] y) { y = Neg(x) }"
    assert run(parse(graph), np.array([2**31 - 1]), target=OPENVINO) == [1 - 2**31]
    with pytest.raises(InvalidArgument, match=f"32 bits, but 'x' holds {2**40}"):
        run(parse(graph), np.array([2**40]), target=OPENVINO)


def test_defaults_apply_but_cannot_be_replaced():
    graph = "g (float[1] b, float[1] unused, float[1] x) => (float[1] y) { y = Sub(x, b) }"
    one = np.ones(1, "f")
    assert run(parse(graph, b=one), one, one * 5, None, target=OPENVINO) == [4]
    with pytest.raises(InvalidArgument, match="default of input 'b'"):
        run(parse(graph, b=one), one, one, one, target=OPENVINO)


@pytest.fixture
def reference_runs(monkeypatch):
    """The arguments of each run on ONNX Runtime."""
    runs, original = [], CpuKernel.run
    monkeypatch.setattr(CpuKernel, "run", lambda *a: runs.append(a[1]) or original(*a))
    return runs


SQUARE = random_floats(256, 256)
TIED = {
    "h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t)": SQUARE @ SQUARE.T,
    "t = Transpose(w) h = MatMul(x, t) y = MatMul(h, w)": SQUARE.T @ SQUARE,
    "h = Gemm(x, w) y = Gemm <transB = 1> (h, w)": SQUARE @ SQUARE.T,
    "h = MatMul(x, w) v = Identity(w) y = Gemm <transB = 1> (h, v)": SQUARE @ SQUARE.T,
}


def tied(body=next(iter(TIED))):  # noqa: B008
    return parse(f"g (float[N, 256] x) => (float[N, 256] y) {{ {body} }}", w=SQUARE)


@pytest.mark.parametrize("body", TIED)
def test_a_square_weight_is_not_taken_for_its_transpose(body, tmp_path, caplog):
    for _ in "compiled", "restored":
        result = run(tied(body), X, target=OPENVINO, cache_dir=tmp_path)
        np.testing.assert_allclose(result, X @ TIED[body], atol=0.01)
    assert not caplog.messages


@pytest.mark.parametrize("first", [X, 0 * X, X * np.nan], ids=["data", "zeros", "nan"])
def test_without_that_workaround_the_check_still_gives_right_answers(monkeypatch, caplog, first):
    monkeypatch.setattr("farcall_vm.engines.openvino_cpu._separate_square_weights", id)
    kernel = prepare(tied(), OPENVINO)
    for x in first, X:
        np.testing.assert_allclose(
            kernel.call([x], CallContext()), x @ SQUARE @ SQUARE.T, atol=0.01
        )
    (message,) = caplog.messages
    assert "OpenVINO is wrong on this model: its output 'y' is" in message


@pytest.mark.parametrize(
    ("module", "name"),
    [("lstm", "lstm_with_peepholes"), ("topk", "top_k_same_values")],
)
def test_onnxs_cases_that_openvino_gets_wrong(module, name):
    case = find_case(module, name)
    kernel = prepare(copy.deepcopy(case.model), OPENVINO)
    for _ in range(2):
        check_case(case, lambda feed: kernel.run(list(feed.values()), CallContext()))


def test_empty_tensors_get_a_check_of_their_own():
    graph = "g (float[N, M] x) => (float[N, 1] y) { y = ReduceMax(x, axes) }"
    kernel = prepare(parse(graph, axes=np.array([1])), OPENVINO)
    for x in X, X[:, :0], X, X[:5, :0]:
        expected = x.max(1, keepdims=True, initial=-np.inf)
        np.testing.assert_array_equal(kernel.call([x], CallContext()), expected, strict=True)


def test_the_check_is_paid_once_for_each_form_and_cache(tmp_path, reference_runs):
    for _ in range(2):
        kernel = prepare(tied(), OPENVINO, cache_dir=tmp_path)
        for rows in 3, 1, 0, 32, 0:
            kernel.call([X[:rows]], CallContext())
    assert [len(x) for (x,) in reference_runs] == [3, 0]


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = Gather(w, i)", [[-256, 255]], [[0, 256]]),
        ("j = Neg(i) y = Gather <axis = -1> (w, j)", [[64, -63]], [[0, 65]]),
        ("y = GatherND(w, i)", [[255, 63]], [[63, 64]]),
    ],
)
def test_an_index_out_of_range_is_refused_in_any_call(body, good, bad, tmp_path, caplog):
    shape = "N" if "ND" in body else "A, B, C"
    model = parse(f"g (int64[N, 2] i) => (float[{shape}] y) {{ {body} }}", w=WEIGHT)
    for _ in "compiled", "restored":
        kernel = prepare(copy.deepcopy(model), OPENVINO, cache_dir=tmp_path)
        found = kernel.call([np.array(good)], CallContext())
        np.testing.assert_array_equal(found, run(copy.deepcopy(model), np.array(good)), strict=True)
        with pytest.raises(ExecutionError, match=r"out of (range|bounds)"):
            kernel.call([np.array(bad)], CallContext())
    assert not caplog.messages


@pytest.mark.parametrize(
    ("dtype", "body", "later", "expected"),
    [("uint8", "Add(x, x)", 200, 144), ("int64", "Mod(x, k)", 2**26 + 3, 1)],
)
def test_a_warm_up_on_zeros_does_not_vouch_for_integers(dtype, body, later, expected):
    model = parse(f"g ({dtype}[N] x) => ({dtype}[N] y) {{ y = {body} }}", k=np.array([3]))
    kernel = prepare(model, OPENVINO)
    kernel.call([np.zeros(8, dtype)], CallContext())
    assert kernel.call([np.full(2, later, dtype)], CallContext()).tolist() == [expected] * 2


def test_each_branch_of_a_flag_is_checked(reference_runs):
    graph = "g (bool c, float[N, 256] x) => (float[N, 256] y) { n = Neg(x) y = Where(c, x, n) }"
    kernel = prepare(parse(graph), OPENVINO)
    for flag in True, True, False, False:
        kernel.call([np.bool_(flag), X], CallContext())
    assert [flag for flag, _ in reference_runs] == [True, False]


def test_a_random_graph_stays_with_openvino(caplog):
    graph = "g (float[N, 256] x) => (float[N, 256] y) { y = RandomUniformLike(x) }"
    assert 0.4 < run(parse(graph), X, target=OPENVINO).mean() < 0.6
    assert not caplog.messages


def test_what_onnx_runtime_cannot_load_is_checked_by_onnxs_evaluator(monkeypatch):
    def newer():
        model = tied()
        model.opset_import[0].version = onnx.defs.onnx_opset_version()
        model.ir_version = 99
        return model

    with pytest.raises(InvalidExecutable):
        prepare(newer())
    np.testing.assert_allclose(run(newer(), X, target=OPENVINO), X @ SQUARE @ SQUARE.T, atol=0.01)
    monkeypatch.setattr("farcall_vm.engines.openvino_cpu._separate_square_weights", id)
    with pytest.raises(ExecutionError, match=r"OpenVINO is wrong.*ONNX Runtime cannot load it"):
        run(newer(), X, target=OPENVINO)


@pytest.mark.parametrize("x", [2, np.float32(2), np.array(2, "f"), np.full((1, 3), 2, "f")])
def test_scalar_inputs(session, x):
    vm = session.load(parse("g (float x) => (float y) { y = Neg(x) }"), OPENVINO)
    np.testing.assert_array_equal(vm(x), np.full(np.shape(x), -2, "f"), strict=True)


def test_a_server_logs_a_difference(capfd):
    case = find_case("lstm", "lstm_with_peepholes")
    with farcall.launch() as session:
        vm = session.load(case.model, OPENVINO)
        check_case(case, lambda feed: [vm(**feed)])
    logged = wait_until(lambda: re.search(".*OpenVINO.*", capfd.readouterr().err))
    line = json.loads(logged[0])
    assert line["level"] == "warning" and "OpenVINO is wrong" in line["event"]
