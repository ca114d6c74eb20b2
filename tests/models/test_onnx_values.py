"""What ONNX's node cases leave out."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import OPENVINO, dense_layer, in_process, parse, random_floats

WITH_ML = '"" : 21, "ai.onnx.ml" : 3'


def load(session, *model, **weights):
    return session.load(import_model(parse(*model, **weights)))


def test_external_weights_and_a_saved_copy(session, tmp_path):
    weight, x = random_floats(512, 256), random_floats(2, 512, seed=1)
    onnx.save(dense_layer(weight), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    farcall.load(tmp_path / "m.onnx").save(tmp_path / "m.fcx")
    for name in ("m.onnx", "m.fcx"):
        result = session.load(tmp_path / name)(x)
        np.testing.assert_allclose(result, np.maximum(x @ weight, 0), atol=1e-3)


def test_inputs_with_defaults_may_be_left_out(session):
    graph = """g (float[2] b, float[2] x, optional(float[2]) o) => (float[2] y, bool has) {
        y = Sub(x, b) has = OptionalHasElement(o) }"""
    vm = load(session, graph, b=np.ones(2, "f"))
    np.testing.assert_equal(vm([5, 6]), ([4, 5], False))
    np.testing.assert_equal(vm([5, 6], b=[2, 2], o=[0, 0]), ([3, 4], True))
    np.testing.assert_equal(vm([5, 6], None, None), ([4, 5], False))


@pytest.mark.parametrize("keys", [["a", "é"], [7, -1]])
def test_maps_go_in_and_come_out(session, keys):
    kind, ending = ("string", "strings") if keys[0] == "a" else ("int64", "int64s")
    graph = f"""g (map({kind}, float) m) => (seq(map({kind}, float)) maps) {{
        row = ai.onnx.ml.DictVectorizer(m) twice = Add(row, row)
        maps = ai.onnx.ml.ZipMap(twice) }}"""
    model = parse(graph, WITH_ML)
    model.graph.node[0].attribute.append(helper.make_attribute(f"{kind}_vocabulary", keys))
    model.graph.node[2].attribute.append(helper.make_attribute(f"classlabels_{ending}", keys))
    vm = session.load(import_model(model))
    assert vm({keys[1]: 1.5}) == [{keys[0]: 0, keys[1]: 3}]
    assert vm({keys[0]: 1, keys[1]: np.float32(2)}) == [{keys[0]: 2, keys[1]: 4}]
    for wrong in [{}, {keys[0]: "text"}, {keys[0]: [1, 2]}, {7 if kind == "string" else "a": 1}]:
        with pytest.raises(farcall.InvalidArgument, match=r"map|'m'"):
            vm(wrong)


@pytest.mark.parametrize(
    "words", [["é", ""], [b"\xc3\xa9", b""], np.array(["é", ""]), np.array(["é", ""], "T")]
)
def test_strings_in_every_spelling(session, words):
    vm = load(session, "g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }")
    assert vm(words).tolist() == ["éé", ""]


def test_sequences_may_be_empty_or_ragged(session):
    graph = "g (seq(float[N]) s, float[N] x) => (seq(float[N]) t) { t = SequenceInsert(s, x) }"
    vm = load(session, graph)
    np.testing.assert_equal(vm([], [1]), [[1]])
    np.testing.assert_equal(vm(([1, 2], np.zeros(0, "f")), [3]), [[1, 2], [], [3]])
    np.testing.assert_equal(vm(vm["main"].options(keep=True)([], [1]), [2]), [[1], [2]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_torch_tensors_are_arguments(session, dtype):
    torch = pytest.importorskip("torch")
    element = "float" if dtype == "float32" else dtype
    cast = f"Cast <to = {TensorProto.DOUBLE}> (x)"
    vm = load(session, f"g ({element}[M, N] x) => (double[M, N] y) {{ y = {cast} }}")
    x = torch.arange(6, dtype=getattr(torch, dtype)).reshape(2, 3).requires_grad_().T
    assert vm(x).tolist() == vm(session.put(x)).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("node", "opsets", "named"),
    [("Frobnicate(x)", '"" : 21', "Frobnicate"), ("Neg(x)", '"" : 99', "Opset 99")],
)
def test_what_the_engine_lacks_is_refused_at_load(session, node, opsets, named):
    with pytest.raises(farcall.InvalidExecutable, match=named):
        load(session, f"g (float[1] x) => (float[1] y) {{ y = {node} }}", opsets)


def test_the_target_chooses_the_engine_and_precision_is_never_faked(session):
    pytest.importorskip("openvino")
    exe = import_model(parse("g (double[1] x) => (double[1] y) { y = Neg(x) }"))
    assert session.load(exe)([0.1]) == [-0.1]
    with pytest.raises(farcall.InvalidExecutable, match="OpenVINO would compute"):
        session.load(exe, OPENVINO)
    with pytest.raises(farcall.InvalidArgument, match="-libs=openvino"):
        session.load(exe, precision="bfloat16")


def test_a_model_in_memory_is_loaded_and_left_as_it_is(session):
    weight, x = random_floats(64, 64), random_floats(2, 64, seed=1)
    model = dense_layer(weight)
    session.publish("in-memory", model)
    for function in farcall.load(model), session.load(model), session.model("in-memory"):
        np.testing.assert_allclose(function(x), np.maximum(x @ weight, 0), atol=1e-4)
    session.remove_model("in-memory")
    assert model == dense_layer(weight)
    with pytest.raises(farcall.InvalidExecutable, match="not a whole ONNX model"):
        session.load(onnx.ModelProto())


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_an_input_with_an_empty_shape_takes_what_onnx_runtime_does(session, tmp_path, shape):
    model, x = parse("g (float x) => (float y) { y = Neg(x) }"), np.ones(shape, "f")
    (expected,) = in_process(model.SerializeToString()).run(None, {"x": x})
    farcall.load(model).save(tmp_path / "m.fcx")
    vm = session.load(tmp_path / "m.fcx")
    assert str(vm.signature) == "(x: float32[]) -> (y: float32[])"
    np.testing.assert_array_equal(vm(x=x), expected, strict=True)


@pytest.mark.parametrize("parts", [129, 3000])
def test_a_long_list_of_sizes_reaches_shape_inference(parts):
    names = ", ".join(f"y{n}" for n in range(parts))
    graph = f"g (float[N] x) => (float[1] y{parts - 1}) {{ {names} = Split(x, sizes) }}"
    exe = farcall.load(parse(graph, sizes=np.ones(parts, "i8")))
    assert exe(np.arange(parts, dtype="f")) == [parts - 1]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8])
def test_quantised_weights_leave_the_activations_alone(dtype):
    codes = np.random.default_rng(0).integers(-8, 8, (256, 64))
    scales, x = np.abs(random_floats(8, 64)), random_floats(4, 256, seed=1)
    graph = """g (float[N, 256] x) => (float[N, 64] y) {
        w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales) y = MatMul(x, w) }"""
    exe = farcall.load(parse(graph, codes=codes.astype(dtype), scales=scales))
    expected = x.astype(float) @ (codes * scales.repeat(32, 0))
    assert np.abs(exe(x) - expected).max() < 1e-5 * np.abs(expected).max()


def test_an_integer_product_does_not_saturate():
    graph = "g (uint8[4, 64] a) => (int32[4, 16] y) { y = MatMulInteger(a, w) }"
    exe = farcall.load(parse(graph, w=np.full((64, 16), 127, "i1")))
    assert set(exe(np.full((4, 64), 255, "u1")).flat) == {255 * 127 * 64}


TWICE = "p = MatMulInteger(a, w) q = MatMulInteger(b, w) y = Add(p, q)"
DEQUANTISED_ONCE = """
    v = DequantizeLinear(w, one, zero) c = DequantizeLinear(a, one) d = DequantizeLinear(b, one)
    p = MatMul(c, v) q = MatMul(d, v) sum = Add(p, q) y = Cast <to = 6> (sum)"""


def shared_weight(body, **weights):
    graph = f"g (uint8[4, 64] a, uint8[4, 64] b) => (int32[4, 32] y) {{ {body} }}"
    return farcall.load(parse(graph, **weights))


@pytest.mark.parametrize("body", [TWICE, DEQUANTISED_ONCE], ids=["integers", "dequantised"])
def test_nor_does_one_whose_weight_is_shared(body, caplog):
    exe = shared_weight(body, w=np.full((64, 32), 127, "i1"), one=np.float32(1), zero=np.int8(0))
    a = np.full((4, 64), 255, "u1")
    assert set(exe(a, a - 1).flat) == {(255 + 254) * 127 * 64}
    assert not caplog.messages


def test_a_shared_weight_that_folding_makes_still_loads():
    exe = shared_weight(f"w = Cast <to = 3> (v) {TWICE}", v=np.full((64, 32), 127, "f"))
    a = np.full((4, 64), 3, "u1")
    assert set(exe(a, a - 1).flat) == {(3 + 2) * 127 * 64}


def test_a_missing_locale_names_its_cure():
    graph = """g (string[1] x) => (string[1] y) {
        y = StringNormalizer <case_change_action = "LOWER", locale = "xx_YY.UTF-8"> (x) }"""
    with pytest.raises(farcall.InvalidExecutable, match=r"locale xx_YY\.UTF-8 .*locales-all"):
        farcall.load(parse(graph))(["A"])
