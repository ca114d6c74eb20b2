"""A check of batching counts only where it could have failed."""

import itertools

import numpy as np
import pytest

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import in_process, parse, random_floats

LONG = 60


@pytest.fixture
def local():
    with farcall.local() as session:
        yield session


def together(session, *calls):
    futures = [session.model("m").submit(*call) for call in calls]
    return [future.result(20) for future in futures]


def wide(value, rows=1):
    """Wider than a made-up call, so that only real batches judge a function that needs it."""
    return np.full((rows, 10), value, np.float32)


def assert_as_alone(session, function, *batches):
    for calls in batches:
        for call, found in zip(calls, together(session, *calls), strict=True):
            np.testing.assert_allclose(found, function.__wrapped__(*call), atol=1e-6, strict=True)


def strided(frames, stride):
    graph = f"""g (float[N, 1, T] x) => (float[N, 1, {frames}] y) {{
        y = Conv <strides = [{stride}]> (x, w) }}"""
    return parse(graph, w=np.ones((1, 1, 1), np.float32))


@pytest.mark.parametrize("frames", ["F", "T"])
def test_a_length_that_follows_no_input_is_refused(local, frames):
    with pytest.raises(farcall.InvalidArgument, match=r"\[1, 1, 1\] alone, but \[1, 1, 2\]"):
        local.publish("m", import_model(strided(frames, 5)), max_batch=4, pad={"x": (2, 0)})


@pytest.mark.parametrize(
    ("stride", "lucky", "then"), [(8, (10, 12), (4, 12)), (20, (22, 24), (18, 24))]
)
def test_a_lucky_batch_teaches_no_rule_for_lengths(local, stride, lucky, then):
    model = strided("F", stride)
    local.publish("m", import_model(model), max_batch=2, max_delay=LONG, pad={"x": (2, 0)})
    alone = in_process(model.SerializeToString())
    for lengths in (lucky, lucky, then):
        calls = [(random_floats(1, 1, length, seed=length),) for length in lengths]
        for (x,), found in zip(calls, together(local, *calls), strict=True):
            np.testing.assert_array_equal(found, alone.run(None, {"x": x})[0], strict=True)
        assert (local.models()[0].error is None) == (lengths == lucky)


@pytest.mark.parametrize(
    ("function", "first"),
    [
        (lambda x: x[:, 9] - x[:, 9].mean(), (3, 3)),
        (lambda x: x[:, 9] + x[:, 9].sum(), (0, 0)),
        (lambda x: np.maximum(x[:, 9] + x[:, 9].sum(), 0), (-1, -2)),
        (lambda x: x[:, 9] * 0 + np.maximum(x[:, 9].max(), 0), (-1, -2)),
    ],
)
def test_a_batch_whose_results_are_all_alike_proves_nothing(local, function, first):
    function = farcall.script(function)
    local.publish("m", function, max_batch=2, max_delay=LONG)
    batches = [[(wide(value),) for value in values] for values in (first, first, (5, 5), (1, 2))]
    assert_as_alone(local, function, *batches)
    assert "other calls' rows" in local.models()[0].error


def test_an_input_or_result_that_never_differed_is_checked_when_it_does(local):
    @farcall.script
    def by_input(a, b):
        return a[:, 9] + b[:, 9] - b[:, 9].mean()

    @farcall.script
    def by_result(a, b):
        return a[:, 9], np.maximum(a[:, 9] + a[:, 9].max() - 10, 0)

    for function, then in ((by_input, [(1, 0), (2, 4)]), (by_result, [(7, 0), (9, 0)])):
        local.publish("m", function, max_batch=2, max_delay=LONG)
        for values in ([(1, 0), (2, 0)], then):
            assert local.models()[0].error is None
            calls = [(wide(a), wide(b)) for a, b in values]
            for call, found in zip(calls, together(local, *calls), strict=True):
                np.testing.assert_array_equal(found, function.__wrapped__(*call))
        assert "other calls' rows" in local.models()[0].error


def test_padding_a_call_that_is_all_padding_proves_nothing(local):
    function = farcall.script(lambda x: x.mean(axis=1) + x[:, 16])
    local.publish("m", function, max_batch=2, max_delay=LONG, pad={"x": (1, 0)})
    longer = (np.ones((1, 30), np.float32),)
    batches = [[(np.full((1, 20), value, np.float32),), longer] for value in (0, 5)]
    assert_as_alone(local, function, *batches)
    assert "padding" in local.models()[0].error


def test_what_has_been_proved_is_not_checked_again(local):
    runs = itertools.count()
    farcall.register_func("test.run", lambda x: x * (next(runs) >= 0), override=True)
    counted = farcall.packed("test.run")
    function = farcall.script(lambda x, mask: counted(x) * mask)
    local.publish("m", function, max_batch=2, max_delay=LONG, pad={"x": (1, 0), "mask": (1, 0)})

    def runs_for(*lengths):
        before = next(runs)
        together(local, *((random_floats(1, n, seed=n), np.ones((1, n), "f4")) for n in lengths))
        return next(runs) - before - 1

    batches = [(4, 4), (4, 4), (3, 9), (3, 9), (3, 8), (3, 12), (5, 12), (12, 5)]
    assert [runs_for(*lengths) for lengths in batches] == [3, 1, 3, 1, 1, 2, 2, 1]


def test_random_results_run_alone_unless_the_publisher_vouches_for_them(local):
    draw = np.random.default_rng(0)
    farcall.register_func("test.noise", lambda x: draw.random(len(x)), override=True)
    noise = farcall.packed("test.noise")
    function = farcall.script(lambda x: noise(x) + 10 * len(x), inputs={"x": "float32[n, k]"})
    assert "independent=True" in local.publish("m", function, max_batch=2, max_delay=LONG).error
    assert [y // 10 for y in together(local, (wide(1),), (wide(2),))] == [1, 1]
    assert local.publish("m", function, max_batch=2, max_delay=LONG, independent=True).error is None
    assert [y // 10 for y in together(local, (wide(1),), (wide(2),))] == [2, 2]


def test_vouching_does_not_overrule_a_check_that_fails(local):
    centred = farcall.script(lambda x: x - x.mean(axis=0))
    with pytest.raises(farcall.InvalidArgument, match="other calls' rows"):
        local.publish("m", centred, max_batch=2, independent=True)


def test_an_output_that_is_declared_wrongly_is_judged_by_running_it(local):
    model = import_model(parse("g (float[n, 2] x) => (float[1, 2] y) { y = Neg(x) }"))
    local.publish("m", model, max_batch=2, max_delay=LONG)
    assert [y.tolist() for y in together(local, ([[1, 2]],), ([[3, 4]],))] == [
        [[-1, -2]],
        [[-3, -4]],
    ]
    assert local.models()[0].error is None


def test_a_classifiers_list_of_maps_is_refused_with_the_cure(local):
    graph = """g (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) probability) {
        label = ArgMax <axis = 1, keepdims = 0> (x)
        probability = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }"""
    model = import_model(parse(graph, '"" : 21, "ai.onnx.ml" : 1'))
    with pytest.raises(farcall.InvalidArgument, match=r"output 'probability' .*zipmap=False"):
        local.publish("m", model, max_batch=2)
