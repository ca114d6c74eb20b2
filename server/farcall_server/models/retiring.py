"""Versions that are no longer served, whose workers finish the calls that they have accepted."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator

from farcall_server.models.version import Version

log = logging.getLogger(__name__)

# How many workers may stay only for streams that nobody is reading: of one name, and of all.
_MOST_UNREAD_OF_A_NAME = 2
_MOST_UNREAD = 8
_PERIOD = 0.5


class Retiring:
    """The retired versions that still have users, the oldest first."""

    def __init__(self) -> None:
        self._versions: list[Version] = []
        self._timer: asyncio.TimerHandle | None = None

    def __iter__(self) -> Iterator[Version]:
        return iter(list(self._versions))

    def add(self, version: Version, on_end: Callable[[], None]) -> None:
        def end() -> None:
            self._versions.remove(version)
            on_end()

        self._versions.append(version)
        version.retire(end)
        if self._timer is None:
            self._end_surplus()

    def _end_surplus(self) -> None:
        spared: Counter[str] = Counter()
        for version in reversed([each for each in self._versions if each.is_unread()]):
            if spared[version.name] < _MOST_UNREAD_OF_A_NAME and spared.total() < _MOST_UNREAD:
                spared[version.name] += 1
            else:
                log.warning("unread streams ended", extra=version.supervisor.owner)
                version.close()
        self._timer = None
        if len(self._versions) > _MOST_UNREAD_OF_A_NAME:
            self._timer = asyncio.get_running_loop().call_later(_PERIOD, self._end_surplus)
