"""Reading and replacing whole files, with farcall's errors."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.errors import Error, InvalidArgument, NotFound, PermissionDenied, ResourceExhausted

# Smaller files are read into memory, so that nothing depends on them afterwards.
MAP_FROM_SIZE = 16 << 20

_ERRORS: dict[int | None, type[Error]] = {
    errno.ENOENT: NotFound,
    errno.ENOTDIR: NotFound,
    errno.EACCES: PermissionDenied,
    errno.EPERM: PermissionDenied,
    errno.EROFS: PermissionDenied,
    errno.ENOSPC: ResourceExhausted,
    errno.EFBIG: ResourceExhausted,
}


@contextmanager
def file_errors(verb: str, path: Path) -> Iterator[None]:
    if "\0" in str(path):
        raise InvalidArgument(f"cannot {verb} {str(path)!r}: a path cannot hold a null character")
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(error.errno, InvalidArgument)
        raise kind(f"cannot {verb} {path}: {error.strerror or error}") from None


def read_file(path: Path) -> memoryview:
    with file_errors("read", path):
        if path.stat().st_size >= MAP_FROM_SIZE:
            return Blob.map_file(path).data
        if path.is_char_device():
            raise InvalidArgument(f"cannot read {path}: it is a device, not a file")
        return memoryview(path.read_bytes())


def replace_file(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as file:
        file.writelines(pieces)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Leave the old file or the whole new one. Mappings of the old one keep their contents."""
    with file_errors("write", path):
        if path.exists() and not path.is_file():  # A pipe or device is written to, never replaced.
            with path.open("wb") as stream:
                yield stream
            return
        destination = Path(os.path.realpath(path))
        temporary = destination.with_name(f".farcall-{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                if destination.exists():
                    shutil.copymode(destination, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)
