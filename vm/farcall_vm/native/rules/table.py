"""The built-in kernels that native code can stand in for, each with the rule that compiles it.

A rule takes the path and the call's arguments, and gives the result or raises `Unsupported`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.native.ir import Word
from farcall_vm.native.path import Path
from farcall_vm.native.values import Known, Scalar, Unsupported, Value, describe


class Choice(NamedTuple):
    """A result whose form depends on a test, so that the path forks."""

    test: Word
    true: Callable[[Path], Value]
    false: Callable[[Path], Value]


Rule: TypeAlias = Callable[..., Value | Choice | None]
_R = TypeVar("_R", bound=Rule)
RULES: dict[str, Rule] = {}
# Those of them that make a pass over a tensor, which fusing them can save.
PASSES: set[str] = set()


def rule(names: str, *, passes: bool = False) -> Callable[[_R], _R]:
    def declare(function: _R) -> _R:
        for name in names.split():
            assert name in LIBRARY and name not in RULES, name
            RULES[name] = function
        PASSES.update(names.split() if passes else ())
        return function

    return declare


def refusal(*values: Value) -> Unsupported:
    return Unsupported(f"it is given {' and '.join(map(describe, values))}")


def is_none(value: Value | None) -> bool:
    """None itself stands for an argument that was left out."""
    return value is None or (isinstance(value, Known) and value.value is None)


def fixed(value: Value | None, default: Any = None) -> Any:
    """An option, which must be the same whenever the code runs."""
    if value is None:
        return default
    if isinstance(value, Known):
        return value.value
    if isinstance(value, Scalar) and isinstance(value.word, int):
        return value.kind(value.word)
    raise Unsupported("one of its options varies")
