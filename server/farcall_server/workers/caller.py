"""Requests that the front makes of a worker itself, on behalf of a call without a session."""

import asyncio
import itertools

from farcall_protos.v1.session_pb2 import Reply, Request
from farcall_server.state import ServerState
from farcall_server.workers.supervisor import Supervisor
from farcall_session.failures import error_from
from farcall_session.frames import MAX_FRAME_SIZE
from farcall_vm.errors import Cancelled, ResourceExhausted


class Caller:
    def __init__(self, state: ServerState) -> None:
        self.supervisor = Supervisor(state, self._deliver)
        self.supervisor.backlog.recorder = state.journal.unary_recorder()
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}

    async def ask(self, request: Request) -> Reply:
        """The reply, with every tensor inside it. A failure is raised."""
        request.id = next(self._ids)
        self.supervisor.dispatch(self.supervisor.admit(request, request.ByteSize()))
        answer = self._waiting[request.id] = asyncio.Future[Reply]()
        try:
            return await answer
        except asyncio.CancelledError:
            self.supervisor.cancel(request.id, Cancelled("the call was cancelled"))
            raise

    def close(self) -> None:
        self.supervisor.close()

    def _deliver(self, answers: list[tuple[Reply, bytes]]) -> None:
        for reply, _ in answers:
            answer = self._waiting.pop(reply.id)
            if not answer.done():
                self._settle(answer, reply)
            if reply.HasField("payload"):
                self.supervisor.release(reply.payload.offset)

    def _settle(self, answer: asyncio.Future[Reply], reply: Reply) -> None:
        if reply.HasField("failure"):
            answer.set_exception(error_from(reply.failure.kind, reply.failure.message))
            return
        try:
            inline_payload(
                reply, self.supervisor.replies.view(reply.payload.offset, reply.payload.size)
            )
            answer.set_result(reply)
        except ResourceExhausted as error:
            answer.set_exception(error)


def check_message_size(size: int) -> None:
    if size > MAX_FRAME_SIZE:
        raise ResourceExhausted(
            f"a result of {size:,} bytes passes the limit of {MAX_FRAME_SIZE:,} "
            "for one message; use a session"
        )


def inline_payload(reply: Reply, payload: memoryview) -> None:
    """Move the reply's large tensors inside it."""
    check_message_size(len(payload))
    for value in reply.values.table:
        if value.tensor.HasField("payload"):
            extent = value.tensor.payload
            value.tensor.data = bytes(payload[extent.offset : extent.offset + extent.size])
