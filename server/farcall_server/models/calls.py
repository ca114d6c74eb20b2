"""A call's way to a model's worker and back, from a session or from a unary method."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from farcall_protos.v1.session_pb2 import Call, ClientFrame, Credit, Reply, Request
from farcall_protos.v1.values_pb2 import Values
from farcall_server.models.catalog import Catalog
from farcall_server.models.version import Version
from farcall_server.monitoring.journal import Recorder
from farcall_server.workers.caller import inline_payload
from farcall_session.failures import error_from, failure_from
from farcall_session.frames import CHUNK_SIZE
from farcall_vm.errors import Cancelled, Error

# Given each reply that is no failure, under the caller's id. The payload is valid until it returns.
Take: TypeAlias = Callable[[Reply, memoryview | None], Awaitable[None]]


class ModelCall:
    """It belongs to the version that is served when it is made. The request becomes its own."""

    version: Version

    def __init__(self, models: Catalog, request: Request, recorder: Recorder | None) -> None:
        self._request = request
        self._recorder = recorder
        self._arrived_ns = time.monotonic_ns()
        self._callers_id = request.id or 1
        self._staged_at: int | None = None
        self._stopped: Error | None = None
        self._replies: deque[Reply] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._in_worker = False
        self._abandoned = False
        try:
            self.version = models.find(request.call.model)
        except Error as error:
            if recorder is not None:
                recorder.record(request, self._failure(error), self._arrived_ns)
            raise
        self.version.enter()

    async def run(self, payload: memoryview | None, take: Take) -> None:
        """Must be awaited, once. A failure is raised, and any exception stops the call."""
        try:
            await self._start(payload)
            while True:
                while not self._replies:
                    self._arrival = asyncio.get_running_loop().create_future()
                    await self._arrival
                await self._hand_over(reply := self._replies.popleft(), take)
                if not reply.more:
                    return self._record(reply)
        except BaseException as error:
            gave_up = isinstance(error, asyncio.CancelledError)
            self._record(self._failure(Cancelled("the client gave up") if gave_up else error))
            raise
        finally:
            self._abandoned = True
            while self._replies:
                self._release(self._replies.pop())
            if self._in_worker:
                self.cancel(Cancelled("the call was cancelled"))
            else:
                self._finish()

    def cancel(self, reason: Error) -> None:
        self._stopped = self._stopped or reason
        if self._in_worker:
            self.version.supervisor.cancel(self._request.id, reason)

    def grant(self, total: int) -> None:
        call = self._request.call
        if call.HasField("stream") and total > call.stream.credit:
            call.stream.credit = total  # for a worker that is yet to be given the request
            if self._in_worker:
                frame = ClientFrame(credits=[Credit(id=self._request.id, total=total)])
                self.version.supervisor.forward(frame.SerializeToString(), 0)

    async def _start(self, payload: memoryview | None) -> None:
        if payload is not None and self._stopped is None:
            supervisor = self.version.supervisor
            offset = self._staged_at = supervisor.stage(len(payload))
            self._request.payload.offset, self._request.payload.size = offset, len(payload)
            await copy_bytes(supervisor.requests.view(offset, len(payload)), payload)
        if self._stopped is not None:
            raise self._stopped
        self.version.start(self._request, self._receive)
        self._in_worker = True

    async def _hand_over(self, reply: Reply, take: Take) -> None:
        if reply.HasField("failure"):
            raise error_from(reply.failure.kind, reply.failure.message)
        reply.id = self._callers_id
        if not reply.HasField("payload"):
            return await take(reply, None)
        supervisor, offset = self.version.supervisor, reply.payload.offset
        try:
            await take(reply, supervisor.replies.view(offset, reply.payload.size))
        finally:
            if not self.version.closed:
                supervisor.release(offset)

    def _receive(self, reply: Reply) -> None:
        self._in_worker = reply.more
        if not self._abandoned:
            self._replies.append(reply)
            if self._arrival is not None and not self._arrival.done():
                self._arrival.set_result(None)
            return
        self._release(reply)
        if not reply.more:
            self._finish()

    def _release(self, reply: Reply) -> None:
        if reply.HasField("payload") and not self.version.closed:
            self.version.supervisor.release(reply.payload.offset)

    def _finish(self) -> None:
        """Both the worker and the caller are done with the call."""
        if self._staged_at is not None and not self.version.closed:
            self.version.supervisor.staging.free(self._staged_at)
        self.version.leave()

    def _failure(self, error: BaseException) -> Reply:
        return Reply(id=self._callers_id, failure=failure_from(error))

    def _record(self, reply: Reply) -> None:
        if self._recorder is not None:
            tally, number = self.version.supervisor.tally, self.version.number
            self._recorder.record(self._request, reply, self._arrived_ns, tally, number)


async def ask_model(models: Catalog, call: Call) -> Values:
    """The result, with every tensor inside it."""
    results = []

    async def take(reply: Reply, payload: memoryview | None) -> None:
        if payload is not None:
            inline_payload(reply, payload)
        results.append(reply.values)

    recorder = models.state.journal.unary_recorder()
    await ModelCall(models, Request(call=call), recorder).run(None, take)
    return results[0]


async def copy_bytes(destination: memoryview, source: memoryview) -> None:
    """In pieces, so that other clients are served meanwhile."""
    for start in range(0, len(source), CHUNK_SIZE):
        if start:
            await asyncio.sleep(0)
        destination[start : start + CHUNK_SIZE] = source[start : start + CHUNK_SIZE]
