"""`Pool.map`: feeds a window of tasks to Dask, which places them and repeats those it loses."""

import asyncio
import concurrent.futures
import itertools
import logging
import operator
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import dask
import distributed

from farcall.pool.cluster import Cluster
from farcall.pool.jobs import CHUNK_BYTES, CHUNK_SECONDS, Job, Outcome, pack_arguments, unpack
from farcall.pool.node import Node, Report, check_some_match, run_chunk
from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import Error, Unavailable

log = logging.getLogger(__name__)

_CHUNK_INPUTS = 256
_CHUNKS_PER_DEVICE = 4
_GATHER_SECONDS = 0.05
_PIECE_SIZE = 16 << 20
_SURVEY_INTERVAL = 1.0
_RETRIES = 2


@dataclass(eq=False)
class _Chunk:
    first: int
    inputs: list[bytes]
    outcome: Outcome | None = None
    workers: list[str] = field(default_factory=list)
    flight: concurrent.futures.Future[Outcome | None] | None = None


class Spread:
    def __init__(self, cluster: Cluster, exe: Executable, job: Job, inputs: Iterator[Any]) -> None:
        self._cluster = cluster
        self._blobs = exe.blobs()
        self._job = job
        self._inputs: Iterator[Any] | None = inputs
        self._input_error: Exception | None = None
        self._taken = 0
        self._window: deque[_Chunk] = deque()
        self._chunk_inputs = 0  # until a call has been timed
        self._usable: list[str] = []
        self._devices = 0
        self._next_survey = 0.0
        self._warned = False

    def results(self) -> Generator[Any, None, None]:
        check_some_match(self._job.target, self._cluster.workers(), self._survey())
        try:
            while self._inputs is not None or self._window:
                self._advance()
                if self._window and (outcome := self._window[0].outcome):
                    position = self._window.popleft().first + len(outcome.results)
                    yield from map(unpack, outcome.results)
                    if outcome.error is not None:
                        raise _of_input(position, outcome.error)
        finally:
            for chunk in self._window:
                self._recall(chunk)
        if self._input_error is not None:
            raise self._input_error

    def _advance(self) -> None:
        self._cluster.check_open()
        for chunk in list(self._window):
            if chunk.flight and chunk.flight.done():
                self._collect(chunk)
        if time.monotonic() >= self._next_survey:
            self._survey()
        capacity = (_CHUNKS_PER_DEVICE if self._chunk_inputs else 2) * self._devices
        if has_room := self._inputs is not None and len(self._window) < capacity:
            self._take_chunk()
        for chunk in itertools.islice(self._window, capacity if self._usable else 0):
            if not (chunk.outcome or chunk.flight):
                self._submit(chunk)
        if not (has_room or (self._window and self._window[0].outcome)):
            flights = [chunk.flight for chunk in self._window if chunk.flight]
            if flights:
                concurrent.futures.wait(flights, _SURVEY_INTERVAL, "FIRST_COMPLETED")
            else:
                time.sleep(0.1)
                self._next_survey = 0.0

    def _take_chunk(self) -> None:
        assert self._inputs is not None
        packed: list[bytes] = []
        size, end = 0, time.monotonic() + _GATHER_SECONDS
        wanted = self._chunk_inputs
        # Chunks shrink towards the end, so that the devices finish together.
        if self._devices > 1 and (left := operator.length_hint(self._inputs)):
            wanted = min(wanted, -(-left // (2 * self._devices)))
        try:
            while len(packed) < max(wanted, 1) and size < CHUNK_BYTES:
                packed.append(_pack_input(self._taken + len(packed), next(self._inputs)))
                size += len(packed[-1])
                if time.monotonic() > end:
                    break
        except StopIteration:
            self._inputs = None
        except Exception as error:  # It is raised after the results of the inputs before it.
            self._inputs, self._input_error = None, error
        if packed:
            self._window.append(_Chunk(self._taken, packed))
            self._taken += len(packed)

    def _submit(self, chunk: _Chunk) -> None:
        client = self._cluster.client
        chunk.workers = self._usable
        # The warning's advice, to scatter the data, would lose it along with a worker.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        with self._cluster.reaching(), dask.config.set(quiet):
            task = client.submit(
                run_chunk,
                self._job,
                chunk.inputs,
                key=f"farcall-{uuid.uuid4().hex}",
                workers=chunk.workers,
                retries=_RETRIES,
            )
            chunk.flight = asyncio.run_coroutine_threadsafe(_fetch(task), client.loop.asyncio_loop)

    def _recall(self, chunk: _Chunk) -> None:
        if chunk.flight:
            chunk.flight.cancel()
        chunk.flight = None

    def _collect(self, chunk: _Chunk) -> None:
        flight, chunk.flight = chunk.flight, None
        assert flight is not None
        try:
            chunk.outcome = outcome = flight.result()
        except (Error, distributed.KilledWorker) as error:
            self._blame(chunk, error)
            return
        except (concurrent.futures.CancelledError, OSError):
            outcome = None
        if outcome is None:  # The device was leased, or has yet to get the executable.
            self._next_survey = 0.0
        elif count := len(outcome.results):
            by_time = count * CHUNK_SECONDS / max(outcome.seconds, 1e-6)
            by_size = count * CHUNK_BYTES / sum(map(len, outcome.results))
            self._chunk_inputs = max(1, int(min(by_time, by_size, _CHUNK_INPUTS)))
            if outcome.error is None:
                self._split(chunk, count, self._chunk_inputs)

    def _blame(self, chunk: _Chunk, error: Exception) -> None:
        """Dask has run out of retries. Find the input at fault, so that those before it count."""
        if len(chunk.inputs) == 1:
            chunk.outcome = Outcome(error=Unavailable(f"it was lost on every try: {error}"))
            return
        self._split(chunk, len(chunk.inputs) // 2, len(chunk.inputs))

    def _split(self, chunk: _Chunk, keep: int, size: int) -> None:
        """Move the inputs after the first `keep` into chunks of their own."""
        for start in reversed(range(keep, len(chunk.inputs), size)):
            rest = _Chunk(chunk.first + start, chunk.inputs[start : start + size])
            self._window.insert(self._window.index(chunk) + 1, rest)
        del chunk.inputs[keep:]

    def _survey(self) -> dict[str, Report]:
        workers = self._cluster.workers()
        reports = self._cluster.ask(workers, Node.report, self._job.target, list(self._blobs))
        free = {worker: report for worker, report in reports.items() if report.free}
        self._supply(free)
        self._usable = [worker for worker, report in free.items() if not report.missing]
        self._devices = max(1, sum(len(free[worker].free) for worker in self._usable))
        self._next_survey = time.monotonic() + _SURVEY_INTERVAL
        for chunk in self._window:
            if chunk.flight and not set(chunk.workers).intersection(workers):
                self._recall(chunk)
        if not (reports or self._warned):
            log.warning("no worker of the pool has a server running; waiting for one")
            self._warned = True
        return reports

    def _supply(self, reports: dict[str, Report]) -> None:
        """Send what is missing to one worker of each host. Its neighbours link to those files."""
        lacking = [worker for worker, report in reports.items() if report.missing]
        receivers = {reports[worker].host: worker for worker in lacking}.values()
        sender = uuid.uuid4().hex
        for digest, blob in self._blobs.items() if lacking else ():
            workers = [worker for worker in receivers if digest in reports[worker].missing]
            for start in range(0, blob.size or 1, _PIECE_SIZE):
                if workers:
                    piece = bytes(blob.data[start : start + _PIECE_SIZE])
                    arguments = sender, digest, blob.size, piece
                    workers = list(self._cluster.tell(workers, Node.receive, *arguments))
        reports |= self._cluster.ask(lacking, Node.report, self._job.target, list(self._blobs))


def _pack_input(position: int, item: Any) -> bytes:
    try:
        return pack_arguments(item)
    except Error as error:
        raise _of_input(position, error) from None


def _of_input(position: int, error: Error) -> Error:
    return type(error)(f"input {position}: {error}")


async def _fetch(task: Any) -> Outcome | None:
    try:
        # Dask's client shares one request among its fetches. Cancelled as it begins, that request
        # stays in place, and every later fetch fails.
        outcome: Outcome | None = await asyncio.shield(task)
        return outcome
    finally:
        task.release()
