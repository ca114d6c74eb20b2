"""Rebuilding nested values, without recursion."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.values import ADT, Closure
from farcall_vm.wire.values import members_of


def map_host_tensors(value: object, change: Callable[[Array], Array]) -> Any:
    """The value with `change` applied to each numpy array, also inside closures."""
    done: dict[int, object] = {}
    entered: set[int] = set()
    stack: list[tuple[object, bool]] = [(value, False)]
    while stack:
        item, members_done = stack.pop()
        if id(item) in done:
            continue
        members = item.captured if isinstance(item, Closure) else members_of(item)
        if members is None:
            done[id(item)] = change(item) if isinstance(item, np.ndarray) else item
        elif members_done:
            changed = [done[id(member)] for member in members]
            same = all(old is new for old, new in zip(members, changed, strict=True))
            done[id(item)] = item if same else _rebuild(item, changed)
        elif id(item) in entered:
            raise InvalidArgument("a value that contains itself cannot be kept")
        else:
            entered.add(id(item))
            stack.append((item, True))
            stack.extend((member, False) for member in members)
    return done[id(value)]


def _rebuild(container: object, members: Sequence[object]) -> object:
    if isinstance(container, Closure):
        return Closure(container.machine, container.func_index, tuple(members))
    if isinstance(container, ADT):
        return ADT(container.tag, members)
    if isinstance(container, dict):
        return dict(zip(container, members[len(container) :], strict=True))
    return list(members) if isinstance(container, list) else tuple(members)
