"""Tuples, lists and indexing, as Python has them."""

import itertools
import operator
from collections import deque
from typing import Any

import numpy as np

from farcall_vm.errors import ExecutionError, InvalidArgument
from farcall_vm.kernels.arguments import as_choice, checked_elements, is_array
from farcall_vm.kernels.declaring import Syntax, value_kernel
from farcall_vm.kernels.library.grids import Flat
from farcall_vm.kernels.library.layout import numeric_target
from farcall_vm.kernels.library.methods import lacking, method_kernel
from farcall_vm.objects.containers import CHANGEABLE, MAPS, Deque
from farcall_vm.objects.records import Record, Row, check_key, items_of
from farcall_vm.objects.values import Closure

value_kernel("op.len", lambda obj: ...)(len)
value_kernel("op.tuple", lambda iterable=(): ..., shares="holder")(tuple)
value_kernel("op.list", lambda iterable=(): ..., shares="holder")(list)
value_kernel("op.ellipsis")(lambda: ...)
value_kernel("op.sum", lambda iterable, start=0: ..., shares="any")(sum)
value_kernel("op.any", lambda iterable: ...)(any)
value_kernel("op.all", lambda iterable: ...)(all)


_ADD_TERM = Syntax(
    "if type({0}) is {list} and len({0}) == 1 and type({0}[0]) is type({1}) is {int}:\n"
    " {0}[0] += {1}\n"
    "else: {call}\n"
    "{dst} = None",
    list=list,
    int=int,
)


@value_kernel("op.add_term", writes=0, syntax=_ADD_TERM)
def add_term(terms: list[Any], term: Any) -> None:
    """One step of `sum`. Python's floats wait for the end, as it may add them with more care."""
    list.append(terms, term)
    if type(terms[0]) is type(terms[1]) is int or type(term) not in (bool, int, float, complex):
        terms[:] = [sum(terms[1:], terms[0])]


def _in_turn(keys: Any) -> Any:
    """No kernel takes a callback, so `key` holds the keys, which Python asks for in order."""
    if keys is None:
        return None
    if isinstance(keys, Closure | Record):
        raise InvalidArgument("to take key=, min, max and sorted must be called by their names")
    remaining = iter(keys)
    return lambda _: next(remaining)


@value_kernel("op.min", shares="any", syntax=Syntax("{dst} = {min}({0})", min=min))
def least(iterable: Any, key: Any = None) -> Any:
    return min(iterable, key=_in_turn(key))


@value_kernel("op.max", shares="any", syntax=Syntax("{dst} = {max}({0})", max=max))
def greatest(iterable: Any, key: Any = None) -> Any:
    return max(iterable, key=_in_turn(key))


@value_kernel("op.sorted", shares="holder")
def sorted_list(iterable: Any, reverse: bool = False, key: Any = None) -> list[Any]:
    return sorted(iterable, key=_in_turn(key), reverse=reverse)


_PLAIN_SLICE = Syntax(
    "if type({0}) in {plain} and type({1}) in {plain} and type({2}) in {plain}:\n"
    " {dst} = {slice}({0}, {1}, {2})\n"
    "else: {dst} = {call}",
    is_instant=True,
    plain=frozenset({int, type(None)}),
    slice=slice,
)


@value_kernel("op.slice", syntax=_PLAIN_SLICE)
def make_slice(start: Any, stop: Any, step: Any = None) -> slice:
    # Freeing deeply nested slices overflows the C stack.
    if slice in (kinds := (type(start), type(stop), type(step))):
        raise InvalidArgument("a slice's bounds cannot be slices")
    if np.ndarray in kinds:
        return slice(*map(checked_elements, (start, stop, step)))
    return slice(start, stop, step)


@value_kernel("op.range")
def make_range(start: Any, stop: Any = None, step: Any = 1) -> range:
    return range(start) if stop is None else range(start, stop, step)


_GET = Syntax(
    "{dst} = {0}[{1}] if type({0}) is ndarray or type({0}) not in {maps} or type({1}) in {flat} "
    "else {call}",
    maps=MAPS,
    flat=frozenset({str, int}),
)
_SET = Syntax(
    "if type({0}) is ndarray and not {0}.dtype.hasobject or type({0}) is {list}: {0}[{1}] = {2}\n"
    "else: {call}\n"
    "{dst} = None",
    list=list,
)


@value_kernel("op.getitem", shares="any", syntax=_GET)
def get_item(container: Any, key: Any) -> Any:
    return container[check_key(key) if type(container) in MAPS else key]


@value_kernel("op.setitem", writes=0, syntax=_SET)
def set_item(container: Any, key: Any, value: Any) -> None:
    if type(container) in MAPS:
        container[check_key(key)] = value
    elif isinstance(container, list | deque | tuple | str | Record | Flat):
        container[key] = value  # type: ignore[index]
    else:
        numeric_target(container)[key] = value


@value_kernel("op.contains")
def contains(container: Any, item: Any) -> bool:
    is_searched = isinstance(container, tuple | list | deque | str | np.ndarray)
    return (item if is_searched else check_key(item)) in container


@value_kernel("op.unpack", shares="holder")
def unpack(values: Any, count: int, star: int | None = None) -> tuple[Any, ...]:
    """Exactly `count` values, of which the one at `star` is a list of whatever is left over."""
    if star is None:
        items = tuple(itertools.islice(values, count + 1))
        if len(items) != count:
            if len(items) > count:
                raise ValueError(f"too many values to unpack (expected {count})")
            raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
        return items
    rest = list(values)
    end = len(rest) - (count - star - 1)
    if end < star:
        raise ValueError(
            f"not enough values to unpack (expected at least {count - 1}, got {len(rest)})"
        )
    return (*rest[:star], rest[star:end], *rest[end:])


@value_kernel("op.delitem", writes=0)
def del_item(items: Any, key: Any) -> None:
    del items[check_key(key) if type(items) in MAPS else key]


def _search(name: str, otherwise: Any) -> Any:
    """Bytecode may also search a tensor, which has no such method."""
    methods = {kind: getattr(kind, name) for kind in (str, np.str_, bytes, list, Deque, range)}

    def search(items: Any, *args: Any) -> Any:
        if isinstance(items, tuple) and not (isinstance(items, Row) and name in items.type.defines):
            return getattr(items_of(items), name)(*args)
        if type(items) in methods:
            return methods[type(items)](items, *args)
        return otherwise(items, *args) if is_array(items) else lacking(items, name)

    return search


for _name, _otherwise in (("count", operator.countOf), ("index", operator.indexOf)):
    value_kernel(f"op.{_name}", lambda items, item, start=0, stop=None: ...)(
        _search(_name, _otherwise)
    )

_APPEND = Syntax("{dst} = {0}.append({1}) if type({0}) is {list} else {call}", list=list)
method_kernel("append", lambda items, item: ..., (list, deque), writes=0, syntax=_APPEND)
method_kernel("extend", lambda items, iterable: ..., (list, deque), writes=0)
method_kernel("insert", lambda items, index, item: ..., (list, deque), writes=0)
method_kernel("reverse", lambda items: ..., (list, deque), writes=0)


def _receiver(value: Any, method: str, *others: type) -> Any:
    if not (is_array(value) or isinstance(value, (np.generic, *others))):
        lacking(value, method)
    return value


@value_kernel("op.copy", shares="holder")
def copy(value: Any, order: Any = None) -> Any:
    if order is not None:
        return _receiver(value, "copy").copy(as_choice(order))
    return _receiver(value, "copy", frozenset, *CHANGEABLE).copy()


@value_kernel("op.conjugate", shares="view")
def conjugate(value: Any) -> Any:
    """Unlike numpy's function, the method gives a real tensor itself."""
    return _receiver(value, "conjugate", int, float, complex).conjugate()


@value_kernel("op.sort", writes=0)
def sort(
    value: Any,
    axis: Any = -1,
    reverse: bool = False,
    key: Any = None,
    kind: Any = None,
    stable: Any = None,
) -> None:
    if type(value) is list:
        value.sort(key=_in_turn(key), reverse=reverse)
    elif reverse or key is not None:
        raise ExecutionError("TypeError: only a list's sort takes reverse and key")
    else:
        numeric_target(_receiver(value, "sort")).sort(axis, as_choice(kind), stable=stable)


@value_kernel("op.item")
def item(tensor: Any, index: Any = None) -> Any:
    tensor = _receiver(tensor, "item")
    return tensor.item() if index is None else tensor.item(index)


@value_kernel("op.tolist", shares="holder")
def to_list(tensor: Any) -> Any:
    return _receiver(tensor, "tolist").tolist()
