"""How long a model's recent runs took, from which the next ones are foreseen."""

import math
from collections import deque
from typing import NamedTuple, TypeAlias

# A function, and the size of its arguments in half octaves. A batch is just a larger run.
Kind: TypeAlias = tuple[str, int]

_SAMPLES = 16
# In runs. A kind that is refused for being slow must get another chance.
_LIFETIME = 256


class Estimate(NamedTuple):
    """In seconds. A few runs that hung or compiled move neither."""

    quick: float = 0.0  # the lower quartile
    usual: float = 0.0  # the median


def kind_of(function: str, size: int) -> Kind:
    return function, int(2 * math.log2(size + 1))


class RunTimes:
    """The last few times of each kind of run."""

    def __init__(self) -> None:
        self._seconds: dict[Kind, deque[float]] = {}
        self._last_run: dict[Kind, int] = {}
        self._estimates: dict[Kind, Estimate] = {}  # since the last run
        self._runs = 0

    def record(self, kind: Kind, seconds: float, is_whole: bool = True) -> None:
        """A run that was cut short shows only that it takes at least that long."""
        if not is_whole and seconds <= self.estimate(kind).usual:
            return
        if not self._is_recent(kind):
            self._seconds[kind] = deque(maxlen=_SAMPLES)
        self._seconds[kind].append(seconds)
        self._last_run[kind] = self._runs = self._runs + 1
        self._estimates.clear()

    def estimate(self, kind: Kind) -> Estimate:
        """What has not been seen twice is taken to be as quick as the next smaller that has."""
        if (estimate := self._estimates.get(kind)) is None:
            estimate, (function, size) = Estimate(), kind
            for each in ((function, smaller) for smaller in range(size, -1, -1)):
                if self._is_recent(each) and (last := len(self._seconds[each]) - 1):
                    seconds = sorted(self._seconds[each])
                    estimate = Estimate(seconds[last // 4], seconds[last // 2])
                    break
            self._estimates[kind] = estimate
        return estimate

    def _is_recent(self, kind: Kind) -> bool:
        return self._runs - self._last_run.get(kind, -_LIFETIME) < _LIFETIME
