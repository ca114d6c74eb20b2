"""What `time_evaluator` and `profile` return. Times are in seconds."""

import statistics
from dataclasses import dataclass

from farcall_protos.v1 import session_pb2


@dataclass(frozen=True)
class Timings:
    results: tuple[float, ...]  # the mean time of a call in each repeat
    contended: bool  # whether other sessions used the device meanwhile

    @classmethod
    def from_proto(cls, message: session_pb2.Timings) -> "Timings":
        return cls(tuple(message.seconds), message.contended)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)


@dataclass(frozen=True)
class Profile:
    transfer: float
    queue: float
    compute: float
    peak_memory: int

    @classmethod
    def from_reply(cls, reply: session_pb2.Reply, elapsed: float) -> "Profile":
        profile = reply.profile
        transfer = elapsed - (reply.busy_ns + profile.queue_ns) / 1e9
        return cls(transfer, profile.queue_ns / 1e9, profile.compute_ns / 1e9, profile.peak_memory)
