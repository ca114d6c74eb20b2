"""Counts and times of one version's calls, as Triton's clients ask for them."""

import time
from dataclasses import dataclass


@dataclass(slots=True)
class Statistics:
    """Sums since the version began to be served. Times are in nanoseconds."""

    successes: int = 0
    success_ns: int = 0  # from arrival to the last reply
    compute_ns: int = 0  # the worker's part of that; each call of a batch has the batch's
    failures: int = 0
    failure_ns: int = 0
    batches: int = 0
    batch_rows: int = 0
    last_ns: int = 0  # on the monotonic clock

    def note(self, has_failed: bool, batch_rows: int, arrived_ns: int, busy_ns: int) -> None:
        """Count a call that has ended, with the rows of the batch that it was the first of."""
        self.last_ns = now = time.monotonic_ns()
        if has_failed:
            self.failures += 1
            self.failure_ns += now - arrived_ns
        else:
            self.successes += 1
            self.success_ns += now - arrived_ns
            self.compute_ns += busy_ns
        if batch_rows:
            self.batches += 1
            self.batch_rows += batch_rows
