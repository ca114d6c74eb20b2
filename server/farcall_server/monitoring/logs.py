"""The server's log: one JSON object a line, on standard error."""

import json
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

# The output is printable ASCII, so no text from a client can start a line or steer a terminal.
_encode = json.JSONEncoder(default=str, check_circular=False).encode
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def event_line(created: float, level: str, event: str, fields: Mapping[str, object]) -> str:
    time = datetime.fromtimestamp(created, UTC).isoformat("T", "milliseconds")
    return _encode({"time": time, "level": level, "event": event, **fields})


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {key: value for key, value in vars(record).items() if key not in _NOT_EXTRA}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return event_line(record.created, record.levelname.lower(), record.getMessage(), fields)


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else None)
    logging.getLogger("farcall_server").setLevel(level.upper())


class _Forwarder(logging.Handler):
    """A handler that gives each record's level and text to a function."""

    def __init__(self, write: Callable[[str, str, dict[str, object]], None], level: int) -> None:
        super().__init__(level)
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record.levelname.lower(), record.getMessage(), {})


def forward_vm_logs(write: Callable[[str, str, dict[str, object]], None], level: int) -> None:
    """In a worker, whose lines the front writes."""
    logging.getLogger("farcall_vm").addHandler(_Forwarder(write, level))
