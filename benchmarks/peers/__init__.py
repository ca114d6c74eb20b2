"""What farcall is compared with. Each peer's server runs in a process of its own."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def served_by(module: str, *arguments: str) -> Iterator[str]:
    """The address of a peer that prints its port, and serves until its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-m", module, *arguments], text=True, **pipes
    ) as process:
        yield f"127.0.0.1:{int(process.stdout.readline())}"
