"""A published model's scheduler: loads it, and runs what its queue gives, alone or joined."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import Load, Reply
from farcall_session.exchange import Exchange
from farcall_session.executor import InOrder, Task
from farcall_session.handles import HandleTable
from farcall_session.holes import padded
from farcall_session.layouts import WrittenLayouts
from farcall_session.models.batcher import Batcher, CannotBatch, CannotCheck
from farcall_session.models.entrance import Entrance
from farcall_session.models.joining import Joiner, Part
from farcall_session.models.linked import Step
from farcall_session.models.model_queue import BUSY, ModelQueue, Waiting
from farcall_session.models.run_times import Kind, RunTimes, kind_of
from farcall_session.models.shared_run import SharedRun
from farcall_session.models.side_by_side import SideBySide
from farcall_session.models.specs import PAD_INSIDE
from farcall_session.models.spot_check import spot_check
from farcall_session.operations import Steps, perform, take_keywords
from farcall_session.repeats import write_result
from farcall_session.workspace import Workspace, describe_machine
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.context import CallContext
from farcall_vm.errors import Error, InvalidArgument, Timeout
from farcall_vm.machine import VirtualMachine

_Member: TypeAlias = tuple[Task, Part | Step | None]
# A batch that has run this many times as long as usual may be held up by one of its calls.
_PATIENCE = 3
# Turns follow each other for this many seconds before new requests are looked for.
_UNBROKEN = 1e-3


class _NoHandles(HandleTable):
    """The handle table of a workspace that many sessions share: it refuses them."""

    def export(self, value: object) -> NoReturn:
        raise InvalidArgument("a published model gives no handles, so no closure or kept result")

    def resolve(self, handle: object) -> NoReturn:
        raise InvalidArgument("a published model takes no handles; pass the value itself")


class Batching(InOrder):
    """A published model's scheduler. What is in `ready` goes before the queue, and runs alone.

    A `Load` request loads the model, if no call has done so. A `Release` says that no more calls
    are coming. A model that `was_served` runs its calls alone where a new one would be refused.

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
        self._batching_refused = ""
        # Other threads append to these two.
        self._arrivals: deque[Task] = deque()
        self._stopped: deque[Task] = deque()
        self._times = RunTimes()
        self._queue = ModelQueue(spec.batching, self._times, time.monotonic, self._refuse)
        self._side_by_side: SideBySide | None = None
        self._entrance: Entrance[_Member] | None = None
        self._waiting: dict[Task, tuple[ModelQueue[_Member], Waiting[_Member]]] = {}
        self._results: dict[Exchange, Any] = {}  # of the last batch
        self._layouts = WrittenLayouts()  # of such results

    def takes_layouts(self) -> bool:
        return self._machine is not None and self._batcher is None and self._side_by_side is None

    def add(self, task: Task) -> None:
        if task.request.HasField("call"):
            self._arrivals.append(task)
            return
        if task.request.HasField("release"):
            (self._entrance.queue if self._entrance else self._queue).stop_holding()
        # Ahead of the calls: one that loaded the model would end the load by giving up.
        self.ready.appendleft(task)

    def resume(self, task: Task) -> None:
        self._arrivals.append(task)

    def stopping(self, task: Task) -> None:
        self._stopped.append(task)

    def delay(self) -> float | None:
        self._admit_arrivals()
        while self._stopped:
            if (place := self._waiting.pop(task := self._stopped.popleft(), None)) is not None:
                place[0].remove(place[1])
                self.ready.append(task)
        if self._entrance is None:
            return 0 if self.ready else self._queue.delay()
        while (seconds := self._entrance.delay()) == 0:
            for task in self._entrance.take(itemgetter(0)):
                del self._waiting[task]
                self.ready.append(task)
        return 0 if self.ready or self._queue.length else seconds

    def take(self) -> Iterator[Task]:
        if not self.ready and (calls := self._queue.take()):
            tasks = [call.call[0] for call in calls]
            for task in tasks:
                del self._waiting[task]
            if len(calls) == 1:
                _count_rows(*calls[0].call)
            elif tasks[0].paused_at is not None:
                self._run_steps(calls)
            elif self._run_together(calls):
                yield from tasks
                return self._results.clear()
            # Without a result from the batch, each runs alone, next.
            self.ready.extendleft(reversed(tasks))
        yield from self._take_turns()

    def _take_turns(self) -> Iterator[Task]:
        """Those that are ready, one by one, and then those that go straight on."""
        ready, host, clock = self.ready, self._workspace.host, time.monotonic
        is_holding, end = False, (now := clock()) + _UNBROKEN
        while ready and now < end:
            task, kind = ready.popleft(), None
            call = task.paused_at
            if is_holding != (has_result := call is not None and call.result is not None):
                host.hold_values(is_holding := has_result)
            if task.steps is not None or (self._machine and task.request.HasField("call")):
                is_hurried = call is None and task.grace > 0
                if task.context.stopped is None and not (has_result or is_hurried):
                    kind = kind_of(*self._measure(task))
                if self._side_by_side is not None:
                    self._side_by_side.begin_turn(task)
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
                self._admit_arrivals()
        if is_holding:
            host.hold_values(False)

    def _admit_arrivals(self) -> None:
        # Calls are grouped by their signature, which is known only after the first has loaded it.
        while self._arrivals and (self._machine is not None or not self.ready):
            self._admit(self._arrivals.popleft())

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
        part = None if self._batcher is None or request.place.alone else self._as_part(task)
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
        function, size = (
            (part.call.name, part.part.size) if type(part) is Step else self._measure(task)
        )
        waiting = Waiting((task, part), client, function, size, arrived)
        if task.steps is None:  # A call that has begun goes on.
            waiting.timeout = timeout
        return waiting

    def _measure(self, task: Task) -> tuple[str, int]:
        """Its function and the size of its arguments, by which its time is foreseen."""
        assert self._machine is not None
        if (call := task.paused_at) is not None:
            return call.name, sum([getattr(value, "nbytes", 0) for value in call.args])
        request = task.request
        function = request.call.function
        if function not in self._machine.executable.function_indexes:
            function = self._machine.executable.entry
        return function, request.call.arguments.ByteSize() + request.payload.size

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

    def _as_part(self, task: Task) -> Part | None:
        call, batcher = task.request.call, self._batcher
        if batcher is None or call.function not in ("", batcher.joiner.info.name):
            return None
        if call.HasField("mode") or call.HasField("keep"):
            return None
        try:
            args = task.read(call.arguments)
            return batcher.joiner.prepare(args, take_keywords(call, args) if call.keywords else {})
        except Exception:  # It fails again in its turn, and that is reported.
            return None

    def _run_together(self, calls: list[Waiting[_Member]]) -> bool:
        """Say whether the calls have their results."""
        if self._batcher is None:
            return False
        tasks = [call.call[0] for call in calls]
        parts = [part for call in calls if type(part := call.call[1]) is Part]
        kind = kind_of(calls[0].function, sum(call.size for call in calls))
        start, results = time.monotonic(), None
        try:
            with self._running_as_one(tasks, kind) as context:
                results = self._batcher.run(parts, context)
        except CannotBatch as refusal:
            self._batcher, tasks[0].news = None, Reply(batching_refused=str(refusal))
            self._queue.stop_holding()
        except Exception:  # Running them alone shows whose fault it was.
            self._times.record(kind, time.monotonic() - start, is_whole=False)
        if results is None:
            return False
        self._results.update(zip(tasks, results, strict=True))
        self._times.record(kind, time.monotonic() - start)
        busy_ns, rows = int((time.monotonic() - start) * 1e9), sum(part.rows for part in parts)
        for task in tasks:
            task.news = Reply(busy_ns=busy_ns, batch_rows=rows if task is tasks[0] else 0)
        return True

    def _run_steps(self, calls: list[Waiting[_Member]]) -> None:
        """Run their calls of one linked model. Each then goes on by itself."""
        assert self._side_by_side is not None
        tasks = [call.call[0] for call in calls]
        steps = [step for call in calls if type(step := call.call[1]) is Step]
        kind = kind_of(calls[0].function, sum(call.size for call in calls))
        start, is_whole = time.monotonic(), False
        with suppress(Exception), self._running_as_one(tasks, kind) as context:
            self._side_by_side.run(tasks, steps, context)
            is_whole = all(step.call.result is not None for step in steps)
        self._times.record(kind, seconds := time.monotonic() - start, is_whole)
        for task in tasks:
            task.ran_ns += int(seconds * 1e9)

    @contextmanager
    def _running_as_one(self, tasks: Sequence[Task], kind: Kind) -> Iterator[CallContext]:
        assert self._machine is not None
        patience, host = _PATIENCE * self._times.estimate(kind).usual, self._workspace.host
        host.expect_batch(patience)
        host.starting(tasks)
        with SharedRun(tasks, time.monotonic() + patience) as context:
            host.take_turn(self._machine.device, context)
            yield context

    def perform(self, exchange: Exchange, reply: Reply) -> Steps | None:
        if exchange in self._results:
            self._write_share(exchange, self._results.pop(exchange), reply)
            return None
        if exchange.request.HasField("release"):
            exchange.write([], reply)
            return None
        machine, call = self._machine or self._load(exchange.context), exchange.request.call
        if exchange.request.HasField("load"):
            reply.loaded.CopyFrom(describe_machine(machine))
            reply.batching_refused = self._batching_refused
            return None
        if call.HasField("keep"):
            self._workspace.handles.export(None)
        if call.WhichOneof("mode") not in (None, "stream"):
            raise InvalidArgument("a published model is shared; load it to time or profile it")
        if self._side_by_side is not None and exchange.pause is None:  # It has loaded the model.
            assert isinstance(exchange, Task)
            self._side_by_side.begin_turn(exchange)
        return perform(exchange, reply)

    def _write_share(self, exchange: Exchange, result: Any, reply: Reply) -> None:
        """A layout has no room for the batch's size, which one of its replies tells."""
        assert isinstance(exchange, Task) and exchange.news is not None
        if exchange.news.batch_rows:
            return exchange.write([result], reply)
        padded_id, busy_ns = padded(exchange.id), exchange.news.busy_ns
        write_result(exchange, self._layouts, padded_id, busy_ns, result, is_begun=True)

    def _load(self, context: CallContext) -> VirtualMachine:
        if self._load_error is not None:
            raise self._load_error
        load = Load.FromString(self._spec.executable.SerializeToString())
        load.machine = 0  # which is what a call that names a model leaves it at
        try:
            machine = self._workspace.load(load, self._runs_side_by_side)
            if self._runs_side_by_side(machine.executable):
                self._start_side_by_side(machine, load, context)
            elif self._spec.HasField("batching"):
                self._start_batching(machine, load, context)
        except Error as error:
            if context.stopped is None:
                self._load_error = error
            raise
        self._machine = machine
        return machine

    def _runs_side_by_side(self, executable: Executable) -> bool:
        has_entry = executable.entry in executable.function_indexes
        return self._spec.batching.inside or (has_entry and entry_yields(executable))

    def _start_side_by_side(
        self, machine: VirtualMachine, load: Load, context: CallContext
    ) -> None:
        batching = self._spec.batching
        if machine.has_plugins and not batching.max_batch:
            # A plugin may keep state, and a paused call may run again if its worker dies.
            return
        side_by_side = SideBySide(self._is_crowded, has_plugins=machine.has_plugins)
        if batching.max_batch:
            side_by_side.start_joining(
                machine, context, low_precision=_is_coarse(load), independent=batching.independent
            )
        if batching.pad:
            side_by_side.add_reason(f"pad does nothing for a generator: {PAD_INSIDE}")
        if batching.inside:
            self._entrance = Entrance(batching, self._refuse)
        self._queue.stop_holding()  # A lone call would wait at every step.
        self._batching_refused = side_by_side.reasons
        self._side_by_side = side_by_side if machine.models or batching.inside else None

    def _start_batching(self, machine: VirtualMachine, load: Load, context: CallContext) -> None:
        batching = self._spec.batching
        batcher = Batcher(
            machine,
            Joiner(machine.executable, machine.executable.entry, batching.pad),
            low_precision=_is_coarse(load),
            independent=batching.independent,
        )
        try:
            spot_check(batcher, context)
            self._batcher = batcher
        except InvalidArgument as refusal:
            if not (self._was_served or isinstance(refusal, CannotCheck)):
                raise
            self._batching_refused = str(refusal)


def _is_coarse(load: Load) -> bool:
    return load.precision not in ("", "float32")


def _count_rows(task: Task, part: Part | Step | None) -> None:
    """A call that could have been joined counts as a batch of one."""
    if type(part) is Part:
        task.news = Reply(batch_rows=part.rows)
