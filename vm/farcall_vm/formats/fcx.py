"""The .fcx file: a header, a table of blobs, and the blobs, aligned so that they can be mapped."""

import struct
from collections.abc import Iterator

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidExecutable
from farcall_vm.formats.messages import check_version
from farcall_vm.wire.tensors import ALIGNMENT

# As in PNG, these bytes do not survive a transfer as text.
MAGIC = b"\x89FCX\r\n\x1a\n"
VERSION = 1
_HEADER = struct.Struct("<8sII")  # magic, version, number of blobs
_ENTRY = struct.Struct("<32sQ")  # SHA-256, size


def write_fcx(exe: Executable) -> Iterator[bytes | memoryview]:
    """The file's bytes, in pieces. The first blob is the `Executable` message."""
    blobs = exe.blobs()
    yield _HEADER.pack(MAGIC, VERSION, len(blobs))
    for digest, blob in blobs.items():
        yield _ENTRY.pack(bytes.fromhex(digest), blob.size)
    position = _HEADER.size + len(blobs) * _ENTRY.size
    for blob in blobs.values():
        padding = -position % ALIGNMENT
        yield bytes(padding)
        yield blob.data
        position += padding + blob.size


def read_fcx(data: bytes | memoryview) -> Executable:
    """The executable, whose blobs are views of `data`. Every byte is checked."""
    data = memoryview(data)
    _need(data, _HEADER.size)
    magic, version, count = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise InvalidExecutable("the file does not start like an .fcx file")
    check_version("the file", version, VERSION)
    position = _HEADER.size + count * _ENTRY.size
    _need(data, position)

    entries: list[tuple[str, Blob]] = []
    for digest, size in _ENTRY.iter_unpack(data[_HEADER.size : position]):
        start = position + -position % ALIGNMENT
        _need(data, start + size)
        if any(data[position:start]):
            raise _corrupt(f"the padding at byte {position} is not zero")
        position = start + size
        entries.append((digest.hex(), Blob(data[start:position])))
    if position != len(data) or not entries:
        raise _corrupt(f"its {count} blobs end at byte {position} of {len(data)}")
    for index, (digest, blob) in enumerate(entries):
        if blob.digest != digest:
            raise _corrupt(f"blob {index} does not match its SHA-256")

    blobs = dict(entries)

    def fetch(digest: str) -> Blob:
        if digest not in blobs:
            raise _corrupt(f"it lacks blob {digest}")
        return blobs[digest]

    return Executable.from_blobs(entries[0][0], fetch)


def _need(data: memoryview, size: int) -> None:
    if len(data) < size:
        raise InvalidExecutable(
            f"the file is truncated or corrupt: it has {len(data)} bytes, but needs at least {size}"
        )


def _corrupt(problem: str) -> InvalidExecutable:
    return InvalidExecutable(f"the file is corrupt: {problem}")
