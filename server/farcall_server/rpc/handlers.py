"""Turns a class of coroutines into a gRPC service, and farcall's errors into statuses."""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from farcall_server.bounds import parse_plain
from farcall_server.rpc.reading import Context, only_message
from farcall_session.failures import failure_from
from farcall_vm.errors import Error, InvalidArgument

log = logging.getLogger(__name__)

Method: TypeAlias = Callable[[Any, Context], Awaitable[Any]]

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode} | {0: grpc.StatusCode.INTERNAL}
_HANDLER_KINDS: dict[bool, Callable[..., Any]] = {
    False: grpc.stream_unary_rpc_method_handler,
    True: grpc.stream_stream_rpc_method_handler,
}


def service_handler(
    service: Any,
    implementation: object,
    unparsed: Collection[str] = (),
    name: str = "",
) -> grpc.GenericRpcHandler:
    """Methods are named as in the service's descriptor. The `unparsed` ones read and write bytes.

    Every method that reads a stream is one of those. The others' messages are plain ones. gRPC is
    told that all read streams, or it would copy a request on the event loop and hold it too long.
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
        kind = _HANDLER_KINDS[method.server_streaming]
        handlers[method.name] = kind(_with_status(function), **codecs)
    return grpc.method_handlers_generic_handler(name or service.full_name, handlers)


def _parsing(method: Method, request_type: type[Message]) -> Method:
    """gRPC's own parsing would report a bad message as UNKNOWN, and log a traceback."""

    async def handle(requests: object, context: Context) -> Any:
        response = await method(parse_plain(request_type, await only_message(context)), context)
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
