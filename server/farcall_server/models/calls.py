"""A call of a published model, from a session or from a unary method."""

import asyncio
import time
from collections.abc import Hashable

from farcall_protos.v1.session_pb2 import Reply, Request
from farcall_server.models.catalog import Catalog
from farcall_server.monitoring.journal import Recorder
from farcall_server.workers.calls import Pieces, Take, WorkerCall
from farcall_session.failures import refusal
from farcall_session.models.model_queue import BUSY
from farcall_vm.errors import Cancelled, Error, Timeout


class ModelCall(WorkerCall):
    """A call of the version that is served when it is made. It must be run, once.

    Calls with an equal `client` share a turn. The request's timeout must be set by now.
    """

    def __init__(
        self, models: Catalog, request: Request, recorder: Recorder | None, client: Hashable = ""
    ) -> None:
        self._recorder = recorder
        self._busy_ns = 0
        self._arrived_ns = time.monotonic_ns()
        try:
            self.version = models.find(request.call.model)
        except Error as error:
            if recorder is not None:
                recorder.record(request, refusal(request.id or 1, error), self._arrived_ns)
            raise
        super().__init__(self.version.supervisor, request)
        request.ClearField("place")
        self._client = request.place.client = hash(client)
        if request.HasField("timeout"):
            request.place.arrived_ns = self._arrived_ns
        try:
            self.version.enter(request)
        except Error as error:
            self._record(refusal(self.callers_id, error))
            raise

    async def run(self, payload: Pieces, take: Take) -> Reply:
        try:
            self.version.check_room(self._request)
            reply = await super().run(payload, take)
        except BaseException as error:
            if isinstance(error, Timeout) and str(error).startswith(BUSY):
                self.version.lines.note_refusal(self._request)
            gave_up = isinstance(error, asyncio.CancelledError)
            reason = Cancelled("the client gave up") if gave_up else error
            self._record(refusal(self.callers_id, reason))
            raise
        finally:
            self.version.leave(self._client)
        self._record(reply)
        return reply

    def _receive(self, reply: Reply, frame: bytes) -> None:
        self.version.note(reply)
        self._busy_ns += reply.busy_ns
        super()._receive(reply, frame)

    def _record(self, reply: Reply) -> None:
        self.version.statistics.note(reply, self._arrived_ns, self._busy_ns)
        if self._recorder is not None:
            tally, number = self._supervisor.tally, self.version.number
            self._recorder.record(self._request, reply, self._arrived_ns, tally, number)
