"""Linux's nameless files in memory.

Python has `os.memfd_create` and `fcntl`'s seals only if it was built against a recent C library,
which conda-forge's is not, so this asks the library that is there at run time.
"""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable

# From memfd.h, fcntl.h and falloc.h, the same on every architecture.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_SEAL_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4
_KEEP_SIZE, _PUNCH_HOLE = 1, 2


def create_memory_file(name: str) -> int:
    """The descriptor of an empty file, whose name shows only in /proc."""
    return _checked(_libc().memfd_create(os.fsencode(name), _CLOSE_ON_EXEC | _ALLOW_SEALING))


def fix_size(descriptor: int, size: int) -> None:
    """Set the size for good, so that no holder of the file can give another a bus error."""
    import fcntl  # A client need not run on Unix.

    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEALS)


def bytes_in_use(descriptor: int) -> int:
    return os.fstat(descriptor).st_blocks * 512


def unmap_pages(address: int, size: int) -> None:
    _libc().munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))


def map_pages(
    descriptor: int, start: int, size: int, unmap: Callable[[int, int], None] = unmap_pages
) -> memoryview:
    """Shared and writable, until its last view dies. Unlike `mmap.mmap`, it takes no descriptor."""
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    address = _checked(
        _libc().mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_int64(start))
    )
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, unmap, address, size).atexit = False
    return memoryview(pages).cast("B")


def discard_pages(descriptor: int, start: int, size: int) -> None:
    span = ctypes.c_int64(start), ctypes.c_int64(size)
    _checked(_libc().fallocate(descriptor, _KEEP_SIZE | _PUNCH_HOLE, *span))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
