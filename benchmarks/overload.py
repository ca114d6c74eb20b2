"""Published models that are offered more calls than they can answer, each with a deadline.

Calls arrive at random times, whether or not earlier ones were answered. An answer counts if the
client has it within the deadline. The capacity is what callers without deadlines get, who each keep
one call open. Two models only wait, as on an accelerator. MiniLM computes on all cores but
one, which is left to the clients and the server's front.
"""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download

import farcall
from benchmarks.harness import Figure, Report, Timing, main
from benchmarks.serving import Feed, drive, make_feeds
from examples import embed

# Starts a call, and later tells the callback whether it was answered.
Start = Callable[[Feed, Callable[[bool], None]], None]

INPUTS = "input_ids", "attention_mask", "token_type_ids"
DEADLINE = 1.0
CLIENTS = 4
MAX_BATCH = 16
LOADS = (2, 10)
CASES = [
    ("waiting", "sessions"),
    ("waiting", "KServe"),
    ("waiting-batched", "sessions"),
    ("unbatched", "sessions"),
    ("batched", "sessions"),
]
BLOCKS = 5
CAPACITY_SECONDS = 1.5
# The first calls find the queue empty, so they are not counted.
RAMP_SECONDS = 1.5
BLOCK_SECONDS = 3.0

pause = farcall.packed("benchmarks.pause")


@farcall.script(inputs=dict.fromkeys(INPUTS, "int64[n, length]"))
def waiting(input_ids, attention_mask, token_type_ids):
    pause(0.02)
    return input_ids


@farcall.script(inputs=dict.fromkeys(INPUTS, "int64[n, length]"))
def waiting_for_each_row(input_ids, attention_mask, token_type_ids):
    pause(0.02 + 0.005 * len(input_ids))
    return input_ids


def by_session(model: farcall.Model, feed: Feed, done: Callable[[bool], None]) -> None:
    model.submit(**feed).add_done_callback(lambda future: done(future.exception() is None))


def by_kserve(
    client: triton.InferenceServerClient,
    model: str,
    token: str | None,
    feed: Feed,
    done: Callable[[bool], None],
) -> None:
    inputs = [
        triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in feed.items()
    ]
    client.async_infer(
        model,
        inputs,
        lambda result, error: done(error is None),
        client_timeout=DEADLINE,
        headers={"authorization": f"Bearer {token}"},
    )


def offer(clients: list[Start], feeds: list[Feed], rate: float) -> tuple[float, float, list[float]]:
    """Calls offered and answered a second, and the seconds that each failure took."""
    total = RAMP_SECONDS + BLOCK_SECONDS
    arrivals = np.sort(np.random.default_rng(0).uniform(0, total, round(rate * total)))
    ended: list[tuple[float, float, bool]] = []

    def end(sent: float, answered: bool) -> None:
        ended.append((sent, time.perf_counter() - start, answered))

    start, count = time.perf_counter(), 0
    for at, client, feed in zip(arrivals, itertools.cycle(clients), itertools.cycle(feeds)):
        time.sleep(max(0, start + at - time.perf_counter()))
        if (sent := time.perf_counter() - start) < total:
            client(feed, partial(end, sent))
            count += 1
    while len(ended) < count:
        time.sleep(0.05)
    steady = [call for call in ended if RAMP_SECONDS < call[1] <= total]
    answers = sum(answered and at - sent <= DEADLINE for sent, at, answered in steady)
    failures = [at - sent for sent, at, answered in steady if not answered]
    return count / total, answers / BLOCK_SECONDS, failures


def rate_beside_a_busy_core(patient: list[Any], feeds: list[Feed]) -> float:
    """What a model loses when the spare core is used at all, as a flood of calls uses it."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return drive(patient, feeds, CAPACITY_SECONDS)[0]
        finally:
            neighbour.kill()


def measure(
    report: Report, name: str, clients: list[Start], patient: list[Any], feeds: list[Feed]
) -> None:
    """Each block lies between two measures of the capacity, since a machine's speed drifts."""
    computes = not name.startswith("waiting")
    capacities, crowded = [drive(patient, feeds, CAPACITY_SECONDS)[0]], []
    found: dict[int, list[tuple[float, float]]] = {load: [] for load in LOADS}
    failures: dict[int, list[float]] = {load: [] for load in LOADS}
    for _ in range(BLOCKS if computes else BLOCKS // 2):
        if computes:
            crowded.append(rate_beside_a_busy_core(patient, feeds) / capacities[-1])
        for load in LOADS:
            offered, answered, seconds = offer(clients, feeds, load * capacities[-1])
            capacities.append(drive(patient, feeds, CAPACITY_SECONDS)[0])
            found[load].append((offered / capacities[-2], answered / np.mean(capacities[-2:])))
            failures[load] += seconds
    report.figures.append(Figure(f"{name}: capacity a second", float(np.median(capacities))))
    if crowded:
        share = float(np.median(crowded))
        report.figures.append(Figure(f"{name}: share of it beside a busy core", share))
    for load in LOADS:
        offered, answered = np.median(found[load], axis=0).tolist()
        report.timings[f"{name}, {load}x: refusals"] = Timing.of(failures[load])
        report.figures += [
            Figure(f"{name}, {load}x: offered / capacity", offered, at_least=0.95 * load),
            Figure(f"{name}, {load}x: answered / capacity", answered, at_least=0.85),
        ]


def run() -> Report:
    report = Report("Overload")
    encoder = farcall.load(hf_hub_download(embed.MODEL, "onnx/model.onnx"))
    feeds = make_feeds([16] * 64, *INPUTS)
    target = f"llvm -num-cores={max(len(os.sched_getaffinity(0)) - 1, 1)}"
    with ExitStack() as stack:
        owner = stack.enter_context(farcall.launch(plugin=Path(__file__).with_name("pause.py")))
        owner.publish("waiting", waiting)
        owner.publish("waiting-batched", waiting_for_each_row, max_batch=MAX_BATCH)
        owner.publish("unbatched", encoder, target)
        owner.publish("batched", encoder, target, max_batch=MAX_BATCH)
        address, token = str(owner.address), owner.token
        sessions = [stack.enter_context(farcall.connect(address, token)) for _ in range(CLIENTS)]
        inference = stack.enter_context(triton.InferenceServerClient(address))
        for model, kind in CASES:
            clients: list[Start] = [partial(by_kserve, inference, model, token)]
            if kind == "sessions":
                hurried = [session.model(model).options(timeout=DEADLINE) for session in sessions]
                clients = [partial(by_session, each) for each in hurried]
            # Enough for a full batch to wait while another runs.
            callers = 2 * MAX_BATCH if model in ("batched", "waiting-batched") else CLIENTS
            patient = [owner.model(model)] * callers
            measure(report, f"{model}, {kind}", clients, patient, feeds)
        assert not any(model.error for model in owner.models())
    return report


if __name__ == "__main__":
    main(run)
