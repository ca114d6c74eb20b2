"""Guarding and reading arrays that are not numpy's. A device's module registers its own kind."""

from functools import singledispatch
from typing import Any


@singledispatch
def read_only_view(array: Any) -> Any:
    """A view for which, as for every view made from it, `is_read_only` holds."""
    return array


@singledispatch
def is_read_only(array: Any) -> bool:
    return False


@singledispatch
def on_host(value: Any) -> Any:
    """A numpy copy of a device's array. Any other value is left alone."""
    return value
