"""What a running call shares with whoever may stop or observe it."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal, NamedTuple

from farcall_vm.errors import Error

MAX_PRINTED, _COST_OF_A_PRINT = 1 << 20, 32  # characters, for one call
# Control characters but for tab and newline, those that reorder text, and lone surrogates.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """With an escape such as \\x1b in the place of whatever could steer a terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def print_here(text: str) -> None:
    """Write what a call has printed to this process's standard output."""
    # The thread that reads a session's replies must outlive a closed or narrow stream.
    with suppress(OSError, ValueError, AttributeError):
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        sys.stdout.write(harmless(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


class Span(NamedTuple):
    """A timed stretch of a profiled call, on the clock of `time.perf_counter_ns`."""

    kind: str  # "function", "kernel", "operator", "native" or "uncompiled"
    name: str
    start_ns: int
    end_ns: int


class CallContext:
    """One call's stop flag and instruments. Only `stop` may be used from another thread."""

    __slots__ = (
        *("announce", "compiles", "compiling", "contended", "interrupt", "record", "stopped"),
        *("_output", "_room", "holds_up_others"),
    )

    def __init__(self, record: Callable[[Span], None] | None = None) -> None:
        self.stopped: Error | None = None
        # An engine sets this while native code runs, and then calls `check`.
        self.interrupt: Callable[[], None] | None = None
        self.record = record
        # Told the kind and name of each function and kernel as it starts, before its `record`.
        self.announce: Callable[[str, str], None] | None = None
        # Whether other workers are using the cores, so that engine threads should not spin.
        self.contended = False
        # Which regions get native code. A measurement compiles in its warm-up, and not after.
        self.compiles: Literal["hot", "all", "none"] = "hot"
        self.compiling = 0.0  # seconds spent on making native code
        self.holds_up_others = False  # If so, it goes on without the code that is being made.

    def print_to(self, output: Callable[[str], object]) -> None:
        """Without this, what the call prints is dropped."""
        self._output, self._room = output, MAX_PRINTED

    def print(self, text: str) -> None:
        if (room := getattr(self, "_room", 0)) <= 0:
            return
        text = harmless(text[:room])
        self._room, text = room - len(text) - _COST_OF_A_PRINT, text[:room]
        if self._room <= 0:
            text += "\n[farcall: the rest of what this call prints is left out]\n"
        if text:
            self._output(text)

    def stop(self, reason: Error) -> None:
        """Make the call raise `reason` as soon as it can. The first reason wins."""
        if self.stopped is None:
            self.stopped = reason
        if (interrupt := self.interrupt) is not None:
            interrupt()

    def check(self) -> None:
        if self.stopped is not None:
            raise self.stopped


_loading: ContextVar[CallContext | None] = ContextVar("loading", default=None)


@contextmanager
def stoppable(context: CallContext) -> Iterator[None]:
    """A block in which `checkpoint` raises once the context is stopped."""
    token = _loading.set(context)
    try:
        yield
    finally:
        _loading.reset(token)


def checkpoint() -> None:
    """For the loops that decode, verify and translate a program, which can take seconds."""
    if (context := _loading.get()) is not None and context.stopped is not None:
        raise context.stopped
