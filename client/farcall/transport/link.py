"""What every kind of link does."""

from abc import ABC, abstractmethod
from collections import deque

from farcall.transport.pending import Pending, Repeated
from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, Reply, ServerFrame
from farcall_session.failures import error_from
from farcall_session.layouts import Layout, ReadLayouts
from farcall_vm.errors import Error


class Link(ABC):
    """One connection that carries a session's frames. One thread at a time reads it.

    Writes never block and never fail: whoever reads finds that the link has ended.
    """

    # Whether a caller may read it: `read` then heeds its seconds, and is safe to interrupt.
    callers_read: bool

    def __init__(self) -> None:
        # Whole replies, each with its payload and its size.
        self.arrived: deque[tuple[Reply | Repeated, memoryview | None, int]] = deque()
        self._layouts = ReadLayouts()
        self.closed = False
        self.ended = False  # Nothing more will arrive.
        self.verdict: Error | None = None  # why the server ended it, for good

    @abstractmethod
    def write(self, frame: ClientFrame) -> None: ...

    @abstractmethod
    def write_request(self, pending: Pending, acknowledged: int) -> None: ...

    def write_cancel(self, cancellation: Cancellation) -> None:
        self.write(ClientFrame(cancellations=[cancellation]))

    def withdraw(self, pending: Pending) -> bool:
        """Send no more of a request's payload, and say whether none of the request had gone."""
        return False

    @abstractmethod
    def read(self, seconds: float) -> bool:
        """Take in what comes next, and say whether anything did."""

    def read_eagerly(self, seconds: float) -> bool:
        """Like `read`, for a caller that has nothing else to do."""
        return self.read(seconds)

    @abstractmethod
    def close(self) -> None:
        """Any thread may call this. What has come already can still be read."""

    def say_goodbye(self) -> None:
        """End a session that nobody has used."""
        self.write(ClientFrame(close=True))
        self.close()

    def abort(self) -> None:
        """Close a link whose reader was interrupted, and so may have lost its place."""
        self.ended = True
        self.arrived.clear()
        self.close()

    def _parse(self, data: bytes) -> ServerFrame | None:
        """None for a frame of a known layout, whose reply has then arrived."""
        if (layout := self._layouts.find(data)) is not None:
            self._take_repeated(layout, data)
            return None
        self._layouts.learn(frame := ServerFrame.FromString(data), data)
        return frame

    def _take_repeated(self, layout: Layout, data: bytes) -> None:
        self.arrived.append((Repeated(layout, data), None, len(data)))

    def _take_verdict(self, frame: ServerFrame) -> None:
        if frame.HasField("failure"):
            self.ended, self.verdict = True, error_from(frame.failure.kind, frame.failure.message)
