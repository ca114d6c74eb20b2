"""What a model's scheduler reads of a call before it runs: its size, and what it can join."""

from farcall_session.executor import Task
from farcall_session.layouts import Layout
from farcall_session.models.joining import Joiner, Part
from farcall_session.operations import take_keywords
from farcall_vm.bytecode.executable import Executable

_MOST_LAYOUTS = 256


def measure(task: Task, executable: Executable) -> tuple[str, int]:
    """Its function and the size of its arguments, by which its time is foreseen."""
    if (call := task.paused_at) is not None:
        return call.name, sum([getattr(value, "nbytes", 0) for value in call.args])
    request = task.request
    if (function := request.call.function) not in executable.function_indexes:
        function = executable.entry
    return function, request.call.arguments.ByteSize() + request.payload.size


class PartReader:
    """A reader of calls as parts of a batch, which works out those of one layout once."""

    def __init__(self, joiner: Joiner) -> None:
        self._joiner = joiner
        # Where all of a layout's values have rows: its first part, and the position of each.
        self._known: dict[Layout, tuple[Part, list[int]]] = {}

    def read(self, task: Task) -> Part | None:
        """None for a call that has to run alone."""
        if (layout := task.layout) is not None and (known := self._known.get(layout)) is not None:
            args = known[0].args.copy()
            values = layout.values(task.holes, task.workspace.handles.resolve)
            for position, value in zip(known[1], values, strict=True):
                args[position] = value
            return Part(args, *known[0][1:])
        request = task.request
        if request.place.alone or request.call.function not in ("", self._joiner.info.name):
            return None
        if request.call.HasField("mode") or request.call.HasField("keep"):
            return None
        try:
            return self._prepare(task)
        except Exception:  # It fails again in its turn, and that is reported.
            return None

    def _prepare(self, task: Task) -> Part | None:
        call, layout = task.request.call, task.layout
        if layout is None:
            values = task.read(call.arguments)
        else:
            values = layout.values(task.holes, task.workspace.handles.resolve)
        args = values.copy()
        part = self._joiner.prepare(args, take_keywords(call, args) if call.keywords else {})
        if part is not None and layout is not None:
            positions = {id(part.args[position]): position for position in part.stacked}
            if all(id(value) in positions for value in values):
                if len(self._known) >= _MOST_LAYOUTS:
                    self._known.clear()
                self._known[layout] = part, [positions[id(value)] for value in values]
        return part
