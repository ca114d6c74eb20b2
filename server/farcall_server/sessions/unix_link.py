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


class UnixLink:
    """The front's end of a Unix socket. Payloads stay in the shared memory."""

    shares_memory = True

    def __init__(self, session: Session, connection: socket.socket) -> None:
        self._session = session
        self._catching_up: asyncio.Task[None] | None = None
        self._pipe = Pipe(connection, self._receive, lambda: session.detach(self), self.flush)

    def flush(self) -> None:
        outbox, pipe = self._session.outbox, self._pipe
        while outbox.unsent and not pipe.unsent:
            pipe.write(outbox.take()[0])

    def end(self, error: Error | None) -> None:
        if error is not None:
            self._pipe.write(ServerFrame(failure=failure_from(error)).SerializeToString())
        self._pipe.close()
        if self._catching_up is not None:
            self._catching_up.cancel()

    def _receive(self, frames: list[bytes]) -> None:
        for count, frame in enumerate(frames, 1):
            if (rest := self._session.receive(self, frame)) is not None or count == AT_ONCE:
                self._pipe.pause_reading()
                self._catching_up = asyncio.create_task(self._catch_up(rest, frames[count:]))
                return

    async def _catch_up(self, rest: Awaitable[None] | None, frames: list[bytes]) -> None:
        if rest is not None:
            await rest
        self._catching_up = None
        self._pipe.resume_reading()
        self._receive(frames)
