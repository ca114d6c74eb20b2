"""A call's way to a model's worker and back, from a session or from a unary method."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from farcall_protos.v1.session_pb2 import Call, ClientFrame, Credit, Reply, Request
from farcall_protos.v1.values_pb2 import Values
from farcall_server.models.catalog import Catalog
from farcall_server.models.version import Version
from farcall_server.workers.caller import inline_payload
from farcall_vm.errors import Cancelled, Error
from farcall_vm.wire.failures import error_from
from farcall_vm.wire.frames import CHUNK_SIZE

# Given each reply that is no failure. The payload is valid until it returns.
Take: TypeAlias = Callable[[Reply, memoryview | None], Awaitable[None]]


class ModelCall:
    """It belongs to the version that is served when it is made. The request becomes its own."""

    def __init__(self, version: Version, request: Request, payload: memoryview | None) -> None:
        self._version = version
        self._request = request
        self._payload = payload
        self._id = 0  # in the version's queue
        self._staged_at: int | None = None
        self._stopped: Error | None = None
        self._replies: deque[Reply] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._unfinished = False  # for the worker
        self._abandoned = False
        version.enter()
        version.calls += 1

    async def run(self, take: Take) -> None:
        """Must be awaited, once. A failure is raised, and any exception stops the call."""
        try:
            await self._start()
            more = True
            while more:
                while not self._replies:
                    self._arrival = asyncio.get_running_loop().create_future()
                    await self._arrival
                more = await self._hand_over(self._replies.popleft(), take)
        finally:
            self._abandoned = True
            while self._replies:
                self._release(self._replies.pop())
            if self._unfinished:
                self.cancel(Cancelled("the call was cancelled"))
            else:
                self._finish()

    def cancel(self, reason: Error) -> None:
        self._stopped = self._stopped or reason
        if self._unfinished:
            self._version.supervisor.cancel(self._id, reason)

    def grant(self, total: int) -> None:
        call = self._request.call
        if call.HasField("stream") and total > call.stream.credit:
            call.stream.credit = total  # for a worker that is yet to be given the request
            if self._unfinished:
                frame = ClientFrame(credits=[Credit(id=self._id, total=total)])
                self._version.supervisor.forward(frame.SerializeToString(), 0)

    async def _start(self) -> None:
        payload, self._payload = self._payload, None
        if payload is not None:
            supervisor = self._version.supervisor
            offset = self._staged_at = supervisor.stage(len(payload))
            self._request.payload.offset, self._request.payload.size = offset, len(payload)
            await copy_bytes(supervisor.requests.view(offset, len(payload)), payload)
        if self._stopped is not None:
            raise self._stopped
        self._id = self._version.start(self._request, self._receive)
        self._unfinished = True

    async def _hand_over(self, reply: Reply, take: Take) -> bool:
        if reply.HasField("failure"):
            raise error_from(reply.failure.kind, reply.failure.message)
        if not reply.HasField("payload"):
            await take(reply, None)
            return reply.more
        supervisor, offset = self._version.supervisor, reply.payload.offset
        try:
            await take(reply, supervisor.replies.view(offset, reply.payload.size))
        finally:
            if not self._version.closed:
                supervisor.release(offset)
        return reply.more

    def _receive(self, reply: Reply) -> None:
        self._unfinished = reply.more
        if not self._abandoned:
            self._replies.append(reply)
            if self._arrival is not None and not self._arrival.done():
                self._arrival.set_result(None)
            return
        self._release(reply)
        if not reply.more:
            self._finish()

    def _release(self, reply: Reply) -> None:
        if reply.HasField("payload") and not self._version.closed:
            self._version.supervisor.release(reply.payload.offset)

    def _finish(self) -> None:
        """Both the worker and the caller are done with the call."""
        if self._staged_at is not None and not self._version.closed:
            self._version.supervisor.staging.free(self._staged_at)
        self._version.leave()


async def ask_model(models: Catalog, call: Call) -> Values:
    """The result, with every tensor inside it."""
    results = []

    async def take(reply: Reply, payload: memoryview | None) -> None:
        if payload is not None:
            inline_payload(reply, payload)
        results.append(reply.values)

    await ModelCall(models.find(call.model), Request(call=call), None).run(take)
    return results[0]


async def copy_bytes(destination: memoryview, source: memoryview) -> None:
    """In pieces, so that other clients are served meanwhile."""
    for start in range(0, len(source), CHUNK_SIZE):
        if start:
            await asyncio.sleep(0)
        destination[start : start + CHUNK_SIZE] = source[start : start + CHUNK_SIZE]
