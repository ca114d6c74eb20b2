"""Kept versions, rolling back, and versions on their way out."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import psutil
import pytest

import farcall
from tests.support.served import adding, count_to, identity, model_worker, remove_models
from tests.support.servers import wait_until

X = np.zeros((1, 2), np.float32)
local_and_remote = pytest.mark.parametrize("session", ["local", "unix"], indirect=True)


@local_and_remote
def test_a_kept_version_is_served_again_under_its_own_number(session):
    began = datetime.now(UTC)
    infos = [session.publish("m", adding(n), max_batch=n) for n in range(1, 5)]
    assert began <= infos[0].published < infos[1].published <= datetime.now(UTC)
    for number in (3, 2):
        info = session.rollback("m")
        assert (info.version, info.max_batch, info.versions) == (number, number, (2, 3, 4))
        assert (info.digest, info.published) == (
            infos[number - 1].digest,
            infos[number - 1].published,
        )
        assert session.model("m", number)(X)[0, 0] == session.model("m")(X)[0, 0] == number
    with pytest.raises(farcall.NotFound, match="is at version 2, not 4"):
        session.model("m", 4)(X)
    for version, missing in ((None, "version before 2"), (1, "version 1")):
        with pytest.raises(farcall.NotFound, match=f"has no {missing}; it keeps 2, 3, 4"):
            session.rollback("m", version)
    assert session.rollback("m", 2) == session.models()[0]

    # What was being served is worth more than what was rolled back from.
    assert session.publish("m", adding(5)).versions == (2, 3, 5)
    assert session.rollback("m").version == 2
    assert session.rollback("m", 5).version == 5 == session.model("m")(X)[0, 0]
    session.remove_model("m")
    with pytest.raises(farcall.NotFound, match="no model 'm'"):
        session.rollback("m")
    assert session.publish("m", adding(1)).versions == (1,)


@local_and_remote
def test_rolling_back_under_load_fails_no_call(session):
    for amount in (1, 2):
        session.publish("m", adding(amount), max_batch=4)
    model, done = session.model("m"), threading.Event()

    def call():
        while not done.is_set():
            assert model(X)[0, 0] in (1, 2)

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            for version in (1, 2, 1):
                assert session.rollback("m", version).version == version == model(X)[0, 0]
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 3


@local_and_remote
def test_options_that_a_new_version_changes_are_reported(session, caplog):
    assert not session.publish("m", adding(1), max_batch=8, pad={"x": (1, 0)}).changed_options
    assert not session.publish("m", adding(2), max_batch=8, pad={"x": (1, 0)}).changed_options
    assert not caplog.records
    changes = "max_batch: 8 -> None", "pad: {'x': (1, 0)} -> None"
    assert session.publish("m", adding(2)).changed_options == changes
    assert caplog.messages == [f"m has other options now: {'; '.join(changes)}"]
    assert session.rollback("m").changed_options[0] == "max_batch: None -> 8"


@local_and_remote
def test_a_models_signature_follows_the_served_version(session):
    model = session.model("m")
    with pytest.raises(farcall.NotFound, match="no model 'm'"):
        _ = model.signature
    info = session.publish("m", adding(1))
    assert model.signature == model["shifted"].signature == info.signature
    assert str(model.signature.inputs[0]) == "x: float32[n, k]"
    assert "x: float32[n, k]" in repr(info) and len(repr(info)) < 120
    session.publish("m", count_to)
    assert model.signature.inputs[0].name == "n"
    with pytest.raises(farcall.NotFound, match="is at version 2, not 1"):
        _ = session.model("m", 1).signature


def test_replicas_know_a_models_signature_too(server, name):
    with server.connect() as session, farcall.replicas([server.address]) as fleet:
        assert session.publish(name, identity).signature == fleet.model(name).signature
        assert fleet.model(name).signature.inputs[0].name == "x"
        session.remove_model(name)


@pytest.mark.slow
def test_workers_that_stay_only_for_unread_streams_are_few_and_listed(server):
    with server.connect() as session:
        remove_models(session)
        streams, workers = [], []
        for _ in range(6):
            session.publish("m", count_to)
            streams.append(session.model("m").stream(1000))
            assert next(streams[-1]) == 0
            workers.append(model_worker(server))
        session.remove_model("m")
        wait_until(lambda: list(filter(psutil.pid_exists, workers)) == workers[-2:])
        listed = [(m.spec.name, m.version, m.worker_pid) for m in server.status().retiring]
        assert listed == [("m", 5, workers[4]), ("m", 6, workers[5])]
        with pytest.raises(farcall.Unavailable, match="no longer served"):
            list(streams[0])
        assert [stream.result() for stream in streams[-2:]] == [1000, 1000]
        wait_until(lambda: not server.status().retiring)
