"""Each client's line of open calls to one model, and how long a line the worker has refused."""

import time
from dataclasses import dataclass

from farcall_protos.v1.session_pb2 import Request
from farcall_session.models.model_queue import BUSY
from farcall_session.models.run_times import Kind, kind_of
from farcall_vm.errors import Timeout

# A verdict holds for half of the time that the refused call had left, and at most this long.
_LONGEST_VERDICT = 1.0
# What is left of equal timeouts differs a little, by the way to the worker and back.
_ALIKE = 1.2


@dataclass(frozen=True, slots=True)
class _Verdict:
    """A call of this kind was too late, with so many seconds left and so many other calls open."""

    kind: Kind
    left: float
    others: int  # of its client
    total: int  # of all clients
    until: float


class Lines:
    """The open calls of each client. For a moment, it repeats the worker's last refusal of each.

    The worker's time is what an overloaded model is short of, so it should refuse few calls itself.
    """

    def __init__(self) -> None:
        self.total = 0
        self._lengths: dict[int, int] = {}
        self._verdicts: dict[int, _Verdict] = {}

    def length(self, client: int) -> int:
        return self._lengths.get(client, 0)

    def check(self, request: Request, client: int, timeout: float) -> None:
        """Refuse a new call that is no better placed than one that the worker has just refused."""
        verdict = self._verdicts.get(client)
        if (
            verdict is not None
            and 0 < timeout <= verdict.left * _ALIKE
            and (others := self._lengths[client]) >= verdict.others
            and 2 * self.total > verdict.total  # It swings by a batch while the overload lasts.
            and time.monotonic() < verdict.until
            and _kind(request) == verdict.kind
        ):
            raise Timeout(
                f"{BUSY}, and this client's {others} open calls "
                f"leave too little of the timeout of {timeout:.3g} s"
            )

    def enter(self, client: int) -> None:
        self._lengths[client] = self._lengths.get(client, 0) + 1
        self.total += 1

    def note_refusal(self, request: Request, client: int, left: float) -> None:
        """Before the call leaves. One that had waited long says little about new ones."""
        until, others = time.monotonic() + min(left / 2, _LONGEST_VERDICT), self.length(client) - 1
        self._verdicts[client] = _Verdict(_kind(request), left, others, self.total - 1, until)

    def leave(self, client: int) -> None:
        self.total -= 1
        if others := self._lengths.pop(client) - 1:
            self._lengths[client] = others
        else:
            self._verdicts.pop(client, None)


def _kind(request: Request) -> Kind:
    return kind_of(request.call.function, request.call.arguments.ByteSize() + request.payload.size)
