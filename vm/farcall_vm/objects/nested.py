"""Rebuilding nested values around changed tensors."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects import classes
from farcall_vm.objects.containers import Deque, ScriptFactory, fill_set, flavour_of, new_map
from farcall_vm.objects.records import Record, Row, frozen_set, items_of, new_row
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


def with_records(value: Any, convert: Callable[[Array], Array]) -> Any:
    """Like `rebuild`, with a record for each instance of one of the caller's classes."""
    return rebuild(value, convert) if type(value) in FLAT else _Recorder(convert, True).run(value)


def with_instances(value: Any, convert: Callable[[Array], Array]) -> Any:
    """The inverse of `with_records`."""
    is_flat = type(value) in FLAT or (type(value) is tuple and FLAT.issuperset(map(type, value)))
    return rebuild(value, convert) if is_flat else _Instantiator(convert, False).run(value)


def map_host_tensors(value: Any, convert: Callable[[Array], Array]) -> Any:
    """Like `rebuild`, leaving alone the tensors that are on an accelerator."""
    return rebuild(value, lambda array: convert(array) if isinstance(array, np.ndarray) else array)


def _all_differ(items: tuple[object, ...]) -> bool:
    return len(set(map(id, items))) == len(items)


def holds_mutable_container(value: object) -> bool:
    return bool(mutable_parts(value))


def mutable_parts(value: object) -> list[Any]:
    if type(value) in FLAT:
        return []
    rebuilder = _Rebuilder(lambda array: array, True)
    rebuilder.run(value)
    return rebuilder.mutable


def identities(value: object) -> dict[int, type]:
    """By id, the type of each array, container, record and generator in a nested value."""
    found, seen, pending = dict[int, type](), set[int](), [value]
    while pending:
        if type(value := pending.pop()) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (list, set, deque)):
            pending += () if _PLAIN.issuperset(map(type, value)) else value
        elif isinstance(value, dict):
            pending += *value, *value.values()
        elif type(value) is Record and "internal" not in value.type.traits:
            pending += value.fields.values()
        elif not (is_array(value) or type(value) is np.random.Generator):
            pending += _fixed_members(value, False) or ()
            continue
        found[id(value)] = type(value)
    return found


class _Rebuilder:
    """Works without recursion. Only what can change can close a cycle, so that is filled last."""

    _is_public = False  # whether the copy is for a caller

    def __init__(self, convert: Callable[[Array], Array], closures: bool) -> None:
        self.mutable: list[Any] = []
        self._convert = convert
        self._closures = closures
        self._copies: dict[int, Any] = {}

    def run(self, value: object) -> Any:
        result = self._copy(value)
        hashed: list[Any] = []  # A key's hash may depend on fields that are yet to be filled.
        for original in self.mutable:  # grows as it is read
            made = self._copies[id(original)]
            if isinstance(made, list | deque):
                made.extend(self._copy_all(original))
            elif isinstance(made, set):
                hashed.append((fill_set, made, list(self._copy_all(original))))
            elif isinstance(made, dict):
                pairs = zip(
                    self._copy_all(original), self._copy_all(original.values()), strict=True
                )
                hashed.append((_insert, made, pairs))
                if type(factory := getattr(original, "default_factory", None)) is ScriptFactory:
                    assert isinstance(made, defaultdict)
                    made.default_factory = ScriptFactory(self._copy(factory.function))
            else:
                self._fill(made, original)
        for insert, made, items in hashed:
            insert(made, items)
        return result

    def _copy_all(self, values: Any) -> Any:
        return values if _PLAIN.issuperset(map(type, values)) else list(map(self._copy, values))

    def _copy_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        for value in fields.values():  # An object's draws are part of its state.
            if type(value) is np.random.Generator and id(value) not in self._copies:
                self._copies[id(value)] = copy.deepcopy(value)
        return {name: self._copy(value) for name, value in fields.items()}

    def _fill(self, made: Any, original: Any) -> None:
        made.fields, made.cause = self._copy_fields(original.fields), original.cause

    def _blank(self, value: Any) -> Any:
        """An empty value of the same kind, or None for one that has no members to change."""
        kind = type(value)
        if isinstance(value, list | dict):
            return (
                []
                if isinstance(value, list)
                else new_map(flavour_of(value), is_public=self._is_public)
            )
        if kind is deque or kind is Deque:
            return (deque if self._is_public else Deque)(maxlen=value.maxlen)
        if kind is set:
            return set()
        is_data = kind is Record and (self._closures or "internal" not in value.type.traits)
        return Record(value.type, {}) if is_data else None

    def _like(self, value: Any, members: tuple[object, ...]) -> object:
        if isinstance(value, Closure):
            return Closure(value.machine, value.func_index, members)
        if isinstance(value, Row):
            return new_row(value.type, members)
        if isinstance(value, frozenset):
            is_same = all(a is b for a, b in zip(value, members, strict=True))
            return value if is_same else frozen_set(members)
        return ADT(value.tag, members) if isinstance(value, ADT) and value.tag else members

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
                copies[id(value)] = self._like(value, tuple([copies[id(each)] for each in members]))
        return copies[id(root)]

    def _leaf(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if is_array(value):
            return self._convert(value)
        if (blank := self._blank(value)) is not None:
            self.mutable.append(value)
            return blank
        if isinstance(value, Storage):
            return Storage(value.device, self._convert(value.data))
        return value


class _Recorder(_Rebuilder):
    """A rebuilder for values that enter the machine from the caller's own process."""

    def __init__(self, convert: Callable[[Array], Array], closures: bool) -> None:
        super().__init__(convert, closures)
        self._read: list[object] = []  # kept, so that their members' ids stay their own

    def _blank(self, value: Any) -> Any:
        blank = super()._blank(value)
        if blank is None and classes.is_user_class(type(value)):
            return None if isinstance(value, int | float | str) else Record(_type_of(value), {})
        return blank

    def _fill(self, made: Any, original: Any) -> None:
        fields = original.fields if type(original) is Record else classes.fields_of(original)
        self._read.append(fields)
        made.fields = self._copy_fields(fields)

    def _like(self, value: Any, members: tuple[object, ...]) -> object:
        if hasattr(value, "_fields") and classes.is_user_class(type(value)):
            return new_row(_type_of(value), members)
        return super()._like(value, members)


def _type_of(instance: object) -> Any:
    return classes.describe(type(instance))


class _Instantiator(_Rebuilder):
    """A rebuilder for values that leave it. A closure goes back, so its records stay records."""

    _is_public = True

    def _leaf(self, value: Any) -> Any:
        return rebuild(value, self._convert) if type(value) is Closure else super()._leaf(value)

    def _blank(self, value: Any) -> Any:
        if type(value) is not Record:
            return super()._blank(value)
        if "internal" in value.type.traits:
            raise InvalidArgument(f"a {value.type.name} cannot leave the script that made it")
        return classes.blank_instance(value.type)

    def _fill(self, made: Any, original: Any) -> None:
        classes.fill_instance(made, self._copy_fields(original.fields))

    def _like(self, value: Any, members: tuple[object, ...]) -> object:
        if isinstance(value, Row):
            return classes.new_tuple(value.type, members)
        return super()._like(value, members)


def _insert(mapping: Any, pairs: Any) -> None:
    for key, value in pairs:  # A Counter's `update` would count them.
        mapping[key] = value


def _fixed_members(value: object, closures: bool) -> Sequence[object] | None:
    if isinstance(value, tuple):
        return None if isinstance(value, ShapeTuple) else items_of(value)
    if isinstance(value, frozenset):
        return tuple(value)
    if isinstance(value, ADT):
        return value.fields
    return value.captured if closures and isinstance(value, Closure) else None
