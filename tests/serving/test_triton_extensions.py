"""Streams, configuration, statistics and the index, through tritonclient and perf_analyzer."""

import asyncio
import queue
import re
import shutil
import signal
import subprocess
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import farcall
from farcall_protos.v1 import kserve_pb2
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import parse
from tests.support.served import CLASSIFIER, adding, count_to, identity, remove_models, spin
from tests.support.servers import wait_until

triton = pytest.importorskip("tritonclient.grpc")
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def owner(server):
    with server.connect() as session:
        session.publish("count", count_to)
        session.publish("spin", spin)
        session.publish("shifted", adding(1), max_batch=4, max_delay=0.001)
        yield session
        remove_models(session)


@pytest.fixture
def client(server, owner):
    with triton.InferenceServerClient(server.address) as opened:
        yield opened


@pytest.fixture
def responses(client):
    """Each response's id, output, whether it is final, and its error."""
    arrived = queue.Queue()

    def take(result, error):
        if error is not None:
            return arrived.put(str(error))
        head = result.get_response()
        output = result.as_numpy("output0")
        is_final = head.parameters["triton_final_response"].bool_param
        arrived.put((head.id, None if output is None else output.tolist(), is_final))

    client.start_stream(take)
    yield lambda count: [arrived.get(timeout=60) for _ in range(count)]
    client.stop_stream(cancel_requests=True)


def one(name, value):
    array = np.asarray(value)
    empty = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return [empty.set_data_from_numpy(array)]


def described(tensors):
    return [(each.name, each.datatype, list(each.shape)) for each in tensors]


def test_a_generator_streams_and_may_mark_its_end(client, responses):
    client.async_stream_infer("count", one("n", 50), request_id="a")
    assert responses(50) == [("a", i, False) for i in range(50)]
    client.async_stream_infer("count", one("n", 1), "", None, "b", enable_empty_final_response=True)
    assert responses(2) == [("b", 0, False), ("b", None, True)]
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*ModelStreamInfer"):
        client.infer("count", one("n", 1))


def test_requests_are_answered_in_order_and_fail_alone(client, responses):
    client.async_stream_infer("spin", one("n", 10**15), timeout=100_000)
    client.async_stream_infer("absent", one("x", X))
    client.async_stream_infer("shifted", one("y", X))
    for i in range(300):
        client.async_stream_infer("shifted", one("x", X[:1, :1] + i), request_id=str(i))
    late, absent, misnamed, *rest = responses(303)
    assert "0.1 s" in late and "no model 'absent'" in absent and "named 'y'" in misnamed
    assert rest == [(str(i), [[i + 1]], True) for i in range(300)]


def test_leaving_a_stream_stops_its_work(client, responses, server):
    client.async_stream_infer("count", one("n", 10**15))
    client.async_stream_infer("spin", one("n", 10**15))
    responses(1)
    wait_until(lambda: sum(model.queued_calls for model in server.status().models) == 2)
    client.stop_stream(cancel_requests=True)
    wait_until(lambda: not any(model.queued_calls for model in server.status().models))


def test_a_scripts_metadata_has_its_outputs_and_no_false_scalar(client, owner, name):
    def pair(x, scalar, anything=1):
        return x, scalar

    owner.publish(name, farcall.script(pair, inputs=["float32", "int8[]"]))
    metadata = client.get_model_metadata(name)
    assert described(metadata.inputs) == [
        ("x", "FP32", [-1]),
        ("scalar", "INT8", []),
        ("anything", "", [-1]),
    ]
    assert described(metadata.outputs) == [("output0", "", [-1]), ("output1", "", [-1])]
    assert [i.optional for i in client.get_model_config(name).config.input] == [False, False, True]
    owner.publish(name, farcall.script(pair, outputs={"y": "float32[n, 3]", "z": "int8[]"}))
    outputs = client.get_model_metadata(name).outputs
    assert described(outputs) == [("y", "FP32", [-1, 3]), ("z", "INT8", [])]
    assert client.infer(name, one("x", X) + one("scalar", np.int8(5))).as_numpy("z") == 5


def test_configuration_and_the_index(client):
    config = client.get_model_config("shifted").config
    assert (config.max_batch_size, list(config.input[0].dims)) == (4, [-1])
    assert config.dynamic_batching.max_queue_delay_microseconds == 1000
    assert not config.model_transaction_policy.decoupled
    assert client.get_model_config("count").config.model_transaction_policy.decoupled
    index = {(m.name, m.version, m.state) for m in client.get_model_repository_index().models}
    assert {("count", "1", "READY"), ("shifted", "1", "READY")} <= index


def test_statistics_count_every_protocols_calls(client, owner, name):
    owner.publish(name, adding(1), max_batch=4, max_delay=60)
    before = time.time()
    first = owner.model(name).submit(X)
    client.infer(name, one("x", X))
    first.result()
    with pytest.raises(InferenceServerException):
        client.infer(name, one("y", X))
    (found,) = client.get_inference_statistics(name).model_stats
    times = found.inference_stats
    assert (found.inference_count, found.execution_count) == (4, 1)
    assert (times.success.count, times.fail.count) == (2, 1)
    assert 0 < times.compute_infer.ns == times.success.ns - times.queue.ns < times.success.ns
    assert before - 1 < found.last_inference / 1000 < time.time() + 1


def test_a_list_of_maps_is_explained_and_can_be_left_out(client, owner, name):
    owner.publish(name, import_model(parse(CLASSIFIER)))
    inputs = one("x", X[:, :2])
    with pytest.raises(InferenceServerException, match=r"'probability' .*zipmap=False"):
        client.infer(name, inputs)
    result = client.infer(name, inputs, outputs=[triton.InferRequestedOutput("label")])
    assert result.as_numpy("label").tolist() == [1, 1]


def test_our_own_protos_name_and_health_work(server):
    service = kserve_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
    with grpc.insecure_channel(server.address) as channel:
        live = channel.unary_unary(f"/{service}/ServerLive")(b"")
        assert kserve_pb2.ServerLiveResponse.FromString(live).live
        for name in (service, "inference.GRPCInferenceService"):
            health = HealthStub(channel).Check(HealthCheckRequest(service=name))
            assert health.status == HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    "method",
    [
        "farcall.v1.Farcall/Invoke",
        "inference.GRPCInferenceService/ModelInfer",
        "inference.GRPCInferenceService/ModelMetadata",
        "inference.GRPCInferenceService/ModelStreamInfer",
    ],
)
def test_bytes_that_are_no_message_are_refused(server, method):
    with grpc.insecure_channel(server.address) as channel:
        for size in (3, 100_000):
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(f"/{method}")(b"\xff" * size)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_thousands_of_calls_at_once_all_queue(server, owner, name):
    owner.publish(name, identity)

    async def call_all():
        async with grpc.aio.insecure_channel(server.address) as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            await channel.channel_ready()
            server.process.send_signal(signal.SIGSTOP)  # They all arrive at the same time.
            try:
                calls = [infer(request(i).SerializeToString()) for i in range(4000)]
                await asyncio.sleep(1)
            finally:
                server.process.send_signal(signal.SIGCONT)
            return await asyncio.gather(*calls)

    def request(i):
        tensor = {"name": "x", "datatype": "INT32", "contents": {"int_contents": [i]}}
        return kserve_pb2.ModelInferRequest(model_name=name, inputs=[tensor])

    responses = map(kserve_pb2.ModelInferResponse.FromString, asyncio.run(call_all()))
    results = [int.from_bytes(each.raw_output_contents[0], "little") for each in responses]
    assert results == list(range(4000))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="perf_analyzer is not installed")
@pytest.mark.parametrize("options", ["-i grpc -b 2", "-i grpc --streaming", "-i http"])
def test_perf_analyzer(server, http, owner, options):
    address = http.address if "http" in options else server.address
    command = f"perf_analyzer -m shifted -u {address} --shape x:3 {options} --request-count 200"
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"Successful request count: (\d+)", done.stdout)[1]) >= 100
