"""The files that the front gives a worker: its blobs, its folder and prepared kernels."""

import asyncio
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from farcall_server.scratch import remove_tree
from farcall_server.workers.confinement import WorkerFolder
from farcall_server.workers.questions import MAX_BLOBS_AT_ONCE
from farcall_vm.errors import NotFound, PermissionDenied, ResourceExhausted, Unavailable


class Blobs:
    """The blobs in one folder that a process may read. `allowed` gives their digests."""

    def __init__(self, folder: Path, allowed: Callable[[], Collection[str]]) -> None:
        self.folder = folder
        self._allowed = allowed

    def check(self, digests: Sequence[str]) -> None:
        if others := set(digests).difference(self._allowed()):
            raise PermissionDenied(f"blob {others.pop():.64} is none that this worker has loaded")

    def open(self, digests: Sequence[str]) -> list[int]:
        """Descriptors that can only read."""
        if len(digests) > MAX_BLOBS_AT_ONCE:
            raise ValueError("too many at once")
        self.check(digests)
        descriptors: list[int] = []
        try:
            for digest in digests:
                descriptors.append(os.open(f"{self.folder}/{digest}", os.O_RDONLY))
        except OSError as error:
            for descriptor in descriptors:
                os.close(descriptor)
            if error.errno == errno.ENOENT:
                raise NotFound(f"blob {digest} is not in the store; upload it") from None
            kind = ResourceExhausted if error.errno in (errno.EMFILE, errno.ENFILE) else Unavailable
            raise kind(f"the server cannot open blob {digest}: {error.strerror}") from None
        return descriptors


def create_folder(parent: Path) -> WorkerFolder:
    """On a full disk it may not exist, and only what needs scratch space then fails."""
    folder = WorkerFolder(parent / secrets.token_hex(16))
    with suppress(OSError):
        folder.path.mkdir(0o700, parents=True)
        folder.scratch.mkdir()
        folder.prepared.mkdir()
    return folder


def remove_later(path: Path) -> None:
    with suppress(RuntimeError):  # The server is stopping, and clears the store's scratch itself.
        asyncio.get_running_loop().run_in_executor(None, remove_tree, path)


def link_folder(source: Path, destination: Path) -> None:
    """Give the same files a second folder, or copies where the file system has no links."""
    shutil.rmtree(destination, ignore_errors=True)
    files = list(source.iterdir())
    destination.mkdir()
    for path in files:
        try:
            os.link(path, destination / path.name)
        except OSError:
            shutil.copyfile(path, destination / path.name)
