"""Turns whatever bytecode passes for an axis, a shape or a dtype into what numpy expects."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farcall_vm.devices.access import is_writable
from farcall_vm.dtypes import STRING, DType, parse_dtype
from farcall_vm.errors import InvalidArgument


class TensorLike:
    """A value of the library's own that numpy reads as a tensor, through `__array__`."""


_READY = frozenset({bool, int, tuple})
_ATOMS = frozenset({type(None), type(...), range, *np.ScalarType} - {memoryview})
_WHOLE = (np.generic, np.dtype, np.random.Generator, np.random.RandomState, TensorLike)
MAX_DEPTH = 64  # as many as a tensor has axes


def is_array(value: object) -> bool:
    """Whether this is a numpy or a CuPy array."""
    return isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")


def checked_elements(value: Any) -> Any:
    """numpy puts any object in an array, and freeing a deep nest of those overflows the C stack."""
    holds_objects = type(value) is np.ndarray and value.dtype.hasobject
    if holds_objects and not all(isinstance(item, str | bytes) for item in value.flat):
        raise InvalidArgument("a tensor holds numbers of at most 64 bits, or strings")
    return value


def check_plain(name: str, values: Any, depth: int = 0) -> None:
    """Only tensors, numbers, text and sequences of them, so that numpy calls and hashes no more."""
    if _ATOMS.issuperset(map(type, values)):
        return
    for value in values:
        if isinstance(value, tuple | list) and depth < MAX_DEPTH:
            check_plain(name, value, depth + 1)
        elif type(value) is slice and depth < MAX_DEPTH:
            check_plain(name, (value.start, value.stop, value.step), depth + 1)
        elif isinstance(value, tuple | list | slice):
            raise InvalidArgument(f"{name} cannot take values nested over {MAX_DEPTH} deep")
        elif is_array(value):
            checked_elements(value)
        elif not (type(value) in _ATOMS or isinstance(value, _WHOLE)):
            raise InvalidArgument(f"{name} cannot take a value of type {type(value).__name__}")


def checked_results(value: Any) -> Any:
    """`checked_elements`, for a result that may be a sequence of tensors."""
    if type(value) is np.ndarray:
        return checked_elements(value) if value.dtype.hasobject else value
    if isinstance(value, (tuple, list)):
        for member in value:
            checked_results(member)
    return value


def numeric_target(a: Any) -> Any:
    """`a`, unless writing to it could put arbitrary objects in a tensor."""
    if type(a) is np.ndarray and not a.dtype.hasobject:
        return a
    if not is_array(a):
        raise InvalidArgument(f"a value of type {type(a).__name__} cannot be written to")
    if a.dtype == STRING:
        raise InvalidArgument("a string tensor cannot be written to")
    return a


def as_output(value: Any) -> Any:
    """Not all of numpy's functions check that they may write to their output."""
    if not is_writable(numeric_target(value)):
        raise ValueError("output array is read-only")
    return value


def as_scan_output(value: Any) -> Any:
    """A running sum into a tensor without axes crashes numpy."""
    if not as_output(value).ndim:
        raise ValueError("the output of a scan needs an axis")
    return value


def as_numbers(value: Any) -> Any:
    """A tensor as a number or a tuple of them. Any other value is left alone."""
    if type(value) in _READY or not is_array(value):
        return value
    if value.ndim > 1:
        raise InvalidArgument(f"wanted a number or a vector, got a tensor of shape {value.shape}")
    return tuple(value.tolist()) if value.ndim else value.item()


def as_number(value: Any) -> Any:
    """Like `as_numbers`, but a vector of one, which is what LoadConsti gives, is a number."""
    if type(value) in _READY:
        return value
    return value.item() if is_array(value) and value.size == 1 else as_numbers(value)


def wrapped(indices: Any, size: int, mode: Any) -> Any:
    """For the mode "wrap", numpy subtracts the size again and again, for years if need be."""
    if not (size and (as_choice(mode) or "").lower().startswith("w")):
        return indices
    if is_array(indices):
        return indices.astype(np.intp, casting="same_kind") % size
    return np.asarray(indices, np.intp) % size


def as_dtype(value: object) -> DType | None:
    """Numeric dtypes only: object and structured ones would expose pointers."""
    if value is None:
        return None
    if not isinstance(value, str | np.dtype | type):
        raise InvalidArgument(f"a dtype is given by name, not as {type(value).__name__}")
    return _numeric_dtype(value)


@functools.lru_cache(maxsize=128, typed=True)
def _numeric_dtype(spelling: Any) -> DType:
    dtype = parse_dtype(spelling)
    if dtype == STRING:
        raise InvalidArgument("kernels make numeric tensors, not strings or objects")
    return dtype


def as_choice(value: object) -> str | None:
    """numpy looks some of these up in a dict, and hashing a deep tuple overflows the C stack."""
    if not isinstance(value, str | None):
        raise InvalidArgument(f"wanted an option's name, not a {type(value).__name__}")
    return value


_NUMBERS = "axis axis1 axis2 ddof decimals k keepdims largest n num offset N M"

# A parameter's name says how its argument is read, in every kernel.
CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "dtype": as_dtype,
    **dict.fromkeys(["casting", "indexing", "kind", "mode", "norm", "order", "side"], as_choice),
    "method": as_choice,
    **dict.fromkeys(_NUMBERS.split(), as_number),
    **dict.fromkeys(["axes", "reps", "shape", "size", "source", "destination"], as_numbers),
}
