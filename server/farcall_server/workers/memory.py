"""The memory that the front shares with its workers. None of it has a name, so none can leak."""

import mmap
import os
from enum import IntEnum

import psutil

from farcall_session.arena import ARENA_SIZE, Arena
from farcall_vm.errors import ResourceExhausted
from farcall_vm.memory_files import create_memory_file, fix_size


def create_memory(name: str, size: int) -> int:
    descriptor = create_memory_file(f"farcall-{name}")
    fix_size(descriptor, size)
    return descriptor


def create_arenas(*names: str) -> tuple[list[int], list[Arena]]:
    descriptors = []
    try:
        for name in names:
            descriptors.append(create_memory(name, ARENA_SIZE))
        return descriptors, list(map(Arena, descriptors))
    except OSError as error:
        for descriptor in descriptors:
            os.close(descriptor)
        raise ResourceExhausted(
            f"the server has no room for another worker, which takes open files (ulimit -n): "
            f"{error.strerror}"
        ) from None


def bytes_in_use(descriptor: int) -> int:
    return os.fstat(descriptor).st_blocks * 512


def private_memory(process: psutil.Process) -> int:
    usage = process.memory_info()
    return usage.rss - usage.shared


class Gauge(IntEnum):
    """What a worker shows the front, which can read it even when the worker is stuck or dead."""

    READY = 0
    LAST_STARTED = 1  # the highest request id that has begun to run
    RUNNING = 2  # a request id, or 0
    RUNNING_SINCE = 3  # time.monotonic_ns
    HANDLES = 4
    TENSOR_MEMORY = 5
    LOADING = 15  # 1 while an executable is being loaded
    # A model's worker starts requests out of order: how many it started last, and then their ids.
    STARTED_TOGETHER = 64


def map_gauges(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, mmap.PAGESIZE)).cast("Q")
