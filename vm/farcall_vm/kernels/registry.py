"""The packed functions that this process offers to executables, by name."""

import difflib
import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.kernels.accelerated import build_for
from farcall_vm.kernels.declaring import Function, LibraryKernel
from farcall_vm.kernels.library import LIBRARY

# Function names are unique, so a script named "mean" calls that kernel as "packed.mean".
QUALIFIER = "packed."
_NAME = re.compile(r"\S{1,1024}")


@dataclass(frozen=True)
class PackedFunction:
    name: str
    # For `Invoke`: takes the arguments and returns the value.
    call: Function
    # For `InvokePacked`: takes the inputs and then the outputs, which it fills.
    fill: Function
    # Built in: it keeps no operand of `fill`, and never calls back into a machine.
    trusted: bool = False
    # Its declaration, where `call` is what that builds for numpy.
    declared: LibraryKernel | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


_registered: dict[str, PackedFunction] = {}


def register_func(name: str, fn: Function, *, override: bool = False) -> PackedFunction:
    """Add a packed function to this process. Programs loaded from now on can call it by name."""
    _check_name(name)
    if name.startswith("vm."):
        raise InvalidArgument(f"{name!r} cannot be registered: names in 'vm.' are the machine's")
    if not callable(fn):
        raise InvalidArgument(f"{name!r} needs a function, not a value of type {type(fn).__name__}")
    if not override and (name in _registered or name in LIBRARY):
        holder = "already registered" if name in _registered else "a built-in kernel"
        raise InvalidArgument(f"{name!r} is {holder}; pass override=True to replace it")
    _registered[name] = PackedFunction(name, fn, fn)
    return _registered[name]


def packed(name: str) -> PackedFunction:
    """A packed function by name, for a script to call. It need exist only where the script runs."""
    _check_name(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        function = find_packed(name, np)
        if kwargs and name in LIBRARY and name not in _registered:
            bound = LIBRARY[name].signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return function(*bound.arguments.values())
        return function(*args, **kwargs)

    return PackedFunction(name, call, lambda *operands: find_packed(name, np).fill(*operands))


def find_packed(name: str, xp: Any) -> PackedFunction:
    """The function of that name for the array module `xp`: numpy or CuPy."""
    name = _unqualified(name)
    if name in _registered:
        return _registered[name]
    if name not in LIBRARY:
        close = difflib.get_close_matches(name[:100], packed_names(), n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise NotFound(f"no packed function is named {name!r}{hint}")
    return _built_in(name, xp)


def packed_names() -> list[str]:
    return sorted(_registered.keys() | LIBRARY.keys())


def is_packed(name: str) -> bool:
    name = _unqualified(name)
    return name in _registered or name in LIBRARY


def _unqualified(name: str) -> str:
    return name if name in _registered else name.removeprefix(QUALIFIER)


def packed_signature(name: str) -> inspect.Signature | None:
    """The function's parameters, or None where this process cannot tell."""
    if name not in _registered:
        return LIBRARY[name].signature if name in LIBRARY else None
    try:
        return inspect.signature(_registered[name].call)
    except (TypeError, ValueError):
        return None


@functools.cache
def _built_in(name: str, xp: Any) -> PackedFunction:
    try:
        kernel = LIBRARY[name]
        forms = kernel.build(xp) if xp is np else build_for(kernel, xp)
        return PackedFunction(name, *forms, trusted=True, declared=kernel if xp is np else None)
    except AttributeError:
        raise NotFound(f"the packed function {name!r} is not available in {xp.__name__}") from None


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name) and name.isprintable()):
        raise InvalidArgument(
            f"a packed function's name is 1 to 1024 characters without spaces, not {name!r:.80}"
        )
