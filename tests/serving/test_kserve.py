"""The Open Inference Protocol, through the unmodified tritonclient."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest

import farcall
from farcall_protos.v1 import kserve_pb2
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import parse
from tests.support.served import adding, identity, remove_models, spin, with_batch_size

triton = pytest.importorskip("tritonclient.grpc")
from tritonclient.grpc import service_pb2, service_pb2_grpc  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

SERVICE = "GRPCInferenceService"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
SUM_AND_PRODUCT = """g (float[N, 3] a, float[N, 3] b) => (float[N, 3] sum, float[N, 3] product) {
    sum = Add(a, b)
    product = Mul(a, b)
}"""


@pytest.fixture(scope="module")
def owner(server):
    with server.connect() as session:
        session.publish("kserve-echo", identity)
        session.publish("kserve-onnx", import_model(parse(SUM_AND_PRODUCT)))
        yield session
        remove_models(session)


@pytest.fixture(scope="module")
def client(server, owner):
    with triton.InferenceServerClient(server.address) as opened:
        yield opened


@pytest.fixture(scope="module")
def stub(server, owner):
    with grpc.insecure_channel(server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def test_every_message_matches_the_clients_own():
    def layout(field):
        values = field.enum_type and [(v.name, v.number) for v in field.enum_type.values]
        return field.number, field.type, field.is_repeated, values

    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert layout(field) == layout(other)
            if field.message_type:
                compare(field.message_type, other.message_type)

    ours, theirs = (m.DESCRIPTOR.services_by_name[SERVICE] for m in (kserve_pb2, service_pb2))
    for method in ours.methods:
        other = theirs.methods_by_name[method.name]
        assert method.server_streaming == other.server_streaming
        compare(method.input_type, other.input_type)
        compare(method.output_type, other.output_type)


def test_liveness_readiness_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata().version == farcall.__version__
    assert client.is_model_ready("kserve-onnx") and client.is_model_ready("kserve-onnx", "1")
    for wanted in (["kserve-onnx", "2"], ["kserve-onnx", "latest"], ["absent"], ["../x"]):
        assert not client.is_model_ready(*wanted)
    metadata = client.get_model_metadata("kserve-onnx")
    assert (metadata.name, list(metadata.versions)) == ("kserve-onnx", ["1"])
    assert [(t.name, t.datatype, list(t.shape)) for t in (*metadata.inputs, *metadata.outputs)] == [
        (name, "FP32", [-1, 3]) for name in ("a", "b", "sum", "product")
    ]


def test_inputs_go_by_name_and_outputs_can_be_chosen(client):
    result = client.infer("kserve-onnx", inputs(b=X + 1, a=X), request_id="mine")
    assert (result.get_response().id, result.get_response().model_version) == ("mine", "1")
    np.testing.assert_array_equal(result.as_numpy("sum"), 2 * X + 1)
    chosen = client.infer(
        "kserve-onnx", inputs(a=X, b=X), outputs=[triton.InferRequestedOutput("product")]
    )
    assert [output.name for output in chosen.get_response().outputs] == ["product"]
    np.testing.assert_array_equal(chosen.as_numpy("product"), X * X)


@pytest.mark.parametrize("dtype", "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())  # noqa: SIM905
def test_each_datatype_comes_back(client, dtype):
    for array in (X.astype(dtype), np.zeros((0, 2), dtype), np.ones(300_000, dtype)):
        result = client.infer("kserve-echo", inputs(x=array)).as_numpy("output0")
        np.testing.assert_array_equal(result, array, strict=True)


def test_bfloat16(client, owner, name):
    @farcall.script(inputs={"x": "bfloat16[n]"})
    def double(x):
        return x + x

    owner.publish(name, double)
    assert client.get_model_metadata(name).inputs[0].datatype == "BF16"
    result = client.infer(name, inputs(x=np.array([1.5, -2, 96], ml_dtypes.bfloat16)))
    assert result.get_output("output0").datatype == "BF16"
    assert result.as_numpy("output0").tolist() == [3, -4, 192]


def test_bytes_may_be_text_or_not(client, owner, name):
    binary = np.array([[b"\xff\0", b""], [b"a" * 200, b"\0"]], object)
    assert (
        client.infer("kserve-echo", inputs(x=binary)).as_numpy("output0").tolist()
        == binary.tolist()
    )
    owner.publish(
        name, import_model(parse("g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }"))
    )
    result = client.infer(name, inputs(x=np.array(["é".encode(), b"ab"], object)))
    assert result.as_numpy("y").tolist() == ["éé".encode(), b"abab"]


def test_bytes_may_have_any_rank(client):
    deep = np.full((1,) * 40, b"a", object)
    tensor = triton.InferInput("x", [1], "BYTES").set_data_from_numpy(deep.ravel())
    result = client.infer("kserve-echo", [tensor.set_shape(deep.shape)]).get_response()
    assert tuple(result.outputs[0].shape) == deep.shape


def test_tuples_and_numbers_become_named_outputs(client, owner, name):
    @farcall.script
    def both(x):
        return x, x.shape[0]

    owner.publish(name, both)
    assert client.infer(name, inputs(x=X)).as_numpy("output1") == 2


def test_versions(client, owner, name):
    owner.publish(name, adding(1))
    owner.publish(name, adding(2))
    for version in ("", "2"):
        result = client.infer(name, inputs(x=X), model_version=version)
        assert (result.get_response().model_version, result.as_numpy("output0")[0, 0]) == ("2", 2)
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.* at version 2, not 1"):
        client.infer(name, inputs(x=X), model_version="1")


def test_calls_are_batched_with_those_of_sessions(client, owner, name):
    owner.publish(name, with_batch_size, max_batch=4, max_delay=30)
    own = owner.model(name).submit(X[:1])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: client.infer(name, inputs(x=X[:1] + i)), range(3)))
    assert [round(r.as_numpy("output0")[0, 0]) for r in results] == [0, 1, 2]
    assert own.result().shape == (1, 3)


def test_a_deadline_stops_the_call(client, owner, name):
    owner.publish(name, spin)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        client.infer(name, inputs(n=np.array(10**12)), client_timeout=0.1)
    assert client.infer(name, inputs(n=np.array(3)), client_timeout=10).as_numpy("output0") == 3


@pytest.mark.parametrize(
    ("datatype", "field", "values", "dtype"),
    [
        ("BOOL", "bool", [True, False], bool),
        ("INT8", "int", [-128, 127], np.int8),
        ("INT64", "int64", [-(2**63), 1], np.int64),
        ("UINT16", "uint", [0, 65535], np.uint16),
        ("UINT64", "uint64", [2**64 - 1, 1], np.uint64),
        ("FP32", "fp32", [0.5, np.inf], np.float32),
        ("FP64", "fp64", [0.1, 1e300], np.float64),
        ("BYTES", "bytes", [b"a", b"\xff"], object),
    ],
)
def test_typed_contents(stub, datatype, field, values, dtype):
    tensor = {
        "name": "x",
        "datatype": datatype,
        "shape": [2],
        "contents": {f"{field}_contents": values},
    }
    response = stub.ModelInfer(
        service_pb2.ModelInferRequest(model_name="kserve-echo", inputs=[tensor])
    )
    result = triton.InferResult(response).as_numpy("output0")
    np.testing.assert_array_equal(result, np.array(values, dtype), strict=True)


def x(datatype="FP32", shape=(1,), **more):
    return {"name": "x", "datatype": datatype, "shape": shape, **more}


ONE = {"inputs": [x()], "raw_input_contents": [bytes(4)]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({**ONE, "raw_input_contents": [bytes(3)]}, "input 'x': FP32 .* takes 4 bytes, but 3 came"),
        ({**ONE, "raw_input_contents": [b"", b""]}, "1 inputs came with 2 raw contents"),
        ({**ONE, "inputs": [x(shape=[-1])]}, "dimensions must be 0 or more"),
        ({**ONE, "inputs": [x(shape=[2**62, 4])]}, r"under 2\*\*63 bytes"),
        ({**ONE, "inputs": [x("FLOAT")]}, "the datatype 'FLOAT' is none of BOOL"),
        ({**ONE, "inputs": [x("BYTES", [2**40])]}, "elements, but 1 came"),
        ({"inputs": [x("BYTES")], "raw_input_contents": [bytes(4000)]}, "but more came"),
        ({**ONE, "inputs": [x(contents={"fp32_contents": [1]})]}, "both raw and typed"),
        ({**ONE, "inputs": [x(name="y")]}, "none is named 'y'"),
        ({**ONE, "outputs": [{"name": "y"}]}, "no output 'y'; it has output0"),
        ({**ONE, "outputs": [{"name": "output0"}] * 2}, "requested twice"),
        ({**ONE, "outputs": [{"parameters": {"classification": {}}}]}, "asks for classification"),
        ({"inputs": [x(), x()], "raw_input_contents": [bytes(4)] * 2}, "came twice"),
        ({"inputs": [x(contents={"int_contents": [1]})]}, "takes 1 fp32_contents, but 0 came"),
        ({"inputs": [x("INT8", contents={"int_contents": [128]})]}, "128 out of bounds"),
        ({"inputs": [x("FP16")]}, "must be sent in raw_input_contents"),
        ({}, "identity takes 1 argument"),
    ],
)
def test_bad_requests_are_refused(stub, fields, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        stub.ModelInfer(service_pb2.ModelInferRequest(model_name="kserve-echo", **fields))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_finds_both_services_by_reflection(server, owner, name):
    def grpcurl(method, request):
        words = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method]
        return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)

    owner.publish(name, spin)
    call = {"model": {"name": name}, "arguments": {"table": [{"integer": 3}]}}
    assert grpcurl("farcall.v1.Farcall/Invoke", call)["result"]["table"] == [{"integer": "3"}]
    infer = {"model_name": "kserve-echo", "inputs": [x(contents={"fp32_contents": [1]})]}
    answer = grpcurl("inference.GRPCInferenceService/ModelInfer", infer)
    assert answer["raw_output_contents"] == ["AACAPw=="]
