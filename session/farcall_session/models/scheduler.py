"""A model's queue: calls start in order, but one may join a batch that is further ahead."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from farcall_protos.v1.models_pb2 import ModelSpec
from farcall_protos.v1.session_pb2 import Load, Reply
from farcall_session.exchange import Exchange
from farcall_session.executor import InOrder, Task
from farcall_session.handles import HandleTable
from farcall_session.models.batcher import Batcher, CannotBatch
from farcall_session.models.joining import Joiner, Part
from farcall_session.models.spot_check import spot_check
from farcall_session.operations import Steps, perform, take_keywords
from farcall_session.workspace import Workspace, describe_machine
from farcall_vm.context import CallContext
from farcall_vm.errors import Cancelled, Error, InvalidArgument
from farcall_vm.machine import VirtualMachine

# A worker lists the calls that it is running in one page of shared memory.
MAX_CALLS_IN_BATCH = 400


class _NoHandles(HandleTable):
    """The handle table of a workspace that many sessions share: it refuses them."""

    def export(self, value: object) -> NoReturn:
        raise InvalidArgument("a published model gives no handles, so no closure or kept result")

    def resolve(self, handle: object) -> NoReturn:
        raise InvalidArgument("a published model takes no handles; pass the value itself")


@dataclass(slots=True)
class _Batch:
    """Calls that can be joined, and when they stop waiting for more."""

    key: Hashable
    due: float
    members: list[tuple[Task, Part]] = field(default_factory=list)
    rows: int = 0
    queued: bool = False


class Batching(InOrder):
    """A published model's scheduler. A `Load` request loads the model, if no call has done so."""

    def __init__(self, workspace: Workspace, spec: ModelSpec) -> None:
        super().__init__(workspace)
        workspace.handles = _NoHandles(0, {})
        self._spec = spec
        self._machine: VirtualMachine | None = None
        self._load_error: Error | None = None
        self._batcher: Batcher | None = None
        self._arrivals: deque[Task] = deque()
        self._open: dict[Hashable, _Batch] = {}  # those with room for more
        self._delayed: deque[_Batch] = deque()
        self._queued: dict[Task, _Batch] = {}  # by the first member, which stands for it in `ready`
        self._results: dict[Exchange, Any] = {}  # of the last batch

    def add(self, task: Task) -> None:
        if task.request.HasField("load"):
            # Ahead of the calls: one that loaded the model would end the load by giving up.
            self.ready.appendleft(task)
        else:
            self._arrivals.append(task)

    def delay(self) -> float | None:
        # Calls are grouped by their signature, which is known only after the first has loaded it.
        while self._arrivals and (self._machine is not None or not self.ready):
            self._place(self._arrivals.popleft())
        delayed, now = self._delayed, time.monotonic()
        while delayed and (delayed[0].queued or delayed[0].due <= now):
            self._queue(delayed.popleft())
        return 0 if self.ready else delayed[0].due - now if delayed else None

    def take(self) -> Sequence[Task]:
        self._results.clear()
        batch = self._queued.pop(self.ready[0], None)
        if batch is None:
            return super().take()
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        members, batch.members = batch.members, []
        self.ready.popleft()
        if self._run_together([each for each in members if each[0].context.stopped is None]):
            return [task for task, _ in members]
        # Without a result from the batch, each runs alone, next.
        self.ready.extendleft(task for task, _ in reversed(members))
        return super().take()

    def _place(self, task: Task) -> None:
        batching, part = self._spec.batching, self._as_part(task)
        if part is None or part.rows > batching.max_batch:
            return self.ready.append(task)
        batch = self._open.get(part.key)
        if batch is None or batch.rows + part.rows > batching.max_batch:
            if batch is not None:
                self._queue(batch)
            batch = self._open[part.key] = _Batch(
                part.key, task.arrived_ns / 1e9 + batching.max_delay
            )
        batch.members.append((task, part))
        batch.rows += part.rows
        full = batch.rows == batching.max_batch or len(batch.members) == MAX_CALLS_IN_BATCH
        if full:
            del self._open[part.key]
        if full or not batching.max_delay:
            self._queue(batch)
        elif len(batch.members) == 1:
            self._delayed.append(batch)

    def _as_part(self, task: Task) -> Part | None:
        call, batcher = task.request.call, self._batcher
        if batcher is None or not task.request.HasField("call"):
            return None
        if call.function not in ("", batcher.joiner.info.name):
            return None
        if call.HasField("mode") or call.HasField("keep"):
            return None
        try:
            args = task.read(call.arguments)
            return batcher.joiner.prepare(args, take_keywords(call, args) if call.keywords else {})
        except Exception:  # It fails again in its turn, and that is reported.
            return None

    def _queue(self, batch: _Batch) -> None:
        if not batch.queued:
            batch.queued = True
            self._queued[batch.members[0][0]] = batch
            self.ready.append(batch.members[0][0])

    def _run_together(self, members: list[tuple[Task, Part]]) -> bool:
        """Say whether the members have their results."""
        if self._batcher is None or self._machine is None or not members:
            return False
        tasks, parts = zip(*members, strict=True)
        rows = sum(part.rows for part in parts)
        if len(tasks) == 1:
            tasks[0].news = Reply(batch_rows=rows)
            return False
        context, start = CallContext(), time.perf_counter_ns()

        def stop_if_unwanted() -> None:
            if all(task.context.stopped is not None for task in tasks):
                context.stop(Cancelled("every call of the batch was stopped"))

        self._workspace.host.starting(tasks)
        for task in tasks:
            task.context.interrupt = stop_if_unwanted
        try:
            stop_if_unwanted()
            self._workspace.host.take_turn(self._machine.device, context)
            self._results.update(zip(tasks, self._batcher.run(parts, context), strict=True))
        except CannotBatch as refusal:
            self._batcher, tasks[0].news = None, Reply(batching_refused=str(refusal))
            return False
        except Exception:  # Running them alone shows whose fault it was.
            return False
        finally:
            context.stopped = None  # Its traceback would keep the batch's tensors in a cycle.
            for task in tasks:
                task.context.interrupt = None
        busy_ns = time.perf_counter_ns() - start
        for task in tasks:
            task.news = Reply(busy_ns=busy_ns, batch_rows=rows if task is tasks[0] else 0)
        return True

    def perform(self, exchange: Exchange, reply: Reply) -> Steps | None:
        if exchange in self._results:
            exchange.write([self._results.pop(exchange)], reply)
            return None
        machine, call = self._machine or self._load(exchange.context), exchange.request.call
        if exchange.request.HasField("load"):
            reply.loaded.CopyFrom(describe_machine(machine))
            return None
        if call.HasField("keep"):
            self._workspace.handles.export(None)
        if call.WhichOneof("mode") not in (None, "stream"):
            raise InvalidArgument("a published model is shared; load it to time or profile it")
        return perform(exchange, reply)

    def _load(self, context: CallContext) -> VirtualMachine:
        if self._load_error is not None:
            raise self._load_error
        load = Load.FromString(self._spec.executable.SerializeToString())
        load.machine = 0  # which is what a call that names a model leaves it at
        try:
            machine = self._workspace.load(load)
            if self._spec.HasField("batching"):
                joiner = Joiner(machine.executable, self._spec.batching)
                batcher = Batcher(
                    machine, joiner, low_precision=load.precision not in ("", "float32")
                )
                spot_check(batcher, context)
                self._batcher = batcher
        except Error as error:
            if context.stopped is None:
                self._load_error = error
            raise
        self._machine = machine
        return machine
