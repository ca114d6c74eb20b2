"""Deadlines, turns, and calls that would take their batch down, on a real server."""

import asyncio
import os
import runpy
import signal
import socket
import time
from unittest.mock import AsyncMock, Mock

import grpc
import numpy as np
import pytest

import farcall
from farcall.transport.channels import Credentials, call_once
from farcall_protos.v1.service_pb2 import InvokeRequest
from farcall_server.rpc.handlers import _with_status
from farcall_server.sessions import unix_link
from farcall_session.frames import with_length
from farcall_vm.wire.values import encode_values
from tests.support.served import maker, model_worker, with_batch_size
from tests.support.servers import PLUGIN, Server, wait_until

count, send_signal, sleep = map(farcall.packed, ("test.count", "test.signal", "test.sleep"))
SPINS, SLEEPS, CRASHES = 101, 102, 103
KILL = int(signal.SIGKILL)


@farcall.script(inputs={"x": "float32[n]"})
def touchy(x):
    while x.max() == SPINS:
        pass
    if x.max() == SLEEPS:
        sleep(600.0)
    if x.max() == CRASHES:
        send_signal(KILL)
    return x + 1


@farcall.script
def numbered(x, seconds=0.0):
    while seconds < 0:
        pass
    sleep(seconds)
    return count("calls")


def queued(server):
    return server.status().models[0].queued_calls


def fails_alone(session, poison, timeout=None):
    """The error of a call that shares its batch with three good ones."""
    session.publish("m", touchy, max_batch=4, max_delay=10)
    model = session.model("m")
    good = [model.submit([value]) for value in range(3)]
    bad = model.options(timeout=timeout).submit([poison])
    assert [future.result(30) for future in good] == [1, 2, 3]
    return bad.exception(30)


def test_calls_that_cannot_meet_their_deadline_are_refused_early(owner):
    owner.publish("m", numbered)
    futures = [owner.model("m").options(timeout=30).submit(0, 0.1) for _ in range(400)]
    with pytest.raises(farcall.Timeout, match="refused: the model is busy"):
        futures[-1].result(20)
    assert futures[0].result(20) == 1 and not futures[200].done()


@pytest.mark.slow
def test_the_worker_is_spared_most_refusals(owner):
    owner.publish("m", numbered)
    model, futures = owner.model("m").options(timeout=4), []
    while not any("open calls" in str(f.exception()) for f in futures if f.done()):
        assert len(futures) < 5000
        futures += [model.submit(0, 0.1) for _ in range(20)]
        time.sleep(0.05)
    patient = owner.model("m").submit(0, 0.1)
    for future in futures:
        future.cancel()
    assert patient.result(20) > 0


def test_a_refused_session_is_left_unread_only_if_nothing_waits(monkeypatch):
    async def frames_read(sizes):
        """Of those that are sent at once, and of one that follows them."""
        taken = []
        session = Mock(receive=lambda link, frame: taken.append(frame), outbox=Mock(unsent=()))
        ours, theirs = socket.socketpair()
        with theirs:
            link = unix_link.UnixLink(session, ours)
            for frames in (sizes, [1]):
                theirs.sendall(b"".join(with_length(bytes(size)) for size in frames))
                for _ in range(100):  # Turns of the loop, each of which may read once.
                    await asyncio.sleep(0)
            link.end(None)
        return len(taken)

    monkeypatch.setattr(unix_link, "_REST_AFTER_REFUSAL", 600)
    assert asyncio.run(frames_read([10] * 3)) == 3
    assert asyncio.run(frames_read([30_000] * 5)) == 5
    assert asyncio.run(frames_read([100] * 1000)) == 1000  # in reads that a flood makes shorter


@pytest.mark.slow
def test_a_call_that_was_late_for_its_wait_gets_no_new_ones_refused(server, owner):
    owner.publish("m", numbered)
    model, patient = owner.model("m").options(timeout=3), owner.model("m")
    x = np.zeros(100)
    for _ in range(2):
        model(x, 0.4)
    with server.connect() as other:
        endless = other.model("m").submit(0, -1.0)
        wait_until(lambda: queued(server) == 1)
        old, _, _ = model.submit(x, 0.4), patient.submit(x, 0.4), patient.submit(x, 0.4)
        time.sleep(2.55)
        endless.cancel()
        assert isinstance(old.exception(20), farcall.Timeout)
        assert "open calls" not in str(model.submit(x, 0.4).exception(20))


def test_a_refusal_that_finds_its_caller_gone_is_no_error():
    context = AsyncMock(**{"abort.side_effect": grpc.aio.InternalError("execute_batch")})
    refusing = _with_status(AsyncMock(side_effect=farcall.Timeout("late")))
    asyncio.run(refusing(b"", context))
    context.abort.assert_awaited_once_with(grpc.StatusCode.DEADLINE_EXCEEDED, "late")


def test_cancelled_calls_stand_in_nobodys_way(server, owner):
    owner.publish("m", numbered)
    model = owner.model("m")
    futures = [model.submit(0, 0.05) for _ in range(400)]
    futures[2].result(20)
    for future in futures[4:]:
        future.cancel()
    wait_until(lambda: queued(server) < 3, 15)
    assert model.options(timeout=10)(0, 0.05) < 100


@pytest.mark.parametrize("size", [1, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_client_is_served_in_turn_whatever_another_has_queued(server, owner, size):
    owner.publish("m", numbered)
    endless = owner.model("m").submit(0, -1.0)
    flood = [owner.model("m").submit(np.zeros(size, np.uint8)) for _ in range(400)]
    wait_until(lambda: queued(server) == 401)
    with server.connect() as other:
        modest = other.model("m").submit(0)
        wait_until(lambda: queued(server) == 402)
        endless.cancel()
        assert modest.result(20) <= 2
    assert flood[-1].result(20) == 401


@pytest.mark.slow
def test_an_endless_call_times_out_alone(owner):
    assert isinstance(fails_alone(owner, SPINS, timeout=0.3), farcall.Timeout)
    runpy.run_path(PLUGIN)
    with farcall.local() as local:
        assert isinstance(fails_alone(local, SPINS, timeout=0.1), farcall.Timeout)


def test_a_call_that_crashes_the_worker_fails_alone(owner):
    error = fails_alone(owner, CRASHES)
    assert isinstance(error, farcall.Unavailable) and "SIGKILL" in str(error)


@pytest.mark.slow
def test_a_call_that_ignores_its_timeout_or_has_none_fails_alone():
    with Server(kill_grace=0.2, max_call_time=3) as server, server.connect() as session:
        assert isinstance(fails_alone(session, SLEEPS, timeout=0.5), farcall.Timeout)
        assert "--max-call-time" in str(fails_alone(session, SPINS))


@pytest.mark.slow
def test_a_client_that_fills_the_queue_leaves_room_for_others():
    with Server(max_queued_calls=16) as server, server.connect() as greedy:
        greedy.publish("m", numbered)
        flood = [greedy.model("m").submit(0, -1.0 * (at == 0)) for at in range(16)]
        assert isinstance(flood[-1].exception(20), farcall.ResourceExhausted)
        with server.connect() as other:
            modest = other.model("m").submit(0)
            wait_until(lambda: queued(server) == 15)
            flood[0].cancel()
            assert modest.result(20) <= 2


def test_no_call_waits_for_a_batch_that_cannot_come(session):
    x = np.zeros((1, 2), np.float32)
    session.publish("m", with_batch_size, max_batch=4, max_delay=60)
    for end in (
        lambda: session.publish("m", with_batch_size, max_batch=4, max_delay=60),
        lambda: session.remove_model("m"),
    ):
        waiting = session.model("m").submit(x)
        session.model("m")(np.zeros((9, 2), np.float32))  # So the server has the first.
        end()
        assert waiting.result(20).shape == x.shape


@pytest.mark.slow
def test_neither_a_timeout_nor_a_shutdown_sits_out_max_delay():
    x = np.zeros((1, 2), np.float32)
    with Server(drain_time=30) as server, server.connect() as session:
        session.publish("m", with_batch_size, max_batch=4, max_delay=60)
        assert session.model("m").options(timeout=4)(x).shape == x.shape
        waiting = session.model("m").submit(x)
        wait_until(lambda: queued(server))
        server.process.terminate()
        assert waiting.result(20).shape == x.shape


@pytest.mark.slow
def test_a_worker_that_dies_while_it_loads_is_tried_again_unasked(server, owner):
    @farcall.script(inputs={"x": "float32[n]"})
    def slow_to_load(x):
        sleep(1.5 if count("runs") == 1 else 0.0)  # The first run is the spot check's.
        return x

    owner.publish("m", slow_to_load, max_batch=2)
    for _ in range(2):
        os.kill(old := model_worker(server), signal.SIGKILL)
        wait_until(lambda old=old: model_worker(server) != old)
        time.sleep(0.2)
    assert "SIGKILL" in owner.models()[0].error
    wait_until(lambda: owner.models()[0].error is None)


def test_invoke_refuses_to_return_a_closure(server, owner):
    owner.load(maker)
    request = InvokeRequest(executable={"digest": maker.digest})
    encode_values([1], request.arguments)
    with pytest.raises(farcall.InvalidArgument, match="cannot return a closure"):
        call_once(server.address, Credentials(None, None), "Invoke", request, 20)
