"""When `Invoke` of an executable may use the worker of an earlier one."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from onnx import TensorProto, helper

import farcall
from farcall.client import load_request
from farcall.transport.channels import method_of
from farcall_protos.v1.service_pb2 import InvokeRequest
from farcall_server.stateless.workers import MOST_IDLE_INVOKES
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.servers import Server
from tests.support.workbench import WORKBENCH, holding

pytestmark = pytest.mark.slow

X = np.arange(3.0)


@pytest.fixture(scope="module")
def server():
    with Server(max_sessions=4) as running:
        yield running


@pytest.fixture
def invoker(server, channel):
    def prepare(source):
        executable = farcall.load(source) if hasattr(source, "graph") else source
        with server.connect() as session:
            session.load(executable)

        def invoke(*args, function=""):
            load = load_request(executable, None, "float32")
            request = InvokeRequest(executable=load, function=function)
            encode_values(args, request.arguments)
            return decode_values(method_of(channel, "Invoke")(request).result)[0]

        return invoke

    return prepare


def warm(server):
    return {s.worker_pid: s.calls for s in server.status().sessions if s.transport == "stateless"}


def test_a_pure_executable_keeps_its_worker_until_a_call_fails(server, invoker):
    invoke, before = invoker(holding(X)), warm(server)
    for number in range(3):
        assert np.array_equal(invoke(X + number), 2 * X + number)
    (pid,) = warm(server).keys() - before.keys()
    assert warm(server)[pid] == 3
    with pytest.raises(grpc.RpcError):
        invoke(np.zeros(2))
    assert pid not in warm(server)


def test_a_plugin_never_sees_an_earlier_call(invoker):
    invoke = invoker(WORKBENCH)
    assert [invoke("key", function="test.count") for _ in range(3)] == [1, 1, 1]


def test_a_seeded_model_starts_from_its_seed_each_time(invoker):
    draw = helper.make_node("RandomUniform", [], ["y"], shape=[4], seed=1.0)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [4])
    graph, opsets = helper.make_graph([draw], "draw", [], [y]), [helper.make_opsetid("", 17)]
    invoke = invoker(helper.make_model(graph, opset_imports=opsets, ir_version=8))
    assert np.array_equal(invoke(), invoke())


def test_idle_workers_give_way_and_busy_ones_are_not_shared(server, invoker):
    invokes = [invoker(holding(X + number)) for number in range(6)]
    assert [invoke(X)[0] for invoke in invokes] == list(range(6))
    with ThreadPoolExecutor(3) as pool:
        assert [y[0] for y in pool.map(invokes[0], [X + n for n in range(30)])] == list(range(30))
    with server.connect(), server.connect(), server.connect(), server.connect():
        assert not warm(server)


def test_idle_workers_are_few_and_give_up_their_blobs():
    with (
        Server(max_store_size=1 << 20) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        server.connect() as session,
    ):
        for number, size in enumerate([3] * (MOST_IDLE_INVOKES + 2) + [80_000] * 2):
            executable = holding(np.full(size, float(number)))
            with session.load(executable):
                request = InvokeRequest(executable=load_request(executable, None, "float32"))
                encode_values([1], request.arguments)
                result = decode_values(method_of(channel, "Invoke")(request).result)[0]
            assert result[0] == number + 1
            assert len(warm(server)) <= MOST_IDLE_INVOKES + 1
