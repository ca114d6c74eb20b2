"""A stream's caller reads its values from the socket itself, and the lane's thread steps in."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farcall
from farcall.transport.lane import Lane
from farcall.waiters import STREAM_WINDOW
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


@farcall.script
def steady(count, seconds=0.001):
    for n in range(count):
        sleep(seconds)
        yield n


@farcall.script
def size_of(text):
    return len(text)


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
        shares = list(threads.map(list, [iter(stream.__next__, None) for _ in range(3)]))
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


@pytest.fixture
def unwatched(remote, monkeypatch):
    """The lane's thread no longer steps in by itself, so a lane that nobody reads stays so."""
    monkeypatch.setattr("farcall.transport.lane._QUIET_TIME", 600)


@pytest.mark.slow
def test_a_stream_goes_on_when_its_deadline_nears(remote, unwatched, read_by_caller, monkeypatch):
    stream = remote.load(steady).options(timeout=30).stream(10**9, 0.005)
    count = 1 + next(value for value in iter(stream.__next__, None) if len(read_by_caller) > 30)
    monkeypatch.setattr("farcall.transport.lane._SHORTEST_LOAN", 30)
    assert [next(stream) for _ in range(3)] == [count, count + 1, count + 2]
    stream.close()


def test_a_thread_gets_values_while_another_that_shares_its_stream_is_away(remote, unwatched):
    def take():
        value = next(stream)
        everyone.wait(10)
        return value

    stream, everyone = remote.load(steady).stream(10**9, 0.02), threading.Barrier(3)
    count = len(lent(remote, stream))
    with ThreadPoolExecutor(3) as threads, stream:
        values = [future.result() for future in [threads.submit(take) for _ in range(3)]]
    assert sorted(values) == [count, count + 1, count + 2]


@pytest.mark.slow
def test_a_stream_is_read_after_a_call_that_was_reading_when_it_began(remote, monkeypatch):
    def read_own(lane, pending):
        """As if another thread began the stream now, and waited for it just after this reply."""
        monkeypatch.setattr(Lane, "read_own", usual)
        stream = vm.stream(1, 0.05)
        usual(lane, pending)
        first.append(threads.submit(next, stream))
        time.sleep(0.02)

    vm, first, usual = remote.load(steady), [], Lane.read_own
    other = remote.load(size_of)
    wait_until(lambda: other("a") and own_lane(remote).reader is None)
    time.sleep(0.11)  # The lane's thread sleeps for good once nothing waits.
    monkeypatch.setattr(Lane, "read_own", read_own)
    threads = ThreadPoolExecutor(1)
    wait_until(lambda: other("ab") and first)
    assert first[0].result(10) == 0


def test_a_callbacks_thread_cannot_wait_for_a_stream_that_has_been_lent(remote):
    def read_on():
        remote._client.connection.mark_thread()
        return next(stream)

    with ThreadPoolExecutor(1) as threads, remote.load(steady).stream(10**9) as stream:
        wait_until(lambda: stream._items.qsize() == STREAM_WINDOW)
        while not stream._items.empty():
            stream._items.get()
        stream._items.put(None)  # as the lane's thread does when it hands over
        error = threads.submit(read_on).exception(10)
    assert "callback cannot wait" in str(error)
