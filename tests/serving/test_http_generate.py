"""Flat JSON and server-sent events."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import farcall
from farcall_server.http.json_values import parse_object, to_array, write_json
from farcall_server.workers.effort import Effort
from farcall_vm.importers.onnx_model import import_model
from tests.support.http_client import Http
from tests.support.onnx_models import parse
from tests.support.served import CLASSIFIER, count_to, identity, remove_models, spin
from tests.support.servers import Server, wait_until


@farcall.script(
    inputs={"f": "float32", "i": "int8[n]", "s": "string[n]"}, outputs=["f", "i", "s", "more"]
)
def typed(f=0, i=(0,), s=("",), more=None):
    return f, i, s, more


@farcall.script(outputs="quotient")
def divide_down(n):
    while True:
        yield 6 // n
        n -= 1


@pytest.fixture(scope="module")
def owner(server):
    with server.connect() as session:
        for name, script in {"echo": identity, "typed": typed, "count": count_to}.items():
            session.publish(name, script)
        session.publish("divide", divide_down)
        yield session
        remove_models(session)


pytestmark = pytest.mark.usefixtures("owner")


def test_inputs_are_converted_by_the_signature(http):
    inputs = {"f": [[0.1, "NaN"], [10**20, "-Infinity"]], "i": [1.0, True], "s": ["é\n", ""]}
    answer = http.call("typed", inputs)
    assert (answer.status, answer.headers["Farcall-Model-Version"]) == (200, "1")
    assert answer.body == {
        "f": [[float(np.float32(0.1)), "NaN"], [float(np.float32(1e20)), "-Infinity"]],
        "i": [1, 1],
        "s": ["é\n", ""],
        "more": None,
    }
    assert http.call("typed", None).body == {"f": 0, "i": [0], "s": [""], "more": None}


@settings(max_examples=50)
@given(
    arrays.arrays(
        arrays.boolean_dtypes()
        | arrays.integer_dtypes(endianness="=")
        | arrays.unsigned_integer_dtypes(endianness="=")
        | arrays.floating_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0),
    )
)
def test_any_tensor_survives_json(array):
    data = parse_object(memoryview(write_json({"x": array}, Effort())), Effort())["x"]
    np.testing.assert_array_equal(to_array(data, array.dtype), array, strict=True)


def test_what_only_resembles_too_large_a_number_is_read():
    text = b'{"x": [1e308, 1e-400, "1e400", Infinity]}'
    assert parse_object(memoryview(text), Effort())["x"] == [1e308, 0, "1e400", np.inf]


def test_a_body_saved_on_windows_is_read():
    assert parse_object(memoryview('{"x":\r\n1}\r\n'.encode("utf-8-sig")), Effort()) == {"x": 1}


def test_every_kind_of_result_is_written_whole():
    value = {
        1: {-(2**70)},
        (2.5, True): [b"a", np.nan, None, 1 - 2j],
        np.int8(3): np.array(["b"], object),
    }
    assert json.loads(write_json(value, Effort())) == {
        "1": [-(2**70)],
        "2.5,true": ["a", "NaN", None, "1-2j"],
        "3": ["b"],
    }
    for bad, reason in (({1: 0, "1": 0}, "two keys"), (b"\xff", "utf-8"), (range(2), "a range")):
        with pytest.raises(farcall.InvalidArgument, match=reason):
            write_json(bad, Effort())


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_no_integer_is_rounded_on_its_way_through_a_float(dtype):
    def read(text):
        return to_array(
            parse_object(memoryview(b'{"x": %b}' % text), Effort())["x"], np.dtype(dtype)
        )

    assert read(b"[9007199254740993, 9007199254740991.0]").tolist() == [2**53 + 1, 2**53 - 1]
    for text in (b"9007199254740993.0", b"[1, 1.234567890123456789e18]"):
        with pytest.raises(farcall.InvalidArgument, match="may have been rounded"):
            read(text)


def test_undeclared_inputs_keep_their_values(http, owner, name):
    for value in (2**70, "text", None, [], [[1], [2, 3]], [1, "a", {"k": [0.5]}], [True, 2]):
        assert json.dumps(http.call("typed", {"more": value}).body["more"]) == json.dumps(value)

    @farcall.script
    def double(x):
        return 2 * x, x.ndim

    owner.publish(name, double)
    assert http.call(name, {"x": [[1, 2]]}).body == {"output0": [[2, 4]], "output1": 2}
    assert http.call(name, {"x": [1, "NaN"]}).body == {"output0": [2, "NaN"], "output1": 1}


def test_a_dicts_keys_name_the_outputs(http, owner, name):
    assert http.call("echo", {"x": {"a": 1, "b": [2]}}).body == {"a": 1, "b": [2]}
    owner.publish(name, farcall.script(identity.__wrapped__, outputs={"b": "int64", "a": None}))
    assert http.call(name, {"x": {"a": 1, "b": [2]}}).body == {"b": [2], "a": 1}
    for value, message in [
        ({"a": 1}, "declares the outputs b, a, but gave the keys a"),
        (7, "but gave 1"),
        ({"a": 1, "b": [0.5]}, "declares output 'b' as int64, but gave float64"),
    ]:
        answer = http.call(name, {"x": value})
        assert answer.status == 422 and message in answer.body["error"]


def test_a_list_of_maps(http, owner, name):
    owner.publish(name, import_model(parse(CLASSIFIER)))
    answer = http.call(name, {"x": [[0.25, 0.75]]})
    assert answer.body == {"label": [1], "probability": [{"7": 0.25, "9": 0.75}]}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"i": [128]}, 400, "input 'i' must be int8[n]: int8 cannot hold 128"),
        ({"i": [0.5]}, 400, "int8 cannot hold 0.5"),
        ({"i": ["1"]}, 400, "int8 cannot hold a string"),
        ({"i": [None]}, 400, "int8 cannot hold null"),
        ({"i": None}, 400, "but None came"),
        ({"i": 1}, 400, "must be int8[n], but int8[] came"),
        ({"f": 1e300}, 400, "float32 cannot hold 1e+300"),
        ({"f": 10**400}, 400, "float32 cannot hold a number that large"),
        ('{"f": [1, -1E+400]}', 400, "float64 cannot hold -1E+400"),
        ('{"more": {"a": 1%s.0}}' % ("0" * 309), 400, "float64 cannot hold 1000"),
        ('{"more": [{"a": 1, "\\u0061": 2}]}', 400, 'repeats the key "a"'),
        ({"f": [[1], [2, 3]]}, 400, "its arrays differ in length"),
        ({"s": ["a", 1]}, 400, "string cannot hold 1"),
        ({"more": [2**63, -1]}, 400, "int64 cannot hold"),
        ({"other": 1}, 400, "none is named 'other'"),
        ([1], 400, "must be a JSON object, not an array"),
        ("{", 400, "the body is not JSON"),
        (b'{"more": "\xff"}', 400, "the body is not JSON"),
        ('{"more": "\\ud800"}', 400, "the body is not JSON"),
        ('{"more": ' + "[" * 100_000, 400, "nested too deeply"),
        ('{"more": %s}' % ("[" * 150 + "]" * 150), 429, "nested deeper than the limit of 100"),
        ({"more": list(map(str, range(70_000)))}, 429, "declare them as tensors"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_are_refused(http, body, status, message):
    answer = http.call("typed", body)
    assert answer.status == status and message in answer.body["error"]


def test_paths_methods_and_versions(http):
    for (method, path), status in {
        ("POST", "/v2/models/typed/versions/1/generate"): 200,
        ("POST", "/v2/models/typed/versions/2/generate"): 404,
        ("POST", "/v2/models/typed/versions/one/generate"): 404,
        ("POST", "/v2/models/absent/generate"): 404,
        ("POST", "/v2/models/typed/generate?timeout=soon"): 400,
        ("POST", "/v2/models/count/generate"): 400,
        ("GET", "/v2/models/typed/generate"): 405,
        ("DELETE", "/v2/models/typed"): 405,
        ("GET", "/v2/models/%ff%00"): 400,
        ("GET", "/"): 404,
    }.items():
        answer = http.ask(method, path)
        assert (answer.status, "error" in answer.body) == (status, status != 200), path


def test_a_result_that_doubles_at_each_level_is_refused(http, owner, name):
    @farcall.script
    def doubling(n):
        pair = 0
        for _ in range(n):
            pair = pair, pair
        return pair

    owner.publish(name, doubling)
    for action, body in {
        "generate": {"n": 60},
        "infer": {"inputs": [{"name": "n", "datatype": "INT8", "shape": [], "data": [60]}]},
    }.items():
        assert "passes the limit" in http.call(name, body, action).body["error"]


def test_a_timeout_or_leaving_stops_the_call(http, server, owner, name):
    owner.publish(name, spin)
    assert http.call(name, {"n": 10**15}, "generate?timeout=0.05").status == 504
    with http.connect() as connection:
        connection.sendall(
            b"POST /v2/models/%b/generate HTTP/1.1\r\nHost: localhost\r\n" % name.encode()
            + b'Content-Length: 11\r\n\r\n{"n": 1e99}'
        )
        wait_until(lambda: any(model.queued_calls for model in server.status().models))
    assert http.call(name, {"n": 3}).body == {"output0": 3}


def test_each_yielded_value_is_an_event(http):
    answer = http.call("count", {"n": 100}, "generate_stream")
    assert answer.headers["Content-Type"] == "text/event-stream"
    assert answer.body == b"".join(b'data: {"output0":%d}\n\n' % i for i in range(100))
    assert http.call("count", {"n": 0}, "generate_stream")[:2] == (200, b"")
    assert http.call("echo", {"x": "\n"}, "generate_stream").body == b'data: {"output0":"\\n"}\n\n'


def test_an_error_is_a_status_at_first_and_later_the_last_event(http):
    assert http.call("divide", {}, "generate_stream").status == 400
    assert http.call("divide", {"n": 0}, "generate_stream").status == 422
    *values, last, rest = http.call("divide", {"n": 2}, "generate_stream").body.split(b"\n\n")
    assert (values, rest) == ([b'data: {"quotient":3}', b'data: {"quotient":6}'], b"")
    assert "zero" in json.loads(last.removeprefix(b"event: error\ndata: "))["error"]


def test_leaving_a_stream_stops_the_generator(http, server):
    with http.open("POST", "/v2/models/count/generate_stream", {"n": 10**15}) as response:
        assert response.readline() == b'data: {"output0":0}\n'
        assert any(model.queued_calls for model in server.status().models)
        assert http.call("count", {"n": 1}, "generate_stream").status == 200
    wait_until(lambda: not any(model.queued_calls for model in server.status().models))


@pytest.mark.slow
def test_a_timeout_holds_while_the_model_loads(tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    plugin = tmp_path / "gated.py"
    plugin.write_text(
        f"import farcall, os\nfarcall.register_func('is_open', lambda: os.path.exists('{gate}'))"
    )
    is_open = farcall.packed("is_open")

    @farcall.script(inputs={"x": "float32[n]"})
    def gated(x):
        while not is_open():  # Loading runs it, to check its batches.
            pass
        return x

    with Server(store=tmp_path / "store", plugin=plugin) as server, server.connect() as session:
        session.publish("m", gated, max_batch=2)
    gate.unlink()
    with Server(store=tmp_path / "store", plugin=plugin, http_port=0) as server:
        assert (http := Http(server)).call("m", {"x": [1]}, "generate?timeout=0.1").status == 504
        assert http.get("/v2/models/m/ready").status == 400
        gate.touch()
        assert http.call("m", {"x": [1]}).body == {"output0": [1]}
