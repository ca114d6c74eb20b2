"""Runs benchmarks one after another, each in a fresh process, and gathers their reports."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

ALL = [
    "calls", "transfers", "models", "generation", "serving", "vm_chain", "vm_load", "sessions",
    "soak", "overload", "pool", "replicas", "npbench", "triton", "streams", "chat",
    "sandbox", "bystanders",
]  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("names", nargs="*", default=ALL, help=f"of {', '.join(ALL)}")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    arguments = parser.parse_args()
    reports, failed = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            path = Path(folder, "report.json")
            if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", "--json", path]):
                failed.append(name)
            else:
                reports[name] = json.loads(path.read_text())
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(reports, indent=2))
    print(json.dumps(reports))
    for name, report in reports.items():
        for figure in report["figures"]:
            if not figure["met"]:
                print(f"short: {name}: {figure['name']} is {figure['value']:.3g}", file=sys.stderr)
    for name in failed:
        print(f"failed: {name}", file=sys.stderr)
    return bool(failed)


sys.exit(main())
