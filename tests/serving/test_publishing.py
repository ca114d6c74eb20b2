"""Publishing and calling, alike in every kind of session."""

import asyncio
import threading

import numpy as np
import pytest

import farcall
from tests.support.served import add, adding, count_to, identity, maker, spin

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_model_is_called_by_position_name_and_function(session):
    session.publish("add", add)
    model = session.model("add")
    for result in (model(X, 1), model(y=1, x=X), model["add"](X, 1), model.invoke("add", X, 1)):
        np.testing.assert_array_equal(result, X + 1)
        assert result.flags.writeable
    np.testing.assert_array_equal(model.submit(X, X).result(), 2 * X)


def test_models_are_listed_replaced_and_removed(session):
    assert session.publish("b", adding(1)).version == 1
    session.publish("a", add, max_batch=4)
    model, first = session.model("b"), session.model("b", version=1)
    assert model(X)[0, 0] == first(X)[0, 0] == 1

    info = session.publish("b", adding(2))
    assert (info.name, info.version, info.digest) == ("b", 2, adding(2).digest)
    assert info.targets == (session.targets[0],) and info.signature.inputs[0].name == "x"
    assert [(m.name, m.version, m.max_batch) for m in session.models()] == [
        ("a", 1, 4),
        ("b", 2, None),
    ]
    assert model(X)[0, 0] == 2
    with pytest.raises(farcall.NotFound, match="is at version 2, not 1"):
        first(X)

    session.remove_model("b")
    for action in (lambda: model(X), lambda: session.remove_model("b")):
        with pytest.raises(farcall.NotFound, match="no model 'b'; published: a"):
            action()


def test_a_file_is_published(session, tmp_path):
    adding(3).save(tmp_path / "three.fcx")
    session.publish("three", tmp_path / "three.fcx")
    (tmp_path / "three.fcx").unlink()
    assert session.model("three")(X)[0, 0] == 3


def test_a_model_that_fails_to_load_leaves_the_old_version(session):
    session.publish("m", adding(1))
    broken = farcall.assemble(
        "packed absent\nfunction main(x)\n Invoke absent, [r0] -> r1\n Ret r1"
    )
    with pytest.raises(farcall.InvalidExecutable, match="absent"):
        session.publish("m", broken)
    with pytest.raises(farcall.NotFound, match="cuda"):
        session.publish("m", adding(2), target="cuda")
    assert [model.version for model in session.models()] == [1]
    assert session.model("m")(X)[0, 0] == 1


@pytest.mark.slow
def test_replacement_under_load_fails_no_call(session):
    session.publish("m", adding(0), max_batch=4)
    model, done, seen = session.model("m"), threading.Event(), [[], [], []]

    def call(values):
        while not done.is_set():
            values.append(model.submit(X).exception() or model(X)[0, 0])

    threads = [threading.Thread(target=call, args=[values]) for values in seen]
    for thread in threads:
        thread.start()
    try:
        for amount in range(1, 5):
            session.publish("m", adding(amount), max_batch=4)
            assert model(X)[0, 0] == amount
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert all(values and values == sorted(values) for values in seen)


def test_a_stream_outlives_the_removal_of_its_model(session):
    session.publish("count", count_to)
    stream = session.model("count").stream(200)
    assert next(stream) == 0
    session.remove_model("count")
    assert list(stream) == list(range(1, 200))
    assert stream.result() == 200


def test_a_stream_that_nobody_reads_holds_up_no_other_call(session):
    session.publish("count", count_to)
    with session.model("count").stream(10**9):
        assert list(session.model("count").stream(3)) == [0, 1, 2]


def test_timeouts_and_cancels_stop_the_call(session):
    session.publish("spin", spin)
    model = session.model("spin")
    with pytest.raises(farcall.Timeout):
        model.options(timeout=0.05)["spin"](10**12)
    running, queued = model.submit(10**12), model.submit(10**12)
    assert queued.cancel() and running.cancel()
    assert model.options(timeout=10)(3) == 3


def test_model_calls_and_the_sessions_own_do_not_wait_for_each_other(session):
    session.publish("spin", spin)
    own = session.load(spin)
    for busy, free in ((own, session.model("spin")), (session.model("spin"), own)):
        endless = busy.submit(10**12)
        assert free.options(timeout=10)(3) == 3
        endless.cancel()


@pytest.mark.parametrize("size", [0, 33_000, (5 << 20) + 1])
def test_tensors_of_any_size_come_back_whole(session, size):
    session.publish("echo", identity)
    arrays = [np.random.default_rng(seed).integers(0, 255, size, np.uint8) for seed in range(3)]
    futures = [session.model("echo").submit((array, "text")) for array in arrays]
    for array, future in zip(arrays, futures, strict=True):
        assert np.array_equal(future.result()[0], array) and future.result()[1] == "text"


def test_a_model_takes_and_gives_no_handles(session):
    session.publish("echo", identity)
    session.publish("maker", maker)
    with pytest.raises(farcall.InvalidArgument, match="takes no handles"):
        session.model("echo")((session.put(X),))
    for function in (session.model("echo").options(keep=True), session.model("maker")):
        with pytest.raises(farcall.InvalidArgument, match="gives no handles"):
            function(X)
    with pytest.raises(farcall.NotFound, match="no function 'other'; it has identity"):
        session.model("echo")["other"](X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../x"}, "a model's name"),
        ({"name": "/tmp/x"}, "a model's name"),
        ({"name": "x\n"}, "a model's name"),
        ({"name": "x" * 129}, "a model's name"),
        ({"name": None}, "a model's name"),
        ({"max_batch": 0}, "max_batch is a whole number"),
        ({"max_batch": 2.5}, "max_batch is a whole number"),
        ({"max_delay": 0.1}, "need max_batch"),
        ({"max_batch": 2, "max_delay": 1000}, "max_delay is 0 to 60 seconds"),
        ({"max_batch": 2, "pad": {"x": 1}}, r"pad is \{input name"),
        ({"max_batch": 2, "pad": ["x"]}, r"pad is \{input name"),
        ({"max_batch": 2, "pad": {"x": (0, 0)}}, "along its rows"),
        ({"max_batch": 2, "pad": {"x": (1, [0])}}, "with a number or a string"),
        ({"max_batch": 2, "pad": {"z": (1, 0)}}, r"pad names 'z', but add takes \(x, y\)"),
        ({"precision": "half"}, "precision"),
    ],
)
def test_bad_options_are_refused(options, message):
    with farcall.local() as session:
        with pytest.raises(farcall.InvalidArgument, match=message):
            session.publish(**{"name": "m", "executable": add, **options})
        assert session.models() == []


def test_the_asyncio_client_has_the_same_operations(server, name):
    async def use(opening):
        async with opening as session:
            assert (await session.publish(name, count_to)).version == 1
            assert [value async for value in session.model(name).stream(3)] == [0, 1, 2]
            await session.publish(name, add, max_batch=8)
            results = await asyncio.gather(
                *(session.model(name)["add"](X + i, X) for i in range(9))
            )
            assert [result[0, 0] for result in results] == list(range(9))
            assert (await session.rollback(name)).version == 1
            assert name in [model.name for model in await session.models()]
            await session.remove_model(name)
            with pytest.raises(farcall.NotFound):
                await session.model(name)(X, X)

    asyncio.run(use(farcall.aio.local()))
    asyncio.run(use(farcall.aio.connect(server.address)))


def test_no_earlier_result_shows_between_the_tensors_of_a_reply(server, name):
    with server.connect() as first, server.connect(shared_memory=False) as second:
        first.publish(name, identity)
        first.model(name)(np.full(100_000, 7, np.uint8))
        odd = np.zeros(40_001, np.uint8)
        result, _ = second.model(name)((odd, odd + 1))
        first.remove_model(name)
    # The client's array is a view of the whole payload that it was sent.
    while isinstance(result, np.ndarray | memoryview):
        payload, result = result, result.base if isinstance(result, np.ndarray) else result.obj
    payload = bytes(payload if result is None else result)
    assert len(payload) > 2 * len(odd)
    assert 7 not in payload
