"""Scripts that are saved, linked, streamed and run on a server."""

import time

import numpy as np
import pytest

import farcall
from farcall_vm.formats.fasm import assemble
from farcall_vm.importers.onnx_model import import_model
from tests.support.commands import succeeds
from tests.support.onnx_models import dense_layer, parse, random_floats
from tests.support.scripts import assert_same

WEIGHT, X = random_floats(200, 200), random_floats(2, 200, seed=1)
count = farcall.packed("test.count")


def stored_bytes(executable):
    return sum(blob.size for blob in executable.blobs().values())


def test_a_model_is_linked_once_however_it_is_reached(session):
    layer, twin = (import_model(dense_layer(WEIGHT)) for _ in range(2))

    @farcall.script
    def inner(x):
        return layer(x) / 10

    @farcall.script
    def outer(x):
        for model in (layer, twin, inner):
            x = model(x)
        return layer(x=inner(*[twin(x)]))

    assert_same(session.load(outer)(X), outer.__wrapped__(X))
    assert len(outer.kernels) == 1
    assert stored_bytes(outer) < 1.1 * WEIGHT.nbytes


def test_a_model_is_named_after_its_variable(session, tmp_path):
    encoder, tanh, head = (import_model(dense_layer(WEIGHT * n)) for n in (1, 2, 3))
    heads = {"a b": head}

    @farcall.script
    def pipeline(x):
        return [heads["a b"]][0](np.tanh(tanh(*[encoder(x)])))

    names = ["encoder", "tanh.1", "heads.a.b"]
    assert sorted(pipeline.kernels) == sorted(names)
    pipeline.save(path := tmp_path / "pipeline.fcx")
    for shown in (succeeds("inspect", path), str(session.load(pipeline).profile("pipeline", X))):
        assert all(name in shown for name in names)
        assert "main" not in shown
    with pytest.raises(farcall.InvalidArgument, match="encoder: input 'x'"):
        pipeline(X[0])


def test_a_captured_array_is_stored_once_as_it_was():
    weight = WEIGHT.copy()

    @farcall.script
    def tied(x):
        return (lambda h: h @ weight.T)(x @ weight)

    weight[:] = 0
    assert_same(tied(X), X @ WEIGHT @ WEIGHT.T)
    assert stored_bytes(tied) < 1.1 * WEIGHT.nbytes


def test_a_cache_of_many_tensors_is_one_variable(session):
    step = import_model(
        parse("""g (float[1] "x.0", float[N] k, float[N] v) => (float y, float[M] k2, float[M] v2) {
            k2 = Concat <axis = 0> (k, "x.0")
            minus = Neg("x.0")
            v2 = Concat <axis = 0> (v, minus)
            y = ReduceSum <keepdims = 0> (k2)
        }""")
    )

    @farcall.script
    def decode(x, steps):
        empty = np.zeros(0, np.float32)
        y, *cache = step(k=empty, v=empty, **{"x.0": x})
        for _ in range(steps):
            y, *cache = step(y[None] + 1, *cache)
        return step(x, *cache[:1], v=cache[1])

    x = np.float32([1])
    result = session.load(decode)(x, 3)
    assert_same(result, decode.__wrapped__(x, 3))
    assert result[1].tolist() == [1, 2, 4, 8, 1]
    with pytest.raises(farcall.InvalidExecutable, match="missing: k, v"):
        farcall.script(lambda x: step(x))


def test_a_linked_script_keeps_its_declarations_and_defaults():
    @farcall.script(inputs={"x": "float16[2]"})
    def double(x, k=2, dtype=np.int8):
        return x * k, x.astype(dtype)

    @farcall.script
    def caller(x):
        return double(x), double(x, k=3)

    assert_same(caller([1, 2]), caller.__wrapped__([1, 2]))
    with pytest.raises(farcall.InvalidArgument, match=r"double: input 'x' must be float16\[2\]"):
        caller(np.ones(2))


@pytest.mark.parametrize("suffix", ["fcx", "fasm"])
def test_a_saved_script_reads_back(suffix, tmp_path):
    @farcall.script
    def clip(x, low=-1, *, activation=np.tanh):
        def scale(*rest, by=low):
            return rest[0] * by

        return np.clip([scale][0](activation(x @ WEIGHT)), low, 0.5), f"{low}\n"

    clip.save(tmp_path / f"clip.{suffix}")
    loaded = farcall.load(tmp_path / f"clip.{suffix}")
    assert (loaded.digest, loaded.entry) == (clip.digest, "clip")
    assert farcall.script(clip.__wrapped__).digest == clip.digest
    assert_same(loaded(X), clip.__wrapped__(X))


def test_packed_functions_are_called_by_name(session):
    top_k, softmax = farcall.packed("top_k"), farcall.packed("softmax")

    @farcall.script
    def best(x, key):
        return top_k(softmax(x), 1, largest=False)[1], count(key), count(key)

    indices, *counts = session.load(best)(X, str(time.time()))
    assert (indices[:, 0].tolist(), counts) == (X.argmin(1).tolist(), [1, 2])
    missing = farcall.packed("test.nowhere")
    with pytest.raises(farcall.InvalidExecutable, match=r"test\.nowhere"):
        session.load(farcall.script(lambda: missing()))


def test_a_registered_function_takes_keywords():
    shift = farcall.register_func("test.shift", lambda x, a=1, b=2: x + a * b, override=True)
    assert farcall.script(lambda x: (shift(x), shift(x, b=5)))(1) == (3, 6)


def test_a_handle_is_not_changed_by_writes(session):
    @farcall.script
    def bump(x):
        x += 1
        return x

    handle = session.put(np.zeros(2))
    assert session.load(bump)(handle).tolist() == [1, 1]
    assert handle.numpy().tolist() == [0, 0]


def test_a_returned_closure_keeps_what_it_captured(session):
    @farcall.script
    def make(table):
        def look_up(index, scale=table[1]):
            return table[index] * scale

        return look_up

    machine = session.load(make)
    look_up = machine(np.arange(100_000.0) * 2)
    machine(np.zeros(100_000))
    assert (look_up(3), look_up(3, scale=10)) == (12, 60)


def test_recursion_is_not_bounded_by_python():
    @farcall.script
    def depth(n):
        return 0 if n == 0 else 1 + depth(n - 1)

    assert depth(100_000) == 100_000


def rows(x):
    yield from x
    return len(x)


@farcall.script
def countdown(n):
    while n:
        yield n
        n -= 1
    return "done"


def test_yields_are_streamed_and_the_result_is_the_return_value(session):
    @farcall.script
    def produce(x):
        def pair():
            yield
            yield x.sum()

        x += 1
        yield x
        x += 1
        length = yield from rows(x)
        yield from pair()
        return (yield from countdown(length))

    stream = session.load(produce).stream(np.zeros(2))
    assert [np.asarray(v).tolist() for v in stream] == [[1, 1], 2, 2, None, 4, 2, 1]
    assert stream.result() == "done"


def test_outside_a_session_a_script_that_yields_is_a_generator():
    run = countdown(2)
    assert (next(run), next(run)) == (2, 1)
    with pytest.raises(StopIteration, match="done"):
        next(run)


def test_a_stream_waits_for_its_reader_and_stops_when_it_leaves(session):
    @farcall.script
    def endless(key):
        while True:
            yield count(key)

    key, ask = str(time.time()), session.load(farcall.script(lambda key: count(key)))
    for value in session.load(endless).stream(key):
        if value == 3:
            time.sleep(0.1)
            assert ask(key) < 200
            break
    time.sleep(0.1)
    before = ask(key)
    time.sleep(0.1)
    assert ask(key) == before + 1


def test_an_endless_loop_obeys_its_deadline(session):
    @farcall.script
    def spin():
        while True:
            pass

    with pytest.raises(farcall.Timeout):
        session.load(spin).options(timeout=0.05)()


def test_numpy_scalars_stay_apart_from_0d_arrays(session):
    rates = {"slow": np.float32(0.1), "fast": np.float64(2)}
    usual = np.float16(3), np.True_

    @farcall.script
    def step(x, i, cell, name, scales=usual):
        x[i][0] = 9  # a view only if i is a scalar
        before, alias, rate, scale = i, cell, rates[name], scales[0]
        i += 0.5
        cell += 1
        rate *= 2
        scale += 1
        return x, before, i, alias, rate, scale, scales, [7] * before, x.sum()

    def arguments():
        return np.zeros((2, 2)), np.int64(1), np.array(1), "slow"

    expected = step.__wrapped__(*arguments())
    for run in (step, session.load(step), assemble(step.text())):
        assert_same(run(*arguments()), expected)


def test_a_declared_scalar_stays_a_scalar(session):
    @farcall.script(inputs={"i": "int64[]"})
    def mark(i):
        x, before = np.zeros((2, 2)), i
        x[i][0] = 9
        i += 1
        return x, before, i

    assert_same(session.load(mark)(np.int64(1)), mark.__wrapped__(np.int64(1)))


def test_one_array_twice_in_a_tuple_stays_one(session):
    @farcall.script
    def store(pair):
        pair[0][0] = 1
        return pair

    expected = store.__wrapped__((np.zeros(2),) * 2)
    for run in (store, session.load(store)):
        assert_same(run((np.zeros(2),) * 2), expected)
