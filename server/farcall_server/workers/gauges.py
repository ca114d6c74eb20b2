"""The page of counters that the front supervises a worker from."""

from farcall_server.monitoring.journal import Tally

_CELLS_SIZE = 4096
GAUGES_SIZE = _CELLS_SIZE + Tally.SIZE
# A worker can write anything. Readings are cut to this, so that their sums still fit 64 bits.
MOST_SHOWN = 1 << 62


class Gauge:
    """The cells of the page, which the front can read even when the worker is stuck or dead."""

    READY = 0
    LAST_STARTED = 1  # the last request id to have begun
    RUNNING = 2  # a request id, or 0
    RUNNING_SINCE = 3  # time.monotonic_ns
    DEADLINE = 4  # of the running request, if it came over a direct link
    LOADING = 5  # 1 while an executable is being loaded
    HANDLES = 6
    TENSOR_MEMORY = 7
    # These four are of the direct link alone.
    CALLS = 8
    QUEUED_CALLS = 9
    QUEUED_BYTES = 10
    SENDING = 11  # 1 while the client is yet to get a reply
    DRAINING = 12  # The front writes this one, and the next.
    HELD_BACK = 13  # the last request id that found the pipe full
    PATIENCE = 14  # the nanoseconds after which the running batch is overdue
    HEARD = 15  # how many messages its control thread has read
    # Devices, a bit for each: the one that it runs on, and the one that a hold keeps it from.
    BUSY = 32
    WAITING = 33
    # The front writes these three: the devices that are held, and that others are busy on.
    HELD = 34
    CROWDED = 35
    HOLD = 36  # how its own hold stands
    # How many requests started last, and then their ids. A batch has several.
    STARTED = 64


def split_gauges(page: memoryview) -> tuple[memoryview, Tally]:
    """The cells, and the counts of the calls that came over a direct link."""
    return page[:_CELLS_SIZE].cast("Q"), Tally(page[_CELLS_SIZE:])


def started_last(gauges: memoryview) -> list[int]:
    return gauges[Gauge.STARTED + 1 :][: gauges[Gauge.STARTED]].tolist()
