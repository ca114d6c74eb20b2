"""How each built-in kernel is compiled."""

from farcall_vm.native.rules import (
    arithmetic,
    control,
    indexing,
    layout,
    numbers,
    records,
    reductions,
    solving,
)
from farcall_vm.native.rules.table import PASSES, RULES

__all__ = [
    "PASSES",
    "RULES",
    "arithmetic",
    "control",
    "indexing",
    "layout",
    "numbers",
    "records",
    "reductions",
    "solving",
]
