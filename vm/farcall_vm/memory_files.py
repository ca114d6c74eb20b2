"""Linux's nameless files in memory.

Python has `os.memfd_create` and `fcntl`'s seals only if it was built against a recent C library,
which conda-forge's is not, so this asks the library that is there at run time.
"""

import ctypes
import os

# From <linux/memfd.h> and <linux/fcntl.h>, the same on every architecture.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_SEAL_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


def create_memory_file(name: str) -> int:
    """The descriptor of an empty file, whose name shows only in /proc."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(os.fsencode(name), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def fix_size(descriptor: int, size: int) -> None:
    """Set the size for good, so that no holder of the file can give another a bus error."""
    import fcntl  # A client need not run on Unix.

    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEALS)
