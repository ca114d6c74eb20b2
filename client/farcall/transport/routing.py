"""Which of a session's two lanes each request takes."""

import math
import queue
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from farcall.transport.connection import Connection
from farcall.transport.direct_lane import DirectLane
from farcall.transport.lane import OWN_READ_WAIT, Lane
from farcall.transport.pending import Pending, Repeat, Repeated
from farcall.transport.shared_memory import SharedMemory
from farcall_protos.v1.session_pb2 import Cancellation, ClientFrame, Credit, Reply
from farcall_protos.v1.values_pb2 import Handle
from farcall_session.failures import failure_from
from farcall_session.frames import MOST_RELEASED
from farcall_session.holes import padded
from farcall_vm.errors import Error


class RoutedConnection(Connection):
    """A connection with a lane to the front, and perhaps one straight to the worker.

    Calls of published models, and cancels, always go to the front. Other requests go direct once
    there is a link and none of them is still on its way through the front, which keeps their order.
    """

    def __init__(self) -> None:
        super().__init__()
        self._front = Lane(self.lock, self.deliver, watchful=True)
        self._direct: DirectLane | None = None
        self._memory: SharedMemory | None = None
        self._relayed = 0  # requests for the session's own worker on the front's lane

    def send_and_read(self, pending: Pending) -> Repeated | None:
        usual = self._usual_lane()
        if (link := usual.link) is not None and not link.callers_read:
            return super().send_and_read(pending)
        pending.caller = threading.get_ident()
        if type(pending) is Repeat and not self._pending and pending.deadline == math.inf:
            lane = self._front if pending.for_model else usual
            if not self._garbage or (lane is not self._front and self._is_garbage_light()):
                return self._repeat_alone(pending, lane)
        self.prepare_to_wait()
        try:
            if self._garbage and not pending.for_model:
                with self.lock:
                    usual.reserve(pending)
            self.send(pending)
            if pending.lane is not None and pending.lane.reader is pending:
                pending.lane.read_own(pending)
        finally:
            pending.caller = 0
            usual.stop_reading(pending)
            if pending.lane is not None:
                pending.lane.stop_reading(pending)
        return None

    def read_value(
        self, pending: Pending, unread: queue.SimpleQueue[Any]
    ) -> Reply | Repeated | None:
        if (lane := pending.lane) is None:
            return None
        thread = threading.get_ident()
        try:
            with self.lock:
                is_open = self._pending.get(pending.id) is pending and pending.stopped is None
                if is_open and pending.lane is lane:
                    lane.lend(pending, unread)
            is_mine = lane.reader is pending and pending.caller == thread
            return lane.read_value(pending) if is_mine else None
        finally:
            if pending.caller == thread:
                pending.caller = 0
                lane.stop_reading(pending)

    def prepare_to_wait(self) -> None:
        self.check_may_wait()
        for lane in filter(None, (self._direct, self._front)):
            # A signal handler has interrupted this thread's own reading.
            if (
                isinstance(reader := lane.reader, Pending)
                and reader.caller == threading.get_ident()
            ):
                assert lane.link is not None
                lane.link.abort()
                lane.stop_reading(reader)

    def _usual_lane(self) -> Lane:
        direct = self._direct
        return direct if direct is not None and direct.in_use else self._front

    def _is_garbage_light(self) -> bool:
        """Whether it is only a few handles, which a call's own frame can release."""
        return len(self._garbage) <= MOST_RELEASED and int not in map(type, self._garbage.copy())

    def _take_light_garbage(self) -> list[int]:
        numbers: list[int] = []
        with suppress(IndexError):  # Another thread may take it too, or add to it.
            while self._garbage and len(numbers) < 2 * MOST_RELEASED:
                if isinstance(garbage := self._garbage.popleft(), int):
                    self.release_soon(garbage)
                    break
                numbers += garbage.generation, garbage.id
        return numbers

    def _repeat_alone(self, pending: Repeat, lane: Lane) -> Repeated | None:
        """The same for a repeated call with no other under way, where each step of Python shows."""
        link = None
        try:
            with self.lock:
                link, is_busy = lane.link, self._pending or self._closed or lane.reader
                if is_busy or link is None or not link.callers_read:
                    link = None
                else:
                    self._last_id = pending.id = self._last_id + 1
                    self._pending[pending.id], pending.lane, pending.sent = pending, lane, True
                    if self._garbage and lane is not self._front:
                        pending.released = self._take_light_garbage()
                    link.write_request(pending, lane.received)
                    lane.reader, lane.waiting, lane.unacknowledged = pending, 1, 0
                    self._relayed = relayed = int(lane is self._front and not pending.for_model)
            if link is None:
                pending.caller = 0
                self.send(pending)
                return None
            padded(pending.id + 1)  # while there is nothing else to do
            link.read_eagerly(OWN_READ_WAIT)
            arrived = link.arrived
            if len(arrived) == 1 and type(reply := arrived[0][0]) is Repeated:
                with self.lock:
                    if reply.id == pending.id and lane.reader is pending and lane.waiting == 1:
                        del self._pending[reply.id], arrived[0]
                        lane.received += 1
                        lane.reader, lane.waiting = None, 0
                        self._relayed -= relayed
                        if link.closed:
                            lane.wake_ups.put(None)
                        return reply
            if lane.reader is pending:
                lane.read_own(pending)
        except BaseException:
            if link is not None:
                link.abort()
                with self.lock:
                    self._resynchronise(pending)
            lane.stop_reading(pending)
            raise
        lane.stop_reading(pending)
        return None

    def catch_up(self, lane: Lane, last_request: int) -> None:
        """Send what a new link's other end has missed. The lock is held."""
        for pending in list(self._pending.values()):
            if pending.lane is lane and pending.id > last_request:
                pending.sent = False
                if pending.stopped is None:
                    lane.transmit(pending)
            # Cancels and credits are safe to repeat.
            if pending.stopped is not None:
                if lane is self._front or pending.lane is lane:
                    self._transmit_cancel(pending)
            elif pending.credit and pending.lane is lane:
                self._transmit_credit(pending)

    def has_sent(self, lane: Lane) -> bool:
        with self.lock:
            return any(each.lane is lane and each.sent for each in self._pending.values())

    def mark_unsent(self, lane: Lane) -> None:
        with self.lock:
            for pending in self._pending.values():
                pending.sent &= pending.lane is not lane

    def drop_direct(self, direct: DirectLane, error: Error) -> None:
        """Go on through the front. What was sent direct may or may not have run, and fails."""
        self.fail_pending(error, lambda pending: pending.lane is direct and pending.sent)
        with self.lock:
            if self._direct is direct:
                self._direct = None
                self._route_again(direct)

    def end_session(self, direct: DirectLane, error: Error) -> None:
        """Give the session up with its direct lane. The next request opens another."""
        with self.lock:
            if self._front.link is not None and self._direct is direct:
                self._front.link.write(ClientFrame(close=True))
        self.fail_pending(error, lambda pending: pending.lane is direct)

    def _route_again(self, lane: Lane) -> None:
        """Give the lane's requests, none of which was sent, new ids and lanes. The lock is held."""
        moved = [pending for pending in self._pending.values() if pending.lane is lane]
        for pending in moved:
            if pending.stopped is not None:
                self._forget(pending)
            else:
                self._leave_lane(pending)
                del self._pending[pending.id]
        for pending in moved:
            if pending.stopped is None:
                self._number(pending)
                self._transmit(pending)

    def _stage(self, pending: Pending, detach: bool) -> None:
        assert pending.payload is not None
        if (memory := self._memory) is not None:
            memory.stage(pending)
        elif detach:
            pending.payload.snapshot()
        else:  # Copied now if at all, rather than with the lock held.
            parts = pending.payload.parts
            parts[:] = [(offset, np.asarray(array, order="C")) for offset, array in parts]

    def _unstage(self, pending: Pending) -> None:
        pending.payload = None
        if pending.staged is not None:
            memory, offset = pending.staged
            memory.free(offset)
            pending.staged = None

    def _transmit(self, pending: Pending) -> None:
        lane: Lane | None = self._direct
        if self._direct is None or not self._direct.in_use or self._relayed or pending.for_model:
            lane = self._front
            self._relayed += not pending.for_model
        assert lane is not None
        pending.lane = lane
        lane.waiting += 1
        lane.transmit(pending)

    def _resynchronise(self, pending: Pending) -> None:
        """Ctrl-C may have come anywhere in `_transmit`. On resuming, the server tells its side."""
        if pending.id in self._pending and pending.lane is None:
            self._forget(pending)
        for lane in filter(None, (self._front, self._direct)):
            lane.waiting = sum(each.lane is lane for each in self._pending.values())
        own = (each for each in self._pending.values() if not each.for_model)
        self._relayed = sum(each.lane is self._front for each in own)
        if pending.lane is not None:
            pending.lane.close_link()

    def _transmit_cancel(self, pending: Pending) -> None:
        lane, front = pending.lane, self._front
        assert pending.stopped is not None and lane is not None
        lane.end_loan()
        if not pending.sent or (lane.link is not None and lane.link.withdraw(pending)):
            return self._forget(pending)
        if front.link is not None:
            reason, direct = failure_from(pending.stopped), lane is not front
            front.link.write_cancel(Cancellation(id=pending.id, reason=reason, direct=direct))
        if lane.link is not None and lane.link.closed:
            lane.wake_ups.put(None)

    def _transmit_credit(self, pending: Pending) -> None:
        if pending.lane is not None and (link := pending.lane.link) is not None:
            link.write(ClientFrame(credits=[Credit(id=pending.id, total=pending.credit)]))

    def _forget(self, pending: Pending) -> None:
        Connection._forget(self, pending)
        self._leave_lane(pending)

    def _leave_lane(self, pending: Pending) -> None:
        if (numbers := pending.released) and not pending.sent:
            pending.released = ()
            for generation, handle_id in zip(numbers[::2], numbers[1::2], strict=True):
                self.release_soon(Handle(generation=generation, id=handle_id))
        if (lane := pending.lane) is not None:
            lane.waiting, lane.lent_to = lane.waiting - 1, None
            if lane is self._front:
                self._relayed -= not pending.for_model
