"""The HTTP port: its connections, and their TLS."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from farcall_server.http.bodies import patience
from farcall_server.http.refusals import Refusal
from farcall_server.http.routes import Routes, refused
from farcall_server.kserve.inference import Inference
from farcall_server.rpc.security import tls_context

_BACKLOG = 4096
_LAST_WAIT = 0.5
_DAY = 86_400


class _Connection(web.RequestHandler):
    """One client's connection. What is not HTTP gets an error in JSON, and no line in the log."""

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, ConnectionError):
            raise exc
        if status != 400:
            return super().handle_error(request, status, exc, message)
        return refused(Refusal(400, f"bad HTTP: {message!s:.200}", Connection="close"), {})


@asynccontextmanager
async def serving_http(sockets: list[socket.socket], inference: Inference) -> AsyncIterator[None]:
    settings, loop = inference.models.state.settings, asyncio.get_running_loop()
    tls, wait = tls_context(settings), patience(settings)
    # Cancelling the handler of a client that has left is what stops its work.
    server = web.Server(Routes(inference), handler_cancellation=True)

    def connect() -> _Connection:
        # A connection has `keepalive_timeout` to bring each request's headers whole.
        return _Connection(server, loop=loop, keepalive_timeout=wait, access_log=None)  # type: ignore[arg-type]

    for each in sockets:  # A connection inherits it. aiohttp would wait for a reader for ever.
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(wait, _DAY) * 1000))
    listeners = [
        await loop.create_server(
            connect,
            sock=each,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=wait if tls else None,
        )
        for each in sockets
    ]
    try:
        yield
    finally:
        for listener in listeners:
            listener.close()
        server.pre_shutdown()
        await server.shutdown(_LAST_WAIT)
