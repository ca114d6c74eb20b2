"""Errors as HTTP statuses and JSON."""

import json
import logging

from farcall_protos.v1.session_pb2 import Failure
from farcall_session.failures import failure_from
from farcall_vm.errors import Error

log = logging.getLogger(__name__)

_STATUSES = {
    Failure.INVALID_ARGUMENT: 400,
    Failure.PERMISSION_DENIED: 403,
    Failure.NOT_FOUND: 404,
    Failure.EXECUTION_ERROR: 422,
    Failure.RESOURCE_EXHAUSTED: 429,
    Failure.CANCELLED: 503,
    Failure.UNAVAILABLE: 503,
    Failure.TIMEOUT: 504,
}


class Refusal(Exception):
    """An error with its HTTP status, and any headers that go with that."""

    def __init__(self, status: int, message: str, **headers: str) -> None:
        self.status = status
        self.body = json.dumps({"error": message}).encode()
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    @staticmethod
    def of(error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if not isinstance(error, Error):
            log.error("a request failed", exc_info=error)
        failure = failure_from(error)
        return Refusal(_STATUSES.get(failure.kind, 500), failure.message)
