"""Counts and logs finished calls. This is on every call's way, so it does as little as it can."""

import asyncio
import itertools
import logging
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from farcall_protos.v1.session_pb2 import Failure, Reply, Request
from farcall_server.monitoring.logs import event_line
from farcall_session.models.model_queue import BUSY

# Given a line's level, event and fields.
Write: TypeAlias = Callable[[str, str, dict[str, object]], None]

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5))
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
CALLS, WORKER_RESTARTS = range(2)
_WRITE_DELAY = 0.02
_LONGEST_TEXT = 200
_REFUSALS_PERIOD = 1.0


class Histogram:
    """Counts by bucket, and then their sum. prometheus-client's own takes several times as long."""

    __slots__ = ("bounds", "cells")

    def __init__(self, bounds: Sequence[float], cells: "memoryview[float]") -> None:
        self.bounds = bounds
        self.cells = cells[: len(bounds) + 2]

    def observe(self, value: float, times: int = 1) -> None:
        self.cells[bisect_left(self.bounds, value)] += times
        self.cells[-1] += value * times


class Tally:
    """The counts of one model across its versions, or of all that is not a model's.

    They lie in one buffer, so that a worker can keep its own in memory that the front reads.
    """

    SIZE = 2048

    def __init__(self, buffer: memoryview | None = None) -> None:
        self._cells = cells = (buffer or memoryview(bytearray(self.SIZE))).cast("d")
        self.events = cells[:2]  # by CALLS and WORKER_RESTARTS
        self.errors = cells[8:32]  # by the kind of failure
        self.latency = Histogram(SECONDS, cells[32:])
        self.queue_time = Histogram(SECONDS, cells[64:])
        self.batch_rows = Histogram(ROWS, cells[96:])
        self.first_value = Histogram(SECONDS, cells[128:])
        self.value_gap = Histogram(SECONDS, cells[160:])

    def add(self, other: "Tally") -> None:
        """A worker's cells may hold anything, and one NaN would stay in the sums for good."""
        counts = np.array(other._cells)
        np.asarray(self._cells)[:] += np.where((counts > 0) & (counts < 2.0**53), counts, 0)


class LogWriter:
    """A buffer for the lines about calls, which writes them out together."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def write(self, level: str, event: str, fields: dict[str, object]) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_WRITE_DELAY, self.flush)
        self._lines.append(event_line(time.time(), level, event, fields))

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        with suppress(OSError, ValueError):  # Nobody reads the log any more.
            sys.stderr.write("\n".join([*lines, ""]))


class Journal:
    """What one process records of finished calls, and where."""

    def __init__(self, tally: Tally, write: Write, *, counting: bool, log_level: int) -> None:
        self.tally = tally
        self.write = write
        self.counting = counting
        self.log_level = log_level
        self.logs_failures = log_level <= logging.INFO
        self.logs_all = log_level <= logging.DEBUG
        self._unary_numbers = itertools.count(1)
        self._unlogged: dict[tuple[str, int, Failure.Kind.ValueType], int] = {}

    def recorder(self, caller: str) -> "Recorder | None":
        """None if nothing is counted or logged. A call's id is `caller` and its request's id."""
        return Recorder(self, caller, {}) if self.counting or self.logs_failures else None

    def unary_recorder(self, request_id: str = "") -> "Recorder | None":
        if not (self.counting or self.logs_failures):
            return None
        fields: dict[str, object] = {"request_id": request_id[:_LONGEST_TEXT]} if request_id else {}
        return Recorder(self, f"u{next(self._unary_numbers)}", fields)

    def sums_up(self, model: str, version: int, failure: Failure) -> bool:
        """Whether a failure is only counted, as a model's refusals are for a moment after one."""
        if failure.kind != Failure.RESOURCE_EXHAUSTED and not failure.message.startswith(BUSY):
            return False
        if (key := (model, version, failure.kind)) in self._unlogged:
            self._unlogged[key] += 1
            return True
        if not self._unlogged:
            asyncio.get_running_loop().call_later(_REFUSALS_PERIOD, self.write_sums)
        self._unlogged[key] = 0
        return False

    def write_sums(self) -> None:
        unlogged, self._unlogged = self._unlogged, {}
        for (model, version, kind), count in unlogged.items():
            if count:
                fields = {"model": model, "version": version, "error": error_name(kind)}
                self.write("info", "more calls refused", {**fields, "count": count})


class Recorder:
    """The way into a journal for the calls of one session, or for one unary call."""

    def __init__(self, journal: Journal, caller: str, fields: dict[str, object]) -> None:
        self._journal = journal
        self._caller = caller
        self._fields = fields
        self.wants_all = journal.counting or journal.logs_all

    def record(
        self,
        request: Request,
        reply: Reply,
        arrived_ns: int,
        tally: Tally | None = None,
        version: int = 0,
    ) -> None:
        """`reply` is the last one. A request that is no call is only logged, if it fails."""
        failed = reply.HasField("failure")
        if not (failed or (self.wants_all and request.HasField("call"))):
            return
        journal, seconds = self._journal, (time.monotonic_ns() - arrived_ns) / 1e9
        if journal.counting and (not failed or request.HasField("call")):
            tally = tally or journal.tally
            tally.events[CALLS] += 1
            if failed:
                tally.errors[reply.failure.kind] += 1
            elif not request.call.HasField("mode"):  # A stream lasts as long as its reader likes.
                tally.latency.observe(seconds)
                tally.queue_time.observe(max(seconds - reply.busy_ns / 1e9, 0))
        if journal.logs_all or (
            failed
            and journal.logs_failures
            and not (version and journal.sums_up(request.call.model.name, version, reply.failure))
        ):
            self._log(request, reply, seconds, version)

    def _log(self, request: Request, reply: Reply, seconds: float, version: int) -> None:
        call, event = request.call, request.WhichOneof("operation") or "request"
        fields: dict[str, Any] = {"call": f"{self._caller}.{reply.id}", **self._fields}
        if call.HasField("model"):
            fields["model"], fields["version"] = call.model.name[:_LONGEST_TEXT], version or None
        if function := call.function:
            fields["function"] = function[:_LONGEST_TEXT]
        fields["microseconds"] = int(seconds * 1e6)
        if not reply.HasField("failure"):
            return self._journal.write("debug", "call finished", fields)
        fields["error"], fields["reason"] = error_name(reply.failure.kind), reply.failure.message
        self._journal.write("info", f"{event} failed", fields)


def error_name(kind: Failure.Kind.ValueType) -> str:
    return Failure.Kind.Name(kind).lower()
