"""The limits on a queue, the same in the front and at a worker's end of a direct link."""

from farcall_protos.v1.session_pb2 import ServerLimits
from farcall_session.arena import warm_size
from farcall_vm.errors import InvalidArgument, ResourceExhausted, Timeout, Unavailable


class Quota:
    """How many unanswered requests one queue holds, and how many bytes."""

    __slots__ = ("_even_share", "_max_bytes", "_max_calls", "_releases", "bytes", "requests")

    def __init__(self, limits: ServerLimits) -> None:
        self.requests = 0
        self.bytes = 0
        self._releases = 0
        self._max_calls = limits.max_queued_calls
        self._max_bytes = limits.max_session_memory
        self._even_share = limits.max_queued_bytes // limits.max_sessions

    def take(self, size: int, is_release: bool, draining: bool) -> bool:
        """Count a request, or raise. Say whether the limit on all queues must allow it too."""
        # Refusing a release would leak, so releases have an allowance of their own.
        queued = self._releases if is_release else self.requests - self._releases
        if queued >= self._max_calls:
            raise ResourceExhausted(f"{queued} calls are queued already (--max-queued-calls)")
        if self.bytes + size > self._max_bytes:
            raise ResourceExhausted(
                f"{size:,} bytes, after {self.bytes:,} that are queued, pass the session's "
                f"limit of {self._max_bytes:,} (--max-session-memory)"
            )
        if draining and not is_release:
            raise Unavailable("the server is shutting down")
        self.requests += 1
        self.bytes += size
        self._releases += is_release
        # Up to its even share a queue is never refused, so a greedy one cannot starve it.
        return self.bytes > self._even_share and not is_release

    def check_beside(self, size: int, stored: int) -> None:
        """Raise if a payload does not fit beside the session's tensors, unless some are to go."""
        if stored + size > self._max_bytes + warm_size(self._max_bytes) and not self._releases:
            raise ResourceExhausted(
                f"{size:,} bytes, beside {stored:,} of stored tensors, pass the session's "
                f"limit of {self._max_bytes:,} (--max-session-memory)"
            )

    def give_back(self, size: int, is_release: bool) -> None:
        self.requests -= 1
        self.bytes -= size
        self._releases -= is_release


def check_timeout(seconds: float) -> None:
    if not seconds >= 0:
        raise InvalidArgument(f"a timeout is 0 or more seconds, not {seconds}")


def timed_out(seconds: float) -> Timeout:
    return Timeout(f"the call did not finish within {seconds:g} s")
