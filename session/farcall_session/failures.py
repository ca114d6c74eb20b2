"""Errors as `Failure` messages, whose kinds are also gRPC's status numbers."""

import errno

from farcall_protos.v1.session_pb2 import Failure, Reply
from farcall_vm import errors

# gRPC carries a status message in metadata, which fails past 8 KB; escaping can triple it.
MAX_MESSAGE_BYTES = 2000

_CLASSES: dict[int, type[errors.Error]] = {
    Failure.CANCELLED: errors.Cancelled,
    Failure.INVALID_ARGUMENT: errors.InvalidArgument,
    Failure.TIMEOUT: errors.Timeout,
    Failure.NOT_FOUND: errors.NotFound,
    Failure.PERMISSION_DENIED: errors.PermissionDenied,
    Failure.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    Failure.INVALID_EXECUTABLE: errors.InvalidExecutable,
    Failure.EXECUTION_ERROR: errors.ExecutionError,
    Failure.UNAVAILABLE: errors.Unavailable,
}


def failure_from(error: BaseException) -> Failure:
    if isinstance(error, MemoryError):
        error = errors.ResourceExhausted(f"out of memory: {error}")
    elif isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        error = errors.ResourceExhausted(f"{error.strerror} on the server (ulimit -n)")
    for kind, error_class in _CLASSES.items():
        if isinstance(error, error_class):
            return Failure(kind=Failure.Kind.ValueType(kind), message=shorten(str(error)))
    return Failure(message=shorten(f"internal error: {type(error).__name__}: {error}"))


def error_from(kind: int, message: str) -> errors.Error:
    return _CLASSES.get(kind, errors.Error)(message)


def blame(death: errors.Error, was_stopped: bool) -> errors.Error:
    """The error for a call whose worker died. One that was not stopped itself did not time out."""
    if was_stopped or isinstance(death, errors.ResourceExhausted):
        return death
    return errors.Unavailable(str(death))


def refusal(request_id: int, reason: BaseException) -> Reply:
    return Reply(id=request_id, failure=failure_from(reason))


def shorten(text: str) -> str:
    """Keep both ends: the cause comes first and the place last."""
    data = text.encode(errors="replace")
    if len(data) > MAX_MESSAGE_BYTES:
        half = MAX_MESSAGE_BYTES // 2 - 30
        data = b"%b ... (%d bytes left out) ... %b" % (
            data[:half],
            len(data) - 2 * half,
            data[-half:],
        )
    return data.decode(errors="ignore")
