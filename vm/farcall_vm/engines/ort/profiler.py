"""Operator spans from ONNX Runtime's trace."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from farcall_vm.context import Span

log = logging.getLogger(__name__)


class Run(NamedTuple):
    end_ns: int
    record: Callable[[Span], None] | None


def report_operators(trace: Path, runs: Sequence[Run]) -> None:
    """Give each run's operators to its `record`.

    The trace has a clock of its own. Each run's end ties that to ours.
    """
    traced = list(_traced_runs(trace))
    # The engine stops tracing at a million events, and counts of some runs would pass for all.
    if len(traced) != len(runs):
        log.warning("a profile has no operators: too many, or no room in %s", trace.parent.parent)
        return
    for run, (end_us, operators) in zip(runs, traced, strict=True):
        if run.record is not None:
            for name, start_us, duration_us in operators:
                start = run.end_ns - 1000 * (end_us - start_us)
                run.record(Span("operator", name, start, start + 1000 * duration_us))


def _traced_runs(trace: Path) -> Iterator[tuple[int, list[tuple[str, int, int]]]]:
    """Events come as they end, one to a line. Parsed all at once, they can take gigabytes."""
    operators = []
    with trace.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for line in lines:
            if not (line.startswith("{") and line.endswith("\n")):  # A full disk cuts one short.
                continue
            event = json.loads(line.rstrip(",\n"), strict=False)
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                operators.append((event["args"]["op_name"], event["ts"], event["dur"]))
            elif event["name"] == "model_run":
                yield event["ts"] + event["dur"], operators
                operators = []
