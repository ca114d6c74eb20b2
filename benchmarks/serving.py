"""MiniLM as a published model, with and without batching, for clients that each keep one call open.

Every client is a session of its own over gRPC. Clients and server share this machine's cores.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import farcall
from benchmarks.harness import Figure, Report, Timing, main
from examples import embed

Feed = dict[str, Any]
Client = Callable[..., Any]

CLIENTS = (1, 16, 160)
MAX_BATCH = 16
BLOCKS = 3
BLOCK_SECONDS = 2.5
PAUSE = 0.2
PEER = "ONNX Runtime loop"


def make_feeds(lengths: Sequence[int], ids: str, mask: str, *zeros: str) -> list[Feed]:
    random = np.random.default_rng(0)
    tokens = [random.integers(1000, 30000, (1, length)) for length in lengths]
    return [{ids: t, mask: np.ones_like(t), **dict.fromkeys(zeros, 0 * t)} for t in tokens]


def drive(
    clients: Sequence[Client], feeds: list[Feed], block_seconds: float = BLOCK_SECONDS
) -> tuple[float, list[float]]:
    """Calls a second, and each call's seconds, while the queue is at its full length.

    The clock starts once every client has had two answers. The calls that end within the block
    count, however long ago they began, and the clients go on until it is over.
    """
    upcoming, warm, over = itertools.cycle(feeds), threading.Semaphore(0), threading.Event()

    def loop(client: Client) -> list[tuple[float, float]]:
        calls = []
        try:
            while not over.is_set():
                sent = time.perf_counter()
                client(**next(upcoming))
                calls.append((sent, time.perf_counter()))
                if len(calls) == 2:
                    warm.release()
        except BaseException:
            warm.release()
            raise
        return calls

    with ThreadPoolExecutor(len(clients)) as pool:
        results = pool.map(loop, clients)
        for _ in clients:
            warm.acquire()
        start = time.perf_counter()
        time.sleep(block_seconds)
        end = time.perf_counter()
        over.set()
        calls = list(itertools.chain(*results))
    seconds = [answered - sent for sent, answered in calls if start < answered <= end]
    return len(seconds) / (end - start), seconds


def largest_difference(clients: Sequence[Client], alone: Client, feeds: list[Feed]) -> float:
    """Also warms the model up, and takes it through the checks of its first batches."""
    with ThreadPoolExecutor(len(clients)) as pool:
        together = list(pool.map(lambda c, feed: c(**feed), itertools.cycle(clients), feeds))
    return max(
        float(np.abs(y - alone(**feed)).max()) for y, feed in zip(together, feeds, strict=True)
    )


def compare(
    report: Report,
    contenders: dict[str, tuple[Sequence[Client], list[Feed]]],
    blocks: int = BLOCKS,
    block_seconds: float = BLOCK_SECONDS,
) -> dict[str, list[float]]:
    """Each contender's calls a second, in each round."""
    rates, seconds = defaultdict(list), defaultdict(list)
    for _ in range(blocks):
        for name, (clients, feeds) in contenders.items():
            time.sleep(PAUSE)
            rate, block = drive(clients, feeds, block_seconds)
            rates[name].append(rate)
            seconds[name] += block
    report.timings |= {name: Timing.of(block) for name, block in seconds.items()}
    medians = {name: float(np.median(found)) for name, found in rates.items()}
    report.figures += [Figure(f"{name}: calls a second", rate) for name, rate in medians.items()]
    for name, (clients, _) in contenders.items():
        # By Little's law, this is 1 if rates and times are both measured right.
        share = float(np.mean(rates[name]) * np.mean(seconds[name])) / len(clients)
        report.figures.append(Figure(f"{name}: rate x time / clients", share, 1.15, 0.85))
    return rates


def run() -> Report:
    report = Report("Serving MiniLM")
    path = hf_hub_download(embed.MODEL, "onnx/model.onnx")
    fixed = make_feeds([16] * 64, "input_ids", "attention_mask", "token_type_ids")
    mixed = make_feeds(np.random.default_rng(0).integers(5, 61, 256).tolist(), "ids", "mask")

    with ExitStack() as stack:
        owner = stack.enter_context(farcall.launch())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = owner.targets[0].attrs["num-cores"]
        peer = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        encoder = farcall.load(path)

        @farcall.script(inputs={"ids": "int64[batch, tokens]", "mask": "int64[batch, tokens]"})
        def pooled(ids, mask):
            return embed.pool(encoder(ids, mask, np.zeros_like(ids)), mask)

        owner.publish("unbatched", encoder)
        owner.publish("batched", encoder, max_batch=MAX_BATCH)
        owner.publish("unpadded", pooled)
        owner.publish("padded", pooled, max_batch=MAX_BATCH, pad={"ids": (1, 0), "mask": (1, 0)})
        sessions = [
            stack.enter_context(farcall.connect(str(owner.address), owner.token, transport="grpc"))
            for _ in range(max(CLIENTS))
        ]

        def clients(model: str, count: int = 16) -> list[Client]:
            return [session.model(model) for session in sessions[:count]]

        differences = {
            "1x16": largest_difference(clients("batched"), owner.model("unbatched"), fixed),
            "mixed lengths": largest_difference(clients("padded"), owner.model("unpadded"), mixed),
        }
        contenders: dict[str, tuple[Sequence[Client], list[Feed]]] = {
            PEER: ([lambda **feed: peer.run(None, feed)], fixed),
            **{
                f"{model}, {count} client{'s' * (count > 1)}": (clients(model, count), fixed)
                for count in CLIENTS
                for model in ("unbatched", "batched")
            },
            "mixed lengths, unbatched, 16 clients": (clients("unpadded"), mixed),
            "mixed lengths, padded, 16 clients": (clients("padded"), mixed),
        }
        rates = compare(report, contenders)
        assert not any(model.error for model in owner.models())

    for name, baseline, wanted in (
        ("batched, 16 clients", "unbatched, 16 clients", 1.5),
        ("batched, 16 clients", PEER, 1),
        ("mixed lengths, padded, 16 clients", "mixed lengths, unbatched, 16 clients", 1),
    ):
        ratio = float(np.median(np.divide(rates[name], rates[baseline])))
        report.figures.append(Figure(f"throughput: {name} / {baseline}", ratio, at_least=wanted))
    for name, difference in differences.items():
        report.figures.append(
            Figure(f"largest difference in a batch, {name}", difference, at_most=1e-5)
        )
    return report


if __name__ == "__main__":
    main(run)
