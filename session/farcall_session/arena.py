"""Shared memory that payloads pass through, divided up by whichever process writes them."""

import bisect
import mmap
import os
import weakref
from collections.abc import Callable, Iterable

from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.memory_files import bytes_in_use, discard_pages, map_pages, unmap_pages

# A page costs nothing until it is written.
ARENA_SIZE = 128 << 30
_HALF_SIZE = ARENA_SIZE // 2
_SMALLEST_MAPPING = 16 << 20
_STEP = 64 << 20  # Giving this much back takes about 10 ms.
# The front writes to the upper half. The lower holds a client's requests or a worker's replies.
CLIENT_HALF = WORKER_HALF = range(_HALF_SIZE)
FRONT_HALF = range(_HALF_SIZE, ARENA_SIZE)


def warm_size(max_session_memory: int) -> int:
    """How much stays mapped between calls. Writing to fresh pages is several times slower."""
    return min(256 << 20, max_session_memory // 8) // mmap.PAGESIZE * mmap.PAGESIZE


class Arena:
    """One process's way into the shared memory, mapped as far as each half has been used.

    Many Arm boards give a process only 512 GiB of addresses, which four whole arenas would fill.
    """

    def __init__(self, descriptor: int, unmap: Callable[[int, int], None] = unmap_pages) -> None:
        self._unmap = unmap
        self._descriptor = os.dup(descriptor)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self._halves = [memoryview(bytearray())] * 2

    def view(self, offset: int, size: int) -> memoryview:
        half, start = divmod(offset, _HALF_SIZE)
        end = start + size
        if half > 1 or end > _HALF_SIZE:
            raise InvalidArgument(f"a payload of {size} bytes at {offset} is outside shared memory")
        if end > len(mapped := self._halves[half]):
            mapped = self._halves[half] = self._map(half, end)
        return mapped[start:end]

    def discard(self, start: int, end: int) -> None:
        """Give the pages back to the system."""
        while start < end:
            start = self.discard_step(start, end)

    def discard_step(self, start: int, end: int) -> int:
        """Give back the first of the pages, and say where the rest begin.

        During a step nobody can unmap the file, and a process that waits to can map nothing.
        """
        if end - start > _STEP and bytes_in_use(self._descriptor) > _STEP:
            end = start + _STEP
        discard_pages(self._descriptor, start, end - start)
        return end

    def close(self) -> None:
        """Let go of the mappings, each of which ends when the last view of it does."""
        del self._halves, self._descriptor
        self._close()

    def _map(self, half: int, needed: int) -> memoryview:
        size = max(_SMALLEST_MAPPING, 1 << (needed - 1).bit_length())
        try:
            return map_pages(self._descriptor, half * _HALF_SIZE, size, self._unmap)
        except OSError as error:
            raise ResourceExhausted(
                f"cannot map {size:,} bytes for tensors in transit (ulimit -v): {error.strerror}"
            ) from None


class Allocator:
    """An arena's free ranges. The lowest is used first, so that warm pages serve every call."""

    def __init__(
        self, arena: Arena, span: range, warm: int, taken: Iterable[tuple[int, int]] = ()
    ) -> None:
        self._arena = arena
        self._warm_end = span.start + warm
        self._sizes = {offset: _whole_pages(size) for offset, size in sorted(taken)}
        self.used = sum(self._sizes.values())
        starts = [span.start, *(offset + size for offset, size in self._sizes.items())]
        self.gaps = list(zip(starts, [*self._sizes, span.stop], strict=True))

    def allocate(self, size: int) -> int:
        size = _whole_pages(size)
        for position, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[position : position + 1] = [(start + size, end)] * (start + size < end)
                self._sizes[start] = size
                self.used += size
                return start
        raise ResourceExhausted(f"no room for {size} more bytes of tensors in transit")

    def free(self, offset: int) -> None:
        start, end = offset, offset + self._sizes.pop(offset)
        self.used -= end - start
        self._arena.discard(max(start, self._warm_end), end)
        first = last = bisect.bisect(self.gaps, (start, end))
        if first > 0 and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]

    def discard_free_pages(self) -> None:
        for start, end in self.gaps:
            self._arena.discard(start, end)


def _whole_pages(size: int) -> int:
    return -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
