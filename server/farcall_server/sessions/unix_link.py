"""A session's frames over a Unix socket, for a client that can share the server's memory."""

import asyncio
import hmac
import secrets
import socket
from contextlib import suppress

from farcall_protos.v1.session_pb2 import LocalOffer, ServerFrame
from farcall_server.sessions.session import Session
from farcall_server.sessions.table import SessionTable
from farcall_server.workers.pipe import Pipe
from farcall_session.failures import failure_from
from farcall_vm.errors import Error

_TICKET_SIZE = 32
_TICKET_WAIT = 2.0


class UnixLink:
    shares_memory = True

    def __init__(self, session: Session, connection: socket.socket) -> None:
        self._session = session
        self._pipe = Pipe(connection, self._receive, lambda: session.detach(self), self.flush)

    def flush(self) -> None:
        outbox, pipe = self._session.outbox, self._pipe
        while outbox.unsent and not pipe.unsent:
            pipe.write(outbox.take().frame)

    def end(self, error: Error | None) -> None:
        if error is not None:
            self._pipe.write(ServerFrame(failure=failure_from(error)).SerializeToString())
        self._pipe.close()

    def _receive(self, frames: list[bytes]) -> None:
        for frame in frames:
            self._session.receive(self, frame)


class LocalListener:
    """Its name is random and in the abstract namespace, so no file is left behind."""

    def __init__(self, sessions: SessionTable) -> None:
        self._sessions = sessions
        self._name = secrets.token_hex(16)
        self._socket = socket.create_server(f"\0farcall-{self._name}", family=socket.AF_UNIX)
        self._socket.setblocking(False)
        self._greetings: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._accept)

    def offer(self, session: Session) -> LocalOffer:
        session.ticket = secrets.token_bytes(_TICKET_SIZE)
        return LocalOffer(socket_name=self._name, ticket=session.ticket)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._socket.accept()
            connection.setblocking(False)
            greeting = self._loop.create_task(self._greet(connection))
            self._greetings.add(greeting)
            greeting.add_done_callback(self._greetings.discard)

    async def _greet(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            async with asyncio.timeout(_TICKET_WAIT):
                ticket = await self._loop.sock_recv(connection, _TICKET_SIZE)
            for session in self._sessions:
                if session.ticket is not None and hmac.compare_digest(session.ticket, ticket):
                    session.ticket = None
                    socket.send_fds(connection, [b"\0"], session.supervisor.descriptors)
                    link = UnixLink(session, connection.dup())
                    session.attach(link)
                    link.flush()
