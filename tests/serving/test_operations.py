"""Metrics, logs and the commands for published models."""

import json
import os
import signal
import socket
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import farcall
from tests.support.commands import fails, succeeds
from tests.support.onnx_models import parse
from tests.support.served import add, adding, model_worker, remove_models, spin, with_batch_size
from tests.support.servers import PLUGIN, TRANSPORTS, Server, wait_until
from tests.support.workbench import WORKBENCH

pytestmark = pytest.mark.slow

X = np.zeros((1, 2), np.float32)
fail, sleep = farcall.packed("test.fail"), farcall.packed("test.sleep")


@pytest.fixture(scope="module")
def watched():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Server(metrics_port=port) as server:
        server.metrics_url = f"http://127.0.0.1:{port}/metrics"
        yield server


@pytest.fixture
def owner(watched):
    with watched.connect() as session:
        yield session
        remove_models(session)


def scrape(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(server.metrics_url, timeout=10) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {
        (
            sample.name.removeprefix("farcall_"),
            *(v for _, v in sorted(sample.labels.items())),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_models_metrics_span_its_versions_and_end_with_it(watched, owner):
    for _ in range(2):
        owner.publish("m", with_batch_size, max_batch=3, max_delay=60)
        first = owner.model("m").submit(X)
        wait_until(lambda: scrape(watched)["queued_calls", "m"] == 1)
        owner.model("m")(X.repeat(2, 0)), first.result()
    with pytest.raises(farcall.InvalidArgument):
        owner.model("m")("text")
    os.kill(model_worker(watched), signal.SIGKILL)
    wait_until(lambda: scrape(watched)["worker_restarts_total", "m"] == 1)

    found = scrape(watched)
    assert (found["calls_total", "m"], found["errors_total", "invalid_argument", "m"]) == (5, 1)
    assert (found["batch_rows_count", "m"], found["batch_rows_sum", "m"]) == (2, 6)
    assert (found["batch_rows_bucket", "2.0", "m"], found["batch_rows_bucket", "4.0", "m"]) == (
        0,
        2,
    )
    assert found["call_seconds_count", "m"] == found["queue_seconds_count", "m"] == 4
    assert 0 < found["queue_seconds_sum", "m"] < found["call_seconds_sum", "m"]
    assert (found["model_version", "m"], found["sessions",]) == (2, 1)
    wait_until(lambda: scrape(watched)["memory_bytes", "m"] > 0)
    owner.remove_model("m")
    assert not [key for key in scrape(watched) if "m" in key]


def test_streams_are_timed_and_their_models_batches_counted(watched, owner):
    double = farcall.load(parse("g (float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }"))

    @farcall.script
    def late(x, pause):
        sleep(pause)
        for _ in range(100):
            yield double(x)

    owner.publish("m", late, max_batch=4)
    streams = [owner.model("m").stream(X + n, 0.5 * (n == 0)) for n in range(3)]
    wait_until(lambda: scrape(watched)["value_gap_seconds_count", "m"] == 3 * 63)
    before = scrape(watched)
    assert [len(list(stream)) for stream in streams] == [100] * 3
    found = scrape(watched)
    assert found["first_value_seconds_count", "m"] == 3
    assert found["first_value_seconds_sum", "m"] >= 0.5
    # A wait for the reader is no gap.
    assert 3 * 97 <= found["value_gap_seconds_count", "m"] <= 3 * 98
    assert found["batch_rows_sum", "m"] == 300 and before["batch_rows_count", "m"] < 2 * 64


def test_sessions_calls_are_counted_and_add_no_series(watched, owner):
    before, vm = scrape(watched), owner.load(add)
    for number in range(5):
        vm(X, number)
        with pytest.raises(farcall.NotFound):
            owner.model(f"absent{number}")[f"f{number}"](X)
    after = scrape(watched)
    assert after.keys() == before.keys()
    keys = [("calls_total", ""), ("errors_total", "not_found", ""), ("call_seconds_count", "")]
    assert [after[key] - before[key] for key in keys] == [10, 5, 5]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_calls_are_counted_on_every_link_and_outlast_their_worker(watched, transport):
    before = scrape(watched)
    with watched.connect(transport=transport) as session:
        vm = session.load(WORKBENCH)
        for _ in range(10):
            vm(X)
        assert scrape(watched)["calls_total", ""] - before["calls_total", ""] == 10
        with pytest.raises(farcall.ExecutionError):
            vm["test.fail"]("so")
        with pytest.raises(farcall.Unavailable):
            vm["test.signal"](signal.SIGKILL)
        vm(X)
    after = scrape(watched)
    added = {
        ("calls_total", ""): 13,
        ("call_seconds_count", ""): 11,
        ("errors_total", "execution_error", ""): 1,
        ("errors_total", "unavailable", ""): 1,
        ("worker_restarts_total", ""): 1,
    }
    assert {key: after[key] - before[key] for key in added} == added


def test_calls_are_logged_on_every_link(capsys):
    with Server(log_level="debug") as server:
        for transport in TRANSPORTS:
            with server.connect(transport=transport) as session:
                vm = session.load(WORKBENCH)
                for _ in range(6):
                    vm(X)
                with pytest.raises(farcall.ExecutionError):
                    vm["test.fail"](transport)
    server._relay.join()
    events = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    for number, transport in enumerate(TRANSPORTS, 1):
        calls = [each for each in events if each.get("call", "").startswith(f"s{number}.")][-7:]
        assert [each["event"] for each in calls] == ["call finished"] * 6 + ["call failed"]
        assert len({each["call"] for each in calls}) == 7
        assert transport in calls[-1]["reason"]


def test_an_overloaded_models_refusals_are_summed_up_in_the_log(capsys):
    with Server(log_level="info", max_queued_calls=8) as server, server.connect() as greedy:
        greedy.publish("m", spin)
        for _ in range(7):
            greedy.model("m").submit(10**15)
        for _ in range(200):
            with pytest.raises(farcall.ResourceExhausted):
                greedy.model("m")(1)
    server._relay.join()
    events = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    refusals = [each for each in events if each.get("error") == "resource_exhausted"]
    assert len(refusals) < 50 and sum(each.get("count", 1) for each in refusals) == 200
    assert "--max-queued-calls" in refusals[0]["reason"]


def test_a_clients_text_stays_text_in_the_log(capsys):
    text, log = '"}\n{"event": "forged"}\r\x1b[2J%s\u2028é', ""
    with farcall.launch(log_level="debug", plugin=PLUGIN) as session:
        session.publish("m", farcall.script(lambda text: fail(text)))
        session.load(add)(X, 1)
        for function in (session.model("m"), session.model("m")[text]):
            with pytest.raises(farcall.Error):
                function(text)

    def is_complete():
        nonlocal log
        log += capsys.readouterr().err
        return log.count("call failed") == 2 and "draining" in log and log.endswith("\n")

    wait_until(is_complete)
    assert session.token not in log
    assert all(line.isascii() and line.isprintable() for line in log.splitlines())
    events = [json.loads(line) for line in log.splitlines()]
    finished, raised, misnamed = [event for event in events if "call" in event][-3:]
    assert "forged" not in [event["event"] for event in events]
    assert (finished["event"], finished["level"]) == ("call finished", "debug")
    assert (raised["model"], raised["version"], raised["error"]) == ("m", 1, "execution_error")
    assert misnamed["function"] == text
    # An error's message spells out what could steer the caller's terminal.
    assert text.replace("\r\x1b", r"\r\x1b") in raised["reason"]
    ids = {event["call"] for event in (finished, raised, misnamed)}
    assert len(ids) == 3 and all(each.startswith("s1.") for each in ids)


def test_the_publish_and_status_commands(server, tmp_path):
    adding(1).save(file := tmp_path / "model.fcx")
    owner, server = server.connect(), f"--server={server.address}"
    remove_models(owner)
    line = succeeds("publish", "plus", file, server, "--max-batch=8", "--pad", "x=1, 0")
    assert line == "Published plus, version 1, on llvm\n"
    assert owner.model("plus")(X)[0, 0] == 1
    lines = succeeds("status", server).splitlines()
    assert any(line.split()[:6] == ["plus", "1", "ready", "8", "1", "0"] for line in lines)
    (model,) = json.loads(succeeds("status", server, "--json"))["models"]
    assert model["spec"]["batching"]["pad"] == [
        {"input": "x", "axis": 1, "value": {"integer": "0"}}
    ]

    assert "INPUT=AXIS,VALUE" in fails("publish", "plus", file, server, "--pad=x")
    assert "either a FILE" in fails("publish", "plus", server)
    assert succeeds("publish", "plus", "--remove", server) == "Removed plus\n"
    assert "no model 'plus'" in fails("publish", "plus", "--remove", server)
    owner.close()
