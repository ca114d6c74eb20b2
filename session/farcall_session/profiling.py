"""Recording where a call's time goes."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from farcall_protos.v1.session_pb2 import CallProfile
from farcall_session.measuring import Invocation
from farcall_session.workspace import Workspace
from farcall_vm.context import Span

# Of the machine's, and again of the engines'. Rows go on counting past this.
MAX_SPANS = 100_000


@dataclass(slots=True)
class _Row:
    index: int
    calls: int = 0
    total_ns: int = 0
    own_ns: int = 0
    depth: int = 0  # how many of its calls are in progress


@dataclass
class _Recorder:
    """The spans of a profiled call. Only functions and kernels are announced beforehand."""

    rows: dict[tuple[str, str], _Row] = field(default_factory=dict)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    # For each call in progress: its row, whether to keep its span, and `_own_ns` at its start.
    _open: list[tuple[_Row, bool, int]] = field(default_factory=list)
    _own_ns: int = 0
    _announced: int = 0
    _operators: int = 0
    # The operators that none has been seen to contain.
    _outermost: list[Span] = field(default_factory=list)

    def announce(self, kind: str, name: str) -> None:
        row = self._row(kind, name)
        row.depth += 1
        self._announced += 1
        self._open.append((row, self._announced <= MAX_SPANS, self._own_ns))

    def record(self, span: Span) -> None:
        if span.kind == "operator":
            return self._record_operator(span)
        if span.kind == "uncompiled":  # a turn of a loop, whose time its kernels have too
            row = self._row(span.kind, span.name)
            row.calls += 1
            row.own_ns = row.total_ns = row.total_ns + span.end_ns - span.start_ns
            return None
        row, kept, own_before = self._open.pop()
        elapsed = span.end_ns - span.start_ns
        row.calls += 1
        row.own_ns += elapsed - (self._own_ns - own_before)
        self._own_ns = own_before + elapsed
        row.depth -= 1
        if not row.depth:
            row.total_ns += elapsed
        if kept:
            self.spans.append((row.index, span.start_ns, span.end_ns))

    def _record_operator(self, span: Span) -> None:
        """They come as they end, so those of a Loop's or an If's body come before it."""
        row, outermost = self._row(span.kind, span.name), self._outermost
        own = total = span.end_ns - span.start_ns
        while outermost and outermost[-1].start_ns >= span.start_ns:
            inner = outermost.pop()
            own -= inner.end_ns - inner.start_ns
            if inner.name == span.name:
                total -= inner.end_ns - inner.start_ns
        outermost.append(span)
        row.calls += 1
        row.total_ns += total
        row.own_ns += max(own, 0)
        self._operators += 1
        if self._operators <= MAX_SPANS:
            self.spans.append((row.index, span.start_ns, span.end_ns))

    def _row(self, kind: str, name: str) -> _Row:
        row = self.rows.get((kind, name))
        if row is None:
            row = self.rows[kind, name] = _Row(len(self.rows))
        return row


def profile(call: Invocation, workspace: Workspace, report: CallProfile) -> Any:
    """Fill the report, and return the call's result."""
    report.turn_ns = time.monotonic_ns()
    context, recorder = call.context, _Recorder()
    # The warm-up records too, so that the machine and the engines build their instrumented forms.
    context.record = lambda span: None
    with call.machine.profiling():
        run = call.warm_up()
        context.announce, context.record = recorder.announce, recorder.record
        workspace.budget.reset_peak()
        with workspace.host.watching_memory(partial(setattr, report, "peak_memory")):
            start = time.perf_counter_ns()
            result = run()
            call.synchronize()
            report.compute_ns = time.perf_counter_ns() - start
    report.peak_tensor_memory = workspace.budget.peak
    for (kind, name), row in recorder.rows.items():
        report.rows.add(
            kind=kind, name=name, calls=row.calls, total_ns=row.total_ns, own_ns=row.own_ns
        )
    for index, start_ns, end_ns in recorder.spans:
        report.spans.add(row=index, start_ns=start_ns - start, end_ns=end_ns - start)
    report.setup_ns = time.monotonic_ns() - report.turn_ns - report.compute_ns
    return result
