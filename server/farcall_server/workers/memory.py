"""The memory that the front shares with its workers. None of it has a name, so none can leak."""

import _thread
import ctypes
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import psutil

from farcall_server.workers.space import LARGE_PAYLOAD
from farcall_session.arena import ARENA_SIZE, Arena
from farcall_vm.errors import ResourceExhausted
from farcall_vm.memory_files import bytes_in_use, create_memory_file, fix_size, unmap_pages

# What a process may use beyond its limit.
INTERPRETER_MEMORY = 16 << 20
# This takes some milliseconds, in which no other thread can map memory.
_UNMAPPED_AT_ONCE = 64 << 20


def create_memory(name: str, size: int) -> int:
    descriptor = create_memory_file(f"farcall-{name}")
    fix_size(descriptor, size)
    return descriptor


def create_arenas(*names: str) -> tuple[list[int], list[Arena]]:
    descriptors = []
    try:
        for name in names:
            descriptors.append(create_memory(name, ARENA_SIZE))
        return descriptors, [Arena(descriptor, _unmap) for descriptor in descriptors]
    except OSError as error:
        for descriptor in descriptors:
            os.close(descriptor)
        raise no_room(error) from None


def _unmap(address: int, size: int) -> None:
    """A mapping's last view may die on the event loop, and with it all of the file's pages."""

    def unmap() -> None:
        for start in range(0, size, _UNMAPPED_AT_ONCE):
            unmap_pages(address + start, min(size - start, _UNMAPPED_AT_ONCE))

    if size <= _UNMAPPED_AT_ONCE:
        return unmap()
    try:
        _thread.start_new_thread(unmap, ())  # `threading` takes locks, as no finaliser may.
    except RuntimeError:
        unmap()


def close_arenas(descriptors: list[int], arenas: list[Arena]) -> None:
    """Being the last to close takes time for each page."""

    def close() -> None:
        for arena in arenas:
            arena.close()
        for descriptor in descriptors:
            os.close(descriptor)

    if sum(map(bytes_in_use, descriptors)) < LARGE_PAYLOAD:
        return close()
    threading.Thread(target=close, daemon=True).start()


def trim_heap() -> None:
    """Give back the free pages that glibc's malloc keeps. Other threads run meanwhile."""
    with suppress(AttributeError):  # musl has no such function.
        ctypes.CDLL(None).malloc_trim(0)


def no_room(error: OSError) -> ResourceExhausted:
    return ResourceExhausted(
        f"the server has no room for another worker, which takes open files (ulimit -n): "
        f"{error.strerror}"
    )


def in_transit(descriptors: Iterable[int], warm_size: int) -> int:
    """The bytes in a session's shared memory that count against its limit."""
    return sum(max(bytes_in_use(each) - warm_size, 0) for each in descriptors)


def private_memory(process: psutil.Process) -> int:
    usage = process.memory_info()
    return usage.rss - usage.shared


# Making one costs more than reading its memory, which goes by the id alone.
_process = lru_cache(1024)(psutil.Process)


def memory_beyond(base: int, pid: int) -> int:
    """A child's private memory. It is 0 without a child, or without a descriptor to read it by."""
    try:
        return max(0, private_memory(_process(pid)) - base) if pid else 0
    except (OSError, psutil.Error):
        return 0
