"""Calls side by side in a real worker: over each link, from the command line, and at its limits."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farcall
from tests.support.commands import succeeds
from tests.support.decoders import SIDES, WORDS, declared, decoder, greedy, greedy_alone
from tests.support.onnx_models import parse
from tests.support.served import model_worker, remove_models
from tests.support.servers import TRANSPORTS, Server

pytestmark = pytest.mark.slow

X = np.ones((1, 2), np.float32)
NEGATED = farcall.load(parse("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"))


@farcall.script
def flipped(x, turns):
    for _ in range(turns):
        x = NEGATED(x)
    return x


@farcall.script
def flipping(x):
    while True:
        yield (x := NEGATED(x))


@pytest.fixture(scope="module")
def strict():
    with Server(max_call_time=2) as server:
        yield server


@pytest.fixture
def owner(strict):
    with strict.connect() as session:
        yield session
        remove_models(session)


@pytest.mark.parametrize("kind", SIDES)
def test_eight_ragged_users_get_the_tokens_that_each_gets_alone(strict, owner, kind):
    owner.publish("chat", greedy(declared(kind), kind), max_batch=8)
    random = np.random.default_rng(0)
    calls = [(random.integers(0, WORDS, 1 + 9 * n), 150 - 11 * n) for n in range(8)]

    def user(n):
        with strict.connect(transport=TRANSPORTS[n % 3]) as session:
            time.sleep(n / 200)
            return list(session.model("chat").stream(*calls[n]))

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(user, range(8)))
    alone = greedy_alone(decoder(kind).SerializeToString())
    assert found == [alone(*call) for call in calls]
    assert owner.models()[0].error is None


def test_a_call_that_pauses_still_meets_the_servers_limit_on_time(strict, owner, tmp_path):
    flipped.save(tmp_path / "flipped.fcx")
    options = "--max-batch=4", "--batch-inside", f"--server={strict.address}"
    succeeds("publish", "m", str(tmp_path / "flipped.fcx"), *options)
    model, worker = owner.model("m"), model_worker(strict)
    endless = model.submit(X, 10**12)
    assert model(3 * X, 5).tolist() == [[-3, -3]] and not endless.done()
    with pytest.raises(farcall.Timeout):
        model.options(timeout=0.2)(X, 10**12)
    with pytest.raises(farcall.Timeout, match="--max-call-time"):
        endless.result(60)
    assert model(X, 2).tolist() == [[1, 1]] and model_worker(strict) == worker


def test_calls_in_lockstep_meet_it_too(owner):
    owner.publish("m", flipped, max_batch=4, batch_inside=True)
    for endless in [owner.model("m").submit(X * n, 10**12) for n in (1, 2)]:
        with pytest.raises(farcall.Timeout, match="--max-call-time"):
            endless.result(60)


def test_streams_end_with_their_worker_and_never_begin_again(strict, owner):
    owner.publish("m", flipping, max_batch=4)
    streams = [owner.model("m").stream(X * n) for n in (1, 2, 3)]
    assert [next(stream)[0, 0] for stream in streams] == [-1, -2, -3]
    os.kill(model_worker(strict), signal.SIGKILL)
    for stream in streams:
        with pytest.raises(farcall.Unavailable):
            stream.result()
    assert next(owner.model("m").stream(X))[0, 0] == -1
