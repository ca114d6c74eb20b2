"""Generate Python from the .proto files. With --check, fail if the committed code differs."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent


def generate(destination: Path) -> None:
    sources = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.proto"))
    plugins = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    outputs = [f"--python_out={destination}", f"--mypy_out=quiet:{destination}"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources],
        cwd=ROOT,
        env={**os.environ, "PATH": plugins},
        check=True,
    )


def generated_files(root: Path) -> dict[Path, bytes]:
    paths = [*root.rglob("*_pb2.py"), *root.rglob("*_pb2.pyi")]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh, committed = generated_files(Path(folder)), generated_files(ROOT)
    stale = sorted(str(p) for p in fresh | committed if fresh.get(p) != committed.get(p))
    if stale:
        sys.exit(f"generated code is stale; run `make protos`: {', '.join(stale)}")


if __name__ == "__main__":
    if "--check" in sys.argv:
        check()
    else:
        generate(ROOT.resolve())
