"""Python's containers, beside tuples and lists, that a register may hold."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NoReturn

from farcall_vm.errors import InvalidArgument

# Freeing a deep nest of Python's own two overflows the C stack. A subclass is freed in steps.
_SAME = {"__slots__": (), "__module__": "collections"}
Deque: Any = type("deque", (deque,), _SAME)
DefaultDict: Any = type("defaultdict", (defaultdict,), _SAME)
PUBLIC: dict[type, type] = {Deque: deque, DefaultDict: defaultdict}  # as a caller sees them

MAPS = frozenset({dict, defaultdict, DefaultDict, Counter, OrderedDict})
CHANGEABLE = MAPS | {list, set, deque, Deque}
FACTORIES = {
    kind.__name__: kind for kind in (bool, int, float, str, list, dict, set, deque, Counter)
}


class ScriptFactory:
    """A defaultdict's factory that is one of the script's functions, which only bytecode calls."""

    __slots__ = ("function",)

    def __init__(self, function: object) -> None:
        self.function = function

    def __call__(self) -> NoReturn:
        raise InvalidArgument(
            "this defaultdict's factory is a function from outside the script; "
            "use int, float or list, or call .setdefault"
        )


def flavour_of(mapping: dict[Any, Any]) -> str:
    """Names the class of a dict, and its factory. "" is a plain one."""
    if isinstance(mapping, defaultdict):
        factory: Any = mapping.default_factory
        if factory is None or factory in (Deque, *FACTORIES.values()):
            return f"defaultdict {getattr(factory, '__name__', '')}".strip()
        return "defaultdict function"
    return next((kind.__name__ for kind in (Counter, OrderedDict) if isinstance(mapping, kind)), "")


def new_map(flavour: str, *, is_public: bool = False) -> dict[Any, Any]:
    """One that `is_public` is for a caller, rather than for a register."""
    kind, _, factory = flavour.partition(" ")
    if kind == "defaultdict":
        make = FACTORIES.get(factory, ScriptFactory(None)) if factory else None
        return defaultdict(make) if is_public else DefaultDict(Deque if make is deque else make)
    return Counter() if kind == "Counter" else OrderedDict() if kind == "OrderedDict" else {}


def fill_set(empty: set[Any], items: list[Any]) -> set[Any]:
    """Add the members of another set, if possible so that they come in the same order.

    That depends on the size of the table, which is made at once for a dict's keys, or else grows.
    """
    for count in (0, len(items) // 2, len(items)):
        empty.clear()
        empty.update(dict.fromkeys(items[:count]), items[count:])
        if all(map(operator.is_, empty, items)):
            break
    return empty
