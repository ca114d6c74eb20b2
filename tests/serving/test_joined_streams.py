"""Calls run side by side and their models' calls are joined, yet each is as it would be alone."""

import math
import threading

import numpy as np
import pytest

import farcall
from tests.support.decoders import WIDTH, WORDS, recurrent
from tests.support.onnx_models import in_process, parse

LSTM = farcall.load(recurrent())
STATE = np.zeros((2, 1, WIDTH), np.float32)
DOUBLE = farcall.load(parse("g (float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }"))


def plain_lstm():
    engine = in_process(recurrent().SerializeToString())
    return lambda ids, h, c: engine.run(None, {"ids": ids, "h": h, "c": c})


def sampler(model):
    def sample(token, count, seed=0, bad_step=-1):
        random, h, c = np.random.default_rng(seed), STATE, STATE
        for step in range(count):
            logits, h, c = model(np.array([WORDS if step == bad_step else token]), h, c)
            token = int((logits[0] + random.gumbel(size=WORDS)).argmax())
            if token % 3 == 0:
                h = h / 2
            elif token % 3 == 1:
                c[1] = 0  # in a view of the joined state
            yield token
        return 1 // count

    return sample


SAMPLE = farcall.script(sampler(LSTM))


def sampled_alone(calls):
    plain = sampler(plain_lstm())
    return [list(plain(*call)) for call in calls]


def row(value):
    return np.full((1, 3), value, np.float32)


def stepping(model):
    @farcall.script
    def steps(x, count):
        for step in range(count):
            yield model(x * 2 + step)

    return steps


def test_each_stream_has_its_own_branches_and_random_numbers(crowd):
    calls = [(user % 2, 10 + 3 * user, user // 2) for user in range(8)]
    crowd.publish(SAMPLE)
    assert crowd.values(calls) == sampled_alone(calls)
    assert set(crowd.rows) == set(range(1, 9)) and crowd.error is None


def test_a_state_whose_rows_are_not_first_stays_joined_too(crowd):
    @farcall.script
    def repeated(token):
        h = c = STATE
        for _ in range(5):
            _, h, c = LSTM(np.array([token]), h, c)
            yield h

    crowd.publish(repeated)
    found, lstm = crowd.values([(1,), (2,)]), plain_lstm()
    *_, before, last = (run for run in crowd.runs if run.rows == 2)
    assert np.shares_memory(before.outputs[1], last.inputs[1])
    h = c = STATE
    for own in found[1]:
        _, h, c = lstm([2], h, c)
        np.testing.assert_allclose(own, h, atol=1e-5)


def test_no_batch_is_larger_than_max_batch_and_nobody_is_left_out(crowd):
    calls = [(user, 20, user) for user in range(7)]
    crowd.publish(SAMPLE, max_batch=3)
    assert crowd.values(calls) == sampled_alone(calls)
    assert max(crowd.rows) == 3 and crowd.rows.count(3) > 35


def test_a_stream_fails_alone(crowd):
    good = [(user, 20, user) for user in range(3)]
    crowd.publish(SAMPLE)
    bad_input, bad_script, *others = crowd.start([(1, 20, 1, 5), (1, 0), *good])
    assert [next(bad_input) for _ in range(5)] == sampled_alone([(1, 5, 1)])[0]
    with pytest.raises(farcall.Error, match=r"(?s)out of data bounds.*logits, h, c = model"):
        next(bad_input)
    with pytest.raises(farcall.ExecutionError, match="ZeroDivisionError"):
        next(bad_script)
    assert list(map(list, others)) == sampled_alone(good)
    assert crowd.rows[-10:] == [3] * 10 and crowd.error is None


@pytest.mark.parametrize("bad", [STATE.astype(float), STATE[0], STATE[0, 0], STATE[:1], "text"])
def test_calls_that_do_not_fit_the_model_fail_alone(crowd, bad):
    @farcall.script
    def once(h):
        yield LSTM(np.array([1]), h, STATE)[0]

    crowd.publish(once)
    streams = crowd.start([(bad,), (STATE,), (bad,), (STATE,)])
    for misfit in streams[::2]:
        with pytest.raises(farcall.Error, match="input 'h' must be float32"):
            next(misfit)
    for stream in streams[1::2]:
        np.testing.assert_allclose(next(stream), plain_lstm()([1], STATE, STATE)[0], atol=1e-5)
    assert 2 in crowd.rows and crowd.error is None


def test_one_who_reads_slowly_or_leaves_holds_nobody_up(crowd):
    calls = [(user, 150, user) for user in range(3)]
    crowd.publish(SAMPLE)
    slow, leaving, reader = crowd.start(calls)
    expected = sampled_alone(calls)
    assert [next(leaving) for _ in range(3)] == expected[1][:3]
    leaving.close()
    assert list(reader) == expected[2]
    assert sum(crowd.rows) < 150 + 2 * 64 + 20  # A stream runs 64 values ahead.
    assert list(slow) == expected[0]


@pytest.mark.slow
def test_a_deadline_ends_only_its_own_call_also_between_values(crowd):
    @farcall.script
    def doubled(x, turns):
        for _ in range(turns):
            x = DOUBLE(x) / 2
        yield x

    crowd.publish(doubled)
    endless, patient = crowd.start([(row(1), 10**12), (row(2), 2000)], timeouts={0: 0.3})
    with pytest.raises(farcall.Timeout):
        next(endless)
    assert [x.tolist() for x in patient] == [[[2, 2, 2]]]
    # The run that was under way at the deadline may still be recorded, so there is a call between.
    crowd.values([(row(3), 1)])
    assert len(list(crowd.start([(row(3), 5)])[0])) == 1 and crowd.rows == [1] * 5


def test_a_model_is_joined_wherever_the_script_calls_it(crowd):
    def twice(x):
        for _ in range(2):
            yield (x := DOUBLE(x))

    def deep(x, depth):
        return DOUBLE(x) if depth == 0 else deep(x, depth - 1)

    @farcall.script
    def everywhere(x):
        held = x + 1
        yield sum(twice(x))
        yield next(map(DOUBLE, [x]))
        yield sorted([x, -x], key=lambda each: float(DOUBLE(each).sum()))[0]
        yield deep(x, 3) + held
        with np.errstate(divide="raise"):
            y = DOUBLE(x)
            try:
                yield y / (x - 1)
            except FloatingPointError:
                yield -y

    crowd.publish(everywhere)
    found = [[int(y[0, 0]) for y in each] for each in crowd.values([(row(1),), (row(3),)])]
    assert found == [[6, 2, -1, 4, -2], [18, 6, -3, 10, 3]]
    assert crowd.rows.count(2) == 7


def test_each_of_several_models_is_checked_and_joined_by_itself(crowd):
    centred = farcall.load(
        parse("""g (float[N, 3] x) => (float[N, 3] y) {
            mean = ReduceMean(x) y = Sub(x, mean) }""")
    )

    @farcall.script
    def both(x):
        for _ in range(3):
            yield centred(x) + DOUBLE(x)

    assert "other calls' rows change the values" in crowd.publish(both).error
    found = crowd.values([(row(1),), (row(5),)])
    assert np.array_equal(found, [[row(2)] * 3, [row(10)] * 3]) and crowd.rows.count(2) == 3


def test_rows_that_mix_only_for_real_inputs_stop_the_joining(crowd):
    graph = """g (float[N, 3] x) => (float[N, 3] y) {
        most = ReduceMax(x) over = Sub(most, limit) extra = Relu(over) y = Add(x, extra) }"""
    model = farcall.load(parse(graph, limit=np.float32(100)))
    assert crowd.publish(stepping(model)).error is None
    found = crowd.values([(row(0), 2), (row(100), 2)])
    assert np.array_equal(found, [[row(0), row(1)], [row(300), row(302)]])
    assert "other calls' rows change the values" in crowd.error


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[1, 3] x) => (float[1, 3] y) { y = Add(x, x) }", "has a free first axis"),
        ("(float[N, 3] x) => (float[1, 1] y) { y = ReduceSum(x) }", "has shape [1, 1] for a"),
        ("(float[N, 3] x) => (float[N, 3] y) { y = RandomUniformLike(x) }", "from run to run"),
    ],
)
def test_a_generator_whose_model_cannot_be_joined_serves_and_says_why(crowd, graph, reason):
    assert reason in crowd.publish(stepping(farcall.load(parse(f"g {graph}")))).error
    assert list(map(len, crowd.values([(row(1), 3), (row(2), 3)]))) == [3, 3]
    assert crowd.rows == [1] * 6


def test_a_generator_says_which_options_do_nothing(crowd):
    assert "calls no linked model" in crowd.publish(stepping(lambda x: x)).error
    assert "farcall.padded" in crowd.publish(stepping(DOUBLE), pad={"x": (1, 0)}).error
    assert crowd.publish(stepping(DOUBLE), max_batch=None).error is None


def test_inputs_without_rows_must_be_equal_to_be_joined(crowd):
    graph = "g (float[N, 3] x, float by) => (float[N, 3] y) { y = Mul(x, by) }"
    scale = farcall.load(parse(graph))

    @farcall.script
    def scaled(x, by):
        for _ in range(3):
            yield scale(x, by)

    crowd.publish(scaled)
    found = crowd.values([(row(1), 2.0), (row(2), 5.0), (row(3), 2.0)])
    assert np.array_equal(found, [[row(2)] * 3, [row(10)] * 3, [row(6)] * 3])
    assert max(crowd.rows) == 2


def test_a_generator_that_is_called_without_stream_is_refused(crowd):
    crowd.publish(stepping(DOUBLE))
    with pytest.raises(farcall.InvalidArgument, match="call it with stream"):
        crowd.start([(row(1), 3)], "submit")[0].result(20)


def beam_search(model):
    def search(token, steps, beams):
        paths, scores, h, c = np.array([[token]]), np.zeros(1, np.float32), STATE, STATE
        for _ in range(steps):
            logits, h, c = model(paths[:, -1], h, c)
            totals = (scores[:, None] + logits).ravel()
            best = np.argsort(-totals)[:beams]
            parents, scores = best // WORDS, totals[best]
            paths, h, c = (
                np.column_stack((paths[parents], best % WORDS)),
                h[:, parents],
                c[:, parents],
            )
        return paths[0]

    return search


SEARCH = farcall.script(beam_search(LSTM))


def test_batch_inside_joins_the_steps_of_a_script_that_does_not_yield(crowd):
    plain = beam_search(plain_lstm())
    calls = [(user, 6 + user, 1 + user % 3) for user in range(12)]
    assert crowd.publish(SEARCH, batch_inside=True).error is None
    found = [future.result(20).tolist() for future in crowd.start(calls, "submit")]
    assert found == [plain(*call).tolist() for call in calls]
    assert max(crowd.rows) == 8 and np.mean(crowd.rows) > 4


def test_without_batch_inside_whole_calls_are_joined(crowd):
    @farcall.script(inputs={"x": "float32[n, 3]"})
    def quadrupled(x):
        return DOUBLE(DOUBLE(x))

    crowd.publish(quadrupled, max_batch=2, max_delay=60)
    for _ in range(2):
        found = [each.result(20) for each in crowd.start([(row(1),), (row(2),)], "submit")]
    assert np.array_equal(found, [row(4), row(8)]) and crowd.rows == [2, 2]


def test_batch_inside_needs_max_batch_and_takes_no_pad(crowd):
    with pytest.raises(farcall.InvalidArgument, match="need max_batch"):
        crowd.publish(SEARCH, max_batch=None, batch_inside=True)
    with pytest.raises(farcall.InvalidArgument, match=r"farcall\.padded"):
        crowd.publish(SEARCH, batch_inside=True, pad={"token": (1, 0)})


@pytest.mark.slow
def test_a_caller_who_makes_the_model_hang_is_stopped_and_the_others_go_on(crowd):
    loop = farcall.load(
        parse("""g (float[N, 3] x) => (float[N, 3] y) {
            most = ReduceMax <keepdims = 0> (x)
            n = Cast <to = 7> (most)
            y = Loop(n, , x) <body = b (int64 i, bool go, float[N, 3] a)
                => (bool on, float[N, 3] z) {
                on = Identity(go) z = Identity(a) }>
        }""")
    )
    crowd.publish(stepping(loop))
    hung, other = crowd.start([(row(1e12), 3), (row(1), 3)], timeouts={0: 0.3})
    with pytest.raises(farcall.Timeout):
        next(hung)
    assert np.array_equal(list(other), [row(2), row(3), row(4)])


BUFFER = row(0)


def fill_buffer(x):
    BUFFER[...] = x
    return BUFFER


into_buffer = farcall.register_func("test.into_buffer", fill_buffer, override=True)


@pytest.mark.parametrize("max_batch", [None, 8])
def test_a_plugins_buffer_shows_no_model_another_callers_rows(crowd, max_batch, monkeypatch):
    monkeypatch.setattr("farcall_session.models.side_by_side._SLICE", 0)  # as with a real model
    crowd.publish(stepping(lambda x: DOUBLE(into_buffer(x))), max_batch)
    found = crowd.values([(row(1), 3), (row(10), 3)])
    assert np.array(found)[:, :, 0, 0].tolist() == [[4, 6, 8], [40, 42, 44]]
    assert max(crowd.rows) == (2 if max_batch else 1)


def test_without_max_batch_a_plugins_state_lasts_from_one_value_to_the_next(crowd, monkeypatch):
    monkeypatch.setattr("farcall_session.models.side_by_side._SLICE", 0)

    def tripled(x):
        kept = into_buffer(x)
        return DOUBLE(x) + kept

    crowd.publish(stepping(tripled), max_batch=None)
    found = crowd.values([(row(1), 3), (row(10), 3)])
    assert np.array(found)[:, :, 0, 0].tolist() == [[6, 9, 12], [60, 63, 66]]


def twice(x):
    return x + x


@pytest.mark.slow
@pytest.mark.parametrize("links", [True, False])
def test_no_stream_waits_for_native_code_that_another_made_hot(crowd, monkeypatch, links):
    versions = pytest.importorskip("farcall_vm.native.versions")
    double = DOUBLE if links else farcall.script(twice)

    @farcall.script
    def busy(x):
        while True:
            total = 0
            for n in range(20_000):
                total += n * n % 7
            yield total + int(double(x)[0, 0])

    def endless_compile(*_):
        compiling.set()
        over.wait(60)

    compiling, over = threading.Event(), threading.Event()
    monkeypatch.setattr(versions.Version, "_compile", endless_compile)
    monkeypatch.setattr("farcall_vm.machine.hot.regions._WAITING_IN_A_CALL", math.inf)
    monkeypatch.setattr("farcall.waiters.STREAM_WINDOW", 10**6)
    crowd.publish(busy)
    streams = crowd.start([(row(1),), (row(2),)], timeouts={0: 20, 1: 20})
    total = sum(n * n % 7 for n in range(20_000))
    try:
        assert compiling.wait(20)
        for _ in range(len(crowd.runs) + 3):
            assert [next(stream) for stream in streams] == [total + 2, total + 4]
    finally:
        over.set()
