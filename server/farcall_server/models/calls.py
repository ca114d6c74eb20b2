"""A call of a published model, from a session or from a unary method."""

import asyncio
import time
from collections.abc import Hashable

from farcall_protos.v1.session_pb2 import ModelName, Reply, Request
from farcall_server.models.catalog import Catalog
from farcall_server.monitoring.journal import Recorder
from farcall_server.workers.calls import Pieces, Take, WorkerCall
from farcall_session.failures import refusal
from farcall_session.holes import LARGEST_PADDED
from farcall_session.layouts import Layout, Named
from farcall_session.models.model_queue import BUSY
from farcall_vm.errors import Cancelled, Error, Timeout

GAVE_UP = "the client gave up"


class ModelCall(WorkerCall):
    """A call of the version that is served when it is made. It must be run, once.

    Calls with an equal `client` share a turn. The timeout counts from now.
    """

    _busy_ns = 0
    _values = 0  # that a stream has sent
    _last_value_ns = 0  # unless the stream then had to wait for its reader

    def __init__(
        self, models: Catalog, request: Request, recorder: Recorder | None, client: Hashable = ""
    ) -> None:
        timeout = request.timeout if request.HasField("timeout") else None
        self._enter(models, request.call.model, request, recorder, client, request.id or 1, timeout)

    def _enter(
        self,
        models: Catalog,
        model: ModelName | Named,
        request: Request,
        recorder: Recorder | None,
        client: Hashable,
        callers_id: int,
        timeout: float | None,
    ) -> None:
        self._recorder, self._client, self._timeout = recorder, hash(client), timeout
        self._arrived_ns = time.monotonic_ns()
        try:
            self.version = version = models.find(model)
        except Error as error:
            if recorder is not None:
                recorder.record(request, refusal(callers_id, error), self._arrived_ns)
            raise
        super().__init__(version.supervisor, request, callers_id)
        try:
            version.enter(request, self._client, timeout or 0)
        except Error as error:
            self._record(refusal(callers_id, error))
            raise

    async def run(self, payload: Pieces, take: Take) -> Reply:
        try:
            reply = await super().run(payload, take)
        except BaseException as error:
            if isinstance(error, Timeout) and str(error).startswith(BUSY) and self.bulk is None:
                left = (self._timeout or 0) - (time.monotonic_ns() - self._arrived_ns) / 1e9
                self.version.lines.note_refusal(self._request, self._client, left)
            gave_up = isinstance(error, asyncio.CancelledError)
            self._end(refusal(self.callers_id, Cancelled(GAVE_UP) if gave_up else error))
            raise
        self._end(reply)
        return reply

    async def _start(self, payload: Pieces) -> None:
        request = self._request
        request.ClearField("place")
        request.place.client = self._client
        if request.HasField("timeout"):
            request.place.arrived_ns = self._arrived_ns
        size = request.ByteSize() + len(self.bulk or b"")
        self.version.check_room(self._client, size, request.payload.size)
        await super()._start(payload)
        may_pass_on = self.take_at_once is not None and self.callers_id <= LARGEST_PADDED
        if may_pass_on and request.call.HasField("stream"):
            self._supervisor.backlog.jobs[self._id].pass_on = self._pass_on

    def _receive(self, reply: Reply, frame: bytes) -> None:
        self.version.note(reply)
        self._busy_ns += reply.busy_ns
        if reply.more and not reply.printed:
            self._time_value()
        super()._receive(reply, frame)

    def _pass_on(self, layout: Layout, frame: bytes, busy_ns: int) -> bool:
        """Like `_receive`, for a value that need not be parsed."""
        if not self._offer(layout.reply, layout.with_id(frame, self.callers_id)):
            return False
        if layout.has_rows:
            self._supervisor.tally.batch_rows.observe(layout.rows_in(frame))
        self._busy_ns += busy_ns
        self._time_value()
        return True

    def _time_value(self) -> None:
        now, tally = time.monotonic_ns(), self._supervisor.tally
        if not self._values:
            tally.first_value.observe((now - self._arrived_ns) / 1e9)
        elif self._last_value_ns:
            tally.value_gap.observe((now - self._last_value_ns) / 1e9)
        self._values += 1
        self._last_value_ns = now if self._values < self._request.call.stream.credit else 0

    def _end(self, reply: Reply) -> None:
        self.version.leave(self._client)
        self._record(reply)

    def _record(self, reply: Reply) -> None:
        has_failed, statistics = reply.HasField("failure"), self.version.statistics
        statistics.note(has_failed, reply.batch_rows, self._arrived_ns, self._busy_ns)
        if self._recorder is not None:
            tally, number = self._supervisor.tally, self.version.number
            self._recorder.record(self._request, reply, self._arrived_ns, tally, number)
