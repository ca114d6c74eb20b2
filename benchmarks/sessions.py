"""What a session costs, how soon a call stops, and how a server answers under abuse."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import psutil

import farcall
from benchmarks.harness import Figure, Report, Timing, main
from farcall_vm.importers.onnx_model import import_model
from tests.support import onnx_models
from tests.support.relay import Relay
from tests.support.servers import Server, is_healthy
from tests.support.workbench import WORKBENCH

IDLE_SESSIONS = 32


def run() -> Report:
    report = Report("Sessions")
    with Server(max_session_memory="1GiB") as server:
        for measure in (_idle_memory, _opening, _stopping, _under_abuse):
            measure(server, report)
    return report


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _idle_memory(server: Server, report: Report) -> None:
    def proportional() -> int:
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        return sum(process.memory_full_info().pss for process in processes)

    before = proportional()
    with ExitStack() as stack:
        for _ in range(IDLE_SESSIONS):
            assert stack.enter_context(server.connect()).load(WORKBENCH)(1) == 2
        each = (proportional() - before) / IDLE_SESSIONS / 1e6
    report.figures.append(Figure("MB for each idle session, after one call", each, at_most=20))


def _opening(server: Server, report: Report) -> None:
    """A session counts as open once its worker has answered."""
    seconds: dict[str, list[float]] = {"open a bare channel": [], "open a session": []}
    for _ in range(20):
        with ExitStack() as stack:
            options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            time.sleep(0.05)
            start = time.perf_counter()
            channel = stack.enter_context(grpc.insecure_channel(server.address, options))
            grpc.channel_ready_future(channel).result(10)
            seconds["open a bare channel"].append(time.perf_counter() - start)
            time.sleep(0.25)  # gRPC polls the channel's state for 0.2 s more.
            start = time.perf_counter()
            stack.enter_context(server.connect()).empty(1)
            seconds["open a session"].append(time.perf_counter() - start)
    report.timings |= {name: Timing.of(samples) for name, samples in seconds.items()}
    bare, session = (report.timings[name].median for name in seconds)
    report.figures.append(Figure("ms more to open a session", (session - bare) * 1e3, at_most=50))


def _stopping(server: Server, report: Report) -> None:
    """From `cancel` until the call that was queued behind is answered."""
    with Relay(server.address, rate=100e6 / 8) as relay, farcall.connect(relay.address) as session:
        vm, loop = session.load(WORKBENCH), session.load(import_model(onnx_models.counting_loop()))
        cases = {
            "a bytecode loop": (vm["spin"].submit, 0),
            "an ONNX loop": (lambda: loop.submit(2**60, [0]), 0),
            "a loop, behind an upload at 100 Mbit/s": (vm["spin"].submit, 32 << 20),
        }
        for name, (start, upload_size) in cases.items():
            seconds = []
            for _ in range(5):
                running, queued = start(), vm.submit(1)
                upload = vm.submit(np.zeros(upload_size, np.uint8))
                time.sleep(0.1)
                seconds.append(_seconds(running.cancel) + _seconds(queued.result))
                upload.cancel()
                assert vm(1) == 2
            report.figures.append(
                Figure(f"most ms to stop {name}", max(seconds) * 1e3, at_most=100)
            )


def _under_abuse(server: Server, report: Report) -> None:
    with server.connect() as spinner, server.connect() as glutton, server.connect() as third:
        spinner.load(WORKBENCH)["spin"].submit()
        vm, calls, checks = third.load(WORKBENCH), [], []
        for _ in range(3):
            hoarding = glutton.load(WORKBENCH)["test.hoard"].submit(8000)
            while not hoarding.done():
                calls.append(_seconds(lambda: np.testing.assert_equal(vm(np.ones(2)), [2, 2])))
                checks.append(_seconds(lambda: np.testing.assert_(is_healthy(server.address))))
            with suppress(farcall.ResourceExhausted):
                hoarding.result()
                raise AssertionError("the glutton was not stopped")
    for name, seconds in (("call", calls), ("health check", checks)):
        label = f"most ms for a {name}, beside a spinner and a glutton"
        report.figures.append(Figure(label, max(seconds) * 1e3, at_most=1000))


if __name__ == "__main__":
    main(run)
