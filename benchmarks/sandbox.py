"""What confinement costs: the default server against one with `--sandbox off`."""

import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import numpy as np

import farcall
from benchmarks.harness import Figure, Report, Timing, alternate, main
from benchmarks.models import minilm
from tests.support.servers import TRANSPORTS, Server
from tests.support.workbench import holding

Servers = dict[str, Server]

OPENINGS, SESSIONS, LOADS = 60, 8, 5
ENGINES = {"ONNX Runtime": "llvm", "OpenVINO": "llvm -libs=openvino"}


def run() -> Report:
    report = Report("Confinement")
    with Server(plugin=None, sandbox=None) as confined, Server(plugin=None, sandbox="off") as off:
        assert confined.status().sandbox.level == "full", "this kernel cannot confine workers"
        for measure in (_opening, _tiny_calls, _loads):
            measure({"confined": confined, "off": off}, report)
    return report


def _opening(servers: Servers, report: Report) -> None:
    """A session counts as open once its worker has answered."""
    seconds = defaultdict(list)
    for _ in range(OPENINGS):
        for name, server in servers.items():
            time.sleep(0.03)
            start = time.perf_counter()
            with server.connect() as session:
                session.empty(1)
                seconds[f"open, {name}"].append(time.perf_counter() - start)
    report.timings |= {name: Timing.of(samples) for name, samples in seconds.items()}
    more = report.timings["open, confined"].median - report.timings["open, off"].median
    report.figures.append(Figure("ms more to open a session", more * 1e3, at_most=10))


def _tiny_calls(servers: Servers, report: Report) -> None:
    """Over several sessions, since two like workers differ by more than confinement costs."""
    x = np.ones(4, np.float32)
    for transport in TRANSPORTS:
        rounds = defaultdict(list)
        for _ in range(SESSIONS):
            with ExitStack() as stack:
                calls = {}
                for name, server in servers.items():
                    vm = stack.enter_context(server.connect(transport=transport)).load(holding(1))
                    assert (vm(x) == 2).all()
                    calls[f"{transport} call, {name}"] = partial(vm, x)
                timings = alternate(calls, blocks=8, block_seconds=0.04, pause=0.01)
            for name, timing in timings.items():
                rounds[name].append(timing)
        for name, some in rounds.items():
            median, p99 = np.median([(each.median, each.p99) for each in some], axis=0).tolist()
            report.timings[name] = Timing(median, p99, sum(each.calls for each in some))
        report.ratio(*rounds, at_most=1.05)


def _loads(servers: Servers, report: Report) -> None:
    """MiniLM in a new session, until its first result. The first load also uploads and prepares."""
    path, feed = minilm()
    model = farcall.load(path)
    for engine, target in ENGINES.items():
        if engine == "OpenVINO" and not find_spec("openvino"):
            continue
        seconds, results = defaultdict(list), []
        for which in ["first"] + ["second"] * LOADS:
            for name, server in servers.items():
                with server.connect() as session:
                    start = time.perf_counter()
                    results.append(session.load(model, target)(**feed))
                    seconds[f"{engine}, {which} load, {name}"].append(time.perf_counter() - start)
                np.testing.assert_allclose(results[-1], results[0], atol=1e-4)
        report.timings |= {name: Timing.of(samples) for name, samples in seconds.items()}
        for which in ("first", "second"):
            report.ratio(*(f"{engine}, {which} load, {name}" for name in servers))


if __name__ == "__main__":
    main(run)
