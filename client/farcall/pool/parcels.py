"""Jobs, inputs and results as they cross the Dask cluster, whose members trust each other."""

import io
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from farcall_vm.errors import Error, InvalidArgument, NotFound
from farcall_vm.importers.dlpack import from_dlpack
from farcall_vm.target.matching import parse_request, select_target
from farcall_vm.target.target import Target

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
    """The pickled results of a task's inputs, up to one that fails or overfills the task."""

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


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Workers need not have the library that made a tensor.
        if hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
            return np.asarray, (from_dlpack(value),)
        return NotImplemented


def pack_arguments(item: Any) -> bytes:
    """A copy, so the caller may reuse its arrays while the call waits or is repeated."""
    if isinstance(item, Mapping):
        arguments: object = (), dict(item)
    else:
        arguments = item if isinstance(item, tuple) else (item,), {}
    packed = io.BytesIO()
    try:
        _Packer(packed, pickle.HIGHEST_PROTOCOL).dump(arguments)
    except (AttributeError, RuntimeError, TypeError, pickle.PicklingError) as error:
        raise InvalidArgument(f"an input of a pool must be plain data: {error}") from None
    return packed.getvalue()
