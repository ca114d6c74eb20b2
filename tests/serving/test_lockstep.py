"""A batch that repeats its last run skips the queue and the checks, and nobody can tell."""

import gc
import weakref
from itertools import pairwise

import numpy as np
import pytest

import farcall
from tests.serving.test_joined_streams import DOUBLE, LSTM, SAMPLE, STATE, plain_lstm, row
from tests.serving.test_joined_streams import sampled_alone as alone
from tests.support.crowds import watch_lockstep
from tests.support.onnx_models import parse
from tests.support.servers import wait_until

HALVE = farcall.load(parse("g (float[N, 3] x) => (float[N, 3] y) { y = Mul(x, k) }", k=row(0.5)[0]))
ANY_WIDTH = farcall.load(parse("g (float[N, W] x) => (float[N, W] y) { y = Add(x, x) }"))


@pytest.fixture
def repeats(monkeypatch):
    return watch_lockstep(monkeypatch)


def test_streams_go_in_step_until_one_leaves_or_fails(crowd, repeats):
    calls = [(1, 10, 1), (2, 30, 2), (3, 30, 3)]
    crowd.publish(SAMPLE)
    *streams, failing = crowd.start([*calls, (4, 30, 4, 20)])
    assert list(map(list, streams)) == alone(calls)
    assert [next(failing) for _ in range(20)] == alone([(4, 20, 4)])[0]
    with pytest.raises(farcall.Error, match="out of data bounds"):
        next(failing)
    assert min(map(repeats.count, (4, 3, 2))) >= 6 and crowd.error is None


def wandering(lstm):
    def wander(token, odd_step):
        h = c = earlier = STATE
        for step in range(12):
            _, h, c = lstm(np.array([token]), h, c)
            if step == odd_step:
                h, c = c, h
            elif step == odd_step + 2:
                h = earlier
            elif step == odd_step + 4:
                c[0] = 1
            earlier = c
            yield h + c

    return wander


@pytest.mark.parametrize("odd_steps", [(5, 5, 5), (5, 99, 99), (99, 99, 5), (3, 4, 5)])
def test_each_call_passes_back_what_it_likes(crowd, repeats, odd_steps):
    calls = list(enumerate(odd_steps))
    crowd.publish(farcall.script(wandering(LSTM)))
    expected = [list(wandering(plain_lstm())(*call)) for call in calls]
    np.testing.assert_allclose(crowd.values(calls), expected, atol=1e-5)
    assert len(repeats) >= 8


@farcall.script
def changing(x, how):
    for step in range(12):
        if step != 6 or not how:
            yield ANY_WIDTH(x + step)
        elif how == "model":
            yield HALVE(x)
        elif how == "list":
            yield ANY_WIDTH(x.tolist())
        elif how == "dtype":
            yield ANY_WIDTH(x.astype(np.float64))
        else:
            yield ANY_WIDTH(np.repeat(x, 2, 0 if how == "rows" else 1))


@pytest.mark.parametrize(
    ("how", "odd"),
    [("model", [[4] * 3]), ("list", [[16] * 3]), ("rows", [[16] * 3] * 2), ("width", [[16] * 6])],
)
def test_a_call_that_is_unlike_its_last_gets_its_own_result(crowd, repeats, how, odd):
    crowd.publish(changing)
    first, second = crowd.values([(row(8), how), (row(1), "")])
    assert first.pop(6).tolist() == odd
    assert np.array_equal(first, [row(2 * (8 + step)) for step in range(12) if step != 6])
    assert np.array_equal(second, [row(2 * (1 + step)) for step in range(12)])
    assert len(repeats) >= 5


def test_a_wrong_dtype_is_not_converted_to_its_neighbours(crowd, repeats):
    crowd.publish(changing)
    wrong, right = crowd.start([(row(8), "dtype"), (row(1), "")])
    with pytest.raises(farcall.Error, match="must be float32"):
        wrong.result()
    assert np.array_equal(list(right), [row(2 * (1 + step)) for step in range(12)]) and repeats


def test_an_input_is_checked_when_it_first_differs_however_late(crowd, repeats):
    graph = """g (float[N, 3] x, float[N, 3] z) => (float[N, 3] y) {
        most = ReduceMax(z) over = Sub(most, limit) extra = Relu(over) y = Add(x, extra) }"""
    model = farcall.load(parse(graph, limit=np.float32(100)))

    @farcall.script
    def late(x):
        for step in range(10):
            yield model(x, x * (step > 6))

    assert crowd.publish(late).error is None
    low, high = crowd.values([(row(1),), (row(300),)])
    assert np.array_equal(low, [row(1)] * 10)
    assert np.array_equal(high, [row(300)] * 7 + [row(500)] * 3)
    assert "other calls' rows change the values" in crowd.error and not repeats


def test_a_result_that_loses_a_row_is_not_cut(crowd, repeats):
    graph = """g (float[N] x) => (float[N] y) { keep = Less(x, limit) y = Compress(x, keep) }"""
    model = farcall.load(parse(graph, limit=np.float32(1000)))

    @farcall.script
    def rising(x):
        for step in range(10):
            yield model(x + step).tolist()

    crowd.publish(rising)
    high, low = crowd.values([(np.float32([993]),), (np.float32([0]),)])
    assert high == [[n] for n in range(993, 1000)] + [[]] * 3
    assert low == [[n] for n in range(10)]
    assert "for a batch of 2" in crowd.error and repeats


def test_a_result_may_be_passed_for_an_input_whose_rows_lie_elsewhere(crowd, repeats):
    model = farcall.load(parse("g (float[batch, 2] x) => (float[2, batch] y) { y = Transpose(x) }"))

    @farcall.script
    def turned(x):
        for _ in range(10):
            yield (x := model(x))

    inputs = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    crowd.publish(turned)
    for x, found in zip(inputs, crowd.values([(x,) for x in inputs]), strict=True):
        assert np.array_equal(found, [x.T, x] * 5)
    assert repeats


def test_results_stay_joined_in_step_and_after_it(crowd, repeats):
    @farcall.script
    def halving(x):
        for step in range(10):
            yield (x := HALVE(x))
            if step == 6:
                DOUBLE(x)

    crowd.publish(halving)
    crowd.values([(row(1024),), (row(4096),)])
    joined = [run for run in crowd.runs if run.rows == 2]
    halved = [run for run in joined if run.outputs[0].sum() < run.inputs[0].sum()]
    assert len(halved) >= 9 and len(repeats) >= 6
    assert all(np.shares_memory(a.outputs[0], b.inputs[0]) for a, b in pairwise(halved))


def test_a_full_batch_in_step_leaves_nobody_in_the_queue(crowd, repeats):
    @farcall.script
    def turning(x, turns):
        for _ in range(turns):
            x = HALVE(x) * 2
        yield x

    crowd.publish(turning, max_batch=2)
    endless = crowd.start([(row(1), 10**12), (row(2), 10**12)])
    wait_until(lambda: repeats)
    third = crowd.session.model("m").options(timeout=30).stream(row(3), 20)
    assert next(third).tolist() == [[3, 3, 3]]
    for stream in endless:
        stream.close()


def test_calls_may_have_several_rows_each(crowd, repeats):
    inputs = [np.arange(3 * rows, dtype=np.float32).reshape(-1, 3) + rows for rows in (2, 1, 3)]
    crowd.publish(changing)
    for x, found in zip(inputs, crowd.values([(x, "") for x in inputs]), strict=True):
        assert np.array_equal(found, [2 * (x + step) for step in range(12)])
    assert repeats.count(6) >= 8


def test_a_newcomer_joins_those_in_step(crowd, repeats):
    @farcall.script
    def turning(x, turns):
        for _ in range(turns):
            x = HALVE(x) * 2
        return x

    crowd.publish(turning, batch_inside=True)
    endless = crowd.start([(row(1), 10**12), (row(2), 10**12)], "submit")
    wait_until(lambda: 2 in repeats)
    assert crowd.session.model("m")(row(3), 20).tolist() == [[3, 3, 3]]
    assert 3 in repeats and all(future.cancel() for future in endless)


def test_nothing_is_kept_once_the_calls_have_ended_or_wait_for_their_readers(crowd, repeats):
    @farcall.script
    def doubling(x, count):
        for _ in range(count):
            yield float((y := DOUBLE(x))[0, 0])
        return y

    crowd.publish(doubling)
    for count in (10, 100):
        streams = crowd.start([(row(1), count), (row(2), count)])
        wait_until(lambda: sum(crowd.rows) >= 2 * min(count, 64))  # noqa: B023
        joined = [weakref.ref(run.outputs[0]) for run in crowd.runs if run.rows == 2]
        crowd.runs.clear()
        wait_until(lambda: gc.collect() < 0 or all(each() is None for each in joined))  # noqa: B023
        assert list(map(list, streams)) == [[2] * count, [4] * count] and len(repeats) > count / 2


def test_an_input_without_rows_may_change_at_any_step(crowd, repeats):
    graph = "g (float[N, 3] x, float[3] k) => (float[N, 3] y) { y = Mul(x, k) }"
    model = farcall.load(parse(graph))

    @farcall.script
    def scaled(x, factor):
        for step in range(10):
            yield model(x, np.full(3, factor if step > 6 else 1, np.float32))

    crowd.publish(scaled)
    first, second = crowd.values([(row(1), 5), (row(2), 7)])
    assert np.array_equal(first, [row(1)] * 7 + [row(5)] * 3) and 2 in crowd.rows
    assert np.array_equal(second, [row(2)] * 7 + [row(14)] * 3) and not repeats
