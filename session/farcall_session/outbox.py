"""A session's replies, kept until the client says that it has them."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from farcall_session.frames import ACKNOWLEDGE_SIZE, COALESCE_SIZE, REPLY_OVERHEAD
from farcall_vm.errors import InvalidArgument


class Sized(Protocol):
    """A payload, or its place in shared memory."""

    @property
    def size(self) -> int: ...


AnyPayload = TypeVar("AnyPayload", bound=Sized)


class Outbox(Generic[AnyPayload]):
    """The frames of unacknowledged replies, in order. `release` is given their payloads."""

    def __init__(self, release: Callable[[AnyPayload], None]) -> None:
        self.unsent: deque[tuple[bytes, AnyPayload | None]] = deque()
        self.acknowledged = 0
        self.size = 0  # without payloads, which the worker bounds
        self.large_payloads = 0  # Only these does a client acknowledge at once.
        self._sent: deque[tuple[bytes, AnyPayload | None]] = deque()
        self._release = release

    def add(self, frame: bytes, payload: AnyPayload | None) -> None:
        self.unsent.append((frame, payload))
        self.size += len(frame) + REPLY_OVERHEAD
        if payload is not None:
            self.large_payloads += payload.size >= ACKNOWLEDGE_SIZE

    def add_sent(self, frame: bytes) -> None:
        """Keep a reply without a payload that its caller sends, when no other is unsent."""
        self._sent.append((frame, None))
        self.size += len(frame) + REPLY_OVERHEAD

    def take(self) -> tuple[bytes, AnyPayload | None]:
        """Join replies up to the first with a payload. Frames end to end are one valid frame."""
        unsent = self.unsent
        frame, payload = entry = unsent.popleft()
        self._sent.append(entry)
        if not unsent:
            return entry
        frames, size = [frame], len(frame)
        while unsent and payload is None and size + len(unsent[0][0]) < COALESCE_SIZE:
            frame, payload = entry = unsent.popleft()
            self._sent.append(entry)
            frames.append(frame)
            size += len(frame)
        return b"".join(frames), payload

    def acknowledge(self, count: int) -> None:
        if count > (sent := self.acknowledged + len(self._sent)):
            raise InvalidArgument(f"{count} replies were acknowledged, but only {sent} were sent")
        while self.acknowledged < count:
            frame, payload = self._sent.popleft()
            self.acknowledged += 1
            self.size -= len(frame) + REPLY_OVERHEAD
            if payload is not None:
                self.large_payloads -= payload.size >= ACKNOWLEDGE_SIZE
                self._release(payload)

    def rewind(self) -> None:
        """Send again whatever is unacknowledged."""
        self.unsent.extendleft(reversed(self._sent))
        self._sent.clear()

    def drop(self) -> None:
        """Let go of the frames, when their payloads' memory has gone as a whole."""
        self.unsent.clear()
        self._sent.clear()

    def clear(self) -> None:
        while self.unsent:
            self.take()
        self.acknowledge(self.acknowledged + len(self._sent))
