"""The lane to a session's worker, which is dialled again whenever its link breaks."""

import math
import threading
import time
from typing import TYPE_CHECKING, Any

from farcall.transport.channels import Endpoint
from farcall.transport.dialling import Blocked, Destination, dial
from farcall.transport.lane import Lane
from farcall_protos.v1.service_pb2 import OfferLinkRequest
from farcall_protos.v1.session_pb2 import DirectOffer, Opened
from farcall_session.failures import blame, error_from
from farcall_session.frames import EVERY_ID
from farcall_vm.errors import Error, NotFound, Unavailable

if TYPE_CHECKING:
    from farcall.transport.remote import RemoteConnection

_DIAL_WAIT = 3.0
_OFFER_WAIT = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class DirectLane(Lane):
    """One session's lane to its worker. Whether the session lives is for the front's lane to say.

    Where the user has asked for it by name it is `required`, and never gives way to gRPC.
    """

    def __init__(
        self,
        connection: "RemoteConnection",
        endpoint: Endpoint,
        opened: Opened,
        destination: Destination,
        *,
        required: bool,
    ) -> None:
        super().__init__(connection.lock, connection.deliver, watchful=False)
        self.kind = destination.kind
        self.in_use = False  # from its first link on
        self.settled = threading.Event()  # Its first dial has ended, one way or the other.
        self.thread = threading.Thread(target=self._run, name="farcall direct", daemon=True)
        self._connection = connection
        self._endpoint = endpoint
        self._session_id = opened.session_id
        self._grace = opened.server.limits.resume_grace
        self._destination = destination
        self._required = required
        self._generation = 0
        self.is_over = False
        self._serving = threading.Lock()

    def dial_first(self, seconds: float, deadline: float) -> None:
        """Raises if there is no link. The port has `seconds` to answer, the worker longer."""
        try:
            while not self.is_over and self.link is None:
                loss = self._dial(seconds, deadline)
                if loss is not None and loss.last_started == EVERY_ID:
                    raise error_from(loss.reason.kind, loss.reason.message)
                if self.link is None:
                    if time.monotonic() > deadline:
                        raise Unavailable("the session's worker did not take its direct link")
                    time.sleep(_FIRST_PAUSE)
        finally:
            self.settled.set()

    def await_end(self, seconds: float) -> None:
        """Wait for the last replies of a worker, which the news of its end may overtake."""
        self.end_loan()
        if self.waiting and self._serving.acquire(timeout=seconds):
            self._serving.release()

    def finish(self, *, drain: bool) -> None:
        """End the lane. With `drain`, the replies that have come are delivered first."""
        with self._lock:
            self.is_over = True
        self.close_link()
        self.wake_ups.put(None)
        if drain:
            with self._serving:
                pass

    def _run(self) -> None:
        self._connection.mark_thread()
        try:
            self.dial_first(_DIAL_WAIT, math.inf)
        except Error as error:
            self._give_up(error)
        while not self.is_over:
            if self.link is not None:
                with self._serving:
                    verdict = self.serve()
                if verdict is not None:
                    self._give_up(verdict)
            elif self.waiting:
                self._dial_again()
            else:
                self.wake_ups.get()

    def _dial_again(self) -> None:
        """What was sent can be settled only over a new link, so that is tried for longer."""
        give_up_at, pause = time.monotonic() + self._grace, _FIRST_PAUSE
        while self.waiting and self.link is None and not self.is_over:
            try:
                if (loss := self._dial(_DIAL_WAIT, math.inf)) is not None:
                    self._fail_lost(loss)
                    continue
            except Blocked as error:
                is_patient = self._required or self._connection.has_sent(self)
                if not is_patient or time.monotonic() > give_up_at:
                    return self._give_up(Unavailable(str(error)))
            except (Unavailable, NotFound):
                pass
            except Error as error:
                self._connection.fail_pending(error, lambda p: p.lane is self and not p.sent)
            if self.link is None:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _dial(self, seconds: float, deadline: float) -> DirectOffer.Loss | None:
        """Try once for a link, unless the last worker is gone."""
        offer = self._ask(generation=self._generation, acknowledged=self.received)
        if offer.HasField("loss"):
            self._generation = self.received = 0
            return offer.loss
        self._generation = offer.generation
        link = dial(
            self._destination,
            offer,
            seconds,
            lambda: not self.is_over and time.monotonic() < deadline,
        )
        if link.verdict is not None:
            raise Blocked(str(link.verdict))
        with self._lock:
            if link.opened is None or self.is_over:
                link.close()
            else:
                self.link, self.in_use = link, True
                self._connection.catch_up(self, link.opened.last_request)
        return None

    def _fail_lost(self, loss: DirectOffer.Loss) -> None:
        """The requests that the dead worker had started fail, and the others go to the next."""
        death, fail = (
            error_from(loss.reason.kind, loss.reason.message),
            self._connection.fail_pending,
        )
        fail(death, lambda pending: pending.lane is self and pending.id == loss.running)
        fail(blame(death, False), lambda p: p.lane is self and p.id <= loss.last_started)
        self._connection.mark_unsent(self)

    def _give_up(self, error: Error) -> None:
        if self._required:
            self.finish(drain=False)
            return self._connection.end_session(self, error)
        # Told first, or the worker might run what it still has after what comes through the front.
        while not self.is_over:
            try:
                self._ask(leave=True)
                self.finish(drain=False)
                return self._connection.drop_direct(self, error)
            except Error:
                time.sleep(_LONGEST_PAUSE)

    def _ask(self, **fields: Any) -> DirectOffer:
        request = OfferLinkRequest(session_id=self._session_id, **fields)
        offer: DirectOffer = self._endpoint.call("OfferLink", request, _OFFER_WAIT)
        return offer
