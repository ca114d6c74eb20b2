"""Immutable bytes, named by their SHA-256."""

import hashlib
import mmap
import os
from os import PathLike
from pathlib import Path
from typing import TypeAlias

Buffer: TypeAlias = bytes | bytearray | memoryview | mmap.mmap


class Blob:
    """`digest`, where given, is trusted. `path` is set only if the blob is that whole file."""

    __slots__ = ("_digest", "data", "path")

    def __init__(self, data: Buffer, digest: str | None = None, path: Path | None = None) -> None:
        view = memoryview(data)
        self.data = view.toreadonly().cast("B") if view.nbytes else memoryview(b"")
        self.path = path
        self._digest = digest

    @classmethod
    def map_file(cls, path: str | PathLike[str], digest: str | None = None) -> "Blob":
        """The file's bytes, mapped into memory. It must not be rewritten in place meanwhile."""
        path = Path(path).absolute()
        with path.open("rb") as file:
            return cls(cls.map_descriptor(file.fileno()).data, digest, path)

    @classmethod
    def map_descriptor(cls, descriptor: int, digest: str | None = None) -> "Blob":
        """Like `map_file`. The descriptor may be closed afterwards."""
        if os.lseek(descriptor, 0, os.SEEK_END) == 0:  # An empty file cannot be mapped.
            return cls(b"", digest)
        return cls(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), digest)

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def digest(self) -> str:
        if self._digest is None:
            self._digest = hashlib.sha256(self.data).hexdigest()
        return self._digest

    def __repr__(self) -> str:
        return f"<Blob of {self.size} bytes>"
