"""Reads and writes bodies, within the limits on their size and on a client's pace."""

import asyncio
import io
from contextlib import ExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from farcall_server.http.refusals import Refusal
from farcall_server.settings import Settings
from farcall_server.state import ServerState
from farcall_session.frames import MAX_FRAME_SIZE, READ_SIZE

# Bytes a second. A body may fall behind this pace, or stall, for as long as `patience`.
_SLOWEST = 16 << 10
_WRITE_SIZE = 256 << 10


def patience(settings: Settings) -> float:
    """As long as gRPC's pings take to give a client up."""
    return 3 * settings.keepalive


async def read_body(
    request: web.BaseRequest, state: ServerState, limit: int = MAX_FRAME_SIZE
) -> memoryview:
    limit = min(limit, state.settings.max_session_memory)
    _check_size(request.content_length or 0, limit)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.version >= (1, 1):
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    content, body, now = request.content, io.BytesIO(), asyncio.get_running_loop().time
    wait, counted = patience(state.settings), 0
    try:
        if content.is_eof():  # The usual case: it came with its headers.
            data = content.read_nowait()
            if content.at_eof() and len(data) <= limit:
                return memoryview(data)
            body.write(data)
        deadline = now() + wait
        with ExitStack() as held:
            while not content.at_eof():
                async with asyncio.timeout_at(deadline):
                    size = body.write(await content.readany())
                deadline = min(deadline + size / _SLOWEST, now() + wait)
                _check_size(body.tell(), limit)
                if body.tell() - counted > READ_SIZE:
                    held.enter_context(state.holding(body.tell() - counted))
                    counted = body.tell()
                    await asyncio.sleep(0)  # A compressed body may never have to be waited for.
    except TimeoutError:
        raise Refusal(408, "the body came too slowly", Connection="close") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise Refusal(400, f"the body is broken: {error!s:.200}", Connection="close") from None
    _check_size(body.tell(), limit)
    return memoryview(body.getvalue())


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"a body holds at most {limit:,} bytes", Connection="close")


async def write_body(
    request: web.BaseRequest,
    response: web.StreamResponse,
    data: bytes | memoryview,
    settings: Settings,
) -> None:
    """Raises `ConnectionError` if the client has gone, or is dropped for not reading."""
    view = memoryview(data)
    try:
        for start in range(0, len(view), _WRITE_SIZE):
            if start:
                await asyncio.sleep(0)
            async with asyncio.timeout(patience(settings)):
                await response.write(view[start : start + _WRITE_SIZE])
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionAbortedError from None
