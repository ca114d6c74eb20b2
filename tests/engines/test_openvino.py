import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument, InvalidExecutable
from tests.support.onnx_models import OPENVINO, dense_layer, parse, prepare, random_floats, run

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
