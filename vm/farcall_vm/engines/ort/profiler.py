"""Operator spans from ONNX Runtime's trace."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from farcall_vm.context import Span


class Run(NamedTuple):
    end_ns: int
    record: Callable[[Span], None] | None


def report_operators(trace: Path, runs: Sequence[Run]) -> None:
    """Give each run's operators to its `record`.

    The trace lists events as they end, on a clock of its own. Each run's end ties that to ours.
    """
    remaining = iter(runs)
    operators = []
    for event in json.loads(trace.read_text("utf-8", errors="replace"), strict=False):
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            operators.append(event)
        elif event["name"] == "model_run" and (run := next(remaining, None)):
            origin = run.end_ns - 1000 * (event["ts"] + event["dur"])
            if run.record is not None:
                for operator in operators:
                    start = origin + 1000 * operator["ts"]
                    end = start + 1000 * operator["dur"]
                    run.record(Span("operator", operator["args"]["op_name"], start, end))
            operators = []
