"""Calls of a model that repeat an earlier one's shapes, and so are moved as bytes by the front."""

import asyncio
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import farcall
from farcall_protos.v1.session_pb2 import ClientFrame, Request, ServerFrame
from farcall_server import wakefulness
from farcall_server.http import infer
from farcall_server.kserve import messages
from farcall_server.kserve.interface import Interface
from farcall_server.kserve.plans import Plans
from farcall_session import sockets
from farcall_session.holes import padded
from farcall_session.layouts import Layout
from farcall_vm.wire.values import encode_values
from tests.serving.test_under_load import CRASHES, SPINS, numbered, queued, touchy
from tests.support.served import adding, count_to
from tests.support.servers import wait_until

service_pb2 = pytest.importorskip("tritonclient.grpc.service_pb2")
import tritonclient.grpc  # noqa: E402
import tritonclient.http  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

# Each of four hops learns a layout from the one before it.
TIMES = 9
UNDECLARED = Interface("main", {}, frozenset(), {}, False, False)


@farcall.script
def by_content(x):
    if x[0] == 0:
        return x[x > 1]
    if x[0] == 1:
        return x.astype(np.float32), x > 2, x[:0], x
    if x[0] == 2:
        return np.zeros(20_000, np.int64) + x[1]
    if x[0] == 3:
        return x, int(x[1])
    return x[x[0] :][:1] + x[x[0]]


def expected(x):
    match x[0]:
        case 0:
            return (x[x > 1],)
        case 1:
            return x.astype(np.float32), x > 2, x[:0], x
        case 2:
            return (np.full(20_000, x[1]),)
    return x, np.array(x[1])


@farcall.script(inputs={"x": "float32[n, 1]"})
def widened(x):
    return x + np.arange(5000, dtype=np.float32)


@farcall.script
def noisy(x):
    if x[0] > 5:
        print("large", x[0])
    return x * 2


@pytest.fixture(params=["grpc", "http"])
def triton(request, server, http):
    """Calls a model through tritonclient, and gives the outputs and the response."""
    module = getattr(tritonclient, request.param)
    address = server.address if request.param == "grpc" else http.address

    def call(model, x, **options):
        tensor = module.InferInput("x", x.shape, np_to_triton_dtype(x.dtype))
        result = client.infer(model, [tensor.set_data_from_numpy(x)], **options)
        head = result.get_response(True) if request.param == "grpc" else result.get_response()
        return [result.as_numpy(each["name"]) for each in head["outputs"]], head

    with module.InferenceServerClient(address) as client:
        yield call


def varied_inputs():
    inputs = np.random.default_rng(0).integers(0, 38, (4 * TIMES, 4))  # 37 is the byte "%".
    inputs[:, 0] = np.arange(len(inputs)) % 4
    inputs[-4:, 1] = 37
    return inputs


def assert_same(found, wanted):
    assert [(a.dtype, a.shape, a.tobytes()) for a in map(np.asarray, found)] == [
        (a.dtype, a.shape, a.tobytes()) for a in wanted
    ]


def test_a_sessions_repeats_get_their_own_answers(session):
    session.publish("m", by_content)
    model, inputs = session.model("m"), varied_inputs()
    results = [model(x) for x in inputs] + [f.result() for f in [model.submit(x) for x in inputs]]
    assert any(session._client.layouts.by_key.values())
    for x, result in zip([*inputs, *inputs], results, strict=True):
        assert_same(result if type(result) is tuple else (result,), expected(x))
    with pytest.raises(farcall.ExecutionError, match="out of bounds"):
        model(np.full(4, 9))


def test_tritons_repeats_get_their_own_answers_and_ids(owner, triton):
    owner.publish("m", by_content)
    for number, x in enumerate(varied_inputs()):
        request_id = ("", f"r-{number}", f'"é%b{number}')[number % 3]
        outputs, head = triton("m", x, request_id=request_id)
        assert_same(outputs, expected(x))
        assert (head.get("id", ""), head["model_version"]) == (request_id, "1")
    with pytest.raises(InferenceServerException, match="out of bounds"):
        triton("m", np.full(4, 9))


@pytest.mark.slow
def test_repeats_follow_the_model_as_it_changes(server, owner, triton):
    model, x = owner.model("m"), np.zeros((1, 2), np.float32)
    for version, options in enumerate(({}, {"max_batch": 4}, {}), 1):
        owner.publish("m", adding(version), **options)
        for _ in range(TIMES):
            (y,), head = triton("m", x)
            assert (model(x)[0, 0], y[0, 0], int(head["model_version"])) == (version,) * 3
    assert server.status().models[0].calls == 2 * TIMES
    owner.publish("m", count_to)
    with pytest.raises(InferenceServerException, match="yields values"):
        triton("m", x)
    owner.remove_model("m")
    with pytest.raises(farcall.NotFound):
        model(x)
    with pytest.raises(InferenceServerException, match="no model 'm'"):
        triton("m", x)


def test_a_batchs_results_each_go_to_their_own_call(session):
    session.publish("m", adding(1), max_batch=4, max_delay=10)
    inputs = np.random.default_rng(0).random((4 * 4, 1, 1000), np.float32)
    futures = [session.model("m").submit(x) for x in inputs]
    assert_same([future.result(30) for future in futures], inputs + 1)


def test_a_batchs_large_results_reach_tritons_client_and_are_counted(server, owner):
    owner.publish("m", widened, max_batch=4, max_delay=10)
    with tritonclient.grpc.InferenceServerClient(server.address) as client:

        def call(n):
            tensor = tritonclient.grpc.InferInput("x", [1, 1], "FP32")
            result = client.infer("m", [tensor.set_data_from_numpy(np.float32([[n]]))])
            return result.as_numpy("output0")

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(call, range(20)))
        (counts,) = client.get_inference_statistics("m").model_stats
    assert_same(results, [n + np.arange(5000, dtype=np.float32)[None] for n in range(20)])
    assert (counts.inference_count, counts.execution_count) == (20, 5)


@pytest.mark.parametrize("scale", [np.float32(2), np.float32([2]), 2.0, None])
def test_a_batchs_repeats_keep_their_keywords_defaults_and_shared_values(session, scale):
    @farcall.script(inputs={"x": "float32[n, 2]", "y": "float32[n, 2]"})
    def mixed(x, y, scale=3.0):
        return (x - 2 * y) * scale

    session.publish("m", mixed, max_batch=4)
    model, pairs = session.model("m"), np.random.default_rng(0).random((48, 2, 1, 2), np.float32)
    extras = [{} if scale is None else {"scale": scale + n // 8} for n in range(len(pairs))]
    futures = [model.submit(y=y, x=x, **extra) for (x, y), extra in zip(pairs, extras, strict=True)]
    for future, (x, y), extra in zip(futures, pairs, extras, strict=True):
        np.testing.assert_allclose(future.result(30), (x - 2 * y) * extra.get("scale", 3), 1e-6)


def test_the_rows_of_lone_repeats_are_counted(server, owner):
    owner.publish("m", adding(1), max_batch=4)
    for n in range(2 * TIMES):
        assert (owner.model("m")(np.full((3, 2), n, np.float32)) == n + 1).all()
    with tritonclient.grpc.InferenceServerClient(server.address) as client:
        (counts,) = client.get_inference_statistics("m").model_stats
    assert (counts.inference_count, counts.execution_count) == (6 * TIMES, 2 * TIMES)


def test_requests_of_one_length_are_told_apart():
    def find(model="m", name="x", raws=(b"1234", b"5678"), request_id=""):
        inputs = [{"name": each, "shape": [1], "datatype": "INT32"} for each in (name, "y")]
        data = service_pb2.ModelInferRequest(
            model_name=model, id=request_id, inputs=inputs, raw_input_contents=raws
        ).SerializeToString()
        plan, tensors, found_id = [messages.find_plan(plans, data) for _ in range(3)][-1]
        assert (tuple(tensors), found_id) == (raws, request_id)
        return plan.layout.model.name, plan.layout.request.call.keywords[0]

    plans = Plans()
    assert find() == find(raws=(b"abcd", b":\4ef")) == ("m", "x") and plans.by_length
    assert (find(model="n"), find(name="z")) == (("n", "x"), ("m", "z"))
    assert (find(model="mmmm"), find(request_id="a")) == (("mmmm", "x"), ("m", "x"))


def test_a_repeat_may_print_before_its_result(session, capsys):
    session.publish("m", noisy)
    model = session.model("m")
    assert [model(np.array([n]))[0] for n in range(TIMES)] == list(range(0, 2 * TIMES, 2))
    assert capsys.readouterr().out == "large 6\nlarge 7\nlarge 8\n"


def test_a_repeat_times_out_and_outlives_anothers_crash(owner):
    owner.publish("m", touchy)
    model, hurried = owner.model("m"), owner.model("m").options(timeout=30)
    for n in range(TIMES):
        assert model(np.float32([n])) == hurried(np.float32([n])) == n + 1
    endless = model.submit(np.float32([SPINS]))
    futures = [hurried.submit(np.float32([n])) for n in (1, CRASHES, 2)]
    endless.cancel()
    assert isinstance(futures[1].exception(30), farcall.Unavailable)
    assert [futures[0].result(30), futures[2].result(30)] == [2, 3]


def test_a_repeat_stops_at_its_deadline_or_when_its_client_leaves(server, owner):
    owner.publish("m", touchy)
    with tritonclient.grpc.InferenceServerClient(server.address) as client:

        def inputs(n):
            tensor = tritonclient.grpc.InferInput("x", [1], "FP32")
            return [tensor.set_data_from_numpy(np.float32([n]))]

        for n in range(TIMES):
            assert client.infer("m", inputs(n), client_timeout=30).as_numpy("output0") == n + 1
        call = client.async_infer("m", inputs(SPINS), lambda result, error: None)
        wait_until(lambda: queued(server) == 1)
        call.cancel()
        wait_until(lambda: queued(server) == 0)
        with pytest.raises(InferenceServerException) as caught:
            client.infer("m", inputs(SPINS), client_timeout=0.05)
        assert caught.value.status() == str(grpc.StatusCode.DEADLINE_EXCEEDED)
        assert client.infer("m", inputs(4), client_timeout=30).as_numpy("output0") == 5
        counts = client.get_inference_statistics("m").model_stats[0].inference_stats
    assert (counts.success.count, counts.fail.count) == (TIMES + 1, 2)


def test_a_client_cannot_choose_its_place_by_a_layout(server, owner):
    """Each call claims to be another client's, and they still share one turn."""
    owner.publish("m", numbered)
    model = owner.model("m")
    for _ in range(TIMES):
        model(0)
    ((key, layout),) = owner._client.layouts.by_key.items()
    endless, flood = model.submit(0, -1.0), []
    for client in range(20):
        forged = owner._client.layouts.by_key[key] = Layout.of(layout.placed.frame)
        holes = (b"%b", struct.pack("<d", 60), b"%b", padded(client), padded(0), b"%b")
        forged.template %= tuple(h if h == b"%b" else h.replace(b"%", b"%%") for h in holes)
        flood.append(model.submit(0))
    wait_until(lambda: queued(server) == 21)
    with server.connect() as other:
        modest = other.model("m").submit(0)
        wait_until(lambda: queued(server) == 22)
        endless.cancel()
        assert modest.result(20) <= TIMES + 2
    assert flood[-1].result(20) == TIMES + 21


def test_protobuf_reads_a_placed_layout():
    frame, x = ClientFrame(requests=[Request(call={"model": {"name": "m"}})]), np.arange(3)
    encode_values([x, x[:0]], frame.requests[0].call.arguments)
    numbers = struct.pack("<d", 1.5), struct.pack("<q", -7), struct.pack("<q", 2**62)
    layout = Layout.of(frame).placed
    data = layout.template % (padded(5), numbers[0], x.tobytes(), b"", *numbers[1:], padded(0))
    (request,) = ClientFrame.FromString(data).requests
    place, holes = request.place, layout.holes.unpack(data)
    assert (request.id, request.timeout, place.client, place.arrived_ns) == (5, 1.5, -7, 2**62)
    assert (holes[1], *holes[-3:-1]) == (1.5, -7, 2**62)
    assert_same(layout.values(holes, None), (x, x[:0]))


def test_the_front_stays_awake_only_while_that_pays(monkeypatch):
    async def stays_awake(was_quick=True):
        polls.clear()
        awake.note_call(was_quick)
        await asyncio.sleep(0)
        later = clock.monotonic() + 1
        clock.monotonic = lambda: later
        await asyncio.sleep(0)
        count = len(polls)
        await asyncio.sleep(0)
        assert len(polls) == count
        return count > 0

    async def awake_after(calls):
        nonlocal awake
        awake = wakefulness.Wakefulness()
        return [at for at, was_quick in enumerate(calls) if await stays_awake(was_quick)]

    awake, polls, clock = None, [], SimpleNamespace(monotonic=lambda: 1)
    monkeypatch.setattr(wakefulness, "time", clock)
    monkeypatch.setattr(wakefulness, "os", SimpleNamespace(sched_yield=lambda: polls.append(1)))
    assert asyncio.run(awake_after([True] * 16)) == [0, 1, 3, 7, 15]
    assert asyncio.run(awake_after([False, *[True] * 9] * 5)) == []


@pytest.mark.parametrize(("yield_seconds", "spun"), [(1e-6, list(range(8))), (1e-4, [0, 2, 6])])
def test_polling_stops_while_others_want_the_core(monkeypatch, yield_seconds, spun):
    def give_way():
        clock[0] += yield_seconds
        ready.append((0, 1))

    clock, ready = [0.0], []
    monkeypatch.setattr(sockets, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(sockets, "os", SimpleNamespace(sched_yield=give_way))
    spinner, found = sockets.Spinner(lambda _: ready), []
    for wait in range(8):
        ready.clear()
        spinner.spin()
        found += [wait] * len(ready)
    assert found == spun


def found_twice(head, binary=b"1234"):
    plans, head = Plans(), head.encode()
    body = memoryview(head + binary)
    return [infer.find_plan(plans, "m", "", UNDECLARED, body, len(head)) for _ in range(2)][1]


def test_only_what_differs_in_raw_numbers_alone_has_a_plan():
    tensor = {"name": "x", "shape": [1], "datatype": "INT32"}
    raw = json.dumps(tensor | {"parameters": {"binary_data_size": 4}})
    _, tensors, request_id = found_twice(f'{{"id":"a","inputs":[{raw}]}}')
    assert (tensors, request_id) == ((b"1234",), "a")
    written = json.dumps(tensor | {"name": "y", "data": [1]})
    assert not found_twice(f'{{"inputs":[{raw},{written}]}}')
    assert not found_twice(f'{{"id":"a","inputs":[{raw}],"id":"b"}}')
    assert not found_twice(f'{{"inputs":[{raw}]}}', b"12345")
    assert not found_twice(f'{{"inputs":[{raw.replace("INT32", "BYTES")}]}}', bytes(4))

    plans = Plans()
    for contents, wanted in (({}, True), ({"contents": {"int_contents": [1]}}, False)):
        data = service_pb2.ModelInferRequest(
            model_name="m", inputs=[tensor | contents], raw_input_contents=[b"1234"] * wanted
        ).SerializeToString()
        assert [bool(messages.find_plan(plans, data)) for _ in range(2)] == [False, wanted]


@pytest.mark.parametrize("is_binary", [True, False])
def test_only_an_answer_of_raw_tensors_has_a_layout(is_binary):
    raw = {"name": "x", "shape": [1], "datatype": "INT32", "parameters": {"binary_data_size": 4}}
    head = {"inputs": [raw], "parameters": {"binary_data_output": is_binary}}
    plan, *_ = found_twice(json.dumps(head))
    frame = ServerFrame()
    encode_values([np.array([True])], frame.replies.add(id=1).values)
    reply = Layout.of(frame)
    plan.learn(reply, reply.template % (padded(1), padded(1), b"\1"), UNDECLARED, 1)
    assert (plan.answers[reply] is not None) == is_binary
