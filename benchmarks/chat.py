"""SmolLM2-135M's greedy generation: a published loop for one user, against loops batched by hand.

Each user has a session and a thread. Rates count new tokens, over times that include the prompts.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import farcall
from benchmarks.harness import Figure, Report, Timing, main
from benchmarks.peers import llama_cpp
from examples import chat

PRECISIONS = "fp32", "int4"
USERS, PROMPT, COUNT, LONG_PROMPT = 8, 32, 48, 1000
ROUNDS, RAGGED_ROUNDS, PROMPT_ROUNDS = {1: 11, USERS: 5}, 2, 3
PAUSE = 0.2
TEXT = (
    "The lighthouse stood on a rock two miles from the shore, and its keeper rowed to the village "
    "once a week for bread, oil and letters. In winter the sea was often too rough for that, so he "
    "kept a garden in boxes behind the glass, and wrote down the names of the ships that passed. "
    "One morning in March he saw a sail that was not in any of his books, and he began to wonder "
    "who had sent it, what it carried, and why it had come so far north before the ice had gone. "
)


class Request(NamedTuple):
    prompt: np.ndarray
    count: int = COUNT
    arrival: float = 0.0  # seconds after the start


def greedy(decoder: farcall.Executable, piece: int) -> farcall.Executable:
    """The example's loop, on tokens and with no stop token, so that all contenders do the same."""

    @farcall.script(inputs={"prompt": "int64[tokens]"})
    def generate(prompt, count):
        cache, unread = chat.EMPTY_CACHE, prompt.tolist()
        for _ in range(count):
            logits, cache = chat.read(decoder, unread, cache, piece)
            unread = [int(logits.argmax())]
            yield unread[0]

    return generate


def by_hand(model: onnxruntime.InferenceSession, requests: Sequence[Request]) -> list[list[int]]:
    """One batch from start to end, which takes requests of equal lengths."""
    names = [value.name for value in model.get_inputs()]
    ids, seen, steps = np.stack([request.prompt for request in requests]), 0, []
    cache = [empty.repeat(len(ids), axis=0) for empty in chat.EMPTY_CACHE]
    for _ in range(requests[0].count):
        seen += ids.shape[1]
        mask = np.ones((len(ids), seen), np.int64)
        logits, *cache = model.run(None, dict(zip(names, (ids, mask, *cache), strict=True)))
        steps.append(ids := logits[:, -1:].argmax(axis=2))
    return np.hstack(steps).tolist()


def served(users: Sequence[farcall.Model], requests: Sequence[Request]) -> list[list[int]]:
    def ask(model: farcall.Model, request: Request) -> list[int]:
        time.sleep(request.arrival)
        return list(model.stream(request.prompt, request.count))

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(ask, users, requests))


def gaps_beside(reader: farcall.Model, other: farcall.Model, text: np.ndarray) -> list[float]:
    """The reader's usual gap, its longest while the other's prompt is read, and that one's time."""
    times, usual = [], 16
    for _ in reader.stream(text[:PROMPT], LONG_PROMPT):
        times.append(time.perf_counter())
        if len(times) == usual:
            threads = ThreadPoolExecutor(1)
            call = threads.submit(timed, served, [other], [Request(text[:LONG_PROMPT], 1)])
            threads.shutdown(wait=False)
        elif len(times) > usual and call.done():
            break
    gaps = np.diff(times)
    return [np.median(gaps[: usual - 1]), gaps[usual - 1 :].max(), call.result()[0]]


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


class Contest:
    """One precision's contenders, and the report that their figures go into."""

    def __init__(self, stack: ExitStack, report: Report, precision: str) -> None:
        self.report, self.precision = report, precision
        folder = chat.export(precision)
        self.text = np.resize(farcall.load(folder / "tokenizer.json")(TEXT), 2 * LONG_PROMPT)
        self.gguf: Path | None = None
        if not llama_cpp.missing():
            self.gguf = llama_cpp.convert(chat.download(), precision, folder.parent)

        self.owner = owner = stack.enter_context(farcall.launch())
        script = greedy(chat.load_decoder(folder), chat.PIECES[precision])
        owner.publish("batched", script, max_batch=USERS)
        owner.publish("unbatched", script)
        sessions = [
            stack.enter_context(farcall.connect(owner.address, owner.token)) for _ in range(USERS)
        ]
        self.users = {
            name: [session.model(name) for session in sessions] for name in ("batched", "unbatched")
        }
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads = owner.targets[0].attrs["num-cores"]
        self.peer = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def add(self, name: str, value: float, **target: float | None) -> None:
        self.report.figures.append(Figure(f"{self.precision}, {name}", float(value), **target))

    def add_agreement(self, name: str, same: list[bool]) -> None:
        """Rounded weights and activations let a batch tip a close choice, so only fp32 must."""
        assert all(same) or self.precision != "fp32", f"{name}: the tokens differ"
        self.add(f"{name}: share of answers with the same tokens", np.mean(same))

    def together(self, users: int, at_least: float) -> float:
        """Equal requests that arrive at once. Returns the seconds of the loop in process."""
        name = f"{users} user{'s' * (users > 1)}"
        requests = [Request(self.text[7 * user :][:PROMPT], COUNT) for user in range(users)]
        contenders = {
            "in process": partial(by_hand, self.peer),
            "published": partial(served, self.users["batched"]),
        }
        for contender in contenders.values():
            contender([request._replace(count=4) for request in requests])
        seconds, tokens, same = defaultdict(list), {}, []
        for _ in range(ROUNDS[users]):
            for who, contender in contenders.items():
                time.sleep(PAUSE)
                took, tokens[who] = timed(contender, requests)
                seconds[who].append(took)
            same += [ours == theirs for ours, theirs in zip(*tokens.values(), strict=True)]
            if self.gguf:
                took = llama_cpp.seconds(self.gguf, self.threads, users, PROMPT, COUNT)
                seconds["llama.cpp"].append(took)

        for who, found in seconds.items():
            self.report.timings[f"{self.precision}, {name}, {who}"] = timing = Timing.of(found)
            self.add(f"{name}, {who}: tokens a second", users * COUNT / timing.median)
        for who in [who for who in seconds if who != "published"]:
            # Within each round, since the machine's speed drifts.
            ratio = np.median(np.divide(seconds[who], seconds["published"]))
            wanted = at_least if who == "in process" else None
            self.add(f"{name}: rate of published / {who}", ratio, at_least=wanted)
        self.add_agreement(name, same)
        return float(np.median(seconds["in process"]))

    def ragged(self, window: float) -> None:
        """Arrivals within `window` seconds. Each round has lengths of its own."""
        random = np.random.default_rng(0)
        seconds, tokens, same, total = defaultdict(float), {}, [], 0
        for _ in range(RAGGED_ROUNDS):
            requests = [
                Request(
                    self.text[random.integers(64) :][: random.integers(8, 2 * PROMPT)],
                    int(random.integers(COUNT // 2, 3 * COUNT // 2)),
                    random.uniform(0, window) * (user > 0),
                )
                for user in range(USERS)
            ]
            total += sum(request.count for request in requests)
            for who, users in self.users.items():
                time.sleep(PAUSE)
                took, tokens[who] = timed(served, users, requests)
                seconds[who] += took
            same += [ours == alone for ours, alone in zip(*tokens.values(), strict=True)]
        for who, took in seconds.items():
            self.add(f"ragged, {who}: tokens a second", total / took)
        ratio = seconds["unbatched"] / seconds["batched"]
        wanted = 2 if self.precision == "fp32" else None
        self.add("ragged: rate of batched / unbatched", ratio, at_least=wanted)
        self.add_agreement("ragged", same)

    def long_prompt(self) -> None:
        rounds = [gaps_beside(*self.users["batched"][:2], self.text) for _ in range(PROMPT_ROUNDS)]
        usual, longest, reading = max(rounds, key=lambda found: found[1] / found[0])
        whole, _ = timed(by_hand, self.peer, [Request(self.text[:LONG_PROMPT], 1)])
        self.add("usual gap, ms", usual * 1e3)
        self.add("longest gap beside a long prompt, ms", longest * 1e3)
        self.add("longest gap / usual gap", longest / usual, at_most=10)
        self.add("the long prompt, seconds", reading)
        self.add("the long prompt in process, alone and whole, seconds", whole)


def run() -> Report:
    report = Report(f"SmolLM2-135M, {PROMPT} tokens in and {COUNT} out")
    if missing := llama_cpp.missing():
        report.title += (
            f": no llama.cpp, since {missing[0]} is not on PATH (peers/install-llama-cpp)"
        )
    for precision in PRECISIONS:
        with ExitStack() as stack:
            contest = Contest(stack, report, precision)
            one_answer = contest.together(1, at_least=0.95)
            contest.together(USERS, at_least=0.8)
            contest.ragged(one_answer)
            contest.long_prompt()
            errors = [model.error for model in contest.owner.models()]
            assert not any(errors), errors
    return report


if __name__ == "__main__":
    main(run)
