"""What happens to values as they enter and leave the machine, so that no two calls share state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.devices.access import is_read_only, read_only_view
from farcall_vm.devices.pool import lender_of
from farcall_vm.dtypes import Array
from farcall_vm.objects import ADT, Closure, NDArray, ShapeTuple, Storage, is_instance

_PLAIN = frozenset({type(None), ShapeTuple, *np.ScalarType})  # Python's scalars and numpy's
FLAT = _PLAIN | {np.ndarray}  # the common values that have no members


def is_array(value: object) -> bool:
    """Whether the value is a tensor with memory of its own, on any device."""
    return isinstance(value, np.ndarray) or (
        not isinstance(value, np.generic) and is_instance(value, NDArray)
    )


def is_writable(array: Array) -> bool:
    return array.flags.writeable if isinstance(array, np.ndarray) else not is_read_only(array)


def frozen(array: Array) -> Array:
    if not isinstance(array, np.ndarray):
        return read_only_view(array)
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array


def _copy(array: Array) -> Array:
    """Counted if the original is."""
    if (pool := lender_of(array)) is None:
        return array.copy()
    copy = pool.allocate(array.nbytes, zeroed=False).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Lease:
    """The writable tensors, such as a session's handles, that one call sees as read-only."""

    __slots__ = ("_owners", "originals")

    def __init__(self) -> None:
        # By the id of the read-only view, which is kept so that nothing else can take its id.
        self.originals: dict[int, tuple[Array, Array]] = {}
        self._owners: set[int] = set()

    def admit(self, array: Array) -> Array:
        view = frozen(array)
        if view is not array:
            self.originals[id(view)] = array, view
            self._owners.add(id(view.base))
        return view

    def detach(self, array: Array) -> Array:
        """A result that stays as it is when a later call writes to one of these tensors."""
        return _copy(array) if id(array.base) in self._owners else array

    def snapshot(self, array: Array) -> Array:
        return _copy(array) if is_writable(array) else self.detach(array)


def rebuild(value: Any, convert: Callable[[Array], Array]) -> Any:
    """A copy of a nested value with each array converted. Sharing and cycles are kept."""
    kind = type(value)
    if kind is np.ndarray:
        return convert(value)
    if kind is tuple and FLAT.issuperset(map(type, value)) and _all_differ(value):
        return tuple([convert(item) if type(item) is np.ndarray else item for item in value])
    return value if kind in _PLAIN else _Rebuilder(convert).run(value)


def _all_differ(items: tuple[object, ...]) -> bool:
    return len(set(map(id, items))) == len(items)


def holds_mutable_container(value: object) -> bool:
    if type(value) in FLAT:
        return False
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
