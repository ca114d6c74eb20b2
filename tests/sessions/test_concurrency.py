"""Futures, threads, streams, timeouts and cancelling."""

import concurrent.futures
import os
import signal
import threading
import time
import uuid

import numpy as np
import pytest

import farcall
from farcall.waiters import STREAM_WINDOW
from tests.support import onnx_models
from tests.support.ctrl_c import ended_by_ctrl_c
from tests.support.servers import wait_until

X = np.arange(4.0)


@pytest.fixture
def key():
    return uuid.uuid4().hex


def test_submitted_calls_run_in_order(vm, key):
    futures = [vm["test.count"].submit(key) for _ in range(500)]
    assert [future.result() for future in futures] == list(range(1, 501))


@pytest.mark.parametrize("size", [4, 300_000])
def test_an_argument_may_be_reused_after_submit(vm, size):
    buffer, futures = np.zeros(size), []
    for n in range(12):
        buffer[:] = n
        futures.append(vm.submit(buffer))
    for n, future in enumerate(futures):
        assert (future.result() == n + 1).all()


def test_threads_share_a_session(vm):
    def work(n):
        x = np.full(n % 3 * 20_000 + 1, n)
        return np.array_equal(vm(x), x + 1)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(200)))


def test_a_timeout_keeps_the_sessions_tensors(session, vm):
    handle = session.put(X)
    with pytest.raises(farcall.Timeout, match=r"0\.05 s"):
        vm["spin"].options(timeout=0.05)()
    assert np.array_equal(vm(handle), X + 1)


def test_a_timeout_between_onnx_operators(session, tmp_path):
    (path := tmp_path / "loop.onnx").write_bytes(onnx_models.counting_loop().SerializeToString())
    loop, handle = session.load(path), session.put(np.zeros(1, np.float32))
    with pytest.raises(farcall.Timeout):
        loop.options(timeout=0.1)(2**60, handle)
    assert loop(3, handle) == 3


def test_cancelling_running_and_queued_calls(vm, key):
    running, queued, last = vm["spin"].submit(), vm["test.count"].submit(key), vm.submit(1)
    with pytest.raises(farcall.Timeout):
        running.result(0.05)
    assert queued.cancel()
    # A cancel can overtake neither another cancel nor the spinning call.
    assert running.cancel()
    assert last.result() == 2
    assert not last.cancel()
    assert not concurrent.futures.wait([running, queued], 5).not_done
    with pytest.raises(farcall.Cancelled):
        running.result()
    assert vm["test.count"](key) == 1


def test_a_queued_call_times_out_behind_an_endless_one(vm):
    running = vm["spin"].submit()
    assert isinstance(vm.options(timeout=0.05).submit(1).exception(10), farcall.Timeout)
    assert not running.done()


def test_ctrl_c_then_another_call(vm):
    with ended_by_ctrl_c():
        vm["spin"]()
    assert vm["echo"]("mine") == "mine"


def test_closing_fails_what_is_running(session, vm):
    running = vm["spin"].submit()
    session.close()
    assert isinstance(running.exception(10), farcall.Unavailable)


def test_a_callback_may_submit_but_not_wait(vm):
    outcomes = []

    def call_again(_):
        outcomes.append(vm.submit(1))
        with pytest.raises(farcall.InvalidArgument, match="callback"):
            vm(1)
        outcomes.append("refused")

    blocker = vm["spin"].submit()
    vm.submit(0).add_done_callback(call_again)
    blocker.cancel()
    wait_until(lambda: len(outcomes) == 2)
    assert outcomes[0].result() == 2


def test_a_stream_gives_each_value_and_the_result(vm, key):
    stream = vm["generate"].stream(key, 500)
    assert next(stream) == 1
    assert list(stream) == list(range(2, 501))
    assert stream.result() == 500
    assert vm["generate"].stream(key + "'", 200).result() == 200
    with pytest.raises(farcall.InvalidArgument, match="stream"):
        vm["generate"](key, 1000)


def test_an_unread_stream_waits_and_lets_other_calls_run(vm, key):
    stream = vm["generate"].stream(key, -1)
    next(stream)
    time.sleep(0.2)
    assert vm["test.count"](key) <= STREAM_WINDOW + 1


@pytest.mark.parametrize("keep_reference", [True, False])
def test_leaving_a_stream_stops_it(session, vm, key, keep_reference):
    stream = vm["generate"].stream(key, -1)
    for value in stream:
        if value == 100:
            break
    if keep_reference:
        with pytest.raises(farcall.Cancelled):
            stream.result()
    del stream
    # The request ends only with the server's final reply.
    wait_until(lambda: not session._client.connection._pending)
    assert vm["test.count"](key) <= 101 + STREAM_WINDOW


def test_a_stream_that_fails(vm):
    stream = vm["yield_then_fail"].stream(7)
    assert next(stream) == 7
    for _ in range(2):
        with pytest.raises(farcall.ExecutionError):
            stream.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_leaves_the_session_alone(session, vm):
    handle = session.put(X)
    if (child := os.fork()) == 0:
        signal.alarm(10)
        try:
            vm(X)
        except farcall.Unavailable as error:
            handle.free()
            session.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(vm(handle), X + 1)


def test_a_callback_cannot_hold_up_the_timeouts(vm):
    refusals = []

    def wait_for_the_next(_):
        with pytest.raises(farcall.InvalidArgument, match="callback") as refusal:
            running.exception()
        refusals.append(refusal)

    running = vm["spin"].submit()
    vm.options(timeout=0.2).submit(1).add_done_callback(wait_for_the_next)
    assert isinstance(vm.options(timeout=0.3).submit(1).exception(10), farcall.Timeout)
    assert refusals


def test_every_thread_that_reads_a_stream_sees_its_end(vm, key):
    running, stream, values = vm["spin"].submit(), vm["generate"].stream(key, 3), []
    readers = [threading.Thread(target=values.extend, args=[stream], daemon=True) for _ in range(3)]
    for reader in readers:
        reader.start()
    running.cancel()
    wait_until(lambda: not any(reader.is_alive() for reader in readers))
    assert sorted(values) == [1, 2, 3]
