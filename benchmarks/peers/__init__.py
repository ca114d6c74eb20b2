"""What farcall is compared with. Each peer's server runs in a process of its own."""

import subprocess
import sys
from contextlib import ExitStack


def start(stack: ExitStack, peer: str, *arguments: object) -> str:
    """The address of a peer that prints its port, and serves until `stack` closes its input."""
    command = [sys.executable, "-m", f"{__name__}.{peer}", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    return f"127.0.0.1:{int(process.stdout.readline())}"
