"""Python's containers, beside tuples and lists, that a register may hold."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NoReturn

from farcall_vm.errors import InvalidArgument

MAPS = frozenset({dict, defaultdict, Counter, OrderedDict})
CHANGEABLE = MAPS | {list, set, deque}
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
        if factory is None or factory in FACTORIES.values():
            return f"defaultdict {getattr(factory, '__name__', '')}".strip()
        return "defaultdict function"
    return next((kind.__name__ for kind in (Counter, OrderedDict) if isinstance(mapping, kind)), "")


def new_map(flavour: str) -> dict[Any, Any]:
    kind, _, factory = flavour.partition(" ")
    if kind == "defaultdict":
        return defaultdict(FACTORIES.get(factory, ScriptFactory(None)) if factory else None)
    return Counter() if kind == "Counter" else OrderedDict() if kind == "OrderedDict" else {}
