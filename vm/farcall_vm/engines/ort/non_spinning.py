"""Keeping engine threads from spinning while other workers need the cores."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from farcall_vm.errors import Error

# A passing overlap with another worker is not worth a session.
RUNS_BEFORE_OPENING = 4
KEPT_SECONDS = 10.0


class NonSpinningSession:
    """A second session, whose threads sleep between operators, for as long as cores are shared.

    ONNX Runtime fixes whether a session spins when it opens. No call waits for this one to open.
    """

    def __init__(self, open_session: Callable[[], Any]) -> None:
        self._open_session = open_session
        self._session: Any = None
        self._contended_runs = 0
        self._kept_until = 0.0

    def choose(self, contended: bool) -> Any:
        """The session if this run should use it, or None."""
        if contended:
            self._kept_until = time.monotonic() + KEPT_SECONDS
            self._contended_runs += 1
            if self._contended_runs == RUNS_BEFORE_OPENING:
                threading.Thread(target=self._open, name="open-non-spinning", daemon=True).start()
            return self._session
        if self._contended_runs and time.monotonic() > self._kept_until:
            self._session, self._contended_runs = None, 0
        return None

    def _open(self) -> None:
        with suppress(Error):  # The first session still gives the same results.
            self._session = self._open_session()
