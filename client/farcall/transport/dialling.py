"""Getting a direct link to a session's worker. session.proto has the steps."""

import hmac
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from farcall.transport.channels import Endpoint
from farcall.transport.shared_memory import SharedMemory
from farcall.transport.socket_link import NO_SIGNAL, SocketLink, owned
from farcall_protos.v1.session_pb2 import DirectOffer, ServerDescription
from farcall_session.frames import TICKET_SIZE
from farcall_session.sockets import tune_tcp
from farcall_vm.errors import Unavailable

# Milliseconds for which sent bytes may stay unacknowledged before the link counts as broken.
_SILENCE = 30_000


class Blocked(Unavailable):
    """The server offers direct links, but something between us keeps them from it."""


class Destination(NamedTuple):
    """Where a session's direct links are dialled."""

    family: socket.AddressFamily
    address: Any
    memory: SharedMemory | None

    @property
    def kind(self) -> str:
        return "tcp" if self.memory is None else "unix"


def why_no_tcp(endpoint: Endpoint, server: ServerDescription, *, insist: bool) -> str | None:
    if endpoint.is_encrypted:
        return "direct links are not encrypted, so there are none with TLS"
    if endpoint.proxy is not None:
        return "a direct link would go round the proxy"
    if not server.direct_port:
        return "the server was started with --no-direct, or is too old"
    if server.port != endpoint.port and not insist:
        return "the server is behind a tunnel or a proxy"
    return None


def tcp_destination(endpoint: Endpoint, server: ServerDescription) -> Destination:
    """At the address that gRPC has reached, and never at one that the server names."""
    family, *_, address = socket.getaddrinfo(
        endpoint.ip, server.direct_port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    return Destination(family, address, None)


def dial(
    destination: Destination, offer: DirectOffer, seconds: float, is_wanted: Callable[[], bool]
) -> SocketLink:
    """A link with the worker's greeting read, or one that has ended because the worker has."""
    connection = None
    try:
        connection = owned(socket.socket(destination.family), seconds or 1e-3)
        connection.connect(destination.address)
        if destination.memory is None:
            tune_tcp(connection)
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE)
        connection.sendall(offer.ticket, NO_SIGNAL)
        proof = b""
        while len(proof) < TICKET_SIZE and (part := connection.recv(TICKET_SIZE - len(proof))):
            proof += part
        # Behind a tunnel, anything may be listening at that port.
        if not hmac.compare_digest(proof, offer.proof):
            raise ConnectionError("what answered is not the server")
        connection.sendall(offer.secret, NO_SIGNAL)
        link = SocketLink(connection, destination.memory)
    except OSError as error:
        if connection is not None:
            connection.close()
        where = "Unix socket" if destination.memory else f"direct port, {destination.address[1]}"
        raise Blocked(f"cannot reach the server's {where}: {error.strerror or error}") from None
    while link.opened is None and not link.ended:
        if not link.read(1.0) and not is_wanted():
            link.abort()
    return link
