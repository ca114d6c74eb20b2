"""One region: how hot it is, the native code that it has, and whether that code pays."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter, perf_counter_ns
from typing import Any, ClassVar

from farcall_vm.context import CallContext, Span
from farcall_vm.devices import Device
from farcall_vm.kernels.library.exceptions import TRAPS
from farcall_vm.machine import operations
from farcall_vm.machine.frames import Entry
from farcall_vm.machine.hot.finding import Extent, Finder
from farcall_vm.machine.hot.stepping import Stepper
from farcall_vm.machine.translation.dataflow import Block
from farcall_vm.native.crossing import Arguments
from farcall_vm.native.flat import Flat, Host, Place
from farcall_vm.native.runtime import Field
from farcall_vm.native.values import LLVM_TYPES
from farcall_vm.native.versions import Version

# Seconds that a region runs before it is compiled: of the order that compiling it will take.
_HOT, _HOT_FOR_A_STEP = 0.02, 0.0001
# Seconds of compiling after which a call starts no more of it, and waits for no more.
_COMPILING_IN_A_CALL, _WAITING_IN_A_CALL = 0.5, 1.0
MAX_VERSIONS, _MAX_FOR_A_PLACE, _MAX_FOR_A_REGION = 256, 6, 24
_BETWEEN_TIMINGS = 200e-6  # seconds. Shorter laps are not all timed.
_BRIEF = 5e-6  # seconds
_MAX_CREDIT, _MAX_DEBT = 20_000_000, 100_000  # nanoseconds
_MAX_REST = {True: 1 << 16, False: 1 << 10}  # visits, for a loop and for a straight run
_LONG_REST = 1 << 9
_FOR_A_STEP = 250  # nanoseconds
_NUMBERS = frozenset(LLVM_TYPES)
_OPEN: Iterator[bool] = iter(())


@dataclass
class Jit:
    """What the regions of one machine share. No other machine ever sees their code."""

    # For tests: compile every region when it is first reached, and hide no failure to.
    forced: ClassVar[bool] = False

    host: Host
    device: Device
    versions: list[Version] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def compile(self, context: CallContext, start: Callable[[], Version]) -> Version | None:
        """One at a time, and while the call has time for it. A slow one is finished unawaited."""
        has_time = context.compiling < _COMPILING_IN_A_CALL and context.compiles != "none"
        if not ((has_time or self.forced) and self._lock.acquire(blocking=False)):
            return None
        began = perf_counter() - context.compiling
        try:
            if self.versions and not self.versions[-1].finished.is_set():
                return None
            self.versions.append(version := start())
            while not version.finished.wait(0.01):
                context.check()
                is_late = context.holds_up_others or perf_counter() - began > _WAITING_IN_A_CALL
                if is_late and not self.forced:
                    return None
        finally:
            self._lock.release()
            context.compiling = perf_counter() - began
        if version.failure:
            raise version.failure
        return version


class Regions:
    """A machine's regions, which its timed and untimed translations share."""

    def __init__(self, host: Host, device: Device) -> None:
        self._jit, self._finder = Jit(host, device), Finder(host)
        self._found: dict[int, list[Region]] = {}

    def of(self, function: int, blocks: Sequence[Block]) -> list["Region"]:
        if function not in self._found:
            regions = self._found[function] = []
            around: list[Region] = []
            extents = self._finder.find(function, blocks)
            for extent in sorted(extents, key=lambda each: (each.pcs[0], not each.is_loop)):
                around = [loop for loop in around if extent.pcs[0] <= loop.extent.pcs[-1]]
                regions.append(Region(self._jit, extent, around[-1] if around else None))
                if extent.is_loop and not extent.obstacle:
                    around.append(regions[-1])
        return self._found[function]


@dataclass
class _Site:
    """A place at which native code is entered, with arguments of one key."""

    steady: dict[int, Any]  # the words that have never been seen to change
    versions: list[Version] = field(default_factory=list)


class Region:
    """Translated code calls `visit` unless `gate` gives False, and `lap` if it then ran itself."""

    def __init__(self, jit: Jit, extent: Extent, parent: "Region | None") -> None:
        self.extent = extent
        self.gate: Iterator[bool | None] = _OPEN
        self.reason = ""  # why it does not run natively
        self._jit = jit
        self._threshold: float = _HOT + _HOT_FOR_A_STEP * len(extent.pcs)
        if parent:  # Its code would be made again as part of the loop around it.
            self._threshold = 1.25 * max(self._threshold, parent._threshold)
        self._heat, self._weight, self._rest = 0.0, 1, 8
        self._balance, self._is_brief = 0, False
        self._sites: dict[tuple[int, tuple[Any, ...]], _Site] = {}
        self._made: dict[int, int] = {}  # the number of versions, by position
        if extent.obstacle:
            self._explain(Place(extent.function, extent.obstacle[0]), extent.obstacle[1])

    @cached_property
    def _flat(self) -> Flat:
        return Flat(self._jit.host, self.extent.function, self.extent.pcs, self.extent.leaving)

    @cached_property
    def label(self) -> str:
        executable, pcs = self._jit.host.verified.executable, self.extent.pcs
        info = executable.functions[self.extent.function]
        working = (pc for pc in pcs if hasattr(executable.instructions[pc], "func_index"))
        lines = [source.line for pc in working if (source := executable.source_lines.get(pc))]
        first, last, unit = pcs[0] - info.start_instr, pcs[-1] - info.start_instr, "instruction"
        if lines:
            first, last, unit = min(lines), max(lines), "line"
        return f"{info.name}, " + (
            f"{unit} {first}" if first == last else f"{unit}s {first}-{last}"
        )

    def visit(self, context: CallContext, calls: Mapping[int, Entry], *values: Any) -> Any:
        """Gives where to go on and the outputs, or else the time at which the lap starts.

        It gives None for a brief run on numbers, which is over before native code could start.
        """
        if self._is_brief and _NUMBERS.issuperset(map(type, values)):
            return None
        eager = context.compiles == "all" or self._jit.forced
        if self._made or eager or (self._heat > self._threshold / 2 and self._is_due()):
            registers = dict(zip(self.extent.inputs, values, strict=True))
            if outcome := self._run(context, calls, registers, eager):
                return outcome
        return perf_counter() - context.compiling

    def _is_due(self) -> bool:
        # One early look at the arguments shows which of them vary.
        return self._heat >= self._threshold or not self._sites

    def lap(self, context: CallContext, start: float) -> None:
        elapsed = max(perf_counter() - context.compiling - start, 1e-7)
        self._heat += elapsed * self._weight
        self._is_brief = elapsed < _BRIEF and not self.extent.is_loop
        if not self.reason:
            self._weight = min(int(_BETWEEN_TIMINGS / elapsed), 2 * self._weight, 64) + 1
            self.gate = itertools.repeat(False, self._weight - 1)

    def visit_timed(self, context: CallContext, calls: Mapping[int, Entry], *values: Any) -> Any:
        start = perf_counter_ns()
        if not self.extent.obstacle and next(self.gate, True) is not False:
            outcome = self.visit(context, calls, *values)
            if type(outcome) is tuple:
                return outcome
        return [start, perf_counter() - context.compiling]

    def lap_timed(self, context: CallContext, starts: list[Any]) -> None:
        self._heat += perf_counter() - context.compiling - starts[1]
        if self.reason and self.extent.is_loop and context.record:
            name = f"{self.label}: {self.reason}"
            context.record(Span("uncompiled", name, starts[0], perf_counter_ns()))

    def _run(
        self,
        context: CallContext,
        calls: Mapping[int, Entry],
        registers: dict[int, Any],
        eager: bool,
    ) -> tuple[Any, ...] | None:
        flat, extent = self._flat, self.extent
        version, arguments = self._version(0, registers, context, eager)
        if version is None:
            return None
        if version.obstacle and (extent.is_loop or not self._goes_on(version.obstacle.blamed)):
            self._blame(version.obstacle.blamed, version.obstacle.reason)
            self._take_a_rest(is_hopeless=extent.is_loop)
            return None
        stepper, saved = Stepper(flat, registers, calls, context), 0
        while True:
            ending = version and version.obstacle
            if version and not ending:
                ending, gain = self._enter(version, arguments, stepper, context)
                saved += gain
            del arguments
            blamed = ending.blamed if ending else None
            goes_on = not extent.is_loop and self._goes_on(blamed)
            pc = stepper.advance(blamed if goes_on else None)
            if pc is not None:
                break
            version, arguments = self._version(stepper.position, stepper.registers, context, eager)
        self._balance = min(self._balance + saved - _FOR_A_STEP * stepper.taken, _MAX_CREDIT)
        if self._balance < -_MAX_DEBT and not self._jit.forced:
            self._blame(blamed, ending.reason if ending else "")
            self._take_a_rest()
        elif saved > _MAX_DEBT:
            self.reason, self._rest = "", 8
        live = extent.leaving[pc]
        return (pc, *[stepper.registers[r] if r in live else None for r in extent.outputs])

    def _goes_on(self, blamed: int | None) -> bool:
        """Whether any step is left after the one that native code cannot take."""
        return blamed is not None and blamed < len(self._flat.steps) - 3

    def _enter(
        self, version: Version, arguments: Arguments, stepper: Stepper, context: CallContext
    ) -> tuple[Any, int]:
        run = version.start(arguments, self._jit.device)
        if context.announce:
            context.announce("native", self.label)
        start = context.record and perf_counter_ns()
        try:
            ending, stepper.registers, gain = version.finish(run, arguments, context)
        except Exception as error:
            operations.blame(error, self._flat.steps[run.frame[Field.POSITION]].origin)
            raise
        if context.record and start:
            context.record(Span("native", self.label, start, perf_counter_ns()))
        stepper.position = ending.position
        return ending, gain

    def _version(
        self, position: int, registers: Mapping[int, Any], context: CallContext, eager: bool
    ) -> tuple[Version | None, Arguments]:
        arguments = Arguments([registers[r] for r in self._flat.inputs(position)], self._flat.names)
        if TRAPS.get():
            self.reason = "floating-point faults are to raise"
            return None, arguments
        key, words = (position, tuple(arguments.key)), arguments.words
        site = self._sites.get(key)
        for known in site.versions if site else ():
            if known.suits(words):
                return known if known.is_ready else None, arguments
        jit, made = self._jit, self._made.get(position, 0)
        too_many = made >= _MAX_FOR_A_PLACE or sum(self._made.values()) >= _MAX_FOR_A_REGION
        if too_many or len(jit.versions) >= MAX_VERSIONS:
            if not position:
                self.reason = self.reason or "its dtypes or shapes keep changing"
                self._take_a_rest(is_hopeless=True)
            return None, arguments
        if site is None:
            site = _Site(dict(enumerate(words)))
            if len(self._sites) < 4 * _MAX_FOR_A_REGION:
                self._sites[key] = site
        site.steady = _still_steady(site, words)
        if not (eager or position or self._heat >= self._threshold):
            return None, arguments
        start = perf_counter()
        try:
            version = jit.compile(context, lambda: self._add_version(site, position, arguments))
        except Exception as error:
            if jit.forced or error is context.stopped:
                raise
            self._made[position] = _MAX_FOR_A_PLACE
            self.reason, self.gate = f"compiling it failed: {error!r:.200}", itertools.repeat(None)
            return None, arguments
        if version:
            self._heat, self._threshold = 0, max(self._threshold, perf_counter() - start)
            self.reason, self.gate = "", _OPEN
        elif not position:
            self.gate = itertools.repeat(False, 64 * self.extent.is_loop)
        return version, arguments

    def _add_version(self, site: _Site, position: int, arguments: Arguments) -> Version:
        self._made[position] = self._made.get(position, 0) + 1
        site.versions.append(
            Version(self._flat, position, arguments, site.steady, self._jit.forced)
        )
        return site.versions[-1]

    def _take_a_rest(self, is_hopeless: bool = False) -> None:
        """Other arguments may come that are worth another try."""
        self._rest = min(4 * self._rest, _MAX_REST[self.extent.is_loop])
        self._weight, self._balance = self._rest, -_MAX_DEBT
        self.gate = _OPEN if self._jit.forced else itertools.repeat(False, self._rest)
        is_hopeless |= self._rest == _MAX_REST[True]
        if is_hopeless and self._rest >= _LONG_REST and not self._jit.forced:
            self.gate = itertools.repeat(None, 16)  # calls of its function, rather than visits

    def _blame(self, position: int | None, reason: str) -> None:
        self.reason = reason or "it does too little each time to be worth entering native code"
        if position is not None and reason:
            self._explain(self._flat.steps[position].origin[-1], reason)

    def _explain(self, place: Place, reason: str) -> None:
        source = self._jit.host.verified.executable.source_lines.get(place.pc)
        self.reason = f"{reason} (line {source.line})" if source else reason


def _still_steady(site: _Site, words: Sequence[Any]) -> dict[int, Any]:
    steady = {place: word for place, word in site.steady.items() if words[place] == word}
    if len(site.versions) < 2:
        return steady
    # Sizes go on changing. What is left decides broadcasting, and which axis is dense.
    return {place: word for place, word in steady.items() if word in (-1, 0, 1, 2, 4, 8)}
