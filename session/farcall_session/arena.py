"""Shared memory that payloads pass through, divided up by whichever process writes them."""

import bisect
import mmap
from collections.abc import Iterable

from farcall_vm.errors import InvalidArgument, ResourceExhausted

# Address space, not memory: a page costs nothing until it is written.
ARENA_SIZE = 128 << 30
# The front writes to the upper half. The lower holds a client's requests or a worker's replies.
CLIENT_HALF = WORKER_HALF = range(ARENA_SIZE // 2)
FRONT_HALF = range(ARENA_SIZE // 2, ARENA_SIZE)


def warm_size(max_session_memory: int) -> int:
    """How much stays mapped between calls. Writing to fresh pages is several times slower."""
    return min(256 << 20, max_session_memory // 8) // mmap.PAGESIZE * mmap.PAGESIZE


class Arena:
    """One mapping of the shared memory."""

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, ARENA_SIZE)
        self._view = memoryview(self._mapping)

    def view(self, offset: int, size: int) -> memoryview:
        if offset + size > ARENA_SIZE:
            raise InvalidArgument(f"a payload of {size} bytes at {offset} is outside shared memory")
        return self._view[offset : offset + size]

    def discard(self, start: int, end: int) -> None:
        """Give the pages back to the system."""
        if start < end:
            self._mapping.madvise(mmap.MADV_REMOVE, start, end - start)

    def close(self) -> None:
        """Let go of the mapping, which ends when the last view of it does."""
        del self._mapping, self._view


class Allocator:
    """Hands out the lowest free range, so that the same warm pages serve call after call."""

    def __init__(
        self, arena: Arena, span: range, warm: int, taken: Iterable[tuple[int, int]] = ()
    ) -> None:
        self._arena = arena
        self._warm_end = span.start + warm
        self._sizes = {offset: _whole_pages(size) for offset, size in sorted(taken)}
        self.used = sum(self._sizes.values())
        starts = [span.start, *(offset + size for offset, size in self._sizes.items())]
        self._gaps = list(zip(starts, [*self._sizes, span.stop], strict=True))

    def allocate(self, size: int) -> int:
        size = _whole_pages(size)
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[position : position + 1] = [(start + size, end)] * (start + size < end)
                self._sizes[start] = size
                self.used += size
                return start
        raise ResourceExhausted(f"no room for {size} more bytes of tensors in transit")

    def free(self, offset: int) -> None:
        start, end = offset, offset + self._sizes.pop(offset)
        self.used -= end - start
        self._arena.discard(max(start, self._warm_end), end)
        first = last = bisect.bisect(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]

    def discard_free_pages(self) -> None:
        for start, end in self._gaps:
            self._arena.discard(start, end)


def _whole_pages(size: int) -> int:
    return -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
