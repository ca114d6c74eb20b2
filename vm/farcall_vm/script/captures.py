"""The sorts of Python value that a script may capture."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_dtype
from farcall_vm.objects import classes

if TYPE_CHECKING:
    from farcall_vm.script.body import Body

_ATOMS = (NoneType, bool, int, float, complex, str, bytes)
ARRAYS = (np.ndarray, np.memmap)


def is_literal(value: object) -> bool:
    """Whether the value is immutable, and reads back from a constant exactly as it is."""
    return type(value) in _ATOMS or (type(value) is tuple and all(map(is_literal, value)))


def is_data(value: object) -> bool:
    return isinstance(value, (*_ATOMS, np.ndarray, np.generic, tuple, list, range))


def is_storable(value: object) -> bool:
    """Whether a constant can hold the value. It would make one array of two equal ones."""
    leaves = list(_leaves(value))
    arrays = {id(leaf): leaf for leaf in leaves if type(leaf) in ARRAYS}.values()
    return len({(a.dtype, a.shape, a.tobytes()) for a in arrays}) == len(arrays) and all(
        type(leaf) in _ATOMS + ARRAYS or isinstance(leaf, np.generic) for leaf in leaves
    )


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


def dtype_text(body: Body, spelling: Any) -> str | None:
    try:
        dtype = as_dtype(spelling)
    except InvalidArgument as error:
        body.refuse(str(error))
    return None if dtype is None else dtype.name


def home_of(function: FunctionType) -> str:
    """The module that has its code. A wrapper claims that of the function which it wraps."""
    is_wrapper = hasattr(function, "__wrapped__")
    return str(function.__globals__.get("__name__") if is_wrapper else function.__module__ or "")


def is_user_function(value: object) -> bool:
    """Whether it is compiled from its source. numpy's, scipy's and Python's own are not."""
    value = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(value, FunctionType):
        return False
    package = home_of(value).partition(".")[0]
    return package not in ("numpy", "scipy") and package not in sys.stdlib_module_names


def factory_of(value: object) -> Callable[[], object] | None:
    return value.default_factory if type(value) is defaultdict else None


def members_of(value: Any) -> Iterable[object]:
    if (make := factory_of(value)) in (list, dict, set, deque, Counter):
        return [*value.values(), make()]
    if isinstance(value, tuple | list | set | deque | dict):
        return value.values() if isinstance(value, dict) else value
    return classes.fields_of(value).values() if _is_object(value) else ()


def _is_object(value: object) -> bool:
    return classes.is_user_class(type(value)) and not isinstance(value, Executable)


def is_changeable(value: object) -> bool:
    """Whether it is a container or an object that can change, or a tuple with one in it."""
    if isinstance(value, tuple):
        return any(map(is_changeable, value))
    if isinstance(value, list | dict | set | deque):
        return True
    return _is_object(value) and classes.is_plain(type(value))


def sorts_of(value: object) -> tuple[str, ...]:
    """Empty for a value that cannot change."""
    if isinstance(value, np.ndarray):
        return ("array",) * max(value.ndim, 1)
    if not isinstance(value, tuple | list | dict):
        return ("list",) if _is_object(value) or isinstance(value, set | deque) else ()
    inner = {sorts_of(member)[:1] for member in members_of(value)}
    return (
        "tuple" if isinstance(value, tuple) else "list",
        *(inner.pop() if len(inner) == 1 else ()),
    )
