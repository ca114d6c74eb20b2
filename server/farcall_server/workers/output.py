"""What a confined process prints. It cannot be given the server's own log or terminal."""

import asyncio
import logging
import os
from contextlib import suppress

log = logging.getLogger(__name__)

# At most this many bytes are read in each period. A process that prints more has to wait.
_READ_SIZE = 16 << 10
_PERIOD = 0.05


class Output:
    """A pipe whose text goes to the log, as text. The owner of `writer` closes it."""

    def __init__(self) -> None:
        self.pid = 0
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    def close(self) -> None:
        """Once the process has ended."""
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._reader)
        self._log(4 * _READ_SIZE)
        os.close(self._reader)

    def _listen(self) -> None:
        self._loop.add_reader(self._reader, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._reader)
        self._log(_READ_SIZE)
        self._pause = self._loop.call_later(_PERIOD, self._listen)

    def _log(self, size: int) -> None:
        with suppress(BlockingIOError):
            if text := os.read(self._reader, size).decode(errors="replace").rstrip():
                log.warning("worker output", extra={"pid": self.pid, "text": text})
