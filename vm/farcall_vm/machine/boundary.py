"""What happens to values as they enter and leave the machine, so that no two calls share state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array
from farcall_vm.objects import ADT, Closure, NDArray, ShapeTuple, Storage, is_instance

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, ShapeTuple})


def is_array(value: object) -> bool:
    """Whether the value is a tensor with memory of its own, on any device."""
    return isinstance(value, np.ndarray) or (
        not isinstance(value, np.generic) and is_instance(value, NDArray)
    )


def is_writable(array: Array) -> bool:
    # Only numpy can mark an array read-only.
    return not isinstance(array, np.ndarray) or array.flags.writeable


def frozen(array: Array) -> Array:
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.view()
        array.setflags(False)
    return array


def snapshot(array: Array) -> Array:
    return array.copy() if is_writable(array) else array


def rebuild(value: Any, convert: Callable[[Array], Array]) -> Any:
    """A copy of a nested value with each array converted. Sharing and cycles are kept."""
    kind = type(value)
    if kind is np.ndarray:
        return convert(value)
    return value if kind in _PLAIN else _Rebuilder(convert).run(value)


def holds_mutable_container(value: object) -> bool:
    rebuilder = _Rebuilder(lambda array: array)
    rebuilder.run(value)
    return bool(rebuilder.mutable)


class _Rebuilder:
    """Works without recursion. Only lists and dicts can close a cycle, so they are filled last."""

    def __init__(self, convert: Callable[[Array], Array]) -> None:
        self.mutable: list[Any] = []
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def run(self, value: object) -> Any:
        result = self._copy(value)
        for original in self.mutable:  # grows as it is read
            copy = self._copies[id(original)]
            if isinstance(original, list):
                copy.extend(map(self._copy, original))
            else:
                copy.update(zip(original, map(self._copy, original.values()), strict=True))
        return result

    def _copy(self, root: object) -> Any:
        copies, pending = self._copies, [root]
        while pending:
            value = pending.pop()
            if id(value) in copies:
                continue
            members = _fixed_members(value)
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


def _fixed_members(value: object) -> Sequence[object] | None:
    if isinstance(value, tuple):
        return None if isinstance(value, ShapeTuple) else value
    if isinstance(value, ADT):
        return value.fields
    return value.captured if isinstance(value, Closure) else None


def _like(value: object, members: tuple[object, ...]) -> object:
    if isinstance(value, Closure):
        return Closure(value.machine, value.func_index, members)
    return ADT(value.tag, members) if isinstance(value, ADT) and value.tag else members
