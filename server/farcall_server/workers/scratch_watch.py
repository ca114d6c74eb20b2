"""The limit on what a confined process keeps in its scratch folder, enforced from outside."""

import asyncio
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from farcall_vm.errors import Error, ResourceExhausted

MAX_SCRATCH_SIZE = 2 << 30
MAX_SCRATCH_FILES = 65_536
MAX_SCRATCH_DEPTH = 32
# The pause after a round is many times as long as the round, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_FACTOR = 0.5, 5.0, 50


class Writer(NamedTuple):
    """A process with a scratch folder."""

    pid: int
    kill: Callable[[Error], None]
    max_size: int = MAX_SCRATCH_SIZE


class ScratchWatch:
    """Measures the folders of `writers` in a thread, and kills those that keep too much."""

    def __init__(self) -> None:
        self.writers: dict[Path, Writer] = {}

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            if writers := list(self.writers.items()):
                for writer, what in await asyncio.to_thread(_offenders, writers):
                    reason = f"the worker was killed because its scratch folder held {what}"
                    writer.kill(ResourceExhausted(reason))
            pause = _PAUSE_FACTOR * (time.monotonic() - began)
            await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _offenders(writers: list[tuple[Path, Writer]]) -> list[tuple[Writer, str]]:
    return [(writer, what) for folder, writer in writers if (what := excess(folder, writer))]


def excess(folder: Path, writer: Writer) -> str:
    """What is too much in the folder, in words, or nothing."""
    size = 0
    try:
        for count, found in enumerate(chain(_walk(str(folder)), _deleted(folder, writer.pid))):
            size += max(found.st_size, found.st_blocks * 512)
            if size > writer.max_size:
                return f"more than {writer.max_size:,} bytes"
            if count == MAX_SCRATCH_FILES:
                return f"more than {MAX_SCRATCH_FILES:,} files"
    except _Unmeasurable as error:
        return str(error)
    return ""


class _Unmeasurable(Exception):
    """Something in a scratch folder that could hide any amount."""


def _walk(name: str, parent: int | None = None, depth: int = 0) -> Iterator[os.stat_result]:
    """By descriptors, since the process may swap a folder for a link at any moment."""
    if depth > MAX_SCRATCH_DEPTH:
        raise _Unmeasurable(f"folders nested more than {MAX_SCRATCH_DEPTH} deep")
    folder = None
    try:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield (found := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(found.st_mode):
                        yield from _walk(entry.name, folder, depth + 1)
    except PermissionError:
        raise _Unmeasurable("a folder that cannot be read") from None
    except OSError:  # It has just changed, or the front is out of descriptors.
        pass
    finally:
        if folder is not None:
            os.close(folder)


def _deleted(folder: Path, pid: int) -> Iterator[os.stat_result]:
    """The folder's files that have lost their names, as `tempfile`'s do, but are still open."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        inside = os.path.realpath(folder) + "/"
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor).startswith(inside) and not descriptor.stat().st_nlink:
                    yield descriptor.stat()
