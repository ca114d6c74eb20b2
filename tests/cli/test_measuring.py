import json

import pytest

from tests.support.commands import fails, succeeds
from tests.support.programs import FACTORIAL
from tests.support.timed_programs import SLEEPER

QUICK = ("--duration", "0.3", "--min-repeat-ms", "0")


@pytest.fixture(autouse=True)
def sleeper(tmp_path, monkeypatch, server):
    monkeypatch.setenv("FARCALL_SERVER", server.address)
    SLEEPER.save(tmp_path / "sleeper.fcx")
    return tmp_path / "sleeper.fcx"


@pytest.mark.slow
def test_bench_counts_the_calls_of_all_sessions(sleeper):
    report = json.loads(succeeds("bench", sleeper, "-i", "0.05", "-c", "3", "--json", *QUICK))
    latency = report["latency"]
    assert 0.05 <= latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert len(report["device"]["results"]) == 5 and report["device"]["min"] >= 0.05
    # By Little's law this is how many calls were in progress, on average.
    assert 1.2 < report["throughput"] * latency["mean"] <= 3


def test_bench_prints_both_tables():
    printed = succeeds("bench", FACTORIAL, "-i", "5", "--no-shared-memory", *QUICK)
    assert "median" in printed and "p99" in printed and "1 session over grpc" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [("-i -1", "non-negative"), ("--duration 0", "more than 0"), ("-c 0", "--concurrency")],
)
def test_a_failed_bench_gives_one_line(sleeper, words, message):
    assert message in fails("bench", sleeper, *words.split())


def test_profile_prints_a_table_or_json_and_saves_a_trace(tmp_path):
    assert "multiply" in succeeds("profile", FACTORIAL, "-i", "3", "--trace", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("multiply") == 3
    rows = json.loads(succeeds("profile", FACTORIAL, "-i", "3", "--json"))["rows"]
    calls = {row["name"]: row["calls"] for row in rows if row["kind"] != "uncompiled"}
    assert calls == {"main": 1, "multiply": 3, "subtract": 3}
