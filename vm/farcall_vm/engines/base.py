"""What the machine and an engine promise each other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from farcall_vm.context import CallContext
from farcall_vm.errors import InvalidArgument

PRECISIONS = ("float32", "bfloat16", "tf32")


@dataclass(frozen=True)
class EngineOptions:
    # "float32" runs a model as it is written. Nothing else ever lowers its precision.
    precision: str = "float32"
    allow_native: bool = False
    # Where prepared kernels are kept between loads, one file or folder each.
    cache_dir: Path | None = None
    # For a process that may only read `cache_dir`: has the entry of an encoded recipe put there.
    # Its second argument asks for that to be built anew.
    borrow: Callable[[bytes, bool], object] | None = None
    # In a server's worker a kernel may keep the GIL, since a stuck one is ended from outside.
    in_worker: bool = False

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            known = ", ".join(map(repr, PRECISIONS))
            raise InvalidArgument(f"precision must be one of {known}, not {self.precision!r}")


class PreparedKernel(Protocol):
    """A compiled kernel, ready to run on one device. Dropping it frees what it holds."""

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        """Return the result, in memory that no later call writes. None is an input left out."""

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        """Write the results into tensors allocated beforehand."""


@runtime_checkable
class DirectKernel(Protocol):
    """A prepared kernel that InvokePacked may call with nothing between, on shared tensors."""

    # Takes the inputs and then the outputs, checks them, and writes the outputs.
    # It keeps none of them and runs no Python. None where only `fill` will do.
    direct_fill: Callable[..., object] | None

    def share(self, array: Any) -> object | None:
        """The engine's tensor on the array's own memory, or None if that would take a copy."""


@runtime_checkable
class RepeatableKernel(Protocol):
    """A prepared kernel whose arguments cost more to convert than a short run takes."""

    def repeater(self, args: Sequence[Any]) -> Callable[[], object]:
        """Runs the kernel on arguments that a call has accepted. Its result means nothing."""


@runtime_checkable
class ProfiledKernel(Protocol):
    """A prepared kernel whose engine is slow to start and stop reporting its operators."""

    def profiling(self) -> AbstractContextManager[None]: ...


@contextmanager
def profiling(kernels: Iterable[PreparedKernel]) -> Iterator[None]:
    """Keep the cost of reporting operators out of the calls made in this block.

    Their operators' spans reach each call's `record` when the block ends.
    """
    with ExitStack() as stack:
        for kernel in kernels:
            if isinstance(kernel, ProfiledKernel):
                stack.enter_context(kernel.profiling())
        yield
