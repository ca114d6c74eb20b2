"""Says where a call failed. Nothing is tracked while it runs: line numbers give the instruction."""

import traceback
from collections.abc import Sequence
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple

from farcall_vm import errors
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.instructions import Invoke, InvokePacked
from farcall_vm.context import CallContext, harmless
from farcall_vm.machine.frames import Frame

_INNERMOST, _OUTERMOST = 12, 4  # frames shown
_MAX_CAUSE, _MAX_NAME = 1000, 120  # characters


class LineTable(NamedTuple):
    """For one generated Python function: the instruction behind each of its lines."""

    function: int
    instructions: Sequence[int]


class _Location(NamedTuple):
    function: int
    pc: int


class Diagnostics:
    def __init__(self, executable: Executable, namespace: dict[str, Any]) -> None:
        self.line_tables: dict[str, LineTable] = {}
        self._executable = executable
        self._namespace = namespace

    def explain(
        self, error: BaseException, name: str, stack: Sequence[Frame], context: CallContext
    ) -> errors.Error:
        """The farcall error for a failure in the call of `name`, with these frames suspended."""
        if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
            error = error.__cause__  # as it was before it left a suspending function
        hidden = max(0, len(stack) - _INNERMOST - _OUTERMOST)
        outer, inner = (stack[:_OUTERMOST], stack[-_INNERMOST:]) if hidden else ((), stack)
        inner_calls = [*self._suspended(inner), *self._running(error)][::-1]
        # The traceback would keep every register of those frames alive.
        traceback.clear_frames(error.__traceback__)
        if error is context.stopped:
            error.__traceback__ = None  # a cycle, through the context

        kind, cause = _classify(error)
        if not inner_calls:
            return kind(cause if cause.startswith(name) else f"{_short(name)}: {cause}")
        lines = [f"{self._place(inner_calls[0])}: {cause}", "VM call stack, innermost first:"]
        lines += self._listing(inner_calls)
        if hidden:
            lines.append(f"  ... {hidden:,} more frames ...")
            lines += self._listing(self._suspended(outer)[::-1])
        return kind("\n".join(lines))

    def _running(self, error: BaseException) -> list[_Location]:
        locations, origins = [], vars(error).pop("_vm_origins", {})
        for frame, line in traceback.walk_tb(error.__traceback__):
            if location := self._locate(frame, line):
                locations.append(location)
            elif id(frame) in origins:  # It ran a region, of which the line gives only the start.
                locations[-1:] = [_Location(*place) for place in origins[id(frame)]]
        return locations

    def _locate(self, frame: FrameType, line: int) -> _Location | None:
        if frame.f_globals is not self._namespace:
            return None
        table = self.line_tables[frame.f_code.co_name]
        return _Location(table.function, table.instructions[line - 1])

    def _suspended(self, stack: Sequence[Frame]) -> list[_Location]:
        locations = []
        generator: Any
        for generator in stack:
            while generator.gi_yieldfrom is not None:
                generator = generator.gi_yieldfrom
            frame = generator.gi_frame
            if frame and (location := self._locate(frame, frame.f_lineno)):
                locations.append(location)
        return locations

    def _place(self, location: _Location) -> str:
        functions = self._executable.functions
        info, instruction = functions[location.function], self._executable.instructions[location.pc]
        what = type(instruction).__name__
        if isinstance(instruction, Invoke):
            what += f" {_short(functions[instruction.func_index].name)}"
        elif isinstance(instruction, InvokePacked):
            what += f" {_short(functions[instruction.packed_index].name)}"
        return f"{_short(info.name)}, instruction {location.pc - info.start_instr} ({what})"

    def _listing(self, locations: list[_Location]) -> list[str]:
        lines = []
        for location, repeats in groupby(locations):
            count = len(list(repeats))
            lines.append(f"  {self._place(location)}" + (f", {count} times" if count > 1 else ""))
            if source := self._executable.source_lines.get(location.pc):
                lines.append(f'    File "{_short(source.file, 300)}", line {source.line}')
                if source.text:
                    lines.append(f"      {_short(source.text.strip())}")
        return lines


def _classify(error: BaseException) -> tuple[type[errors.Error], str]:
    try:
        text = harmless(_short(str(error), _MAX_CAUSE))
    except (ValueError, RecursionError):  # It quotes a value too long or too deep to print.
        text = ""
    if isinstance(error, errors.Error):
        # A plugin's own subclass may take other arguments.
        kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
        return kind, text
    if isinstance(error, MemoryError):
        return errors.ResourceExhausted, f"out of memory: {text}" if text else "out of memory"
    if isinstance(error, ValueError) and "read-only" in text:
        text += " (constants and arguments cannot be written; copy them first)"
    name = type(error).__name__
    return errors.ExecutionError, f"{name}: {text}" if text else name


def _short(text: str, limit: int = _MAX_NAME) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."
