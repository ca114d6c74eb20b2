"""A published model's scheduler: loads it, and runs what its queue gives, alone or joined."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NoReturn, TypeAlias, TypeVar

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import Reply
from farcall_session.executor import InOrder, Task
from farcall_session.handles import HandleTable
from farcall_session.holes import padded
from farcall_session.layouts import Layout, WrittenLayouts
from farcall_session.models.arguments import PartReader, measure
from farcall_session.models.batcher import Batcher, CannotBatch
from farcall_session.models.entrance import Entrance
from farcall_session.models.joining import Part
from farcall_session.models.linked import Step
from farcall_session.models.loading import load_model
from farcall_session.models.model_queue import BUSY, ModelQueue, Waiting
from farcall_session.models.run_times import Kind, RunTimes, kind_of
from farcall_session.models.shared_run import SharedRun
from farcall_session.models.side_by_side import SideBySide
from farcall_session.operations import Steps, perform
from farcall_session.repeats import repeat
from farcall_session.results import write_result
from farcall_session.workspace import Workspace, describe_machine
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, InvalidArgument, Timeout
from farcall_vm.machine import VirtualMachine

T = TypeVar("T")
_Member: TypeAlias = tuple[Task, Part | Step | None]
# A batch that has run this many times as long as usual may be held up by one of its calls.
_PATIENCE = 3
# Turns follow each other for this many seconds before new requests are looked for.
_UNBROKEN = 1e-3
_FEW = 8
_RAN = attrgetter("ran_ns")


class _NoHandles(HandleTable):
    """The handle table of a workspace that many sessions share: it refuses them."""

    def export(self, value: object) -> NoReturn:
        raise InvalidArgument("a published model gives no handles, so no closure or kept result")

    def resolve(self, handle: object) -> NoReturn:
        raise InvalidArgument("a published model takes no handles; pass the value itself")


class Batching(InOrder):
    """A published model's scheduler. What is in `ready` goes before the queue, and runs alone.

    A `Load` request loads the model, if no call has done so. A `Release` says that no more calls
    are coming.

    Calls that run side by side queue again at each call of a linked model, and those are joined.
    """

    def __init__(self, workspace: Workspace, spec: ModelSpec, was_served: bool = False) -> None:
        super().__init__(workspace)
        workspace.handles = _NoHandles(0, {})
        self._spec = spec
        self._was_served = was_served
        self._machine: VirtualMachine | None = None
        self._load_error: Error | None = None
        self._batcher: Batcher | None = None
        self._parts: PartReader | None = None  # while there is a batcher
        self._batching_refused = ""
        # Other threads append to these two.
        self._arrivals: deque[Task] = deque()
        self._stopped: deque[Task] = deque()
        self._times = RunTimes()
        self._queue = ModelQueue(spec.batching, self._times, time.monotonic, self._refuse)
        self._side_by_side: SideBySide | None = None
        self._step_kind: Kind = "", 0  # of their last joined run
        self._entrance: Entrance[_Member] | None = None
        self._waiting: dict[Task, tuple[ModelQueue[_Member], Waiting[_Member]]] = {}
        self._results: dict[Task, Any] = {}  # of the last batch
        self._layouts = WrittenLayouts()  # of such results

    def takes_layouts(self) -> bool:
        return self._machine is not None and self._side_by_side is None

    def add(self, task: Task) -> None:
        if task.layout is not None and self._may_skip_queue(task.layout):
            task.grace = math.inf
            return self.ready.append(task)
        if task.layout is not None or task.request.HasField("call"):
            return self._arrivals.append(task)
        if task.request.HasField("release"):
            (self._entrance.queue if self._entrance else self._queue).stop_holding()
        # Ahead of the calls: one that loaded the model would end the load by giving up.
        self.ready.appendleft(task)

    def resume(self, task: Task) -> None:
        self._arrivals.append(task)

    def stopping(self, task: Task) -> None:
        self._stopped.append(task)

    def delay(self) -> float | None:
        is_in_step = self._side_by_side is not None and self._is_in_step(self._side_by_side)
        if self._arrivals and not is_in_step:
            self._admit_arrivals()
        while self._stopped:
            if (place := self._waiting.pop(task := self._stopped.popleft(), None)) is not None:
                place[0].remove(place[1])
                self.ready.append(task)
        if self._entrance is None:
            if self.ready or is_in_step:
                return 0
            return self._queue.delay() if self._queue.length else None
        while (seconds := self._entrance.delay()) == 0:
            for task in self._entrance.take(itemgetter(0)):
                del self._waiting[task]
                self.ready.append(task)
        return 0 if self.ready or is_in_step or self._queue.length else seconds

    def take(self) -> Iterable[Task]:
        if not self.ready and (side_by_side := self._side_by_side) and side_by_side.in_step:
            self._repeat_step(side_by_side)
        elif not self.ready and (calls := self._queue.take()):
            tasks = [call.call[0] for call in calls]
            for task in tasks:
                del self._waiting[task]
            if len(calls) == 1:
                _count_rows(*calls[0].call)
            elif tasks[0].paused_at is not None:
                tasks = self._run_steps(tasks, calls)
            elif self._run_together(calls):
                return self._take_shares(tasks)
            # Without a result from the batch, each runs alone, next.
            self.ready.extendleft(reversed(tasks))
        return self._take_turns()

    def _is_in_step(self, side_by_side: SideBySide) -> bool:
        """Whether the last batch's calls are all that waits. If not, they queue like any other."""
        if self.ready or not side_by_side.in_step:
            return False
        if self._queue.length or self._stopped or list(self._arrivals) != side_by_side.in_step:
            side_by_side.break_step()
        return bool(side_by_side.in_step)

    def _take_shares(self, tasks: list[Task]) -> Iterator[Task]:
        yield from tasks
        self._results.clear()  # of those that were stopped

    def _take_turns(self) -> Iterator[Task]:
        """Those that are ready, one by one, and then those that go straight on."""
        ready, host, clock = self.ready, self._workspace.host, time.monotonic
        is_holding, end = False, (now := clock()) + _UNBROKEN
        while ready and now < end:
            task, kind = ready.popleft(), None
            call = task.paused_at
            if is_holding != (has_result := call is not None and call.result is not None):
                host.hold_values(is_holding := has_result)
            is_timed = not (has_result if call else task.grace > 0)
            if self._machine and (not is_timed or task.request.HasField("call")):
                if is_timed and task.context.stopped is None:
                    kind = kind_of(*measure(task, self._machine.executable))
                if self._side_by_side is not None:
                    self._side_by_side.begin_turn(task)
            task.context.holds_up_others = self._is_crowded()
            host.starting((task,))
            yield task
            start, now = now, clock()
            if kind is not None:
                self._times.record(kind, now - start, not task.reply.HasField("failure"))
            if self._side_by_side is not None:
                self._side_by_side.end_turn()
                if self._entrance is not None and task.steps is None:
                    self._entrance.leave(task)
            if is_holding and not ready:
                host.hold_values(is_holding := False)
                if self._arrivals and self._arrivals[0].paused_at is None:
                    self._admit_arrivals()
        if is_holding:
            host.hold_values(False)

    def _admit_arrivals(self) -> None:
        # Calls are grouped by their signature, which is known only after the first has loaded it.
        while self._arrivals and (self._machine is not None or not self.ready):
            self._admit(self._arrivals.popleft())

    def _may_skip_queue(self, layout: Layout) -> bool:
        """A few brief calls are over sooner than they could be given their turns."""
        if self._batcher or self._queue.length or self._arrivals or len(self.ready) >= _FEW:
            return False
        return (plan := self._workspace.plans.get(layout)) is not None and plan.is_brief

    def _is_crowded(self) -> bool:
        return bool(self._queue.length or self.ready or self._arrivals)

    def _admit(self, task: Task) -> None:
        if task.ran_ns and task.ran_ns > (most := self._workspace.host.max_call_time) * 1e9:
            task.context.stop(
                Timeout(f"the call ran past the limit of {most:g} s (--max-call-time)")
            )
        if self._machine is None or task.context.stopped is not None:
            return self.ready.append(task)
        if task.grace > 0 and task.paused_at is None:  # It goes on at once, to stay with its batch.
            return self.ready.append(task)
        request, queue, side_by_side = task.request, self._queue, self._side_by_side
        if self._entrance is not None and task.steps is None and not request.call.HasField("mode"):
            self._waiting[task] = self._entrance.queue, (waiting := self._describe(task, None))
            return self._entrance.add(waiting)
        part = None if self._parts is None else self._parts.read(task)
        if not (self._is_crowded() or queue.max_delay):
            _count_rows(task, part)
            return self.ready.append(task)
        step = None
        if side_by_side is not None and task.paused_at is not None:
            step = side_by_side.step_of(task, task.paused_at)
        waiting, part = self._describe(task, step or part), step.part if step else part
        if part is not None and part.rows <= self._spec.batching.max_batch:
            waiting.key, waiting.rows = (waiting.function, part.key), part.rows
        self._waiting[task] = queue, waiting
        queue.add(waiting)

    def _describe(self, task: Task, part: Part | Step | None) -> Waiting[_Member]:
        if task.layout is not None:
            _, timeout, *_, client, arrived_ns, _ = task.holes
        else:
            request = task.request
            client, arrived_ns = request.place.client, request.place.arrived_ns
            timeout = request.timeout if request.HasField("timeout") else math.inf
        arrived = (arrived_ns or task.arrived_ns) / 1e9
        if type(part) is Step:
            function, size = part.call.name, part.part.size
        else:
            assert self._machine is not None
            function, size = measure(task, self._machine.executable)
        waiting = Waiting((task, part), client, function, size, arrived)
        if task.steps is None:  # A call that has begun goes on.
            waiting.timeout = timeout
        return waiting

    def _refuse(self, waiting: Waiting[_Member], needs: float) -> None:
        task = waiting.call[0]
        seconds = time.monotonic() + needs - waiting.arrived
        task.context.stop(
            Timeout(
                f"{BUSY}, and would take about {seconds:.3g} s, "
                f"which leaves too little of the timeout of {waiting.timeout:.3g} s"
            )
        )
        del self._waiting[task]
        self.ready.append(task)

    def _run_together(self, calls: list[Waiting[_Member]]) -> bool:
        """Say whether the calls have their results."""
        if self._batcher is None:
            return False
        tasks = [call.call[0] for call in calls]
        parts = [part for call in calls if type(part := call.call[1]) is Part]
        kind = kind_of(calls[0].function, sum(call.size for call in calls))
        start, results = time.monotonic(), None
        try:
            results = self._run_as_one(tasks, kind, partial(self._batcher.run, parts))
        except CannotBatch as refusal:
            self._batcher = self._parts = None
            tasks[0].news = Reply(batching_refused=str(refusal))
            self._queue.stop_holding()
        except Exception:  # Running them alone shows whose fault it was.
            self._times.record(kind, time.monotonic() - start, is_whole=False)
        if results is None:
            return False
        self._results.update(zip(tasks, results, strict=True))
        self._times.record(kind, seconds := time.monotonic() - start)
        tasks[0].batch_rows = sum([part.rows for part in parts])
        for task in tasks:
            task.ran_ns = int(seconds * 1e9)
        return True

    def _run_steps(self, tasks: list[Task], calls: list[Waiting[_Member]]) -> list[Task]:
        """Run their calls of one linked model. Gives the order in which they are to go on."""
        side_by_side = self._side_by_side
        assert side_by_side is not None
        steps = [step for call in calls if type(step := call.call[1]) is Step]
        self._step_kind = kind_of(calls[0].function, sum(call.size for call in calls))
        self._run_step(tasks, partial(side_by_side.run, tasks, steps))
        return side_by_side.in_step or tasks

    def _repeat_step(self, side_by_side: SideBySide) -> None:
        """If this fails they queue, and their next run shows whose fault it was."""
        tasks = side_by_side.in_step
        is_late = max(map(_RAN, tasks)) > self._workspace.host.max_call_time * 1e9
        if is_late or not (
            side_by_side.can_repeat() and self._run_step(tasks, side_by_side.repeat)
        ):
            return side_by_side.break_step()
        for _ in tasks:
            self.ready.append(self._arrivals.popleft())

    def _run_step(self, tasks: Sequence[Task], run: Callable[[CallContext], bool]) -> bool:
        start = time.monotonic()
        try:
            is_whole = self._run_as_one(tasks, self._step_kind, run)
        except Exception:
            is_whole = False
        self._times.record(self._step_kind, seconds := time.monotonic() - start, is_whole)
        for task in tasks:
            task.ran_ns += int(seconds * 1e9)
        return is_whole

    def _run_as_one(self, tasks: Sequence[Task], kind: Kind, run: Callable[[CallContext], T]) -> T:
        assert self._machine is not None
        patience, host = _PATIENCE * self._times.estimate(kind).usual, self._workspace.host
        host.expect_batch(patience)
        host.starting(tasks)
        with SharedRun(tasks, time.monotonic() + patience) as context:
            host.take_turn(self._machine.device, context)
            return run(context)

    def perform(self, task: Task, start: int) -> Steps | None:
        if task in self._results:
            write_result(task, self._layouts, padded(task.id), task.ran_ns, self._results.pop(task))
            return None
        if task.layout is not None:
            repeat(task, task.layout, start)
            return None
        request, reply = task.request, task.begin_reply()
        if request.HasField("release"):
            task.write([], reply)
            return None
        machine, call = self._machine or self._load(task.context), request.call
        if request.HasField("load"):
            reply.loaded.CopyFrom(describe_machine(machine))
            reply.batching_refused = self._batching_refused
            return None
        if call.HasField("keep"):
            self._workspace.handles.export(None)
        if call.WhichOneof("mode") not in (None, "stream"):
            raise InvalidArgument("a published model is shared; load it to time or profile it")
        if self._side_by_side is not None and task.pause is None:  # It has loaded the model.
            self._side_by_side.begin_turn(task)
        return perform(task, reply)

    def _load(self, context: CallContext) -> VirtualMachine:
        if self._load_error is not None:
            raise self._load_error
        try:
            model = load_model(
                self._workspace, self._spec, context, self._is_crowded, was_served=self._was_served
            )
        except Error as error:
            if context.stopped is None:
                self._load_error = error
            raise
        self._machine, self._batching_refused = model.machine, model.batching_refused
        self._batcher, self._side_by_side = model.batcher, model.side_by_side
        if model.batcher is not None:
            self._parts = PartReader(model.batcher.joiner)
        else:
            self._queue.stop_holding()  # A lone stream would wait at every step.
        if self._spec.batching.inside:
            self._entrance = Entrance(self._spec.batching, self._refuse)
        return model.machine


def _count_rows(task: Task, part: Part | Step | None) -> None:
    """A call that could have been joined counts as a batch of one."""
    if type(part) is Part:
        task.batch_rows = part.rows
