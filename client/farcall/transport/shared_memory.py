"""The memory that a client shares with a server on its host."""

import threading

from farcall.transport.pending import Pending
from farcall_session.arena import CLIENT_HALF, Allocator, Arena
from farcall_vm.wire.tensors import Payload


class SharedMemory:
    """A session's two regions. They outlive a link, as do the payloads being read from them."""

    def __init__(self, requests: int, replies: int, warm: int) -> None:
        self.replies = Arena(replies)
        self._requests = Arena(requests)
        self._space = Allocator(self._requests, CLIENT_HALF, warm)
        self._lock = threading.Lock()

    def stage(self, pending: Pending) -> None:
        """Copy the payload in, unless it lies here already."""
        if pending.payload is None or (pending.staged and pending.staged[0] is self):
            return
        offset = None
        try:
            with self._lock:
                offset = self._space.allocate(pending.size)
            view = self._requests.view(offset, pending.size)
            pending.payload.write_into(view)
            pending.payload, pending.staged = Payload.of(view), (self, offset)
        except BaseException:
            if offset is not None:
                self.free(offset)
            raise

    def free(self, offset: int) -> None:
        with self._lock:
            self._space.free(offset)
