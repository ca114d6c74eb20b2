"""Times contenders in alternating blocks, and reports ratios against their targets.

A benchmark module defines `run() -> Report` and ends with `main(run)`.
"""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Timing:
    """Seconds a call."""

    median: float
    p99: float
    calls: int

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        return cls(float(np.median(seconds)), float(np.percentile(seconds, 99)), len(seconds))


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


@dataclass
class Report:
    title: str
    timings: dict[str, Timing] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)

    def ratio(self, numerator: str, denominator: str, **target: float) -> None:
        value = self.timings[numerator].median / self.timings[denominator].median
        self.figures.append(Figure(f"{numerator} / {denominator}", value, **target))

    def as_json(self) -> dict[str, object]:
        return {**asdict(self), "figures": [asdict(f) | {"met": f.met} for f in self.figures]}

    def show(self) -> None:
        console = Console(markup=False, width=120)
        console.rule(self.title)
        timings = Table("contender", "median ms", "p99 ms", "calls")
        for name, t in self.timings.items():
            timings.add_row(name, f"{t.median * 1e3:.3f}", f"{t.p99 * 1e3:.3f}", str(t.calls))
        figures = Table("figure", "value", "target", "")
        for figure in self.figures:
            bounds = {"at most": figure.at_most, "at least": figure.at_least}
            target = ", ".join(f"{k} {v:g}" for k, v in bounds.items() if v is not None)
            verdict = target and ("met" if figure.met else "SHORT")
            figures.add_row(
                figure.name,
                f"{figure.value:.{5 if abs(figure.value) < 1e5 else 9}g}",
                target,
                verdict,
            )
        for table in (timings, figures):
            if table.rows:
                console.print(table)


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    *,
    blocks: int = 6,
    block_seconds: float = 0.4,
    pause: float = 0.2,
) -> dict[str, Timing]:
    """The pause lets a contender's spinning threads go to sleep before the next one is timed."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(blocks):
        for name, call in contenders.items():
            time.sleep(pause)
            call()
            block_end = time.perf_counter() + block_seconds
            while (start := time.perf_counter()) < block_end:
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: Timing.of(seconds) for name, seconds in samples.items()}


def main(run: Callable[[], Report]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", type=Path, help="also write the report to this file")
    arguments = parser.parse_args()
    report = run()
    report.show()
    if arguments.json:
        arguments.json.write_text(json.dumps(report.as_json(), indent=2))
