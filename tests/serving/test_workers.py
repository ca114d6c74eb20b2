"""A model's worker, its deaths, and the limits around it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

import farcall
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import InvokeRequest
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.relay import Relay
from tests.support.served import add, adding, identity, model_worker, remove_models
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow

count, hoard, pid, sleep = map(
    farcall.packed, ("test.count", "test.hoard", "test.pid", "test.sleep")
)
ROW = np.zeros((1, 2), np.float32)


@farcall.script(inputs={"x": "float32[n, k]"})
def napping(x, seconds=0.0):
    sleep(seconds)
    return x + pid()


@farcall.script
def counting(n, seconds):
    for _ in range(n):
        yield count("calls")
    sleep(seconds)
    return count("calls")


@pytest.fixture(scope="module")
def strict():
    flags = {
        "max_queued_calls": 6,
        "max_models": 2,
        "max_session_memory": "200MB",
        "kill_grace": 0.2,
    }
    with Server(**flags) as server:
        yield server


@pytest.fixture
def owner(strict):
    with strict.connect() as session:
        yield session
        remove_models(session)


def model_status(server):
    return server.status().models[0]


def test_all_callers_share_one_worker_which_ends_with_its_version(strict, owner):
    owner.publish("m", napping)
    with strict.connect(shared_memory=False) as other:
        old = model_worker(strict)
        assert owner.model("m")(ROW)[0, 0] == other.model("m")(ROW)[0, 0] == old
        running = other.model("m").submit(ROW, 0.5)
        wait_until(lambda: model_status(strict).queued_calls)
        owner.publish("m", napping)
        assert running.result()[0, 0] == old != other.model("m")(ROW)[0, 0]
    wait_until(lambda: not psutil.pid_exists(old))


def test_a_death_fails_just_the_running_call(strict, owner):
    owner.publish("m", napping)
    model, old = owner.model("m"), model_worker(strict)
    running, large = model.submit(ROW, 60), model.submit(np.ones((1, 100_000), np.float32))
    time.sleep(0.3)
    os.kill(old, signal.SIGKILL)
    with pytest.raises(farcall.Unavailable, match="SIGKILL"):
        running.result(10)
    assert (large.result(10) == model_worker(strict) + 1).all()


def test_an_impatient_call_does_not_cost_a_new_worker_its_load(strict, owner):
    @farcall.script(inputs={"x": "float32[n, k]"})
    def slow_to_load(x, seconds=0.0):
        sleep(1.5 if count("runs") == 1 else seconds)  # The first run is the spot check's.
        return x + pid()

    owner.publish("m", slow_to_load, max_batch=2)
    model, old = owner.model("m"), model_worker(strict)
    running, impatient = model.submit(ROW, 60), model.submit(ROW)
    wait_until(lambda: model_status(strict).queued_calls == 2)
    time.sleep(0.2)
    os.kill(old, signal.SIGKILL)
    assert isinstance(running.exception(10), farcall.Unavailable)
    new = model_worker(strict)
    time.sleep(0.5)
    impatient.cancel()
    assert model(ROW)[0, 0] == new != old


def test_a_suspended_stream_is_not_run_again_and_an_idle_worker_is_replaced(strict, owner):
    owner.publish("m", counting)
    stream = owner.model("m").stream(1000, 0)
    assert next(stream) == 1
    assert owner.model("m").stream(0, 0).result() > 1
    for _ in range(2):
        old = model_worker(strict)
        os.kill(old, signal.SIGKILL)
        wait_until(lambda old=old: model_worker(strict) != old)
        assert owner.model("m").stream(0, 0).result() == 1
    with pytest.raises(farcall.Unavailable):
        list(stream)


def test_cancelling_one_call_of_a_batch_does_not_get_its_worker_killed(strict, owner):
    owner.publish("m", napping, max_batch=2, max_delay=60, independent=True)
    model, worker = owner.model("m"), model_worker(strict)
    for _ in range(2):  # From these it knows that such a batch is slow.
        [f.result(20) for f in (model.submit(ROW, 0.6), model.submit(ROW, 0.6))]
    patient, impatient = model.submit(ROW, 0.6), model.submit(ROW, 0.6)
    wait_until(lambda: model_status(strict).queued_calls == 2)
    time.sleep(0.1)
    impatient.cancel()
    assert patient.result(10)[0, 0] == worker


def test_a_stuck_call_is_killed_when_its_session_ends(strict, owner):
    owner.publish("m", napping)
    with strict.connect() as other:
        other.model("m").submit(ROW, 60)
        wait_until(lambda: model_status(strict).queued_calls)
    assert owner.model("m").options(timeout=10)(ROW).shape == ROW.shape


def test_a_worker_past_the_memory_limit_is_replaced(owner):
    owner.publish("m", farcall.script(lambda megabytes: hoard(megabytes)))
    with pytest.raises(farcall.ResourceExhausted, match="--max-session-memory"):
        owner.model("m")(2000)
    assert owner.model("m")(8) == 1


def test_the_queue_is_bounded_over_all_sessions(strict, owner):
    owner.publish("m", napping)
    with strict.connect() as other:
        futures = [owner.model("m").submit(ROW, 0.5 * (i == 0)) for i in range(6)]
        wait_until(lambda: model_status(strict).queued_calls == 6)
        with pytest.raises(farcall.ResourceExhausted, match="--max-queued-calls"):
            other.model("m")(ROW)
        assert all(future.exception(10) is None for future in futures)
        other.model("m")(ROW)


def test_queued_tensors_are_refused_before_they_can_get_the_worker_killed(owner):
    owner.publish("m", napping)
    model, large = owner.model("m"), np.zeros((1, 7_500_000), np.float32)
    futures = [model.submit(large, 0.3), model.submit(large)]
    assert futures[0].result(10).shape == large.shape
    with pytest.raises(farcall.ResourceExhausted, match="queued for the model"):
        futures[1].result(10)
    assert model(large).shape == large.shape


def test_tensors_inside_messages_cannot_get_the_worker_killed_either(strict, owner):
    owner.publish("m", napping)
    request = InvokeRequest(model={"name": "m"})
    encode_values([np.zeros((1, 3_500_000), np.float32)], request.arguments)
    invoke = partial(call_once, strict.address, Credentials(None, None), "Invoke", request)
    busy = owner.model("m").submit(ROW, 60)
    wait_until(lambda: model_status(strict).queued_calls)
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(invoke, 20)
        wait_until(lambda: model_status(strict).queued_calls == 2)
        with pytest.raises(farcall.ResourceExhausted, match="queued for the model"):
            invoke(5)
        busy.cancel()
        assert queued.result().result == invoke(20).result


def test_the_number_of_models_is_bounded(owner):
    for name in ("a", "b", "a"):
        owner.publish(name, add)
    with pytest.raises(farcall.ResourceExhausted, match="--max-models"):
        owner.publish("c", add)


def test_a_resumed_session_gets_its_answer_without_a_second_run(strict, owner):
    owner.publish("m", counting)
    with Relay(strict.address) as relay, farcall.connect(relay.address) as far:
        stream = far.model("m").stream(100, 0.2)
        assert next(stream) == 1
        relay.cut()
        assert [next(stream) for _ in range(99)] == list(range(2, 101))
        relay.cut()
        assert stream.result() == 101


def test_a_unary_call_can_name_a_model(strict, owner):
    owner.publish("m", identity)
    request, array = InvokeRequest(model={"name": "m"}, keywords=["x"]), np.arange(100_000)
    encode_values([array], request.arguments)
    response = call_once(strict.address, Credentials(None, None), "Invoke", request, 10)
    np.testing.assert_array_equal(decode_values(response.result)[0], array)


def test_publishing_can_be_limited_to_its_own_token(tmp_path):
    (tmp_path / "token").write_text("publisher\r\n")
    with Server("caller", publish_token_file=tmp_path / "token") as server:
        with farcall.connect(server.address, "publisher") as publisher:
            publisher.publish("m", adding(1))
        stored = server.status().store_size
        with server.connect() as caller:
            for action in (
                lambda: caller.publish("m", adding(2)),
                lambda: caller.remove_model("m"),
                lambda: caller.rollback("m"),
            ):
                with pytest.raises(farcall.PermissionDenied, match="publish token"):
                    action()
            assert caller.model("m")(ROW)[0, 0] == len(caller.models()) == 1
        assert server.status().store_size == stored


@farcall.script
def filling(size, seconds):
    sleep(seconds)
    return np.ones(size, np.uint8)


def test_draining_waits_for_a_result_that_has_left_the_worker():
    with Server(drain_time=30) as server, server.connect() as session:
        session.publish("m", filling)
        future = session.model("m").submit(200_000_000, 0.5)
        wait_until(lambda: model_status(server).queued_calls)
        server.process.terminate()
        assert future.result(20).all()
