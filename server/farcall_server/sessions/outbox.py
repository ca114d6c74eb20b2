"""A session's replies, kept until the client says that it has them."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from farcall_protos.v1.session_pb2 import Reply
from farcall_session.frames import ACKNOWLEDGE_SIZE, COALESCE_SIZE, REPLY_OVERHEAD
from farcall_vm.errors import InvalidArgument


class Outgoing(NamedTuple):
    frame: bytes
    payload: tuple[int, int] | None  # offset and size


class Outbox:
    def __init__(self, release: Callable[[int], None]) -> None:
        self.unsent: deque[Outgoing] = deque()
        self.acknowledged = 0
        self.size = 0  # without payloads, which the worker bounds
        self._sent: deque[Outgoing] = deque()
        self._release = release

    def add(self, reply: Reply, frame: bytes) -> None:
        payload = (reply.payload.offset, reply.payload.size) if reply.HasField("payload") else None
        self.unsent.append(Outgoing(frame, payload))
        self.size += len(frame) + REPLY_OVERHEAD

    def take(self) -> Outgoing:
        """Join replies up to the first with a payload. Frames end to end are one valid frame."""
        frames, size, payload = [], 0, None
        while self.unsent and payload is None and size < COALESCE_SIZE:
            frame, payload = entry = self.unsent.popleft()
            self._sent.append(entry)
            frames.append(frame)
            size += len(frame)
        return Outgoing(b"".join(frames), payload)

    def acknowledge(self, count: int) -> None:
        if count > (sent := self.acknowledged + len(self._sent)):
            raise InvalidArgument(f"{count} replies were acknowledged, but only {sent} were sent")
        while self.acknowledged < count:
            frame, payload = self._sent.popleft()
            self.acknowledged += 1
            self.size -= len(frame) + REPLY_OVERHEAD
            if payload is not None:
                self._release(payload[0])

    def is_sending(self) -> bool:
        """Small replies are acknowledged late, so only large ones count once sent."""
        sizes = (entry.payload[1] for entry in self._sent if entry.payload is not None)
        return bool(self.unsent) or any(size >= ACKNOWLEDGE_SIZE for size in sizes)

    def rewind(self) -> None:
        """Send again whatever is unacknowledged."""
        self.unsent.extendleft(reversed(self._sent))
        self._sent.clear()
