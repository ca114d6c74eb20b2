"""Jobs, inputs and results as they cross the Dask cluster, whose members trust each other."""

import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from farcall_protos.v1.values_pb2 import Handle, Values
from farcall_vm.dtypes import Array
from farcall_vm.errors import Error, InvalidArgument, NotFound
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.target.matching import parse_request, select_target
from farcall_vm.target.target import Target
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import decode_values, encode_values, refuse_value

# A task costs Dask milliseconds, so quick calls travel several to a task.
CHUNK_SECONDS = 0.4
CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Job:
    digest: str
    function: str
    target: str | Target | None
    timeout: float | None

    @property
    def target_without_index(self) -> Target | None:
        return split_index(self.target)[0]


@dataclass
class Outcome:
    """The packed results of a task's inputs, up to one that fails or overfills the task."""

    results: list[bytes] = field(default_factory=list)
    error: Error | None = None
    seconds: float = 0.0


def split_index(request: str | Target | None) -> tuple[Target | None, int | None]:
    return (None, None) if request is None else parse_request(request)


def matching(request: str | Target | None, targets: Sequence[Target]) -> list[int]:
    """The positions of a worker's devices that suit. "cuda:1" is each worker's second GPU."""
    wanted, index = split_index(request)
    positions = []
    for position, target in enumerate(targets):
        with suppress(NotFound):
            if index is None:
                select_target(wanted, [target])
            elif select_target(request, targets)[0] != position:
                continue
            positions.append(position)
    return positions


def pack(value: Any) -> bytes:
    """A copy in a session's encoding, which takes any depth and needs no class of the user's."""
    message, payload = Values(), Payload()
    encode_values([value], message, payload, _convert, sys.maxsize, instances=True)
    parts = message.SerializeToString(), pickle.PickleBuffer(payload.to_buffer())
    return pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)


def unpack(packed: bytes) -> Any:
    table, payload = pickle.loads(packed)
    message = Values.FromString(table)
    data = memoryview(payload)
    return decode_values(message, data, max_nesting=sys.maxsize, writable=True, instances=True)[0]


def pack_arguments(item: Any) -> bytes:
    if not isinstance(item, Mapping):
        return pack((item if isinstance(item, tuple) else (item,), {}))
    if not all(isinstance(name, str) for name in item):
        raise InvalidArgument("its keys must be parameter names; to pass a dict, put it in a tuple")
    return pack(((), dict(item)))


def _convert(value: object) -> Array | Handle:
    return from_dlpack(value) if hasattr(value, "__dlpack__") else refuse_value(value)
