"""What `time_evaluator` and `profile` return. Times are in seconds."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from farcall.tables import duration, size, table
from farcall.waiters import Decode
from farcall_protos.v1 import session_pb2
from farcall_protos.v1.values_pb2 import Values
from farcall_vm.formats.files import replace_file

_KINDS = ("function", "native", "uncompiled", "kernel", "operator")
_STATISTICS = ("mean", "median", "min", "max", "std")
_ROWS_SHOWN = 25  # of each kind


@dataclass(frozen=True)
class Timings:
    results: tuple[float, ...]  # the mean time of a call in each repeat
    contended: bool  # whether other sessions used the device meanwhile
    number: int  # the calls in the last repeat

    @classmethod
    def from_proto(cls, message: session_pb2.Timings) -> "Timings":
        return cls(tuple(message.seconds), message.contended, message.number)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATISTICS} | vars(self)

    def __str__(self) -> str:
        figures = [duration(getattr(self, name)) for name in _STATISTICS]
        counts = [f"{len(self.results):,}", f"{self.number:,}"]
        text = table([*_STATISTICS, "repeat", "number"], [figures + counts])
        return text + "\nOther sessions used the device meanwhile." * self.contended

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {duration(getattr(self, name))}" for name in _STATISTICS)
        return f"<Timings {figures}{', contended' * self.contended}>"


class ProfileRow(NamedTuple):
    kind: str  # "function", "native", "uncompiled", "kernel" or "operator"
    name: str
    calls: int
    total: float
    own: float  # less the time of what it calls


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Where one call's time went. It prints as a table."""

    rows: tuple[ProfileRow, ...]  # by kind, and then the slowest first
    transfer: float
    queue: float
    compute: float
    peak_memory: int
    peak_tensor_memory: int
    result: Any
    _message: session_pb2.CallProfile

    @classmethod
    def decoder(cls, decode_result: Callable[[Values, memoryview | None], Any]) -> Decode:
        """For a request that is about to be made: its clock starts now."""
        start = time.perf_counter_ns()

        def decode(reply: session_pb2.Reply, payload: memoryview | None) -> Profile:
            message = reply.profile
            result = decode_result(message.result, payload)
            elsewhere = message.queue_ns + message.setup_ns + message.compute_ns
            transfer = max(time.perf_counter_ns() - start - elsewhere, 0)
            rows = [
                ProfileRow(row.kind, row.name, row.calls, row.total_ns / 1e9, row.own_ns / 1e9)
                for row in message.rows
            ]
            rows.sort(key=lambda row: (row.kind, -row.own))
            split = (transfer / 1e9, message.queue_ns / 1e9, message.compute_ns / 1e9)
            peaks = (message.peak_memory, message.peak_tensor_memory)
            return cls(tuple(rows), *split, *peaks, result, message)

        return decode

    def to_dict(self) -> dict[str, Any]:
        names = ("transfer", "queue", "compute", "peak_memory", "peak_tensor_memory")
        rows = [row._asdict() for row in self.rows]
        return {name: getattr(self, name) for name in names} | {"rows": rows}

    def save(self, path: str | PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens."""
        trace = {"traceEvents": list(self._events()), "otherData": self.to_dict()}
        replace_file(Path(path), [json.dumps(trace).encode()])

    def __repr__(self) -> str:
        parts = [
            f"transfer {duration(self.transfer)}, queue {duration(self.queue)}, "
            f"compute {duration(self.compute)}\n"
            f"peak memory {size(self.peak_memory)}, "
            f"of the VM's own tensors {size(self.peak_tensor_memory)}"
        ]
        for kind in _KINDS:
            if rows := [row for row in self.rows if row.kind == kind]:
                headings = [kind, "calls", "total", "own", "share"]
                parts.append(table(headings, list(self._cells(rows)), labelled=True))
        return "\n\n".join(parts)

    def _cells(self, rows: Sequence[ProfileRow]) -> Iterator[list[str]]:
        def cells(name: str, calls: int, total: str, own: float) -> list[str]:
            return [name, f"{calls:,}", total, duration(own), f"{own / self.compute:.1%}"]

        for row in rows[:_ROWS_SHOWN]:
            yield cells(row.name, row.calls, duration(row.total), row.own)
        if rest := rows[_ROWS_SHOWN:]:
            calls, own = sum(row.calls for row in rest), sum(row.own for row in rest)
            yield cells(f"{len(rest):,} more", calls, "", own)

    def _events(self) -> Iterator[dict[str, Any]]:
        track = {"pid": 1, "tid": 1}
        yield {"ph": "M", "name": "process_name", "args": {"name": "farcall"}, **track}
        yield {"ph": "M", "name": "thread_name", "args": {"name": "call"}, **track}
        open_ends: list[int] = []
        for span in sorted(self._message.spans, key=lambda span: (span.start_ns, -span.end_ns)):
            while open_ends and open_ends[-1] <= span.start_ns:
                open_ends.pop()
            # An engine rounds its times, and Perfetto drops a slice that outlasts its parent.
            open_ends.append(min([span.end_ns, *open_ends[-1:]]))
            row = self._message.rows[span.row]
            times = {"ts": span.start_ns / 1e3, "dur": (open_ends[-1] - span.start_ns) / 1e3}
            yield {"ph": "X", "name": row.name, "cat": row.kind, **times, **track}
