"""What stands in for a kernel that would meet a generator, or need a class's own methods.

These compile along with a script.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.registry import packed

_is_same = packed("op.is")


def any_(iterable: Any) -> bool:
    return any(item for item in iterable)


def all_(iterable: Any) -> bool:
    return all(item for item in iterable)


def contains(iterable: Any, wanted: Any) -> bool:
    return any(_is_same(item, wanted) or item == wanted for item in iterable)


def sum_lazily(iterable: Any, start: Any = 0) -> Any:
    return sum((item for item in iterable), start)


def extend(items: Any, iterable: Any) -> None:
    for item in iterable:
        items.append(item)


def add_in_place(items: Any, iterable: Any) -> Any:
    if not isinstance(items, list | deque):
        raise TypeError("only a list or a deque can be extended by +=")
    extend(items, iterable)
    return items


def update(items: Any, iterable: Any) -> None:
    for item in iterable:
        items.update((item,))


def index(items: Any, wanted: Any) -> int:
    for position, item in enumerate(items):
        if _is_same(item, wanted) or item == wanted:
            return position
    raise ValueError("the item is not in the sequence")


def remove(items: Any, wanted: Any) -> None:
    del items[index(items, wanted)]


def occurrences(items: Any, wanted: Any) -> int:
    return len([item for item in items if _is_same(item, wanted) or item == wanted])


def listing(items: Any, spec: str, conversion: str) -> str:
    if type(items) is dict:
        text = "{" + ", ".join([f"{key!r}: {item!r}" for key, item in items.items()]) + "}"
    else:
        text = ", ".join([repr(item) for item in items])
        text = f"[{text}]" if type(items) is list else f"({text}{',' * (len(items) == 1)})"
    return format(text, spec)


def add_term(terms: list[Any], term: Any) -> None:
    terms[:] = [sum(terms[1:], terms[0]) + term]


def sum_(iterable: Any, start: Any = 0) -> Any:
    for item in iterable:
        start = start + item
    return start


def by_index(sequence: Any) -> Iterator[Any]:
    for position in itertools.count():
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item


def backwards(sequence: Any) -> Iterator[Any]:
    return (sequence[position] for position in reversed(range(len(sequence))))


def next_of(iterator: Any) -> Any:
    try:
        return iterator.__next__()
    except StopIteration:
        return ABSENT


def _less(a: Any, b: Any) -> Any:
    """Python's own `<` of two tuples would not call their members' methods."""
    if type(a) is not tuple or type(b) is not tuple:
        return a < b
    for left, right in zip(a, b):  # noqa: B905
        if not (_is_same(left, right) or left == right):
            return left < right
    return len(a) < len(b)


def least(iterable: Any, keys: Any = None) -> Any:
    items, best = list(iterable), 0
    if not items:
        raise ValueError("min() arg is an empty sequence")
    keys = items if keys is None else keys
    for at in range(1, len(items)):
        best = at if _less(keys[at], keys[best]) else best
    return items[best]


def greatest(iterable: Any, keys: Any = None) -> Any:
    items, best = list(iterable), 0
    if not items:
        raise ValueError("max() arg is an empty sequence")
    keys = items if keys is None else keys
    for at in range(1, len(items)):
        key = keys[at]
        best = at if (_less(keys[best], key) if type(key) is tuple else key > keys[best]) else best
    return items[best]


def sorted_(iterable: Any, reverse: bool = False, keys: Any = None) -> list[Any]:
    """A merge sort, which like Python's keeps equal items in their order."""
    items, step = list(iterable), -1 if reverse else 1
    keys = items if keys is None else keys
    runs = [[at] for at in range(len(items))][::step]
    while len(runs) > 1:
        merged = [_merge(runs[at - 1], runs[at], keys) for at in range(1, len(runs), 2)]
        runs = merged + runs[2 * len(merged) :]
    return [items[at] for at in runs[0][::step]] if runs else []


def _merge(left: list[int], right: list[int], keys: Any) -> list[int]:
    merged, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if _less(keys[right[j]], keys[left[i]]):
            merged.append(right[j])
            j += 1
        else:
            merged.append(left[i])
            i += 1
    return merged + left[i:] + right[j:]


def sort(items: Any, axis: int = -1, reverse: bool = False, keys: Any = None) -> None:
    items[:] = sorted_(items, reverse, keys)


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


# By kernel, for a generator that may see, or change, what was done with its earlier items.
FOR_GENERATORS: dict[str, Any] = {
    "op.sum": sum_lazily,
    "op.extend": extend,
    "op.iadd": add_in_place,
    "op.update": update,
}
# By kernel, for a sequence whose items have an `__eq__` of their own.
FOR_SEARCHING = {
    "op.contains": contains,
    "op.index": index,
    "op.remove": remove,
    "op.count": occurrences,
}
# By kernel, for items that have a `__lt__` of their own.
FOR_ORDERING: dict[str, Any] = {
    "op.min": least,
    "op.max": greatest,
    "op.sorted": sorted_,
    "op.sort": sort,
    **{f"heapq.{each.__name__}": each for each in (heappush, heappop, heapreplace, heapify)},
}
