"""The packed functions that this process offers to executables, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from farcall_vm.errors import InvalidArgument, NotFound


@dataclass(frozen=True)
class PackedFunction:
    name: str
    # For `Invoke`: takes the arguments and returns the value.
    call: Callable[..., Any]
    # For `InvokePacked`: takes the inputs and then the outputs, which it fills.
    fill: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


_registered: dict[str, PackedFunction] = {}


def register_func(name: str, fn: Callable[..., Any], *, override: bool = False) -> PackedFunction:
    """Add a packed function to this process."""
    if name in _registered and not override:
        raise InvalidArgument(f"{name!r} is already registered; pass override=True to replace it")
    _registered[name] = PackedFunction(name, fn, fn)
    return _registered[name]


def find_packed(name: str, xp: Any) -> PackedFunction:
    """The function of that name for the array module `xp`: numpy or CuPy."""
    if name not in _registered:
        raise NotFound(f"no packed function is named {name!r}")
    return _registered[name]


def packed_names() -> list[str]:
    return sorted(_registered)
