"""Eight streams of a recurrent model, with no declaration, against the loop batched by hand."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import onnxruntime

import farcall
from benchmarks.harness import Figure, Report, alternate, main
from tests.support.decoders import recurrent

USERS, TOKENS, WORDS = 8, 100, 10_000
# The usual sizes of a word-level LSTM.
WIDTHS = {"medium": 650, "large": 1500}


def for_one_user(model: farcall.Executable, width: int) -> farcall.Executable:
    @farcall.script
    def generate(token):
        h = c = np.zeros((2, 1, width), np.float32)
        for _ in range(TOKENS):
            logits, h, c = model(np.array([token]), h, c)
            token = int(logits.argmax())
            yield token

    return generate


def by_hand(model: onnxruntime.InferenceSession, width: int, users: int) -> list[list[int]]:
    ids, steps = np.arange(users), []
    h = c = np.zeros((2, users, width), np.float32)
    for _ in range(TOKENS):
        logits, h, c = model.run(None, {"ids": ids, "h": h, "c": c})
        steps.append(ids := logits.argmax(axis=1))
    return np.transpose(steps).tolist()


def served(threads: ThreadPoolExecutor, models: list[farcall.Model]) -> list[list[int]]:
    return list(threads.map(lambda user: list(models[user].stream(user)), range(len(models))))


def check(contender: Callable[[], list[list[int]]], expected: list[list[int]]) -> None:
    found = contender()
    assert found == expected[: len(found)], "the contenders' tokens differ"


def measure(report: Report, size: str, width: int) -> None:
    graph = recurrent(WORDS, width)
    with ExitStack() as stack:
        server = stack.enter_context(farcall.launch())
        server.publish("lstm", for_one_user(farcall.load(graph), width), max_batch=USERS)
        connect = partial(farcall.connect, server.address, server.token)
        models = [stack.enter_context(connect()).model("lstm") for _ in range(USERS)]
        threads = stack.enter_context(ThreadPoolExecutor(USERS))

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = server.targets[0].attrs["num-cores"]
        peer = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        expected, checks = by_hand(peer, width, USERS), {}
        for users in (1, USERS):
            hand, ours = (
                partial(by_hand, peer, width, users),
                partial(served, threads, models[:users]),
            )
            checks[f"{size}, {users} by hand"] = partial(check, hand, expected)
            checks[f"{size}, {users} served"] = partial(check, ours, expected)
        # Each block is one generation to warm up and one that is timed.
        timings = alternate(checks, blocks=7, block_seconds=0.01, pause=0.1)
    report.timings |= timings
    for users in (1, USERS):
        hand, ours = (timings[f"{size}, {users} {way}"].median for way in ("by hand", "served"))
        name, least = f"{size}, {users} served", 0.8 if users > 1 else None
        report.figures += [
            Figure(f"{name}, tokens a second", users * TOKENS / ours),
            Figure(f"{name}, speed / by hand", hand / ours, at_least=least),
        ]


def run() -> Report:
    report = Report(f"Streams of {TOKENS} tokens from an LSTM")
    for size, width in WIDTHS.items():
        measure(report, size, width)
    return report


if __name__ == "__main__":
    main(run)
