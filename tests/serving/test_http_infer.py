"""KServe's REST protocol, through the unmodified tritonclient and by hand."""

import json

import ml_dtypes
import numpy as np
import pytest

import farcall
from tests.support.served import adding, identity, remove_models

triton = pytest.importorskip("tritonclient.http")
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

X = np.arange(6, dtype=np.float32).reshape(2, 3)
JSON_SIZE = "Inference-Header-Content-Length"


@farcall.script(outputs=["sum", "product"])
def both(a, b):
    return a + b, a * b


@pytest.fixture(scope="module")
def client(server, http):
    with server.connect() as session, triton.InferenceServerClient(http.address) as opened:
        session.publish("echo", identity)
        session.publish("both", both)
        session.publish("shifted", adding(1), max_batch=4)
        yield opened
        remove_models(session)


def tensor(name, array, binary=True):
    empty = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return empty.set_data_from_numpy(array, binary)


@pytest.mark.parametrize("binary", [False, True])
def test_each_datatype_comes_back(client, binary):
    arrays = [X.astype(dtype) for dtype in ("?", "i1", "u2", "i8", "f2", "f4", "f8")]
    arrays += [np.zeros((0, 2), "i4"), np.uint64([2**64 - 1]), np.float32([np.nan, -np.inf])]
    arrays += [np.linspace(0, 1, 30_000)] + [X.astype(ml_dtypes.bfloat16)] * binary
    wanted = [triton.InferRequestedOutput("output0", binary)]
    for array in arrays:
        result = client.infer("echo", [tensor("x", array, binary)], outputs=wanted)
        assert ("data" in result.get_output("output0")) != binary
        np.testing.assert_array_equal(result.as_numpy("output0"), array, strict=True)
    words = np.array([["é", ""]], object)
    result = client.infer("echo", [tensor("x", words, binary)], outputs=wanted)
    assert result.as_numpy("output0").tolist() == [["é".encode(), b""] if binary else ["é", ""]]


def test_json_and_binary_mix_and_may_be_compressed(client):
    wanted = [triton.InferRequestedOutput("product"), triton.InferRequestedOutput("sum", False)]
    for compression in (None, "gzip", "deflate"):
        result = client.infer(
            "both",
            [tensor("b", X + 1, False), tensor("a", X)],
            outputs=wanted,
            request_id="mine",
            request_compression_algorithm=compression,
        )
        assert result.get_response()["id"] == "mine"
        np.testing.assert_array_equal(result.as_numpy("sum"), 2 * X + 1)
        np.testing.assert_array_equal(result.as_numpy("product"), X * (X + 1))


def test_descriptions(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("both")
    assert not client.is_model_ready("both", "2") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("shifted", "1")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, -1]}
    ]
    config = client.get_model_config("shifted")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (4, "TYPE_FP32")
    index = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    assert index["both"] == "READY"
    client.infer("shifted", [tensor("x", X)])
    (statistics,) = client.get_inference_statistics("shifted")["model_stats"]
    assert statistics["inference_stats"]["success"]["count"] >= 1
    assert len(client.get_inference_statistics()["model_stats"]) == len(index)
    with pytest.raises(InferenceServerException, match=r"\[404\] there is no model 'absent'"):
        client.get_model_config("absent")


def test_a_body_may_be_only_the_bytes_of_the_one_input(client, http, server, name):
    with server.connect() as session:
        session.publish(name, farcall.script(identity.__wrapped__, inputs=["float32[n, 3]"]))
    answer = http.call(name, X.tobytes(), "infer", {JSON_SIZE: "0"})
    size = int(answer.headers[JSON_SIZE])
    assert json.loads(answer.body[:size])["outputs"][0]["shape"] == [2, 3]
    assert answer.body[size:] == X.tobytes()
    assert "one input" in http.call("both", b"", "infer", {JSON_SIZE: "0"}).body["error"]


def x(**changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2], **changes}
    return {key: value for key, value in fields.items() if value is not None}


def raw(size):
    return x(data=None, parameters={"binary_data_size": size})


@pytest.mark.parametrize(
    ("head", "rest", "message"),
    [
        ({}, b"", "the field 'inputs' is missing"),
        ({"inputs": [1]}, b"", "each of the inputs must be an object, not 1"),
        ({"inputs": [x()], "id": 7}, b"", "'id' must be a string, not 7"),
        ({"inputs": [x(), x()]}, b"", "it came twice"),
        ({"inputs": [x(data=None)]}, b"", "input 'x': the field 'data' is missing"),
        ({"inputs": [x(data=[1])]}, b"", "takes 2 elements, but 1 came"),
        ({"inputs": [x(shape=[2, 1], data=[[1, 2]])]}, b"", "but its data's [1, 2]"),
        ({"inputs": [x(shape=[2.0])]}, b"", "a shape holds whole numbers"),
        ({"inputs": [x(shape=[-1])]}, b"", "dimensions must be 0 or more"),
        ({"inputs": [x(datatype="UINT8", data=[1, -1])]}, b"", "uint8 cannot hold -1"),
        ({"inputs": [x(parameters={"binary_data_size": 8})]}, bytes(8), "both data and binary"),
        ({"inputs": [raw(8)]}, bytes(7), "is 8, but 7 bytes are left"),
        ({"inputs": [raw(-1)]}, bytes(9), "is -1"),
        ({"inputs": [raw(7)]}, bytes(7), "takes 8 bytes, but 7 came"),
        ({"inputs": [raw(8)]}, bytes(9), "1 bytes after the JSON belong to no input"),
        ({"inputs": [x()], "outputs": [{"name": "y"}]}, b"", "no output 'y'; it has output0"),
        ({"inputs": [x(parameters={"shared_memory_region": "r"})]}, b"", "which farcall lacks"),
        ({"inputs": [x()], "parameters": {"timeout": -1}}, b"", "a number of microseconds"),
    ],
)
def test_bad_requests_are_refused(client, http, head, rest, message):
    text = json.dumps(head).encode()
    answer = http.call("echo", text + rest, "infer", {JSON_SIZE: str(len(text))})
    assert answer.status == 400 and message in answer.body["error"]


@pytest.mark.parametrize("size", ["3", "-1", "two"])
def test_the_size_of_the_json_must_lie_in_the_body(client, http, size):
    assert JSON_SIZE in http.call("echo", "{}", "infer", {JSON_SIZE: size}).body["error"]
