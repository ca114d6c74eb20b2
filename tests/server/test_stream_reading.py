"""A stream's caller reads its values from the socket itself, and the lane's thread steps in."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farcall
from farcall.transport.lane import Lane
from tests.support.served import count_to, remove_models
from tests.support.servers import own_lane, wait_until

sleep = farcall.packed("test.sleep")
pytestmark = pytest.mark.parametrize("remote", ["unix", "tcp"], indirect=True)


@farcall.script
def paced(count, seconds=0.001):
    for n in range(count):
        sleep(seconds)
        if n % 10 == 9:
            print(n)
        yield np.full(20_000, n) if n % 7 == 6 else n
    return -1


def firsts(values):
    return [int(np.ravel(value)[0]) for value in values]


@pytest.fixture
def read_by_caller(monkeypatch):
    """The replies that callers have read themselves."""
    replies, read_value = [], Lane.read_value

    def recorded(lane, pending):
        if (reply := read_value(lane, pending)) is not None:
            replies.append(reply)
        return reply

    monkeypatch.setattr(Lane, "read_value", recorded)
    return replies


def lent(remote, stream):
    """Read until the lane has been lent, and give the values so far."""
    values = [next(stream)]
    while own_lane(remote).lent_to is None:
        values.append(next(stream))
    return values


def test_values_prints_and_payloads_keep_their_order(remote, read_by_caller, capsys):
    stream = remote.load(paced).stream(100)
    assert (firsts(stream), stream.result()) == (list(range(100)), -1)
    assert capsys.readouterr().out.split() == [str(n) for n in range(9, 100, 10)]
    assert read_by_caller


def test_a_published_models_values_come_in_order_too(remote):
    remote.publish("m", paced)
    try:
        assert firsts(remote.model("m").stream(100)) == list(range(100))
    finally:
        remove_models(remote)


def test_other_calls_are_answered_while_a_reader_is_away(remote):
    stream, other = remote.load(paced).stream(200), remote.load(count_to)
    values = lent(remote, stream)
    assert list(other.stream(3)) == [0, 1, 2]
    assert firsts([*values, *stream]) == list(range(200))


@pytest.mark.slow
def test_a_stream_that_ended_in_time_may_be_read_after_its_deadline(remote):
    stream = remote.load(paced).options(timeout=2).stream(40)
    values = [next(stream) for _ in range(20)]
    time.sleep(2.1)
    assert firsts([*values, *stream]) == list(range(40))


def test_a_stream_that_is_closed_or_left_is_forgotten(remote):
    for end in (farcall.Stream.close, lambda stream: None):
        stream = remote.load(paced).stream(10**9)
        lent(remote, stream)
        end(stream)
        del stream
        wait_until(lambda: not own_lane(remote).waiting)


def test_threads_that_share_a_stream_get_each_value_once(remote):
    stream = remote.load(count_to).stream(3000)
    with ThreadPoolExecutor(3) as threads:
        shares = list(threads.map(list, [iter(stream.__next__, None)] * 3))
    assert all(share == sorted(share) for share in shares)
    assert sorted(value for share in shares for value in share) == list(range(3000))


def test_a_cut_link_loses_and_repeats_no_value(remote):
    values = []
    for value in remote.load(paced).stream(60):
        values.append(value)
        if len(values) % 13 == 0:
            own_lane(remote).close_link()
    assert firsts(values) == list(range(60))


@pytest.mark.slow
def test_a_signal_handlers_calls_lose_and_repeat_no_value(remote, read_by_caller):
    def handle(*_):
        if not (remote._client.connection.lock.locked() or is_handling.locked()):
            with is_handling:
                answers.append(other.stream(2).result())

    def send_signals():
        while not done.wait(0.007):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    answers, done, is_handling = [], threading.Event(), threading.Lock()
    other, stream = remote.load(count_to), remote.load(paced).stream(400)
    previous = signal.signal(signal.SIGUSR1, handle)
    (sender := threading.Thread(target=send_signals)).start()
    try:
        values = firsts(stream)
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
    assert values == list(range(400)) and set(answers) == {2} and read_by_caller
