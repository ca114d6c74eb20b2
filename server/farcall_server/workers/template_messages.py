"""The messages between the front and the template."""

import struct
from enum import IntEnum

# A command or a report, the worker's number, and a process id or an exit code.
# To start a confined process, its folder's path follows, and its output is the last descriptor.
MESSAGE = struct.Struct("Bqq")
LONGEST_PATH = 4096


class Command(IntEnum):
    """What the front asks of the template."""

    START = 0  # comes with the worker's descriptors
    KILL = 1
    START_CONVERTER = 2  # comes with its socket
    START_PREPARER = 3  # so does this


class Report(IntEnum):
    """What the template tells the front."""

    STARTED = 0
    ENDED = 1
    REFUSED = 2  # by the system, with an error number
