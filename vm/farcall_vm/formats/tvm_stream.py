"""The numbers, strings and lists of which TVM's saved files are made."""

import struct
from collections.abc import Callable
from typing import Any, TypeVar

from farcall_vm.errors import InvalidExecutable

_Item = TypeVar("_Item")


class Reader:
    def __init__(self, data: memoryview, subject: str) -> None:
        self.data = data
        self.subject = subject
        self.position = 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise InvalidExecutable(
                f"the {self.subject} is truncated or corrupt: it has {len(self.data)} bytes, "
                f"but needs at least {self.position}"
            )
        return self.data[start : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def count(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def text(self) -> str:
        return str(self.take(self.count()), "utf-8")

    def integers(self, count: int | None = None) -> tuple[int, ...]:
        count = self.count() if count is None else count
        data = self.take(8 * count)
        return struct.unpack(f"<{count}q", data)

    def items(self, read: Callable[[], _Item]) -> list[_Item]:
        return [read() for _ in range(self.count())]
