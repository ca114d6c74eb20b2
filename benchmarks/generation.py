"""distilgpt2's greedy generation: a script on a server, against loops in and beside the client."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import onnxruntime

import farcall
from benchmarks.harness import Figure, Report, alternate, main
from examples.generate import EMPTY_CACHE, build, onnx_path
from tests.support.relay import Relay

PROMPT = np.array([464, 1266, 835, 284, 2193, 257, 3303, 318])
TOKENS = 24
ROUND_TRIP = 0.010


def in_process(model: onnxruntime.InferenceSession) -> list[int]:
    names = [value.name for value in model.get_inputs()]
    ids, cache, tokens = PROMPT[None], EMPTY_CACHE, []
    for _ in range(TOKENS):
        logits, *cache = model.run(None, dict(zip(names, (ids, *cache), strict=True)))
        tokens.append(int(logits.argmax()))
        ids = np.array([tokens[-1:]])
    return tokens


def scripted(generate: farcall.Function) -> list[int]:
    return list(generate.stream(PROMPT, TOKENS))


def client_driven(step: farcall.Function) -> list[int]:
    """At its best: the cache stays behind handles, and only the logits come back."""
    ids, cache, tokens = PROMPT[None], EMPTY_CACHE, []
    for _ in range(TOKENS):
        logits, *cache = step(ids, *cache)
        tokens.append(int(logits.argmax()))
        ids = np.array([tokens[-1:]])
    return tokens


def check(contender: Callable[[], list[int]], expected: list[int]) -> None:
    assert contender() == expected, "the contenders' tokens differ"


def run() -> Report:
    report = Report(f"Generating {TOKENS} tokens with distilgpt2")
    script = build(farcall.load(onnx_path()))
    with ExitStack() as stack:
        server = stack.enter_context(farcall.launch(shared_memory=False))
        relay = stack.enter_context(Relay(server.address, round_trip=ROUND_TRIP))
        far = stack.enter_context(farcall.connect(relay.address, server.token))

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = server.targets[0].attrs["num-cores"]
        peer = onnxruntime.InferenceSession(onnx_path(), options, ["CPUExecutionProvider"])
        contenders: dict[str, Callable[[], list[int]]] = {"in process": partial(in_process, peer)}
        for suffix, session in (("", server), (", 10 ms away", far)):
            machine = session.load(script)
            generate = machine.options(keep=True)
            # The linked model is the function "main".
            step = machine["main"].options(keep=[False] + [True] * len(EMPTY_CACHE))
            contenders[f"script{suffix}"] = partial(scripted, generate)
            contenders[f"client loop{suffix}"] = partial(client_driven, step)

        expected = in_process(peer)
        checks = {name: partial(check, each, expected) for name, each in contenders.items()}
        # Each block is one generation to warm up and one that is timed.
        report.timings = alternate(checks, blocks=5, block_seconds=0.01, pause=0.1)

    speeds = {name: TOKENS / timing.median for name, timing in report.timings.items()}
    report.figures += [Figure(f"{name}, tokens a second", speed) for name, speed in speeds.items()]
    for name, base, least in [
        ("script", "in process", 0.9),
        ("script, 10 ms away", "script", 0.9),
        ("client loop", "in process", None),
        ("client loop, 10 ms away", "client loop", None),
    ]:
        ratio = speeds[name] / speeds[base]
        report.figures.append(Figure(f"speed of {name} / {base}", ratio, at_least=least))
    return report


if __name__ == "__main__":
    main(run)
