"""What the machine and an engine promise each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from farcall_vm.context import CallContext
from farcall_vm.errors import InvalidArgument

PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class EngineOptions:
    # "float32" runs a model as it is written. Nothing else ever lowers its precision.
    precision: str = "float32"
    allow_native: bool = False
    # Where prepared kernels are kept between loads, one file or folder each.
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InvalidArgument(
                f"precision must be {' or '.join(map(repr, PRECISIONS))}, not {self.precision!r}"
            )


class PreparedKernel(Protocol):
    """A compiled kernel, ready to run on one device. Dropping it frees what it holds."""

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        """Return the result, in memory that no later call writes. None is an input left out."""

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        """Write the results into tensors allocated beforehand."""
