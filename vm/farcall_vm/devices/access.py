"""Guarding and reading arrays that are not numpy's. A device's module registers its own kind."""

from functools import singledispatch
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array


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


def is_writable(array: Array) -> bool:
    return array.flags.writeable if isinstance(array, np.ndarray) else not is_read_only(array)


def frozen(array: Array) -> Array:
    if not isinstance(array, np.ndarray):
        return read_only_view(array)
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array
