"""`farcall profile`: where one call's time goes."""

import json
from pathlib import Path
from typing import Annotated

import typer

from farcall_cli.array_files import check_destination
from farcall_cli.workload import AsJson, Workload


def profile(
    workload: Workload,
    trace: Annotated[Path | None, typer.Option(help="Save a trace that Perfetto opens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a call's time by function, kernel and ONNX operator."""
    if trace is not None:
        check_destination(trace)
    with workload.start() as job:
        report = job.machine().profile(job.name, *job.arguments)
    if trace is not None:
        report.save(trace)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
