"""A published script's calls that are under way at once, and pause before its linked models."""

import time
from collections.abc import Callable, Sequence
from operator import attrgetter

from farcall_protos.v1.session_pb2 import Reply
from farcall_session.executor import Task
from farcall_session.models.batcher import CannotBatch
from farcall_session.models.linked import LinkedModel, Step
from farcall_session.models.lockstep import Lockstep, forms_of
from farcall_vm.context import CallContext
from farcall_vm.devices.access import is_writable
from farcall_vm.errors import InvalidArgument
from farcall_vm.machine import VirtualMachine
from farcall_vm.machine.frames import ModelCall
from farcall_vm.objects.nested import is_array

# A call with nobody to join pauses only after this many seconds, so that tiny models stay cheap.
_SLICE = 1e-3
# After a model's run, a stream may take this long past its values to come to the next one.
_GRACE = 2e-3
_PAUSE = attrgetter("paused_at")


class SideBySide:
    """Says when the running call pauses, and runs the joined calls of those that have.

    `is_crowded` says whether any other call is waiting to run. In a script that `has_plugins`,
    those calls may write to what a plugin gave this one.
    """

    def __init__(self, is_crowded: Callable[[], bool], *, has_plugins: bool) -> None:
        self._has_plugins = has_plugins
        self.running: Task | None = None
        self._is_crowded = is_crowded
        self._models: dict[str, LinkedModel] = {}  # those that are joined
        self._reasons: dict[str, str] = {}  # by model: why it is not
        self._started = 0.0
        self._is_out_of_turn = False
        self.in_step: list[Task] = []  # the last batch's calls, if it may be repeated
        self._lockstep: Lockstep | None = None

    @property
    def reasons(self) -> str:
        return "; ".join(self._reasons.values())

    def start_joining(self, machine: VirtualMachine, context: CallContext, **options: bool) -> None:
        if not machine.models:
            entry = machine.executable.entry
            self._reasons[entry] = str(CannotBatch(entry, "it calls no linked model"))
        for name in machine.models:
            try:
                model = LinkedModel(machine, name, **options)
                model.try_out(context)
                self._models[name] = model
            except InvalidArgument as refusal:
                self._reasons[name] = str(refusal)

    def add_reason(self, reason: str) -> None:
        self._reasons[""] = reason

    def begin_turn(self, task: Task) -> None:
        self.running, self._started, task.pause = task, time.monotonic(), self._must_pause
        self._is_out_of_turn = (call := task.paused_at) is None
        if call is not None and self._models:
            task.grace = _GRACE
            if call.result is None and task.context.stopped is None:
                self._runs_alone(task, call)

    def end_turn(self) -> None:
        task, self.running = self.running, None
        if task is not None and self._is_out_of_turn:
            task.grace -= time.monotonic() - self._started

    def step_of(self, task: Task, call: ModelCall) -> Step | None:
        """None for a model call that has to run alone."""
        if (model := self._models.get(call.name)) is None or task.request.place.alone:
            return None
        part = model.prepare(task.id, call)
        if model.refusal or model.advice:
            self._take_note(model, task)
        if part is None:
            return None
        if task.shares is None:
            task.shares = {}
        return Step(call, part, task.shares)

    def run(self, tasks: Sequence[Task], steps: Sequence[Step], context: CallContext) -> bool:
        """Say whether all have their results. The others run alone when they go on."""
        if (model := self._models.get(steps[0].call.name)) is None:
            return False
        for task, step in zip(tasks, steps, strict=True):
            step.may_stall = _may_stall(task)
        for rows in model.run(steps, context):
            _count_run(tasks[0], rows)
        self._take_note(model, tasks[0])
        owners, ordered = dict(zip(steps, tasks, strict=True)), sorted(steps, key=model.in_order)
        if lockstep := model.lockstep_of(ordered):
            self.in_step, self._lockstep = [owners[step] for step in ordered], lockstep
        return all(step.call.result is not None for step in steps)

    def can_repeat(self) -> bool:
        """Whether those `in_step` have paused as they did for their last run."""
        tasks = self.in_step
        is_alike = self._lockstep and self._lockstep.forms == forms_of(list(map(_PAUSE, tasks)))
        return bool(is_alike) and not any(map(_may_stall, tasks))

    def repeat(self, context: CallContext) -> bool:
        """Like `run`, for those `in_step`."""
        assert self._lockstep is not None
        self._lockstep.run(list(map(_PAUSE, self.in_step)), context)
        _count_run(self.in_step[0], self._lockstep.rows)
        return True

    def break_step(self) -> None:
        self.in_step, self._lockstep = [], None

    def _must_pause(self, call: ModelCall) -> bool:
        may_join = call.name in self._models
        if (may_join and self._is_crowded()) or time.monotonic() - self._started > _SLICE:
            if self._has_plugins:
                self._copy_arguments(call)
            return True
        if may_join and self.running is not None:
            self._runs_alone(self.running, call)
        return False

    def _copy_arguments(self, call: ModelCall) -> None:
        """All that may be a plugin's buffer, which the pieces of a batch are not."""
        shares = (self.running and self.running.shares) or {}
        pieces = {id(piece) for share in shares.values() for piece in share.pieces}
        call.args = [
            arg.copy() if is_array(arg) and is_writable(arg) and id(arg) not in pieces else arg
            for arg in call.args
        ]

    def _runs_alone(self, task: Task, call: ModelCall) -> None:
        if (model := self._models.get(call.name)) is not None:
            _count_run(task, model.joiner.count_rows(call.args))
        if task.shares:
            task.shares.pop(call.name, None)

    def _take_note(self, model: LinkedModel, task: Task) -> None:
        if (reason := model.refusal or model.advice) and reason != self._reasons.get(model.name):
            self._reasons[model.name] = reason
            _news(task).batching_refused = self.reasons
        if model.refusal:
            del self._models[model.name]


def _may_stall(task: Task) -> bool:
    return 0 < (task.credit or task.request.call.stream.credit) <= task.sent + 1


def _count_run(task: Task, rows: int) -> None:
    """A stream's value usually follows just one, for which its layout has a hole."""
    if rows and not task.linked_rows:
        task.linked_rows = rows
    else:
        _news(task).linked_batches[rows] += 1


def _news(task: Task) -> Reply:
    if task.news is None:
        task.news = Reply()
    return task.news
