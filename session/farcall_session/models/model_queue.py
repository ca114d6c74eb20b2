"""A model's waiting calls: which run next, which of them together, and which are too late."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from farcall_protos.v1.models_pb2 import Batching
from farcall_session.models.run_times import Estimate, RunTimes, kind_of
from farcall_session.models.turns import Turns

# How the message of an early refusal begins.
BUSY = "the call was refused: the model is busy"
# A worker lists the calls that it is running in one page of shared memory.
MAX_CALLS_IN_BATCH = 400
# The share of a timeout that is left for the reply to travel.
_TRAVEL = 0.05
# A wait is taken to be this much longer than usual, so that few calls are kept only to be late.
_CAUTION = 1.15
# And for a new call up to this much more, while others keep being refused. The next will take its
# place, and those that are kept can then bear a slow spell, which overload itself brings about.
_CAUTION_IN_OVERLOAD = 0.85
# Overload is judged by about this many reviews of the whole queue.
_MEMORY = 4
# Seconds between reviews, for each waiting call. They then take a few percent of the time.
_REVIEW_PAUSE = 1e-4

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Waiting(Generic[T]):
    """One call in the queue. Those with equal keys, other than None, can be joined."""

    call: T
    client: int
    function: str
    size: int  # of its arguments, in bytes
    arrived: float
    timeout: float = math.inf
    key: Hashable = None
    rows: int = 0
    is_new: bool = True  # until a review has kept it


@dataclass(slots=True, eq=False)
class _Group(Generic[T]):
    """Calls that can be joined. Some may be held back for more to come, until they are due."""

    turns: Turns[Waiting[T]] = field(default_factory=Turns)
    rows: int = 0
    held: dict[Waiting[T], None] = field(default_factory=dict)
    held_rows: int = 0
    due: float = math.inf


class ModelQueue(Generic[T]):
    """Clients take turns, and the call whose turn it is brings along those that can join it.

    `refuse` is given each call that would miss its deadline, and the seconds it would still need.
    The only waiting call is never refused: it holds up nobody, and it corrects the estimates.
    """

    def __init__(
        self,
        batching: Batching,
        times: RunTimes,
        clock: Callable[[], float],
        refuse: Callable[[Waiting[T], float], None],
    ) -> None:
        self.length = 0
        self.max_delay = batching.max_delay
        self._max_batch = batching.max_batch
        self._times = times
        self._clock = clock
        self._refuse = refuse
        self._turns: Turns[Waiting[T]] = Turns()  # all but the held
        self._groups: dict[Hashable, _Group[T]] = {}
        self._dues: list[tuple[float, int, _Group[T]]] = []  # a heap
        self._numbers = itertools.count()
        self._with_deadline = 0
        self._next_review = 0.0
        self._overload = 0.0  # the share of recent reviews that refused a new call
        self._last_client: int | None = None

    def add(self, call: Waiting[T]) -> None:
        if not self.length:
            self._overload = 0
        self.length += 1
        self._with_deadline += call.timeout < math.inf
        if call.key is not None:
            if (group := self._groups.get(call.key)) is None:
                group = self._groups[call.key] = _Group()
            group.turns.add(call.client, call)
            group.rows += call.rows
            if self.max_delay:
                return self._hold(call, group)
        self._turns.add(call.client, call)

    def remove(self, call: Waiting[T]) -> None:
        self.length -= 1
        self._with_deadline -= call.timeout < math.inf
        if call.key is not None:
            group = self._groups[call.key]
            group.turns.remove(call.client, call)
            group.rows -= call.rows
            if not group.rows:
                del self._groups[call.key]
            if call in group.held:
                del group.held[call]
                group.held_rows -= call.rows
                group.due = group.due if group.held else math.inf
                return
        self._turns.remove(call.client, call)

    def stop_holding(self) -> None:
        """No more calls are coming, so none is to wait for them."""
        self.max_delay = 0
        for group in self._groups.values():
            self._release(group)

    def delay(self) -> float | None:
        """In how many seconds there is something to take, or None if nothing waits."""
        dues = self._dues
        while dues:
            due, _, group = dues[0]
            if due == group.due:
                if (seconds := due - self._clock()) > 0:
                    return 0 if self._turns else seconds
                self._release(group)
            heapq.heappop(dues)
        return 0 if self._turns else None

    def take(self, most: int = MAX_CALLS_IN_BATCH) -> list[Waiting[T]]:
        """The calls of the next run. None, if there are refusals to send first."""
        # Only now, so that whoever came during the last run goes before that run's client.
        if self._last_client is not None:
            self._turns.end_turn(self._last_client)
        now, length = self._clock(), self.length
        if self._with_deadline and now >= self._next_review:
            self._review(now)
        if self.length < length or self._refuse_if_late(first := self._turns.first(), now, 0):
            return []
        self._last_client = first.client
        calls = [first] if first.key is None else self._gather(first, now, most)
        self.remove(first)
        return calls

    def _gather(self, first: Waiting[T], now: float, most: int) -> list[Waiting[T]]:
        """All but the first are removed."""
        calls, rows, turns = [first], first.rows, self._groups[first.key].turns
        needs = self._estimate(first).quick if self._with_deadline else 0
        turns.remove(first.client, first)
        turns.end_turn(first.client)
        while turns and len(calls) < most:
            call = turns.first()
            if rows + call.rows > self._max_batch:
                break
            self.remove(call)
            if _is_late(call, now + needs):
                self._refuse(call, needs)
                continue
            turns.end_turn(call.client)
            calls.append(call)
            rows += call.rows
        turns.add(first.client, first)
        return calls

    def _review(self, now: float) -> None:
        """Play the queue through, and refuse the calls that would end too late."""
        end = 0.0  # of the runs so far, in seconds from now
        batches: dict[Hashable, tuple[float, int]] = {}  # the last of each key: its start and room
        was_full, new_caution = False, _CAUTION + self._overload * _CAUTION_IN_OVERLOAD
        for call in self._turns.in_order():
            start, room = batches.get(call.key, (0, -1))
            if is_first := call.key is None or call.rows > room:
                start, room = end, self._max_batch
            if self._refuse_if_late(call, now, start * (new_caution if call.is_new else _CAUTION)):
                was_full |= call.is_new
            else:
                call.is_new = False
                batches[call.key] = start, room - call.rows
                end += self._estimate(call).usual if is_first else 0
        self._overload += (was_full - self._overload) / _MEMORY
        self._next_review = now + self.length * _REVIEW_PAUSE

    def _refuse_if_late(self, call: Waiting[T], now: float, wait: float) -> bool:
        if call.timeout == math.inf or self.length == 1:
            return False
        needs = wait + self._estimate(call).quick
        if is_late := _is_late(call, now + needs):
            self.remove(call)
            self._refuse(call, needs)
        return is_late

    def _estimate(self, call: Waiting[T]) -> Estimate:
        """Of the run that it would be in. A batch is not cut short for a call that is late."""
        size = call.size
        if call.key is not None:
            size = size * min(self._groups[call.key].rows, self._max_batch) // call.rows
        return self._times.estimate(kind_of(call.function, size))

    def _hold(self, call: Waiting[T], group: _Group[T]) -> None:
        if group.held_rows + call.rows > self._max_batch:
            self._release(group)
        group.held[call] = None
        group.held_rows += call.rows
        delay = self.max_delay
        if call.timeout < math.inf:
            delay = min(delay, (call.timeout - self._estimate(call).usual) / 2)
        if group.held_rows == self._max_batch or len(group.held) == MAX_CALLS_IN_BATCH:
            self._release(group)
        elif (due := call.arrived + delay) < group.due:
            group.due = due
            heapq.heappush(self._dues, (due, next(self._numbers), group))

    def _release(self, group: _Group[T]) -> None:
        for call in group.held:
            self._turns.add(call.client, call)
        group.held, group.held_rows, group.due = {}, 0, math.inf


def _is_late(call: Waiting[T], end: float) -> bool:
    return end > call.arrived + call.timeout * (1 - _TRAVEL)
