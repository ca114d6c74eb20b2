"""Where sockets arrive: the front checks each ticket, and keeps the socket or hands it on."""

import asyncio
import hashlib
import hmac
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from farcall_protos.v1.service_pb2 import OfferLinkRequest
from farcall_protos.v1.session_pb2 import DirectOffer, LocalOffer
from farcall_protos.v1.worker_pb2 import WorkerControl
from farcall_server.sessions.session import Session
from farcall_server.sessions.unix_link import UnixLink
from farcall_session.frames import TICKET_SIZE
from farcall_vm.errors import InvalidArgument

TICKET_LIFE = 10.0
_GREETING_WAIT = 5.0
# Past this many sockets that have yet to show a ticket, the oldest is closed.
MAX_GREETINGS = 256
_ACCEPT_PAUSE = 0.1


class _Ticket(NamedTuple):
    """A right to one socket. Only a ticket for a worker has a proof and a secret."""

    holder: tuple[int, bool]  # the session's number, and whether it is for the worker
    expiry: asyncio.TimerHandle
    proof: bytes
    secret: bytes
    admit: Callable[[socket.socket], None]


class LinkListener:
    """The Unix socket and the TCP port for links, and the tickets that are out.

    It writes nothing to a stranger, and reads no more than a ticket's length.
    """

    def __init__(self) -> None:
        # In the abstract namespace, so no file is left behind.
        self._name = secrets.token_hex(16)
        self._sockets: list[socket.socket] = []
        self._tickets: dict[bytes, _Ticket] = {}  # by digest, so a look-up's time tells nothing
        self._held: dict[tuple[int, bool], bytes] = {}
        self._greetings: dict[asyncio.Task[None], socket.socket] = {}  # the oldest first
        self._loop = asyncio.get_running_loop()

    def listen_unix(self) -> None:
        self._listen(socket.create_server(f"\0farcall-{self._name}", family=socket.AF_UNIX))

    def listen_tcp(self, sockets: list[socket.socket]) -> int:
        for each in sockets:
            self._listen(each)
        return int(sockets[0].getsockname()[1])

    def offer_front(self, session: Session) -> LocalOffer:
        def admit(connection: socket.socket) -> None:
            if connection.family == socket.AF_UNIX and not session.supervisor.closed:
                socket.send_fds(connection, [b"\0"], session.supervisor.descriptors)
                session.attach(link := UnixLink(session, connection.dup()))
                link.flush()

        return LocalOffer(socket_name=self._name, ticket=self._issue(session, b"", b"", admit))

    def offer_worker(self, session: Session, request: OfferLinkRequest) -> DirectOffer:
        supervisor = session.supervisor
        self._void(self._held.get((session.number, True), b""))
        if request.leave:
            session.direct = ""
            if supervisor.worker is not None:
                supervisor.worker.tell(WorkerControl(leave=True))
        if (loss := supervisor.losses.get(request.generation)) or request.leave:
            return DirectOffer(loss=loss)
        worker = supervisor.live_worker()
        if request.generation not in (0, worker.generation):
            raise InvalidArgument("the session has had no such worker lately")

        def admit(connection: socket.socket) -> None:
            if supervisor.worker is worker:
                worker.hand_over(connection, request.acknowledged)
                session.direct = worker.link

        proof, secret = secrets.token_bytes(TICKET_SIZE), secrets.token_bytes(TICKET_SIZE)
        ticket = self._issue(session, proof, secret, admit)
        return DirectOffer(ticket=ticket, proof=proof, secret=secret, generation=worker.generation)

    def close(self) -> None:
        for each in self._sockets:
            self._loop.remove_reader(each)
            each.close()

    def _issue(
        self, session: Session, proof: bytes, secret: bytes, admit: Callable[[socket.socket], None]
    ) -> bytes:
        ticket, holder = secrets.token_bytes(TICKET_SIZE), (session.number, bool(proof))
        self._void(self._held.get(holder, b""))
        digest = self._held[holder] = hashlib.sha256(ticket).digest()
        expiry = self._loop.call_later(TICKET_LIFE, self._void, digest)
        self._tickets[digest] = _Ticket(holder, expiry, proof, secret, admit)
        return ticket

    def _void(self, digest: bytes) -> None:
        if ticket := self._tickets.pop(digest, None):
            ticket.expiry.cancel()
            del self._held[ticket.holder]

    def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._sockets.append(listener)
        self._resume(listener)

    def _resume(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # With no descriptor to spare, trying again at once would spin.
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_PAUSE, self._resume, listener)
            return
        connection.setblocking(False)
        if len(self._greetings) >= MAX_GREETINGS:
            with suppress(OSError):  # Its greeting reads an end.
                self._greetings.pop(next(iter(self._greetings))).shutdown(socket.SHUT_RDWR)
        greeting = self._loop.create_task(self._greet(connection))
        self._greetings[greeting] = connection
        greeting.add_done_callback(lambda _: self._greetings.pop(greeting, None))

    async def _greet(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            async with asyncio.timeout(_GREETING_WAIT):
                digest = hashlib.sha256(await self._read_part(connection)).digest()
                if (ticket := self._tickets.get(digest)) is None:
                    return
                if ticket.proof:
                    connection.send(ticket.proof)
                    if not hmac.compare_digest(await self._read_part(connection), ticket.secret):
                        return
            # It may have been used or voided meanwhile.
            if digest in self._tickets:
                self._void(digest)
                ticket.admit(connection)

    async def _read_part(self, connection: socket.socket) -> bytes:
        part = b""
        while len(part) < TICKET_SIZE:
            if not (data := await self._loop.sock_recv(connection, TICKET_SIZE - len(part))):
                raise ConnectionResetError
            part += data
        return part
