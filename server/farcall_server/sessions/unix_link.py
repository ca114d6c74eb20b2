"""A session's frames over a Unix socket, for a client that can share the server's memory."""

import asyncio
import socket
from collections.abc import Awaitable

from farcall_protos.v1.session_pb2 import ServerFrame
from farcall_server.bounds import AT_ONCE
from farcall_server.sessions.session import Session
from farcall_server.workers.pipe import Pipe
from farcall_session.failures import failure_from
from farcall_vm.errors import Error

# Refusing a flood call by call would take the cores from the model that is short of them.
_REST_AFTER_REFUSAL = 0.01


class UnixLink:
    """The front's end of a Unix socket. Payloads stay in the shared memory."""

    shares_memory = True

    def __init__(self, session: Session, connection: socket.socket) -> None:
        self._session = session
        self._catching_up: asyncio.Task[None] | None = None
        self._is_receiving = False
        self._pipe = Pipe(connection, self._receive, lambda: session.detach(self), self.flush)

    def flush(self) -> None:
        outbox, pipe = self._session.outbox, self._pipe
        while outbox.unsent and not (pipe.unsent or self._is_receiving):
            pipe.write(outbox.take()[0])

    def end(self, error: Error | None) -> None:
        self._end_receiving()
        if error is not None:
            self._pipe.write(ServerFrame(failure=failure_from(error)).SerializeToString())
        self._pipe.close()
        if self._catching_up is not None:
            self._catching_up.cancel()

    def _receive(self, frames: list[bytes]) -> None:
        rest, count, pipe = None, 0, self._pipe
        self._is_receiving = len(frames) > 1
        try:
            while rest is None and count < min(len(frames), AT_ONCE):
                rest, count = self._session.receive(self, frames[count]), count + 1
        finally:
            self._end_receiving()
        if rest is not None or count < len(frames):
            pipe.pause_reading()
            self._catching_up = asyncio.create_task(self._catch_up(rest, frames[count:]))
        elif self._session.was_too_busy() and not pipe.has_more:
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(_REST_AFTER_REFUSAL, pipe.resume_reading)

    def _end_receiving(self) -> None:
        """The refusals of frames that came together go in one write."""
        if self._is_receiving:
            self._is_receiving = False
            self.flush()

    async def _catch_up(self, rest: Awaitable[None] | None, frames: list[bytes]) -> None:
        if rest is not None:
            await rest
        self._catching_up = None
        self._pipe.resume_reading()
        self._receive(frames)
