"""What is large is converted outside the front, and gives the same as what is small."""

import json
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farcall_protos.v1.kserve_pb2 import ModelInferRequest, ModelInferResponse
from farcall_server.kserve.messages import read_request
from farcall_server.workers.converter_messages import pack, unpack_answer
from farcall_server.workers.effort import ON_THE_LOOP, Effort, TooMuch
from farcall_server.workers.space import LARGEST_KEPT_WARM
from farcall_vm.errors import InvalidArgument
from farcall_vm.wire.values import decode_values
from tests.support.http_client import Http
from tests.support.served import identity
from tests.support.servers import Server, wait_until

WORD = b"\5\0\0\0hello"


def request(datatype, count, raw=None, **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": [count], "contents": contents or None}
    return ModelInferRequest(
        model_name="echo", inputs=[tensor], raw_input_contents=raw and [raw]
    ).SerializeToString()


def test_only_raw_numbers_are_read_on_the_loop_at_any_size():
    count = 100_000
    data = request("FP32", count, bytes(4 * count))
    (piece,) = read_request(memoryview(data), False, Effort(ON_THE_LOOP)).take_payload()
    assert np.shares_memory(np.asarray(piece), np.frombuffer(data, np.uint8))
    for data in (
        request("BYTES", count, WORD * count),
        request("FP32", count, fp32_contents=[0] * count),
        b"\x3a\0" * count,
    ):
        with pytest.raises(TooMuch):
            read_request(memoryview(data), False, Effort(ON_THE_LOOP))


@settings(max_examples=300)
@given(st.binary(max_size=4), st.binary(max_size=4), st.integers(0, 3))
def test_finding_raw_inputs_agrees_with_protobuf(before, after, cut):
    data = before + request("UINT8", 5000, bytes(range(250)) * 20) + after
    data = data[: len(data) - cut]
    try:
        parsed = ModelInferRequest.FromString(data)
    except Exception:
        with pytest.raises(InvalidArgument):
            read_request(memoryview(data), False, Effort())
        return
    question = read_request(memoryview(data), False, Effort())
    assert question.request.call.model.name == parsed.model_name
    if question.problem is None:
        found = decode_values(question.request.call.arguments)
        assert [each.tobytes() for each in found] == list(parsed.raw_input_contents)


def test_a_converters_answer_can_make_the_front_call_nothing(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "canary"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        unpack_answer(pack(Intruder())[1:])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def echoing():
    with Server(http_port=0) as server, server.connect() as session:
        session.publish("echo", identity)
        yield server


def infer(server, data):
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as c:
        answer = c.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data)
    return ModelInferResponse.FromString(answer).raw_output_contents[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["strings", "typed", "json"])
def test_the_front_does_a_small_part_of_the_work(echoing, kind):
    """Processor time, unlike a wait, does not depend on what else the machine does."""
    count, front = 1_000_000, psutil.Process(echoing.process.pid)
    numbers = np.arange(count, dtype=np.float32) / 7
    words, typed = request("BYTES", count, WORD * count), None
    if kind == "typed":
        typed = request("FP32", 4 * count, fp32_contents=np.tile(numbers, 4).tolist())
    text = json.dumps({"x": numbers.tolist()}) if kind == "json" else ""

    def spent():
        children = front.children(recursive=True)
        others = sum(sum(each.cpu_times()[:4]) for each in children)
        return np.array([front.cpu_times().user, others])

    before = spent()
    if kind == "strings":
        assert infer(echoing, words) == WORD * count
    elif kind == "typed":
        assert infer(echoing, typed) == numbers.tobytes() * 4
    else:
        assert Http(echoing).call("echo", text).body == {"output0": numbers.tolist()}
    in_front, elsewhere = spent() - before
    assert in_front < elsewhere / 3


@pytest.mark.slow
def test_only_a_very_large_request_leaves_no_pages_behind(echoing):
    def shared():
        files = Path(f"/proc/{echoing.process.pid}/fd").iterdir()
        with suppress(FileNotFoundError):  # A connection has just closed.
            found = [path.stat() for path in files if "farcall-re" in os.readlink(path)]
            return sum({each.st_ino: each.st_blocks * 512 for each in found}.values())
        return shared()

    data = np.random.default_rng(0).bytes(LARGEST_KEPT_WARM + 5)
    for size, least, most in [(len(data) // 2, len(data), 2 * len(data)), (len(data), 0, 1 << 20)]:
        assert infer(echoing, request("UINT8", size, data[:size])) == data[:size]
        assert least <= shared() < most


@pytest.mark.slow
def test_a_frozen_converter_holds_up_nobody_and_ends_when_its_client_leaves(echoing):
    http, body = Http(echoing), {"x": [0.5] * 9000}
    assert http.call("echo", body).status == 200
    workers = {echoing.status().models[0].worker_pid, echoing.status().sessions[0].worker_pid}
    template = psutil.Process(echoing.process.pid).children()[0]

    def converters():
        return [each for each in template.children() if each.pid not in workers]

    wait_until(lambda: len(converters()) == 1)
    (converter,) = converters()
    os.kill(converter.pid, signal.SIGSTOP)
    with http.connect() as leaving, ThreadPoolExecutor(1) as pool:
        text = json.dumps(body).encode()
        leaving.sendall(b"POST /v2/models/echo/generate HTTP/1.1\r\nHost: localhost\r\n")
        leaving.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(text), text))
        for _ in range(3):  # By now the first has been given to the frozen one.
            assert http.call("echo", {"x": 1}).body == {"output0": 1}
        assert pool.submit(http.call, "echo", body).result(60).body == {"output0": body["x"]}
    wait_until(lambda: not converter.is_running())
