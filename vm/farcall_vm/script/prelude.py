"""Python's lazy built-ins and their like, written so that they compile along with a script.

No kernel takes a callback or calls a method, so whatever needs one of those is here.
"""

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


def get_item(key: Any, container: Any) -> Any:
    return container[key]


def get_items(keys: Any, container: Any) -> Any:
    return tuple([container[key] for key in keys])


# The rest stand in for kernels, where those would meet a generator or a class's own methods.


def any_(iterable: Any) -> bool:
    return any(item for item in iterable)


def all_(iterable: Any) -> bool:
    return all(item for item in iterable)


def contains(iterable: Any, wanted: Any) -> bool:
    return any(_is_same(item, wanted) or item == wanted for item in iterable)


def sum_(iterable: Any, start: Any = 0) -> Any:
    for item in iterable:
        start = start + item
    return start


def by_index(sequence: Any) -> Iterator[Any]:
    for position in count():
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item


def next_of(iterator: Any) -> Any:
    try:
        return iterator.__next__()
    except StopIteration:
        return _END


def _less(a: Any, b: Any) -> Any:
    """Python's own `<` of two tuples would not call their members' methods."""
    if type(a) is not tuple or type(b) is not tuple:
        return a < b
    for left, right in zip(a, b):  # noqa: B905
        if not (_is_same(left, right) or left == right):
            return left < right
    return len(a) < len(b)


def least(iterable: Any) -> Any:
    items = list(iterable)
    if not items:
        raise ValueError("min() arg is an empty sequence")
    best = items[0]
    for item in items[1:]:
        best = item if _less(item, best) else best
    return best


def greatest(iterable: Any) -> Any:
    items = list(iterable)
    if not items:
        raise ValueError("max() arg is an empty sequence")
    best = items[0]
    for item in items[1:]:
        best = item if (_less(best, item) if type(item) is tuple else item > best) else best
    return best


def sorted_(iterable: Any, reverse: bool = False) -> list[Any]:
    """A merge sort, which like Python's keeps equal items in their order."""
    runs = [[item] for item in iterable][:: -1 if reverse else 1]
    while len(runs) > 1:
        merged = [_merge(runs[at - 1], runs[at]) for at in range(1, len(runs), 2)]
        runs = merged + runs[2 * len(merged) :]
    return runs[0][:: -1 if reverse else 1] if runs else []


def _merge(left: list[Any], right: list[Any]) -> list[Any]:
    merged, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if _less(right[j], left[i]):
            merged.append(right[j])
            j += 1
        else:
            merged.append(left[i])
            i += 1
    return merged + left[i:] + right[j:]


def sort(items: Any, axis: int = -1, reverse: bool = False) -> None:
    items[:] = sorted_(items, reverse)


def heappush(heap: list[Any], item: Any) -> None:
    heap.append(item)
    _raise_up(heap, len(heap) - 1, 0)


def heappop(heap: list[Any]) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heapreplace(heap: list[Any], item: Any) -> Any:
    first, heap[0] = heap[0], item
    _sink(heap, 0)
    return first


def heapify(heap: list[Any]) -> None:
    for position in reversed(range(len(heap) // 2)):
        _sink(heap, position)


def _raise_up(heap: list[Any], position: int, top: int) -> None:
    while position > top and _less(heap[position], heap[(parent := (position - 1) // 2)]):
        heap[position], heap[parent] = heap[parent], heap[position]
        position = parent


def _sink(heap: list[Any], top: int) -> None:
    """To a leaf and then back up, as heapq does, so that ties come out in the same order."""
    position = top
    while (child := 2 * position + 1) < len(heap):
        if child + 1 < len(heap) and not _less(heap[child], heap[child + 1]):
            child += 1
        heap[position], heap[child] = heap[child], heap[position]
        position = child
    _raise_up(heap, position, top)


_END = ABSENT
_is_end, _is_same = packed("op.is_absent"), packed("op.is")

FOR_FUNCTIONS: dict[Any, Any] = {
    builtins.map: map_,
    builtins.filter: filter_,
    builtins.zip: zip_,
    builtins.enumerate: enumerate_,
    functools.reduce: reduce,
    itertools.chain.from_iterable: chain_all,
    **{getattr(heapq, each.__name__): each for each in (nsmallest, nlargest)},
    **{getattr(itertools, each.__name__): each for each in (starmap, zip_longest, chain, count)},
    **{getattr(itertools, each.__name__): each for each in (repeat, cycle, islice, accumulate)},
    **{getattr(itertools, each.__name__): each for each in (pairwise, takewhile)},
}
# By kernel, for items that have a `__lt__` of their own.
FOR_ORDERING: dict[str, Any] = {
    "op.min": least,
    "op.max": greatest,
    "op.sorted": sorted_,
    "op.sort": sort,
    **{f"heapq.{each.__name__}": each for each in (heappush, heappop, heapreplace, heapify)},
}
