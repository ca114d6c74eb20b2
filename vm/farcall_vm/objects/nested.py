"""Rebuilding nested values around changed tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array
from farcall_vm.objects.registry import is_instance
from farcall_vm.objects.values import ADT, Closure, NDArray, ShapeTuple, Storage

_PLAIN = frozenset({type(None), ShapeTuple, *np.ScalarType})  # Python's scalars and numpy's
FLAT = _PLAIN | {np.ndarray}  # the common values that have no members


def is_array(value: object) -> bool:
    """Whether the value is a tensor with memory of its own, on any device."""
    return isinstance(value, np.ndarray) or (
        not isinstance(value, np.generic) and is_instance(value, NDArray)
    )


def rebuild(value: Any, convert: Callable[[Array], Array], *, closures: bool = True) -> Any:
    """A copy of a nested value with each array converted. Sharing and cycles are kept.

    Without `closures`, a closure stays itself, and so goes on sharing its variables.
    """
    kind = type(value)
    if kind is np.ndarray:
        return convert(value)
    if kind is tuple and FLAT.issuperset(map(type, value)) and _all_differ(value):
        return tuple([convert(item) if type(item) is np.ndarray else item for item in value])
    return value if kind in _PLAIN else _Rebuilder(convert, closures).run(value)


def map_host_tensors(value: Any, convert: Callable[[Array], Array]) -> Any:
    """Like `rebuild`, leaving alone the tensors that are on an accelerator."""
    return rebuild(value, lambda array: convert(array) if isinstance(array, np.ndarray) else array)


def _all_differ(items: tuple[object, ...]) -> bool:
    return len(set(map(id, items))) == len(items)


def holds_mutable_container(value: object) -> bool:
    if type(value) in FLAT:
        return False
    rebuilder = _Rebuilder(lambda array: array, True)
    rebuilder.run(value)
    return bool(rebuilder.mutable)


class _Rebuilder:
    """Works without recursion. Only lists and dicts can close a cycle, so they are filled last."""

    def __init__(self, convert: Callable[[Array], Array], closures: bool) -> None:
        self.mutable: list[Any] = []
        self._convert = convert
        self._closures = closures
        self._copies: dict[int, Any] = {}

    def run(self, value: object) -> Any:
        result = self._copy(value)
        for original in self.mutable:  # grows as it is read
            copy = self._copies[id(original)]
            if isinstance(original, list):
                is_plain = _PLAIN.issuperset(map(type, original))
                copy.extend(original if is_plain else map(self._copy, original))
            else:
                copy.update(zip(original, map(self._copy, original.values()), strict=True))
        return result

    def _copy(self, root: object) -> Any:
        copies, pending = self._copies, [root]
        while pending:
            value = pending.pop()
            if id(value) in copies:
                continue
            members = _fixed_members(value, self._closures)
            if members is None:
                copies[id(value)] = self._leaf(value)
            elif missing := [member for member in members if id(member) not in copies]:
                pending.append(value)
                pending += missing
            else:
                copies[id(value)] = _like(value, tuple([copies[id(member)] for member in members]))
        return copies[id(root)]

    def _leaf(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if is_array(value):
            return self._convert(value)
        if isinstance(value, list | dict):
            self.mutable.append(value)
            return [] if isinstance(value, list) else {}
        if isinstance(value, Storage):
            return Storage(value.device, self._convert(value.data))
        return value


def _fixed_members(value: object, closures: bool) -> Sequence[object] | None:
    if isinstance(value, tuple):
        return None if isinstance(value, ShapeTuple) else value
    if isinstance(value, ADT):
        return value.fields
    return value.captured if closures and isinstance(value, Closure) else None


def _like(value: object, members: tuple[object, ...]) -> object:
    if isinstance(value, Closure):
        return Closure(value.machine, value.func_index, members)
    return ADT(value.tag, members) if isinstance(value, ADT) and value.tag else members
