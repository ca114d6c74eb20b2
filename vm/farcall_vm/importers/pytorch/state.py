"""Keeping a module as its owner left it, and noticing what its calls change."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

_NOT_HELPERS = (type, ModuleType, torch.Tensor, torch.nn.Module)


class _Saved(NamedTuple):
    name: str
    value: Any  # a tensor, an array or a container
    contents: Any  # a copy of the first two; a container's members by key or position


@contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    """Through `eval` and `train`, which a module may override, say to merge weights."""
    modes = [(part, part.training) for part in module.modules()]
    with suppress(NotImplementedError):  # An exported program has only the mode it was made in.
        module.eval()
    # Without gradients, attention's fast path would give zeros at padded positions.
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for part, training in modes:  # Parents come first.
            if part.training != training:
                part.train(training)


class Snapshot:
    """The attributes and buffers of a module and its parts, and what they hold, at one moment."""

    def __init__(self, module: Any) -> None:
        self._saved: dict[int, _Saved] = {}
        for path, part in module.named_modules():
            self._save(path, part._buffers)
            self._save(path, vars(part))
            # Helpers, such as a cache or a meter. What they refer to may be anyone's.
            for key, value in vars(part).items():
                if hasattr(value, "__dict__") and not isinstance(value, _NOT_HELPERS):
                    self._save(f"{path}.{key}", vars(value))

    def _save(self, name: str, value: Any) -> None:
        # Parameters are too large to copy, and PyTorch reports a write to one.
        if id(value) in self._saved or isinstance(value, torch.nn.Parameter):
            return
        if isinstance(value, torch.Tensor):
            if not value.is_meta:
                self._saved[id(value)] = _Saved(name, value, value.detach().clone())
        elif isinstance(value, np.ndarray):
            self._saved[id(value)] = _Saved(name, value, value.copy())
        elif isinstance(value, dict | list | deque | tuple):
            self._saved[id(value)] = _Saved(name, value, members := _members(value))
            for key, member in members.items():
                if not isinstance(member, int | float | str):
                    self._save(f"{name}.{key}" if isinstance(value, dict) else name, member)

    def changed(self) -> list[str]:
        names = []
        for name, value, before in self._saved.values():
            if keys := _changed_keys(value, before):
                names += [f"{name}.{key}" for key in keys] if isinstance(value, dict) else [name]
        return list(dict.fromkeys(name.lstrip(".") for name in names))

    def restore(self) -> None:
        for _, value, before in self._saved.values():
            if not _changed_keys(value, before):
                continue
            if isinstance(value, torch.Tensor):
                value.data = before.clone()
            elif isinstance(value, np.ndarray):
                value[...] = before
            elif isinstance(value, dict):
                value.clear()
                for key, member in before.items():
                    value[key] = member
            else:
                value.clear()
                value.extend(before.values())

    @contextmanager
    def much_later(self) -> Iterator[None]:
        """With each number that has moved since the snapshot a million such steps further on."""
        moved = [
            (value, key, value[key], before[key])
            for _, value, before in self._saved.values()
            if isinstance(before, dict)
            for key in _changed_keys(value, before)
            if {type(before.get(key)), type(_members(value).get(key))} <= {int, float}
        ]
        for holder, key, now, then in moved:
            holder[key] = now + (now - then) * 10**6
        try:
            yield
        finally:
            for holder, key, now, _ in moved:
                holder[key] = now


def _members(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _changed_keys(value: Any, before: Any) -> list[Any]:
    """For a tensor or an array, one key stands for all its elements."""
    if isinstance(value, torch.Tensor):
        return [] if same_tensor(value, before) else [...]
    if isinstance(value, np.ndarray):
        return [] if value.tobytes() == before.tobytes() else [...]
    now = _members(value)
    return [key for key in before | now if not _same(now.get(key, ...), before.get(key, ...))]


def _same(value: Any, saved: Any) -> bool:
    if value is saved:
        return True
    return isinstance(value, int | float) and repr(value) == repr(saved)


def same_tensor(a: Any, b: Any) -> bool:
    if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
        return False
    a, b = a.to_dense(), b.to_dense()
    return bool(a.equal(b) or ((a == b) | (a.isnan() & b.isnan())).all())
