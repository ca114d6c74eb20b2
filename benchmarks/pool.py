"""MiniLM mapped over two one-core devices, against one of them and against a plain session."""

from collections import deque

import farcall
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.models import minilm

ONE_CORE = "llvm -num-cores=1"
INPUTS = 100
TINY_INPUTS = 5000


def run() -> Report:
    path, feed = minilm()
    model, echo = farcall.load(path), farcall.assemble("function main(x)\n Ret r0")
    report = Report(f"A pool's map of {INPUTS} MiniLM inputs, from first input to last result")
    with farcall.Pool(target=[ONE_CORE] * 2) as pool, farcall.launch(target=ONE_CORE) as session:
        vm = session.load(model)

        def mapped(exe: farcall.Executable, inputs: list[object], target: str) -> None:
            deque(pool.map(exe, "main", inputs, target=target, progress=False), 0)

        report.timings = alternate(
            {
                "plain session": lambda: deque((vm(**feed) for _ in range(INPUTS)), 0),
                "one device": lambda: mapped(model, [feed] * INPUTS, "llvm:0"),
                "two devices": lambda: mapped(model, [feed] * INPUTS, "llvm"),
            },
            blocks=3,
            block_seconds=0.01,
        )
        tiny = alternate({"echo": lambda: mapped(echo, [1] * TINY_INPUTS, "llvm")}, blocks=2)
    report.ratio("one device", "two devices", at_least=1.6)
    report.ratio("one device", "plain session")
    report.figures.append(Figure("empty calls a second", TINY_INPUTS / tiny["echo"].median))
    return report


if __name__ == "__main__":
    main(run)
