"""Dicts, sets, deques and heaps, as Python has them. Whatever is hashed is checked first."""

import heapq
import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import checked_elements
from farcall_vm.kernels.declaring import Function, value_kernel
from farcall_vm.kernels.library.methods import lacking, method_kernel
from farcall_vm.objects.containers import MAPS, Deque, ScriptFactory, new_map
from farcall_vm.objects.records import check_key, frozen_set

SETS = (set, frozenset)


def keys(iterable: Any) -> Any:
    """A set or a dict stays itself, since Python's order for a set depends on what filled it."""
    return iterable if type(iterable) in (*SETS, *MAPS) else map(check_key, iterable)


def pairs(source: Any) -> Any:
    return source if type(source) in MAPS else _checked_pairs(source)


def _checked_pairs(source: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for key, value in source:
        yield check_key(key), value


def _keyed(name: str, kinds: Iterable[type]) -> dict[type, Function]:
    def checked(method: Function) -> Function:
        return lambda receiver, key, *rest: method(receiver, check_key(key), *rest)

    return {kind: checked(getattr(kind, name)) for kind in kinds}


def _of_sets(name: str, kinds: Iterable[type]) -> dict[type, Function]:
    def checked(method: Function) -> Function:
        read = frozen_set if method.__objclass__ is frozenset else keys  # type: ignore[attr-defined]
        return lambda receiver, *others: method(receiver, *map(read, others))

    return {kind: checked(getattr(kind, name)) for kind in kinds}


@value_kernel("op.dict", shares="holder")
def make_dict(iterable: Any = (), flavour: str = "", factory: Any = None) -> dict[Any, Any]:
    """`factory` is a defaultdict's, where that is one of the script's functions."""
    mapping = new_map(str.strip(flavour))
    if factory is not None and isinstance(mapping, defaultdict):
        mapping.default_factory = ScriptFactory(factory)
    update(mapping, iterable)
    return mapping


def update(items: Any, source: Any) -> None:
    items.update(keys(source) if type(items) in (set, Counter) else pairs(source))


@value_kernel("op.factory_for", shares="any")
def factory_for(mapping: Any, key: Any) -> Any:
    """The script's function that must make the value for this key first, or None."""
    factory = mapping.default_factory if isinstance(mapping, defaultdict) else None
    if type(factory) is not ScriptFactory or check_key(key) in mapping:
        return None
    return factory.function


@value_kernel("op.merge_keywords", writes=0)
def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    """One `**more` of a call."""
    if type(more) not in MAPS or not all(isinstance(name, str) for name in more):
        raise TypeError("the argument after ** must be a dict whose keys are strings")
    if twice := dict.keys(keywords) & more.keys():
        raise TypeError(f"got multiple values for keyword argument {min(twice)!r}")
    keywords.update(more)


value_kernel("op.set", lambda iterable=(): ..., shares="holder")(lambda i=(): set(keys(i)))
value_kernel("op.frozenset", lambda iterable=(): ..., shares="holder")(lambda i=(): frozen_set(i))
value_kernel("op.deque", lambda iterable=(), maxlen=None: ..., shares="holder")(Deque)
value_kernel("op.fromkeys", lambda iterable, value=None: ..., shares="holder")(
    lambda iterable, value=None: dict.fromkeys(keys(iterable), value)
)

for _name in ("keys", "values", "items"):
    method_kernel(_name, lambda mapping: ..., MAPS, shares="holder")
method_kernel("get", lambda mapping, key, default=None: ..., (), _keyed("get", MAPS), shares="any")
_CHANGES_AND_GIVES: dict[str, Any] = {"shares": "any", "writes": 0}
method_kernel(
    "setdefault",
    lambda mapping, key, default=None: ...,
    (),
    _keyed("setdefault", MAPS),
    **_CHANGES_AND_GIVES,
)
method_kernel(
    "pop",
    lambda items, index=-1, default=None: ...,
    (list, set, deque),
    _keyed("pop", MAPS),
    **_CHANGES_AND_GIVES,
)
method_kernel("popitem", lambda mapping, last=True: ..., MAPS, **_CHANGES_AND_GIVES)
method_kernel("popleft", lambda items: ..., [deque], **_CHANGES_AND_GIVES)
method_kernel("clear", lambda items: ..., (list, set, deque, *MAPS), writes=0)
method_kernel("remove", lambda items, item: ..., (list, deque), _keyed("remove", [set]), writes=0)
method_kernel("discard", lambda items, item: ..., (), _keyed("discard", [set]), writes=0)
method_kernel("appendleft", lambda items, item: ..., [deque], writes=0)
method_kernel("extendleft", lambda items, iterable: ..., [deque], writes=0)
method_kernel("rotate", lambda items, n=1: ..., [deque], writes=0)
_ELEMENTS: dict[type, Function] = {Counter: lambda counter: iter([*counter.elements()])}
method_kernel("most_common", lambda counter, n=None: ..., [Counter], shares="holder")
method_kernel("elements", lambda counter: ..., (), _ELEMENTS, shares="holder")
method_kernel("total", lambda counter: ..., [Counter], shares="any")
_SUBTRACT: dict[type, Function] = {Counter: lambda counter, other: counter.subtract(keys(other))}
method_kernel("subtract", lambda counter, iterable: ..., (), _SUBTRACT, writes=0)
method_kernel(
    "move_to_end",
    lambda mapping, key, last=True: ...,
    (),
    _keyed("move_to_end", [OrderedDict]),
    writes=0,
)
method_kernel(
    "update",
    lambda items, iterable: ...,
    (),
    dict.fromkeys([set, *MAPS], update),
    writes=0,
)
for _name in ("union", "intersection", "difference", "symmetric_difference"):
    method_kernel(_name, lambda items, iterable: ..., (), _of_sets(_name, SETS), shares="holder")
for _name in ("issubset", "issuperset", "isdisjoint"):
    method_kernel(_name, lambda items, iterable: ..., (), _of_sets(_name, SETS))
for _name in ("intersection_update", "difference_update", "symmetric_difference_update"):
    method_kernel(_name, lambda items, iterable: ..., (), _of_sets(_name, [set]), writes=0)


@value_kernel("op.set_add", writes=0)
def set_add(items: Any, item: Any) -> None:
    if type(items) is not set:
        lacking(items, "add")
    items.add(check_key(item))


value_kernel("heapq.heapify", lambda heap: ..., writes=0)(heapq.heapify)
value_kernel("heapq.heappush", lambda heap, item: ..., writes=0)(heapq.heappush)
value_kernel("heapq.heappop", lambda heap: ..., **_CHANGES_AND_GIVES)(heapq.heappop)
for _name in ("heappushpop", "heapreplace"):
    value_kernel(f"heapq.{_name}", lambda heap, item: ..., **_CHANGES_AND_GIVES)(
        getattr(heapq, _name)
    )


# These read their input at once, so they cannot be nested into a chain that overflows the stack.
@value_kernel("itertools.product", shares="holder")
def product(columns: Any, repeat: int = 1) -> Iterator[Any]:
    if not 0 <= repeat <= 1024:
        raise InvalidArgument("a product is repeated from 0 to 1024 times")
    return itertools.product(*map(checked_elements, columns), repeat=repeat)


value_kernel("itertools.permutations", lambda iterable, r=None: ..., shares="holder")(
    itertools.permutations
)
for _name in ("combinations", "combinations_with_replacement"):
    value_kernel(f"itertools.{_name}", lambda iterable, r: ..., shares="holder")(
        getattr(itertools, _name)
    )
