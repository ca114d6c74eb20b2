"""`farcall bench`: a function's time on the device, and its calls' throughput and latency."""

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import farcall
from farcall.tables import duration, table
from farcall_cli.workload import AsJson, Job, Workload
from farcall_server.settings import Settings

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_LONGEST_WARM_UP = 1.0


def bench(
    workload: Workload,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", min=1, max=1024, help="Sessions calling at once.")
    ] = 1,
    seconds: Annotated[float, typer.Option("--duration", help="Seconds of calling.")] = 3.0,
    number: Annotated[int, typer.Option(min=1, help="Runs in a repeat, on the device.")] = 1,
    repeat: Annotated[int, typer.Option(min=1, help="Repeats, on the device.")] = 5,
    min_repeat_ms: Annotated[float, typer.Option(min=0, help="Raises --number to fill it.")] = 100,
    cooldown_interval_ms: Annotated[float, typer.Option(min=0, help="Between repeats.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Time a function on the device, and then whole calls from here."""
    if not 0 < seconds < math.inf:
        raise farcall.InvalidArgument(f"--duration is more than 0 seconds, but {seconds} came")
    with ExitStack() as stack:
        job = stack.enter_context(
            workload.start(max_sessions=max(concurrency, Settings.max_sessions))
        )
        machine = job.machine()
        on_device = machine.time_evaluator(
            job.name,
            number=number,
            repeat=repeat,
            min_repeat_ms=min_repeat_ms,
            cooldown_interval_ms=cooldown_interval_ms,
        )(*job.arguments)
        jobs = [job]
        for _ in range(concurrency - 1):
            session = stack.enter_context(workload.placement.join(job.session))
            jobs.append(job.again(session))
        calls = list(map(_caller, jobs))
        _call_together(calls, min(seconds / 4, _LONGEST_WARM_UP))
        latencies, elapsed = _call_together(calls, seconds)
        percentiles = np.percentile(latencies, list(_PERCENTILES.values())).tolist()
        report: dict[str, Any] = {
            "function": job.name,
            "target": str(machine.targets[0]),
            "transport": "shared memory" if job.session.shares_memory else job.session.transport,
            "device": on_device.to_dict(),
            "concurrency": concurrency,
            "calls": len(latencies),
            "seconds": elapsed,
            "throughput": len(latencies) / elapsed,
            "latency": {"mean": float(np.mean(latencies))}
            | dict(zip(_PERCENTILES, percentiles, strict=True)),
        }
    print(json.dumps(report, indent=2) if as_json else _text(report, on_device))


def _caller(job: Job) -> Callable[[], object]:
    function = job.function
    if job.may_yield:
        return lambda: function.stream(*job.arguments).result()
    return partial(function, *job.arguments)


def _call_together(
    calls: Sequence[Callable[[], object]], seconds: float
) -> tuple[list[float], float]:
    """Each call's time, and the time for all. Every caller finishes at least one call."""
    stop = threading.Event()

    def keep_calling(call: Callable[[], object]) -> list[float]:
        latencies: list[float] = []
        while not (latencies and stop.is_set()):
            began = time.perf_counter()
            call()
            latencies.append(time.perf_counter() - began)
        return latencies

    pool, start = ThreadPoolExecutor(len(calls)), time.perf_counter()
    try:
        callers = [pool.submit(keep_calling, call) for call in calls]
        wait(callers, min(seconds, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
    finally:
        stop.set()
        pool.shutdown(wait=False)  # After Ctrl-C, closing the sessions ends their calls.
    latencies = [latency for caller in callers for latency in caller.result()]
    return latencies, time.perf_counter() - start


def _text(report: dict[str, Any], on_device: farcall.Timings) -> str:
    latency, sessions = report["latency"], report["concurrency"]
    return (
        f"{report['function']}, on the device:\n{on_device}\n\n"
        f"Whole calls, from {sessions} session{'s' * (sessions > 1)} over {report['transport']}: "
        f"{report['throughput']:,.1f} a second ({report['calls']:,} in "
        f"{duration(report['seconds'])})\n"
        f"{table(list(latency), [list(map(duration, latency.values()))])}"
    )
