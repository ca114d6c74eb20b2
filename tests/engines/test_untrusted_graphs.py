"""Kernels made without the importer, as a client could send them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, FuncKind, VMFuncInfo
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, InvalidExecutable
from tests.support.onnx_models import ORT, counting_loop, external, parse, prepare_kernel

SECRET = np.arange(4, dtype="f")
OWN = "farcall-weights-0"
NEGATE = "g () => (float[4] y) { y = Neg(w) }"


@pytest.fixture(autouse=True)
def server_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("secret", "work/secret", f"work/{OWN}"):
        SECRET.tofile(tmp_path / name)


def load(model, target=ORT, weights=(bytes(16),), num_args=0):
    code = model if isinstance(model, bytes) else model.SerializeToString()
    kernel = CompiledKernel("onnx", Blob(code), tuple(map(Blob, weights)))
    return prepare_kernel(kernel, VMFuncInfo(FuncKind.VM_TIR_FUNC, "f", num_args=num_args), target)


def with_initializer(tensor):
    model = parse(NEGATE)
    model.graph.initializer.append(tensor)
    return model


def test_the_engine_alone_would_read_the_file():
    model = with_initializer(external("secret")).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    np.testing.assert_array_equal(session.run(None, {})[0], -SECRET)


@pytest.mark.parametrize(
    "location",
    [
        "secret",
        "../secret",
        "{folder}/secret",
        f"./{OWN}",
        "farcall-weights-1",
        "",
        "*/_ORT_MEM_ADDR_/*",
    ],
)
def test_an_initializer_may_name_only_the_kernels_weights(tmp_path, target, location):
    with pytest.raises(InvalidExecutable, match="only the weights that come with it"):
        load(with_initializer(external(location.format(folder=tmp_path))), target)


@pytest.mark.parametrize("first", [OWN, "secret"])
def test_weights_come_from_the_blob_and_never_from_a_file_of_its_name(target, first):
    tensor = external(first, ("location", OWN), ("prepacked_0", "x|0;16;0"))
    assert not load(with_initializer(tensor), target).call([], CallContext()).any()


def holder(**attribute):
    return helper.make_node("Constant", [], ["w"], **attribute)


def subgraph(tensor):
    return helper.make_graph([], "inner", [], [], [tensor])


PLACES = {
    "sparse values": lambda m, t: m.graph.sparse_initializer.add(values=t),
    "sparse indices": lambda m, t: m.graph.sparse_initializer.add(indices=t),
    "attribute": lambda m, t: m.graph.node.append(holder(value=t)),
    "attribute list": lambda m, t: m.graph.node.append(holder(values=[t])),
    "sparse attribute": lambda m, t: m.graph.node.append(
        holder(v=onnx.SparseTensorProto(values=t))
    ),
    "subgraph": lambda m, t: m.graph.node.append(holder(body=subgraph(t))),
    "subgraph list": lambda m, t: m.graph.node.append(holder(bodies=[subgraph(t)])),
    "function": lambda m, t: m.functions.add(node=[holder(value=t)]),
    "function default": lambda m, t: m.functions.add(attribute_proto=holder(value=t).attribute),
    "function subgraph": lambda m, t: m.functions.add(node=[holder(body=subgraph(t))]),
    "repeated name": lambda m, t: m.graph.initializer.extend([t, t]),
}


@pytest.mark.parametrize("location", ["secret", OWN])
@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_refused_everywhere_else(place, location):
    model = parse(NEGATE)
    PLACES[place](model, external(location))
    with pytest.raises(InvalidExecutable, match="only an initializer of the main graph"):
        load(model)


@pytest.mark.parametrize(
    "tensor",
    [
        external(OWN, ("offset", "1")),
        external(OWN, ("offset", "-8")),
        external(OWN, ("offset", "9" * 5000)),
        external(OWN, ("length", "8")),
        external(OWN, dims=(2**62, 4, 4)),
        external(OWN, dims=(-2, -2)),
    ],
)
def test_weights_cannot_reach_outside_their_blob(tensor):
    with pytest.raises(InvalidExecutable, match="tensor 'w'"):
        load(with_initializer(tensor))


def test_training_graphs_metadata_and_unknown_fields_never_reach_the_engine():
    model = with_initializer(external(OWN))
    model.training_info.add(initialization=subgraph(external("secret")))
    model.metadata_props.add(key="ort_config", value='{"session_options": "secret"}')
    unknown_field = b"\xfa\x3e\x06secret"
    assert b"secret" not in load(model.SerializeToString() + unknown_field).graph.model


def test_ort_format_is_refused(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.log_severity_level = 4
    model = parse(NEGATE, w=SECRET).SerializeToString()
    onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    with pytest.raises(InvalidExecutable, match="ONNX model"):
        load((tmp_path / "model.ort").read_bytes())


def test_a_model_that_resembles_ort_format_is_read_as_onnx():
    model = parse(NEGATE, w=SECRET)
    model.producer_version = "ORTM"
    assert model.SerializeToString()[4:8] == b"ORTM"
    np.testing.assert_array_equal(load(model).call([], CallContext()), -SECRET)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('com.microsoft.EPContext <ep_cache_context = "secret"> (x)', "EPContext is refused"),
        ("org.pytorch.aten.ATen(x)", "ATen is refused"),
        ('StringNormalizer <locale = "/secret"> (x)', "locale must be a plain name"),
        ("StringNormalizer <locale: string = @outer> (x)", "locale must be a plain name"),
    ],
)
def test_operators_that_open_files_or_run_code_are_refused(node, message):
    with pytest.raises(InvalidExecutable, match=message):
        load(parse(f"g (string[1] x) => (string[1] y) {{ y = {node} }}"), num_args=1)


def test_the_function_must_agree_with_its_graph():
    with pytest.raises(InvalidExecutable, match="2 inputs, but the function declares 1"):
        load(counting_loop(), num_args=1)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
@pytest.mark.slow
def test_a_mutated_graph_loads_or_gives_a_farcall_error(changes):
    code = bytearray(counting_loop().SerializeToString())
    for position, byte in changes:
        code[position % len(code)] = byte
    try:
        kernel = load(bytes(code), num_args=2)
    except Error as error:
        assert str(error).startswith("f: ")
    else:
        assert len(kernel.graph.signature.inputs) == 2
