"""Notices from outside that one of the server's processes has frozen."""

import time
from collections.abc import Callable
from enum import Enum

import psutil

from farcall_server.settings import Settings

_PERIOD = 0.25
# A longer gap between two looks means that the front was held up too, perhaps with the machine.
_LONGEST_STEP = 1.5
_LEAST_PATIENCE = 2.0
# It waits for a core or for the disk.
_WANTS_TO_RUN = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Freeze(Enum):
    """The ways to be frozen, in words."""

    STOPPED = "it was stopped by a signal"
    SILENT = "it had frozen"


class Pulse:
    """The signs of life of one process. `ping` makes an idle one show some."""

    def __init__(self, pid: int, settings: Settings, ping: Callable[[], None]) -> None:
        self.pid = pid
        self._settings = settings
        self._ping = ping
        self._looked_at = time.monotonic()
        self._processor_ns = self._answers = 0
        self._stopped_for = self._quiet_for = 0.0
        self._unanswered_for: float | None = None

    def check(self, answers: int = 0, *, is_busy: bool = True) -> Freeze | None:
        """A busy process need not answer, since a kernel may hold the interpreter's lock."""
        now, settings = time.monotonic(), self._settings
        if now - self._looked_at < _PERIOD:
            return None
        step, self._looked_at = min(now - self._looked_at, _LONGEST_STEP), now
        try:
            processor_ns = time.clock_gettime_ns(~self.pid << 3 | 2)  # as clock_getcpuclockid does
            has_run = processor_ns != self._processor_ns
            is_alive = (has_run and is_busy) or answers != self._answers
            status = "" if is_alive else psutil.Process(self.pid).status()
        except (OSError, psutil.Error):  # It has ended, which its parent reports.
            return None
        self._processor_ns, self._answers = processor_ns, answers
        if status == psutil.STATUS_STOPPED and not has_run:
            self._stopped_for += step
            return Freeze.STOPPED if self._stopped_for > settings.kill_grace else None
        self._stopped_for = 0
        if is_alive or status in _WANTS_TO_RUN:
            self._quiet_for, self._unanswered_for = 0, None
        elif self._unanswered_for is not None:
            self._unanswered_for += step
            if self._unanswered_for > max(2 * settings.keepalive, _LEAST_PATIENCE):
                return Freeze.SILENT
        else:
            self._quiet_for += step
            if self._quiet_for > settings.keepalive:
                self._unanswered_for = 0
                self._ping()
        return None
