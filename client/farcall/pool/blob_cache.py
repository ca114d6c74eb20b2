"""The executables that have been sent to a worker, as files in its scratch folder."""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable

_FOLDER = "farcall-blobs"
_KEEP_UNUSED = 600.0


class BlobCache:
    """The blobs that a pool's node has received, kept while they are in use."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / _FOLDER
        self._folder.mkdir(exist_ok=True, mode=0o700)
        self._neighbours = scratch.parent

    def find_missing(self, digests: Collection[str]) -> list[str]:
        """Also marks the blobs as in use, and makes room if some are to come."""
        missing = [digest for digest in digests if not self._find(digest)]
        for path in self._folder.iterdir() if missing else ():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _KEEP_UNUSED:
                    path.unlink()
        return missing

    def append(self, sender: str, digest: str, size: int, piece: bytes) -> None:
        partial = self._folder / f"{digest}.{sender}"
        try:
            with partial.open("ab") as file:
                file.write(piece)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        if partial.stat().st_size == size:
            partial.replace(self._folder / digest)

    def load(self, digest: str) -> Executable:
        return Executable.from_blobs(digest, lambda name: Blob.map_file(self._folder / name, name))

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _find(self, digest: str) -> bool:
        path = self._folder / digest
        if not path.exists():
            # Dask puts the scratch folders of a host's workers side by side.
            for copy in self._neighbours.glob(f"*/{_FOLDER}/{digest}"):
                with suppress(OSError):
                    path.hardlink_to(copy)
                    break
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        return True
