"""A queue that serves its clients in turn, however much each has put in it."""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    """A line of items for each client, and a line of the clients."""

    def __init__(self) -> None:
        self._lines: OrderedDict[int, OrderedDict[T, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, client: int, item: T) -> None:
        if (line := self._lines.get(client)) is None:
            line = self._lines[client] = OrderedDict()
        line[item] = None

    def remove(self, client: int, item: T) -> None:
        del (line := self._lines[client])[item]
        if not line:
            del self._lines[client]

    def first(self) -> T:
        return next(iter(next(iter(self._lines.values()))))

    def end_turn(self, client: int) -> None:
        if client in self._lines:
            self._lines.move_to_end(client)

    def in_order(self) -> list[T]:
        """As they would be served if no more came."""
        items = []
        lines = list(map(iter, self._lines.values()))
        while len(lines) > 1:
            heads = [(line, item) for line in lines if (item := next(line, None)) is not None]
            lines = [line for line, _ in heads]
            items += [item for _, item in heads]
        return [*items, *lines[0]] if lines else items
