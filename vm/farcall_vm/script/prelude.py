"""Python's lazy built-ins and their like, written so that they compile along with a script.

No kernel takes a callback, so whatever needs one is here.
"""

import bisect
import builtins
import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import Any

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.registry import packed


def map_one(function: Any, iterable: Any) -> Iterator[Any]:
    for item in iterable:
        yield function(item)


def map_(function: Any, *iterables: Any) -> Iterator[Any]:
    return starmap(function, zip_(*iterables))


def starmap(function: Any, iterable: Any) -> Iterator[Any]:
    for items in iterable:
        yield function(*items)


def filter_(function: Any, iterable: Any) -> Iterator[Any]:
    for item in iterable:
        if item if function is None else function(item):
            yield item


def zip_(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    iterators = [iter(each) for each in iterables]
    while iterators:
        row: list[Any] = []
        for iterator in iterators:
            if _is_end(item := next(iterator, _END)):
                if strict and (row or any(not _is_end(next(i, _END)) for i in iterators[1:])):
                    raise ValueError("zip() arguments have different lengths")
                return
            row.append(item)
        yield tuple(row)


def zip_all(iterables: Any, strict: bool) -> Iterator[Any]:
    return zip_(*iterables, strict=strict)


def zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    iterators = [iter(each) for each in iterables]
    while True:
        row, goes_on = [], False
        for iterator in iterators:
            is_over = _is_end(item := next(iterator, _END))
            row.append(fillvalue if is_over else item)
            goes_on = goes_on or not is_over
        if not goes_on:
            return
        yield tuple(row)


def enumerate_(iterable: Any, start: int = 0) -> Iterator[Any]:
    for pair in enumerate(iterable, start):  # noqa: UP028
        yield pair


def chain(*iterables: Any) -> Iterator[Any]:
    return chain_all(iterables)


def chain_all(iterables: Any) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def repeat(object: Any, times: Any = None) -> Iterator[Any]:
    while times is None:
        yield object
    for _ in range(times):
        yield object


def cycle(iterable: Any) -> Iterator[Any]:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        yield from seen


def islice(iterable: Any, *bounds: Any) -> Iterator[Any]:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    wanted, position, iterator = start or 0, 0, iter(iterable)
    if wanted < 0 or (stop or 0) < 0 or (step is not None and step < 1):
        raise ValueError("the bounds of islice() must be None or not negative")
    while stop is None or position < max(stop, start or 0):
        if _is_end(item := next(iterator, _END)):
            return
        if position == wanted:
            yield item
            wanted += step or 1
        position += 1


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total, has_begun = initial, initial is not None
    if has_begun:
        yield total
    for item in iterable:
        total = item if not has_begun else total + item if func is None else func(total, item)
        has_begun = True
        yield total


def pairwise(iterable: Any) -> Iterator[Any]:
    last, has_begun = None, False
    for item in iterable:
        if has_begun:
            yield last, item
        last, has_begun = item, True


def takewhile(predicate: Any, iterable: Any) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


def reduce(function: Any, iterable: Any, *initial: Any) -> Any:
    iterator = iter(iterable)
    total = initial[0] if initial else next(iterator, _END)
    if _is_end(total):
        raise TypeError("reduce() of empty iterable with no initial value")
    for item in iterator:
        total = function(total, item)
    return total


def nsmallest(n: int, iterable: Any, key: Any = None) -> list[Any]:
    return (sorted(iterable) if key is None else sorted(iterable, key=key))[: max(n, 0)]


def nlargest(n: int, iterable: Any, key: Any = None) -> list[Any]:
    if key is None:
        return sorted(iterable, reverse=True)[: max(n, 0)]
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]


def bisect_left(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _first_place(a, lo, hi, lambda item: not (item if key is None else key(item)) < x)


def bisect_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _first_place(a, lo, hi, lambda item: x < (item if key is None else key(item)))


def _first_place(items: Any, low: int, high: Any, is_past: Any) -> int:
    if low < 0:
        raise ValueError("lo must be non-negative")
    low, high = int(low), len(items) if high is None else int(high)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(items[middle]) else (middle + 1, high)
    return low


def insort_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(bisect_right(a, x if key is None else key(x), lo, hi, key=key), x)


def get_item(key: Any, container: Any) -> Any:
    return container[key]


def get_items(keys: Any, container: Any) -> Any:
    return tuple([container[key] for key in keys])


@functools.total_ordering
class _Ordered:
    """A class that has the methods which `total_ordering` derives from `__lt__`."""

    def __lt__(self, other: object) -> bool:
        return False


def ge(a: Any, b: Any) -> Any:
    return not a < b


def gt(a: Any, b: Any) -> Any:
    return not a < b and a != b


def le(a: Any, b: Any) -> Any:
    return a < b or a == b


_END = ABSENT
_is_end = packed("op.is_absent")

FOR_FUNCTIONS: dict[Any, Any] = {
    builtins.map: map_,
    builtins.filter: filter_,
    builtins.zip: zip_,
    builtins.enumerate: enumerate_,
    functools.reduce: reduce,
    itertools.chain.from_iterable: chain_all,
    **{getattr(bisect, each.__name__): each for each in (bisect_left, bisect_right, insort_right)},
    **{getattr(_Ordered, f"__{each.__name__}__"): each for each in (ge, gt, le)},
    **{getattr(heapq, each.__name__): each for each in (nsmallest, nlargest)},
    **{getattr(itertools, each.__name__): each for each in (starmap, zip_longest, chain, count)},
    **{getattr(itertools, each.__name__): each for each in (repeat, cycle, islice, accumulate)},
    **{getattr(itertools, each.__name__): each for each in (pairwise, takewhile)},
}
