"""Turns a class of coroutines into a gRPC service, and farcall's errors into statuses."""

import asyncio
import ctypes
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from farcall_server.bounds import parse_plain
from farcall_session.failures import failure_from
from farcall_vm.errors import Error, InvalidArgument, Timeout

log = logging.getLogger(__name__)

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]
Method: TypeAlias = Callable[[Any, Context], Awaitable[Any]]

FIRST_MESSAGE_WAIT = 30.0
# An upload holds room in the store, so one that stalls must end.
CHUNK_WAIT = 120.0
# From this size, the copies that gRPC made of a message are worth giving back to the system.
_TRIMMED_SIZE = 8 << 20

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode} | {0: grpc.StatusCode.INTERNAL}
HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def service_handler(
    service: Any,
    implementation: object,
    unparsed: Collection[str] = (),
    name: str = "",
) -> grpc.GenericRpcHandler:
    """Methods are named as in the service's descriptor. The `unparsed` ones read and write bytes.

    Every method that reads a stream is one of those. The others' messages are plain ones. An
    unparsed method reads even a single request itself, since gRPC would hold it to the call's end.
    """
    handlers = {}
    for method in service.methods:
        function = getattr(implementation, method.name)
        codecs = {}
        if method.name not in unparsed:
            function = _parsing(function, GetMessageClass(method.input_type))
            if method.server_streaming:
                codecs["response_serializer"] = GetMessageClass(
                    method.output_type
                ).SerializeToString
        kind = HANDLER_KINDS[method.name in unparsed, method.server_streaming]
        handlers[method.name] = kind(_with_status(function), **codecs)
    return grpc.method_handlers_generic_handler(name or service.full_name, handlers)


def _parsing(method: Method, request_type: type[Message]) -> Method:
    """gRPC's own parsing would report a bad message as UNKNOWN, and log a traceback."""

    async def handle(data: bytes, context: Context) -> Any:
        response = await method(parse_plain(request_type, data), context)
        return None if response is None else response.SerializeToString()

    return handle


def _with_status(method: Method) -> Method:
    async def handle(request: Any, context: Context) -> Any:
        try:
            return await method(request, context)
        except grpc.aio.AbortError:
            raise
        except grpc.aio.BaseError:  # The stream has broken, so there is nobody to tell.
            return None
        except DecodeError:
            failure = failure_from(InvalidArgument("a message is not of the method's type"))
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("a method failed")
            failure = failure_from(error)
        with suppress(grpc.aio.InternalError):  # The caller's deadline has just passed.
            await context.abort(_STATUS_CODES[failure.kind], failure.message)

    return handle


def ignore_lost_statuses() -> None:
    """gRPC logs a traceback if a client has gone just before its status is sent."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not isinstance((record.exc_info or [None] * 2)[1], grpc.aio.InternalError)
    )


def time_left(context: Context) -> float | None:
    """Seconds until the caller's deadline, if it has one."""
    seconds: float | None = context.time_remaining()
    return None if seconds is None else max(seconds, 0)


async def next_message(context: Context, seconds: float) -> bytes | None:
    try:
        async with asyncio.timeout(seconds):
            message = await read_message(context)
    except TimeoutError:
        raise Timeout(f"the client sent nothing for {seconds:g} s") from None
    return message


async def only_message(context: Context) -> bytes:
    if (message := await read_message(context)) is None:
        raise InvalidArgument("the call ended without a request")
    return message


async def read_message(context: Context) -> bytes | None:
    """None at the stream's end."""
    if not isinstance(message := await context.read(), bytes):
        return None
    if len(message) >= _TRIMMED_SIZE:
        # gRPC has held it twice in small pieces, whose pages glibc's malloc keeps.
        with suppress(AttributeError):  # musl has no such function.
            await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
    return message
