"""How a cancelled task stops the blocking operation that it has handed to a thread."""

from contextvars import ContextVar

from farcall.transport.connection import Connection
from farcall.transport.pending import Pending
from farcall_vm.errors import Cancelled


class Interruption:
    """The requests that a thread makes for a task, which end when the task is cancelled."""

    def __init__(self, connection: Connection) -> None:
        self.happened = False
        self._connection = connection
        self._requests: list[Pending] = []

    def cover(self, pending: Pending) -> None:
        """Call this before the request is sent."""
        self._requests.append(pending)
        if self.happened:
            raise Cancelled("the call was cancelled")

    def happen(self) -> None:
        self.happened = True
        for pending in self._requests:
            self._connection.cancel_soon(pending)


INTERRUPTION: ContextVar[Interruption | None] = ContextVar("interruption", default=None)


def interruptible(pending: Pending) -> Pending:
    if (interruption := INTERRUPTION.get()) is not None:
        interruption.cover(pending)
    return pending
