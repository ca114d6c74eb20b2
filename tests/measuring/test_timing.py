import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farcall
from tests.support.programs import FACTORIAL
from tests.support.timed_programs import SLEEPER


@pytest.fixture
def vm(session):
    return session.load(SLEEPER)


def test_it_runs_once_and_then_number_times_repeat(vm):
    key = uuid.uuid4().hex
    timings = vm.time_evaluator("test.count", number=4, repeat=3)(key)
    assert (len(timings.results), timings.number) == (3, 4)
    assert vm["test.count"](key) - 1 == 1 + 4 * 3


def test_each_result_is_the_mean_of_a_repeat(vm):
    start = time.perf_counter()
    timings = vm.time_evaluator(number=5, repeat=2, cooldown_interval_ms=50)(seconds=0.004)
    assert timings.min >= 0.004
    assert 5 * sum(timings.results) + 0.05 <= time.perf_counter() - start


def test_min_repeat_ms_raises_number(vm):
    timings = vm.time_evaluator("test.count", number=1, min_repeat_ms=30)("")
    assert timings.number > 1 and timings.number * timings.mean >= 0.0299


def test_a_stream_is_timed_to_its_end(vm):
    assert vm.time_evaluator("yielding", number=2)(0.01).min >= 0.01


def test_arguments_are_checked_and_may_be_remote(session):
    evaluate = session.load(FACTORIAL).time_evaluator(number=1)
    assert evaluate(session.put(np.int64(5))).min > 0
    with pytest.raises(farcall.InvalidArgument, match="must be int64"):
        evaluate(np.array(5, "float32"))


def test_a_timeout_stops_a_long_measurement(vm):
    with pytest.raises(farcall.Timeout):
        vm.options(timeout=0.05).time_evaluator(repeat=2, cooldown_interval_ms=1e7)(0)
    assert vm(0) == 0


@pytest.mark.parametrize(
    "plan", [{"number": 0}, {"repeat": 1.5}, {"min_repeat_ms": -1}, {"cooldown_interval_ms": "1"}]
)
def test_a_bad_plan_is_refused(plan):
    with farcall.local() as session, pytest.raises(farcall.InvalidArgument, match=next(iter(plan))):
        session.load(FACTORIAL).time_evaluator(**plan)


def test_the_statistics_are_numpys_and_print_with_units():
    results = (0.002, 0.0005, 1.5, 0.004)
    timings = farcall.Timings(results, contended=True, number=10)
    for name in ("mean", "median", "min", "max", "std"):
        assert getattr(timings, name) == pytest.approx(getattr(np, name)(results))
    _, figures, warning = str(timings).splitlines()
    assert " ".join(figures.split()) == "376.62 ms 3.00 ms 500.00 us 1.50 s 648.58 ms 4 10"
    assert "Other sessions" in warning and "contended" in repr(timings)


@pytest.fixture
def pair(server):
    with server.connect() as first, server.connect() as second:
        yield first.load(SLEEPER), second.load(SLEEPER)


def longest_call(vm, measurement):
    longest = 0
    while not measurement.done():
        start = time.perf_counter()
        vm(0)
        longest = max(longest, time.perf_counter() - start)
    return longest


def test_other_sessions_calls_are_held(pair):
    with ThreadPoolExecutor() as pool:
        measurement = pool.submit(pair[0].time_evaluator(number=3), 0.1)
        assert longest_call(pair[1], measurement) >= 0.3
    assert not measurement.result().contended


def test_measurements_that_start_together_take_turns(pair):
    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        rounds = pool.map(lambda vm: [vm.time_evaluator(number=1)(0.02) for _ in range(5)], pair)
        assert not any(timings.contended for each in rounds for timings in each)
    assert time.perf_counter() - start >= 2 * 5 * 2 * 0.02


def test_a_cancelled_measurement_lets_go(pair):
    with pytest.raises(farcall.Timeout):
        pair[0].options(timeout=0.1).time_evaluator(number=10**6)(0.001)
    assert pair[1].options(timeout=4)(0) == 0


@pytest.mark.slow
def test_a_device_that_stays_busy_is_reported(pair):
    endless = pair[1]["recurse"].submit(0, 4.0)
    time.sleep(0.3)
    assert pair[0].time_evaluator()(0).contended
    endless.cancel()


@pytest.mark.slow
def test_a_call_is_held_for_a_bounded_time_and_the_result_says_so(pair):
    with ThreadPoolExecutor() as pool:
        measurement = pool.submit(pair[0].time_evaluator(number=70), 0.1)
        assert 5 <= longest_call(pair[1], measurement) < 7
    assert measurement.result().contended
