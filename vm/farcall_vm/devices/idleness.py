"""Notices when a device has nothing to do, so that it can give its spare memory back."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 2.0
# One long call keeps a core busy, even while it waits for a GPU.
_BUSY_SHARE = 0.1


class IdleWatch:
    """Runs its chores after each period without a use, and `last` after them and when it dies."""

    def __init__(self, last: Callable[[], None]) -> None:
        self.used = True
        self._chores: list[weakref.WeakMethod[Any]] = []
        arguments = weakref.ref(self), last
        threading.Thread(target=_watch, args=arguments, name="farcall idle", daemon=True).start()

    def add(self, method: Callable[[], None]) -> None:
        """The method's object is not kept alive."""
        self._chores = [*(each for each in self._chores if each()), weakref.WeakMethod(method)]

    def rest(self) -> None:
        for chore in reversed(self._chores):
            if (method := chore()) is not None:
                method()


def _watch(reference: "weakref.ref[IdleWatch]", last: Callable[[], None]) -> None:
    while True:
        start, period = time.process_time(), IDLE_SECONDS
        time.sleep(period)
        if (watch := reference()) is None:
            return last()
        if not watch.used and time.process_time() - start < _BUSY_SHARE * period:
            watch.rest()
            last()
        watch.used = False
        del watch
