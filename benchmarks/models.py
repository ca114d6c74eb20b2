"""MiniLM and ResNet-50 on a server, against ONNX Runtime in this process with the same threads."""

import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import cached_assets_path, hf_hub_download

import farcall
from benchmarks.harness import Figure, Report, alternate, main
from tests.support.relay import Relay

Feed = dict[str, Any]

PEER, LOWERED = "in process", "OpenVINO bfloat16"
AT_MOST = {"unix": 1.05, "tcp": 1.05, LOWERED: 0.8}
# Spent in many short blocks, since a shared host changes speed from second to second.
CONTENDER_SECONDS = 15
# Two loads of one model differ by several percent for as long as they live.
COPIES = 5


def minilm(batch: int = 1) -> tuple[Path, Feed]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feed


def resnet() -> tuple[Path, Feed]:
    """Exported once, and kept beside the hub's downloads."""
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    path = cached_assets_path("farcall", "microsoft", "resnet-50") / "model.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(model, (torch.from_numpy(pixels),), verbose=False)
        program.save(draft := path.with_name("draft.onnx"), external_data=False)
        draft.replace(path)
    return path, {"pixel_values": pixels}


def compare_loads(
    report: Report, name: str, server: farcall.Session, exe: farcall.Executable
) -> None:
    """Each load is a new session's. Bytes are counted on a second server, behind a relay."""
    seconds, sent = [], []
    with farcall.launch() as other, Relay(other.address) as relay:
        for _ in range(2):
            with farcall.connect(relay.address, other.token) as session:
                session.load(exe)
            sent.append(relay.bytes["up"] - sum(sent))
    for _ in range(2):
        with farcall.connect(server.address, server.token) as session:
            start = time.perf_counter()
            session.load(exe)
            seconds.append(time.perf_counter() - start)
    report.figures += [
        Figure(f"{name}, first load: MB sent", sent[0] / 1e6),
        Figure(f"{name}, second load: MB sent", sent[1] / 1e6, at_most=0.01),
        Figure(f"{name}, first load: seconds", seconds[0]),
        Figure(f"{name}, second load: seconds", seconds[1], at_most=round(seconds[0] / 2, 3)),
    ]


def compare_calls(
    report: Report, name: str, server: farcall.Session, path: Path, feed: Feed, seconds: float
) -> None:
    blocks = round(CONTENDER_SECONDS / COPIES / (seconds + 0.1))
    found = defaultdict(list)
    for _ in range(COPIES):
        with ExitStack() as stack:
            contenders = load_contenders(stack, server, path, feed)
            timings = alternate(contenders, blocks=blocks, block_seconds=seconds, pause=0.1)
        for way, timing in timings.items():
            found[way].append(timing)
    peers = found.pop(PEER)
    report.timings[f"{name}, {PEER}"] = sorted(peers, key=attrgetter("median"))[COPIES // 2]
    for way, timings in found.items():
        report.timings[f"{name}, {way}"] = sorted(timings, key=attrgetter("median"))[COPIES // 2]
        ratios = [ours.median / peer.median for ours, peer in zip(timings, peers, strict=True)]
        figure = Figure(f"{name}, {way} / {PEER}", float(np.median(ratios)), AT_MOST.get(way))
        report.figures.append(figure)


def load_contenders(
    stack: ExitStack, server: farcall.Session, path: Path, feed: Feed
) -> dict[str, Callable[[], object]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = server.targets[0].attrs["num-cores"]
    peer = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    (expected,) = peer.run(None, feed)
    exe, machines = farcall.load(path), {}
    for transport in ("grpc", "tcp", "unix"):
        session = farcall.connect(server.address, server.token, transport=transport)
        machines[transport] = vm = stack.enter_context(session).load(exe)
        np.testing.assert_allclose(vm(**feed), expected, 0, 1e-5)
    try:
        machines[LOWERED] = vm = session.load(exe, "llvm -libs=openvino", precision="bfloat16")
        assert np.linalg.norm(vm(**feed) - expected) < 0.05 * np.linalg.norm(expected)
    except (farcall.InvalidArgument, farcall.NotFound) as refusal:
        print(f"no bfloat16 row: {refusal}", file=sys.stderr)
    contenders = {way: partial(vm, **feed) for way, vm in machines.items()}
    return contenders | {PEER: partial(peer.run, None, feed)}


def time_stopping(report: Report, server: farcall.Session) -> None:
    """From cancelling a call that is under way until its worker answers the next request."""
    path, feed = minilm(batch=32)
    model, delays = server.load(path)["main"], []
    for wait in np.linspace(0.01, 0.1, 10):
        future = model.submit(**feed)
        time.sleep(wait)
        start = time.perf_counter()
        future.cancel()
        server.put(0)
        delays.append(time.perf_counter() - start)
    report.figures.append(Figure("MiniLM 32x128, longest stop: ms", 1e3 * max(delays), at_most=100))


def compare_sharing(report: Report, server: farcall.Session) -> None:
    """Threads that spun while the cores are shared would cost about a third of the calls."""
    path, feed = minilm()
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(farcall.connect(server.address, server.token)) for _ in "ab"
        ]
        first, second = (session.load(path)["main"] for session in sessions)

        def eight_calls(*models: farcall.Function) -> None:
            for future in [model.submit(**feed) for model in models * (8 // len(models))]:
                future.result()

        one, two = "MiniLM x8, one session", "MiniLM x8, two sessions"
        contenders = {one: partial(eight_calls, first), two: partial(eight_calls, first, second)}
        report.timings |= alternate(contenders, blocks=15, block_seconds=0.1, pause=0)
    report.ratio(two, one, at_most=1.10)


def run() -> Report:
    report = Report("Real models")
    models = {"MiniLM": (*minilm(), 0.15)}
    if find_spec("torch") and find_spec("transformers"):
        models["ResNet-50"] = (*resnet(), 0.3)
    else:
        print("no ResNet-50 rows: they need torch and transformers", file=sys.stderr)
    with farcall.launch() as server:
        for name, (path, feed, block_seconds) in models.items():
            compare_loads(report, name, server, farcall.load(path))
            compare_calls(report, name, server, path, feed, block_seconds)
        time_stopping(report, server)
        compare_sharing(report, server)
    return report


if __name__ == "__main__":
    main(run)
