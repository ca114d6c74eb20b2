"""Shared memory that the front gives back without holding up its event loop."""

import asyncio
from bisect import bisect
from collections.abc import Iterable

from farcall_session.arena import FRONT_HALF, WORKER_HALF, Allocator, Arena
from farcall_session.frames import CHUNK_SIZE

# Giving back this much takes a few milliseconds.
LARGE_PAYLOAD = 8 << 20
# Fresh pages are slow, so a message of up to this size leaves its pages for the next.
LARGEST_KEPT_WARM = 32 << 20


class FrontSpace(Allocator):
    """An allocator of the front's half. It frees a large range a chunk at a time."""

    def __init__(self, arena: Arena, warm: int) -> None:
        super().__init__(arena, FRONT_HALF, warm)
        # A reply waits for these, or its caller's next call could be refused for their pages.
        self.freeing: set[asyncio.Task[None]] = set()
        self._sweeping: asyncio.Task[None] | None = None
        self._closed = False

    def free(self, offset: int, stays_warm: bool = True) -> None:
        if self._closed:
            return
        size = self._sizes[offset]
        start = max(offset, self._warm_end) if stays_warm else offset
        if offset + size - start < LARGE_PAYLOAD:
            return super().free(offset)
        self.used -= size
        self.freeing.add(task := asyncio.create_task(self._free(offset, start, size)))
        task.add_done_callback(self.freeing.discard)

    def discard_free_pages(self) -> None:
        """A step in each turn of the loop, since many workers may die at once."""
        if self._sweeping is not None:
            self._sweeping.cancel()
        self._sweeping = asyncio.create_task(self._sweep())

    def close(self) -> None:
        """What is left goes with the arena."""
        self._closed = True
        for task in filter(None, (*self.freeing, self._sweeping)):
            task.cancel()

    async def _sweep(self) -> None:
        position = FRONT_HALF.start
        while (index := bisect(self.gaps, position, key=lambda gap: gap[1])) < len(self.gaps):
            start, end = self.gaps[index]
            position = self._arena.discard_step(max(start, position), end)
            await asyncio.sleep(0)

    async def _free(self, offset: int, start: int, size: int) -> None:
        for position in range(start, offset + size, CHUNK_SIZE):
            self._arena.discard(position, min(position + CHUNK_SIZE, offset + size))
            await asyncio.sleep(0)
        self.used += size
        super().free(offset)


class Leftovers:
    """The pages of a dead worker's replies, given back over as many turns of the loop as it takes.

    Call `stop` before the next worker starts, which gives back the rest by itself.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._ranges: list[tuple[int, int]] = []
        self._is_stepping = False

    def discard(self, start: int, end: int) -> None:
        if start < end:
            self._ranges.append((start, end))
        if self._ranges and not self._is_stepping:
            self._is_stepping = True
            asyncio.get_running_loop().call_soon(self._step)

    def discard_all_but(self, unread: Iterable[tuple[int, int]]) -> None:
        for gap in Allocator(self._arena, WORKER_HALF, 0, unread).gaps:
            self.discard(*gap)

    def stop(self) -> None:
        self._ranges.clear()

    def _step(self) -> None:
        self._is_stepping = False
        if self._ranges:
            start, end = self._ranges.pop()
            self.discard(self._arena.discard_step(start, end), end)
