"""The limits on what the front parses and walks itself. docs/server.md states them."""

from typing import TypeVar

from google.protobuf.message import Message

from farcall_protos.v1.session_pb2 import Load
from farcall_vm.errors import ResourceExhausted

M = TypeVar("M", bound=Message)

# Of a message that carries no values. It is gRPC's usual limit.
MAX_PLAIN_SIZE = 4 << 20
# Of what a published model says of its functions, their defaults included.
MAX_DESCRIPTION_SIZE = 16 << 20
MAX_BLOBS = 16_384
MAX_MACHINES = 8192
# Of any other list: Targets, padded inputs, released machines.
MAX_ITEMS = 4096
# How many entries of a list the front takes before it lets other clients have a turn.
AT_ONCE = 256


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ResourceExhausted(f"{count:,} {what} pass the limit of {limit:,}")


def check_blob_count(count: int) -> None:
    check_limit(count, MAX_BLOBS, "blobs of one executable")


def check_load(load: Load) -> None:
    check_blob_count(len(load.blobs))
    check_limit(len(load.targets), MAX_ITEMS, "Targets")


def parse_plain(kind: type[M], data: bytes) -> M:
    check_limit(len(data), MAX_PLAIN_SIZE, f"bytes in one {kind.__name__}")
    return kind.FromString(data)
