"""Keeping a module as its owner left it, and noticing what its calls change."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


@contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    """Through `eval` and `train`, which a module may override, say to merge weights."""
    modes = [(part, part.training) for part in module.modules()]
    with suppress(NotImplementedError):  # An exported program has only the mode it was made in.
        module.eval()
    try:
        yield
    finally:
        for part, training in modes:  # Parents come first.
            if part.training != training:
                part.train(training)


class Snapshot:
    """The attributes and buffers of a module and its parts, at one moment."""

    def __init__(self, module: Any) -> None:
        self._tables = [
            (f"{path}.".lstrip("."), table, {key: (v, _copy(v)) for key, v in table.items()})
            for path, part in module.named_modules()
            for table in (vars(part), part._buffers)
        ]

    def changed(self) -> list[str]:
        return [
            f"{prefix}{key}"
            for prefix, table, saved in self._tables
            for key, value in table.items()
            if key not in saved or not _same(value, saved[key][1])
        ]

    def restore(self) -> None:
        for _, table, saved in self._tables:
            for key in table.keys() - saved.keys():
                del table[key]
            for key, (value, contents) in saved.items():
                table[key] = value
                if not _same(value, contents):
                    if isinstance(value, list):
                        value[:] = contents
                    else:
                        value.data = contents.clone()


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value


def _same(value: Any, saved: Any) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(saved, torch.Tensor):
        return same_tensor(value, saved)
    if isinstance(value, list) and isinstance(saved, list):
        return list(map(id, value)) == list(map(id, saved))
    return value is saved or (isinstance(value, int | float) and repr(value) == repr(saved))


def same_tensor(a: Any, b: Any) -> bool:
    if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
        return False
    a, b = a.to_dense(), b.to_dense()
    return bool(a.equal(b) or ((a == b) | (a.isnan() & b.isnan())).all())
