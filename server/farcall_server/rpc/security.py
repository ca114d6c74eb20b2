"""Who may reach the server: bearer tokens, TLS, and the rule for binding beyond loopback."""

import hashlib
import hmac
import ipaddress
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from farcall_server.rpc.reading import Context
from farcall_server.settings import Settings
from farcall_vm.errors import InvalidArgument

_HEALTH = "/grpc.health.v1.Health/"


def bears_token(metadata: Iterable[tuple[str, str | bytes]], token: str) -> bool:
    header = dict(metadata).get("authorization", "")
    scheme, _, offered = str(header).partition(" ")
    # Hashing first hides the token's length too.
    digests = [hashlib.sha256(text.encode(errors="replace")).digest() for text in (offered, token)]
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"


class TokenGuard(grpc.aio.ServerInterceptor):
    """Wants one of the tokens on every method but health."""

    def __init__(self, *tokens: str) -> None:
        self._tokens = tokens

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        metadata = handler_call_details.invocation_metadata
        if handler_call_details.method.startswith(_HEALTH) or any(
            bears_token(metadata, token) for token in self._tokens
        ):
            return await continuation(handler_call_details)
        # As a stream, whatever the method, so that no message is read first.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the server's token is missing or wrong")


def check_exposure(settings: Settings) -> None:
    try:
        addresses = socket.getaddrinfo(settings.host, None)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot resolve the host {settings.host!r}: {error}") from None
    loopback = all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)
    if not (loopback or settings.token or settings.tls_client_ca or settings.insecure):
        raise InvalidArgument(
            f"on {settings.host}, anyone who reaches the port could run programs here; "
            "give --token-file or --tls-client-ca, or else --insecure"
        )


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{cert} and {key}"
    try:
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            files = str(client_ca)
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise InvalidArgument(f"cannot use {files} for TLS: {error}") from None
    return context


def tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    # gRPC would report a bad file only as a failure to bind.
    if not (tls_context(settings) and cert and key):
        return None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        client_ca.read_bytes() if client_ca else None,
        require_client_auth=bool(client_ca),
    )
