"""A long `max_delay` makes batches form for certain: they start only when they are full."""

import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farcall
from farcall_session.models.joining import bucket
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import dense_layer, parse, random_floats
from tests.support.served import batch_size, with_batch_size

LONG = 60
MATRIX = {"x": "float32[n, k]"}


def zeros(rows, columns=2):
    return np.zeros((rows, columns), np.float32)


@pytest.fixture
def local():
    with farcall.local() as session:
        yield session


def test_calls_are_joined_up_to_max_batch_rows_where_their_shapes_agree(session):
    session.publish("m", with_batch_size, max_batch=4, max_delay=LONG)
    calls = [zeros(1), zeros(3, 5), zeros(2), zeros(9), zeros(1, 5), zeros(1), zeros(0)]
    results = [f.result(10) for f in [session.model("m").submit(x=x) for x in calls]]
    assert [result.shape for result in results] == [x.shape for x in calls]
    assert [batch_size(result) for result in results[:-1]] == [4, 4, 4, 9, 4, 4]


def test_a_lone_call_waits_only_as_long_as_max_delay(session):
    session.publish("m", with_batch_size, max_batch=4, max_delay=0.2)
    start = time.monotonic()
    assert batch_size(session.model("m").options(timeout=10)(zeros(1))) == 1
    assert time.monotonic() - start >= 0.2


@farcall.script(inputs=MATRIX)
def slowly(x, steps=0):
    i = 0
    while i < steps:
        i += 1
    return with_batch_size(x)


def test_without_delay_batches_form_while_the_worker_is_busy(session):
    session.publish("m", slowly, max_batch=4)
    model = session.model("m")
    assert batch_size(model(zeros(1))) == 1
    busy = model.submit(zeros(1), 10**12)
    queued = [model.submit(zeros(1)) for _ in range(6)]
    time.sleep(0.2)
    busy.cancel()
    assert [batch_size(future.result(10)) for future in queued] == [4, 4, 4, 4, 2, 2]


def test_results_equal_those_of_single_calls(session):
    weight = random_floats(300, 40_000 // 4)
    session.publish("m", import_model(dense_layer(weight)), max_batch=40, max_delay=LONG)
    for _ in range(2):  # The first batch is checked, and the second is not.
        calls = [random_floats(rows, 300, seed=rows) for rows in (1, 30, 9)]
        futures = [session.model("m").submit(x) for x in calls]
        for x, future in zip(calls, futures, strict=True):
            np.testing.assert_allclose(future.result(10), np.maximum(x @ weight, 0), atol=1e-3)


def test_one_bad_request_fails_alone(session):
    table = np.arange(10, dtype=np.float32)

    @farcall.script(inputs={"ids": "int64[n]"})
    def look_up(ids):
        return table[ids]

    session.publish("m", look_up, max_batch=3, max_delay=LONG)
    calls = [np.array([1]), np.array([1.5]), np.array([99]), np.array([3])]
    good, mistyped, failing, last = (session.model("m").submit(ids) for ids in calls)
    assert isinstance(mistyped.exception(10), farcall.InvalidArgument)
    assert isinstance(failing.exception(10), farcall.ExecutionError)
    assert (good.result(10), last.result(10)) == (1, 3)


def test_a_cancelled_call_takes_none_of_its_batch_with_it(session):
    session.publish("m", slowly, max_batch=2, max_delay=0.1)
    model = session.model("m")
    first, second = model.submit(zeros(1), 10**12), model.submit(zeros(1) + 1, 10**12)
    time.sleep(0.1)
    first.cancel()
    with pytest.raises(farcall.Timeout):
        second.result(0.2)
    second.cancel()
    gone, kept = model.submit(zeros(1)), model.submit(zeros(1) + 1)
    gone.cancel()
    assert kept.result(10)[0, 0] == 1


def test_only_calls_with_equal_numbers_are_joined(local):
    @farcall.script(inputs={"x": "float32[n]", "shift": "float32[2]"})
    def scaled(x, shift, factor=1):
        return x * factor + shift[0], (None, [x])

    local.publish("m", scaled, max_batch=2, max_delay=LONG)
    calls = [
        (1, [0, 0], 2),
        (2, [0, 0], 3),
        (3, [5, 0], 2),
        (4, [0, 0], 2),
        (5, [5, 0], 2),
        (6, [0, 0], 3),
    ]
    futures = [local.model("m").submit([x], shift, factor=factor) for x, shift, factor in calls]
    for (x, shift, factor), future in zip(calls, futures, strict=True):
        assert future.result(10) == (x * factor + shift[0], (None, [x]))


@farcall.script(inputs={"a": "float32[n, s]", "b": "int64[n, 2, t]"})
def two_lengths(a, b):
    return a * 2, a.sum(axis=1) + b.sum(axis=(1, 2)), b[:, 0, :, None] * a[:, None, :]


def test_padding_is_cut_from_results_again(local):
    local.publish("m", two_lengths, max_batch=6, max_delay=0.002, pad={"a": (1, 0), "b": (-1, 0)})
    lengths = st.sampled_from([1, 2, 3, 16, 17])

    @settings(max_examples=30)
    @given(st.lists(st.tuples(st.integers(1, 3), lengths, lengths), max_size=8))
    def check(sizes):
        calls = [
            (random_floats(n, s, seed=i), np.arange(n * 2 * t).reshape(n, 2, t) + i)
            for i, (n, s, t) in enumerate(sizes)
        ]
        futures = [local.model("m").submit(*call) for call in calls]
        for call, future in zip(calls, futures, strict=True):
            for found, wanted in zip(
                future.result(10), two_lengths.__wrapped__(*call), strict=True
            ):
                np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)

    check()
    assert local.models()[0].error is None


def test_lengths_share_a_batch_within_a_bucket(session):
    session.publish("m", with_batch_size, max_batch=2, max_delay=LONG, pad={"x": (1, 0.0)})
    futures = [session.model("m").submit(zeros(1, length)) for length in (3, 17, 16, 32)]
    assert [(f.result(10).shape[1], batch_size(f.result())) for f in futures] == [
        (3, 2), (17, 2), (16, 2), (32, 2),
    ]  # fmt: skip
    assert sorted({bucket(n) for n in range(1, 300)}) == [16, 32, 48, 64, 96, 128, 192, 256, 384]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(axis=0), "other calls' rows change the values of result 0"),
        (lambda x: (x, np.cumsum(x, axis=0)), "change the values of result 1"),
        (lambda x: x[::-1], "change the values"),
        (lambda x: x.sum(), r"result 0 has shape \[\] for a batch of 1"),
        (lambda x: x[:1], r"result 0 has shape \[1, 5\] for a batch of 2"),
        (lambda x: x @ x.T, r"has shape \[1, 1\] alone, but \[1, 4\] in a batch"),
        (lambda x: x.shape[0], "result 0 holds a value of type int, which has no rows"),
    ],
)
def test_dependent_rows_are_refused(local, function, reason):
    with pytest.raises(farcall.InvalidArgument, match=f"cannot be batched: .*{reason}"):
        local.publish("m", farcall.script(function, inputs=MATRIX), max_batch=4)
    with pytest.raises(farcall.InvalidArgument, match="cannot be batched"):
        local.publish("m", farcall.script(function), max_batch=4)
    assert local.models() == []


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }", "none of its inputs"),
        ("(float[N, 3] x) => (float[1, 1] y) { y = ReduceMax(x) }", r"\[1, 1\] for a batch"),
        ("(float[N, 3] x) => (float[N, 3] y) { y = Softmax <axis = 0> (x) }", "change the values"),
    ],
)
def test_onnx_models_are_judged_by_their_shapes_too(session, graph, reason):
    with pytest.raises(farcall.InvalidArgument, match=reason):
        session.publish("m", import_model(parse(f"g {graph}")), max_batch=4)


def test_padding_that_changes_results_is_refused(local):
    mean = farcall.script(lambda x: x.mean(axis=1), inputs=MATRIX)
    highest = farcall.script(lambda x: x.max(axis=1), inputs={"x": "int8[n, k]"})
    local.publish("m", mean, max_batch=4)
    local.publish("m", highest, max_batch=4, pad={"x": (1, np.int8(-128))})
    for function, padding, reason in [
        (mean, (1, 0), "padding or other rows change the values"),
        (highest, (1, 0.5), "cannot pad x: int8.* with 0.5"),
        (highest, (2, 0), "cannot pad x: int8.* along axis 2"),
    ]:
        with pytest.raises(farcall.InvalidArgument, match=reason):
            local.publish("m", function, max_batch=4, pad={"x": padding})


def test_a_function_that_escapes_the_spot_check_is_caught_on_its_first_batch(session):
    @farcall.script
    def centred(x):
        return x[:, 9] - x[:, 9].mean()

    session.publish("m", centred, max_batch=2, max_delay=LONG)
    futures = [session.model("m").submit(zeros(1, 10) + i) for i in range(2)]
    assert [future.result(10) for future in futures] == [0, 0]
    assert "centred cannot be batched" in session.models()[0].error
    assert session.model("m").options(timeout=10)(zeros(1, 10)) == 0


def test_what_one_setting_shows_is_not_assumed_of_another(local):
    @farcall.script(inputs=MATRIX)
    def embed(x, mode="pooled"):
        if mode == "pooled":
            return x.sum(axis=1)
        return x if mode == "tokens" else x - x.mean(axis=0)

    def batch(mode, *lengths):
        calls = [zeros(1, length) + i for i, length in enumerate(lengths)]
        futures = [local.model("m").submit(x, mode) for x in calls]
        for x, future in zip(calls, futures, strict=True):
            np.testing.assert_array_equal(future.result(10), embed(x, mode), strict=True)

    local.publish("m", embed, max_batch=2, max_delay=LONG, pad={"x": (1, 0)})
    for mode in ("pooled", "tokens", "pooled"):
        batch(mode, 2, 5)
    assert local.models()[0].error is None
    batch("centred", 5, 5)
    assert "other calls' rows" in local.models()[0].error
