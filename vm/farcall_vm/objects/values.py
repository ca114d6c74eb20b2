"""The runtime values that Python and numpy have no class for."""

from collections.abc import Iterable


class ADT:
    """A constructor's tag and its fields. Inside the machine, tag 0 is always a plain tuple."""

    __slots__ = ("fields", "tag")

    def __init__(self, tag: int, fields: Iterable[object] = ()) -> None:
        self.tag = tag
        self.fields = tuple(fields)


class ShapeTuple(tuple[int, ...]):
    """A tensor's shape as a value."""

    __slots__ = ()
