import json
import time
from functools import partial

import numpy as np
import pytest

import farcall
from farcall_session import profiling
from farcall_vm.engines.ort import kernel as ort_kernel
from farcall_vm.engines.ort.profiler import report_operators
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import counting_loop
from tests.support.programs import FACTORIAL
from tests.support.relay import Relay
from tests.support.timed_programs import SLEEPER


def by_name(profile):
    return {(row.kind, row.name): row for row in profile.rows}


def slices(profile, folder):
    profile.save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def test_calls_and_times_by_function_and_kernel(session):
    profile = session.load(SLEEPER).profile("twice", 0.02)
    rows = by_name(profile)
    outer, inner = rows["function", "twice"], rows["function", "main"]
    kernel = rows["kernel", "test.sleep"]
    assert (len(rows), outer.calls, inner.calls, kernel.calls) == (3, 1, 2, 2)
    assert 0.04 <= kernel.total <= inner.total <= outer.total <= profile.compute
    assert inner.own == pytest.approx(inner.total - kernel.total)
    assert outer.own == pytest.approx(outer.total - inner.total)
    assert profile.result == 0.02


def test_recursion_is_counted_once(session):
    profile = session.load(SLEEPER).profile("recurse", 50, seconds=0.02)
    row = by_name(profile)["function", "recurse"]
    assert row.calls == 51 and 0.02 <= row.total <= profile.compute


def test_a_stream_is_profiled_to_its_end(session):
    profile = session.load(SLEEPER).profile("yielding", 0.01)
    assert by_name(profile)["kernel", "test.sleep"].total >= profile.result == 0.01


def test_operators_are_counted_also_inside_a_loop(session, tmp_path):
    vm = session.load(import_model(counting_loop()))
    profile = vm.profile("main", 7, np.zeros(1, "float32"))
    rows = by_name(profile)
    loop, add = rows["operator", "Loop"], rows["operator", "Add"]
    assert (loop.calls, add.calls, profile.result.tolist()) == (1, 7, [7])
    assert loop.own <= loop.total - add.total + 1e-9 and loop.total <= rows["kernel", "main"].total
    events = slices(profile, tmp_path)
    assert len(events) == sum(row.calls for row in profile.rows)
    ends = []
    for event in events:  # Slices must nest, or Perfetto drops them.
        start, end = round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)
        ends = [other for other in ends if other > start]
        assert 0 <= start <= end <= min(ends, default=end)
        ends.append(end)


@pytest.mark.parametrize("end", ["]\n", '{"cat" : "Sess'], ids=["by its limit", "by a full disk"])
def test_a_trace_that_was_cut_short_gives_no_partial_counts(monkeypatch, caplog, end):
    def cut_and_report(trace, runs):
        trace.write_text("".join(trace.read_text().splitlines(keepends=True)[:-2]) + end)
        report_operators(trace, runs)

    model = import_model(counting_loop())

    @farcall.script
    def twice(n, x):
        return model(n, model(n, x))

    with farcall.local() as session:
        profile = partial(session.load(twice).profile, twice.entry, 7, np.zeros(1, "float32"))
        assert by_name(profile())["operator", "Add"].calls == 14
        monkeypatch.setattr(ort_kernel, "report_operators", cut_and_report)
        assert {row.kind for row in profile().rows} == {"function", "kernel"}
        assert "a profile has no operators" in caplog.text
        monkeypatch.setattr("tempfile.tempdir", "/dev/null/absent")
        with pytest.raises(farcall.ResourceExhausted, match="a folder for its trace"):
            profile()


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\n{b", "a\rb"])
def test_a_nodes_name_cannot_break_the_engines_trace(name):
    model = counting_loop()
    model.graph.node[0].name = name
    with farcall.local() as session:
        profile = session.load(import_model(model)).profile("main", 1, np.zeros(1, "float32"))
    assert by_name(profile)["operator", "Loop"].calls == 1


def test_a_long_call_keeps_its_counts_and_the_start_of_its_trace(monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "MAX_SPANS", 10)
    with farcall.local() as session:
        profile = session.load(FACTORIAL, jit=False).profile("main", 100)
    assert by_name(profile)["kernel", "multiply"].calls == 100
    names = [event["name"] for event in slices(profile, tmp_path)]
    assert names == ["main", *["multiply", "subtract"] * 4, "multiply"]


@pytest.mark.slow
def test_waiting_is_queue_time_and_the_warm_up_is_in_no_part(session):
    vm = session.load(SLEEPER)
    start = time.perf_counter()
    vm.submit(0.5)
    profile = vm.profile("main", 0.1)
    assert profile.queue >= 0.1 and profile.compute >= 0.1
    assert profile.transfer + profile.queue + profile.compute <= time.perf_counter() - start - 0.1


def test_the_network_is_transfer_time(server):
    with Relay(server.address, round_trip=0.05) as relay, farcall.connect(relay.address) as session:
        assert session.load(SLEEPER).profile("main", 0).transfer >= 0.05


def test_peak_tensor_memory_sees_what_is_freed_before_the_end(session):
    vm = session.load(
        farcall.assemble("""
        packed test.sleep
        function main(size, seconds)
            AllocStorage r0, 64, uint8, d0, [] -> r2
            Invoke test.sleep, [r1] -> r3
            Ret r3
        """)
    )
    assert vm.profile("main", 40_000_000, 0).peak_tensor_memory >= 40_000_000
    assert vm.profile("main", 8, 0).peak_tensor_memory < 1_000_000


def test_peak_memory_is_of_this_call_and_not_of_earlier_ones(remote):
    vm = remote.load(
        farcall.assemble("""
        packed ones
        packed sum
        function main(shape)
            Invoke ones, [r0] -> r1
            Invoke sum, [r1] -> r1
            Ret r1
        """)
    )
    large, small = (vm.profile("main", (size,)).peak_memory for size in (20_000_000, 1))
    assert large - small > 60_000_000


def test_it_prints_a_table_in_which_names_stay_text():
    name = "[bold]:smile:\x1b[2J"
    text = f"function {json.dumps(name)}(x)\nRet r0\nfunction main(x)\nRet r0"
    with farcall.local() as session:
        printed = str(session.load(farcall.assemble(text)).profile(name, 1))
    heading, row = printed.splitlines()[-2:]
    assert heading.split() == ["function", "calls", "total", "own", "share"]
    assert row.split()[:2] == [repr(name), "1"]
