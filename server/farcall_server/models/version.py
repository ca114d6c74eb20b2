"""One version of a model: its worker, and the requests that all of its callers have queued."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from farcall_protos.v1.models_pb2 import KeptVersion, ModelSpec, ModelStatus
from farcall_protos.v1.session_pb2 import (
    Failure,
    Load,
    Loaded,
    Release,
    Reply,
    Request,
    ServerFrame,
)
from farcall_protos.v1.worker_pb2 import WorkerSetup
from farcall_server.bounds import MAX_DESCRIPTION_SIZE
from farcall_server.bulk import LARGEST_PARSED
from farcall_server.models.lines import Lines
from farcall_server.models.statistics import Statistics
from farcall_server.monitoring.journal import Tally
from farcall_server.state import ServerState
from farcall_server.workers.backlog import Receive
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.supervisor import Supervisor
from farcall_session.failures import error_from, refusal
from farcall_session.models.history import digests_of
from farcall_vm.errors import Error, ResourceExhausted, Unavailable

log = logging.getLogger(__name__)

# Seconds until a model whose worker died while loading is tried again. Each pause is doubled.
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 60.0
_UNREAD_AFTER = 1.0


class Version:
    """One version of a published model. Once retired, it ends as soon as it has no users."""

    def __init__(
        self, state: ServerState, spec: ModelSpec, blob_folder: Path, *, was_served: bool
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.number = 0  # until it is served
        self._published = 0.0
        self._mapped = 0
        with suppress(OSError):  # The worker reports what is missing.
            self._mapped = sum(os.stat(f"{blob_folder}/{d}").st_size for d in digests_of(spec))
        self.loaded: Loaded | None = None
        self.yields = False  # whether its default entry is known to
        self.failure: Failure | None = None
        self.statistics = Statistics()
        self.lines = Lines()
        self._calls = 0
        self._batching_refused = ""
        self._max_memory = state.settings.max_session_memory
        self._max_calls = state.settings.max_queued_calls
        self._is_hurried = False
        self._pause = _FIRST_PAUSE
        self._retry: asyncio.TimerHandle | None = None
        self._on_end: Callable[[], None] | None = None
        self._settled = asyncio.Event()
        self._setup = WorkerSetup(model=spec, shared=True, blob_folder=str(blob_folder))
        self._setup.check_blobs = self._setup.was_served = was_served
        self.supervisor = Supervisor(state, self._setup, on_death=self._replace_worker)
        self.supervisor.tally, self.supervisor.owner = Tally(), {"model": spec.name}
        self._load()

    def serve_as(self, kept: KeptVersion, predecessor: "Version | None") -> None:
        self.supervisor.owner["version"] = self.number = kept.version
        self._published = kept.published
        self._setup.was_served = True
        if predecessor is not None:
            self.supervisor.tally = predecessor.supervisor.tally

    async def described(self) -> Loaded:
        """Wait for the model to load, and raise whatever stops it."""
        await self._settled.wait()
        if self.failure is not None:
            raise error_from(self.failure.kind, self.failure.message)
        assert self.loaded is not None
        return self.loaded

    def check_room(self, client: int, message_size: int, payload_size: int = 0) -> None:
        """What is queued counts as the worker's memory, and must not get it killed.

        The last eighth of each limit is kept for clients that have no other call open.
        """
        if not (backlog := self.supervisor.backlog).jobs and not payload_size:
            return
        has_others = self.lines.length(client) > 1
        if has_others and len(backlog.jobs) >= self._max_calls - self._max_calls // 8:
            count = len(backlog.jobs)
            raise ResourceExhausted(f"{count} calls are queued already (--max-queued-calls)")
        memory = self._max_memory - has_others * (self._max_memory // 8)
        if payload_size and (payloads := self.supervisor.staging.used):
            _check_share(payloads, payload_size, memory // 4, "a quarter")
        # The worker reads each message as it comes, and holds it twice if it can join a batch.
        if messages := backlog.quota.bytes - backlog.payload_bytes:
            _check_share(messages, message_size, memory // 8, "an eighth")

    def note(self, reply: Reply) -> None:
        """Learn what a call's reply says of the model."""
        if reply.batch_rows:
            self.supervisor.tally.batch_rows.observe(reply.batch_rows)
        if batches := reply.linked_batches:
            for rows in batches:
                self.supervisor.tally.batch_rows.observe(rows, batches[rows])
        if reply.batching_refused:
            self._stop_batching(reply.batching_refused)
        if self.failure is not None and reply.HasField("values"):
            self.failure = None
            self._settled.clear()
            self._load()

    def enter(self, request: Request, client: int, timeout: float) -> None:
        self._calls += 1
        if timeout:
            self.lines.check(request, client, timeout)
        self.lines.enter(client)

    def leave(self, client: int) -> None:
        self.lines.leave(client)
        if self._on_end is not None:
            self._end_if_unused()

    def retire(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._end_if_unused()
        self.hurry()

    def hurry(self) -> None:
        """No more calls are coming, so none is to wait for a batch."""
        self._is_hurried = True
        if self.spec.batching.max_delay:
            with suppress(Error):
                self._ask(Request(release=Release()), lambda reply, frame: None)

    def is_unread(self) -> bool:
        """Whether all of its calls are streams that have been waiting for their readers."""
        supervisor, jobs = self.supervisor, self.supervisor.backlog.jobs.values()
        if supervisor.gauge(Gauge.RUNNING) or supervisor.closed or len(jobs) < self.lines.total:
            return False
        seconds = (time.monotonic_ns() - supervisor.gauge(Gauge.RUNNING_SINCE)) / 1e9
        return seconds > _UNREAD_AFTER and all(job.streaming for job in jobs)

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self.supervisor.close(Unavailable(f"the model {self.name!r} is no longer served"))

    def status(self) -> ModelStatus:
        supervisor = self.supervisor
        mapped = self._mapped if supervisor.worker and self.loaded and not self.failure else 0
        return ModelStatus(
            spec=self.spec,
            version=self.number,
            loaded=self.loaded,
            failure=self.failure,
            batching_refused=self._batching_refused,
            calls=self._calls,
            queued_calls=self.lines.total,
            memory=supervisor.measure_memory() + mapped,
            mapped_memory=mapped,
            published=self._published,
            worker_pid=supervisor.worker.pid if supervisor.worker else 0,
        )

    def _end_if_unused(self) -> None:
        if self._on_end is not None and not self.lines.total:
            on_end, self._on_end = self._on_end, None
            self.close()
            on_end()

    def _ask(self, request: Request, receive: Receive) -> None:
        request.id = next(self.supervisor.ids)
        self.supervisor.dispatch(self.supervisor.admit(request, 0, receive))

    def _load(self) -> None:
        try:
            self._ask(Request(load=Load()), self._take_description)
        except Error as error:
            # A full queue has calls in it, and the first of them loads the model.
            if not self._settled.is_set():
                self._take_description(refusal(0, error), b"")
            self._load_later()

    def _load_later(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if not (self.supervisor.closed or self._is_hurried):
            self._retry = asyncio.get_running_loop().call_later(self._pause, self._load)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _take_description(self, reply: Reply, frame: bytes) -> None:
        self._settled.set()
        if len(frame) > MAX_DESCRIPTION_SIZE and not self._setup.was_served:
            too_much = f"a model's signatures and defaults take {len(frame):,} bytes"
            reply = refusal(
                0, ResourceExhausted(f"{too_much}; the limit is {MAX_DESCRIPTION_SIZE:,}")
            )
        elif len(frame) > LARGEST_PARSED:
            try:
                (reply,) = ServerFrame.FromString(frame).replies
            except (DecodeError, ValueError):
                reply = refusal(0, Unavailable("the model's worker sent a broken reply"))
        if reply.HasField("loaded"):
            self.loaded, self.failure, self._pause = reply.loaded, None, _FIRST_PAUSE
            self.yields = reply.loaded.entry_yields
            if reply.batching_refused:
                self._stop_batching(reply.batching_refused)
            return
        self.failure = reply.failure
        if self.number and not self.supervisor.closed:
            self._log_error("model failed to load", reply.failure.message)

    def _replace_worker(self) -> None:
        self._batching_refused = ""
        self._load() if self.failure is None else self._load_later()
        if self._is_hurried:
            self.hurry()

    def _stop_batching(self, reason: str) -> None:
        self._batching_refused = reason
        self._log_error("batching stopped", reason)

    def _log_error(self, event: str, reason: str) -> None:
        log.error(event, extra={**self.supervisor.owner, "reason": reason})


def _check_share(queued: int, size: int, limit: int, share: str) -> None:
    if queued + size > limit:
        raise ResourceExhausted(
            f"{size:,} bytes, after {queued:,} that are queued for the model, "
            f"pass the limit of {limit:,} (up to {share} of --max-session-memory)"
        )
