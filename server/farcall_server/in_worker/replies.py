"""A worker's replies: the limits on their size, and the shared memory for their payloads."""

import threading
from collections.abc import Iterable

import psutil

from farcall_server.workers.memory import in_transit, private_memory
from farcall_session.arena import WORKER_HALF, Allocator, Arena, warm_size
from farcall_session.executor import Task
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_session.holes import NOT_PLACED, padded
from farcall_vm.errors import ResourceExhausted
from farcall_vm.wire.tensors import Payload

# The worker waits for its client once this many bytes of replies lie unread.
_UNREAD_LIMIT = 256 << 20


class ReplySpace:
    """The shared memory where results lie until their client has them. Threads may share it."""

    def __init__(
        self, replies: int, requests: int, max_memory: int, unread: Iterable[tuple[int, int]]
    ) -> None:
        """The first two are the descriptors of the session's shared memory."""
        self.arena = arena = Arena(replies)
        self._descriptors = requests, replies
        self._warm_size = warm_size(max_memory)
        self._process = psutil.Process()
        self._base_memory = private_memory(self._process)
        self._max_memory = max_memory
        self._limit = min(_UNREAD_LIMIT, max_memory // 4)
        self._space = Allocator(arena, WORKER_HALF, self._warm_size, unread)
        self._space.discard_free_pages()  # An earlier worker may have left some.
        self._freed = threading.Condition()

    def encode(self, task: Task, *, place: bool) -> bytes:
        """The frame of a task's reply. With `place`, its payload is copied in."""
        payload = task.outgoing
        if payload is not None and payload.parts:
            if task.encoded is None:
                _check_size(task.frame.ByteSize(), MAX_FRAME_SIZE, "less its large tensors")
            _check_size(payload.size, self._max_memory, "in all (--max-session-memory)")
            if self._space.used > self._limit:
                with self._freed:
                    self._freed.wait_for(lambda: self._space.used <= self._limit)
            if (beyond := self._space.used + payload.size - self._warm_size) > 0:
                self._check_room(payload.size, beyond)
            task.outgoing_at = offset = self.place(payload) if place else 0
            if task.encoded is not None:
                return task.encoded.replace(NOT_PLACED, padded(offset), 1)
            task.reply.payload.offset, task.reply.payload.size = offset, payload.size
        elif task.encoded is not None:
            return task.encoded
        data = task.frame.SerializeToString()
        if len(data) > MAX_FRAME_SIZE:
            _check_size(len(data), MAX_FRAME_SIZE + 64, "less its large tensors")
        return data

    def place(self, payload: Payload) -> int:
        with self._freed:
            offset = self._space.allocate(payload.size)
        payload.write_into(self.arena.view(offset, payload.size))
        return offset

    def free(self, offset: int) -> None:
        with self._freed:
            self._space.free(offset)
            self._freed.notify()

    def in_transit(self) -> int:
        return in_transit(self._descriptors, self._warm_size)

    def _check_room(self, size: int, counted: int) -> None:
        """Refuse a result that would have the worker killed, and its handles lost."""
        used = private_memory(self._process) - self._base_memory
        used += in_transit(self._descriptors[:1], self._warm_size)
        if used + counted > self._max_memory:
            raise ResourceExhausted(
                f"a result of {size:,} bytes cannot be copied out: {used:,} are in use, and the "
                f"limit is {self._max_memory:,} (--max-session-memory). Keep it, and then fetch it"
            )


def _check_size(size: int, limit: int, which: str) -> None:
    if size > limit:
        raise ResourceExhausted(f"a result of {size:,} bytes passes the limit of {limit:,} {which}")
