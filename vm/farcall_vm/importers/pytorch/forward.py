"""A module's `forward`, whatever it takes and gives, as a function from tensors to tensors."""

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree

from farcall_vm.errors import InvalidArgument

# The keys, fields and positions that lead to a value within a nested one.
Path: TypeAlias = tuple[Any, ...]

_CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_NUMBERS = [
    (bool | np.bool_ | torch.SymBool, torch.bool),
    (int | np.integer | torch.SymInt, torch.int64),
    (float | np.floating | torch.SymFloat, torch.float64),
]


class Input(NamedTuple):
    name: str
    example: Any  # a tensor, or an integer that is marked as dynamic
    axes: Any  # its part of `dynamic_shapes`


class Output(NamedTuple):
    name: str | None  # None if only positions lead to it
    tensor: Any  # None holds a place in a tuple


class FlatForward:
    """A call of a module with its example's form, in which the tensors can be replaced."""

    def __init__(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any):
        self.module = module
        self.name = type(module).__name__
        self._args, self._kwargs = list(args), dict(kwargs)
        if hasattr(shapes, "dynamic_shapes"):  # torch.export's ShapesCollection
            shapes = shapes.dynamic_shapes(module, tuple(args), kwargs)
        self.inputs: list[Input] = []
        self._positions: dict[Path, int] = {}
        for name, place, axes in self._arguments(shapes):
            value = self._args[place] if isinstance(place, int) else self._kwargs[place]
            self._find_inputs(name, (place,), value, axes)
        names = [item.name for item in self.inputs]
        if len(set(names)) < len(names):
            raise InvalidArgument(f"{self.name} would have two inputs of one name: {names}")

    def __call__(self, inputs: Sequence[Any]) -> list[Output]:
        def substitute(path: Path, value: Any) -> Any:
            if path in self._positions:
                return inputs[self._positions[path]]
            if (members := _members(value)) is None:
                return value.item() if isinstance(value, np.generic) else value
            return _with_members(value, {k: substitute((*path, k), v) for k, v in members.items()})

        args = [substitute((at,), value) for at, value in enumerate(self._args)]
        kwargs = {key: substitute((key,), value) for key, value in self._kwargs.items()}
        outputs = list(self._outputs((), self.module(*args, **kwargs), False))
        while outputs and outputs[-1].tensor is None:
            outputs.pop()
        if not outputs:
            raise InvalidArgument(f"{self.name} returns no tensor")
        return outputs

    def _arguments(self, shapes: Any) -> Iterator[tuple[str, int | str, Any]]:
        """Each argument's name, position or keyword, and dynamic axes, in `forward`'s order."""
        signature = inspect.signature(self.module.forward)
        try:
            bound = signature.bind(*range(len(self._args)), **{key: key for key in self._kwargs})
        except TypeError as error:
            raise InvalidArgument(
                f"the example does not fit {self.name}.forward: {error}"
            ) from None
        if not isinstance(shapes, Mapping):
            if shapes is not None and len(shapes) > len(bound.arguments):
                raise InvalidArgument(
                    f"dynamic_shapes has {len(shapes)} items, for {len(bound.arguments)} arguments"
                )
            shapes = dict(zip(bound.arguments, shapes or (), strict=False))
        if unknown := shapes.keys() - bound.arguments.keys() - self._kwargs.keys():
            raise InvalidArgument(
                f"dynamic_shapes names {unknown.pop()!r}, which is not among the example's "
                f"arguments ({', '.join(bound.arguments)})"
            )
        for name, place in bound.arguments.items():
            axes = shapes.get(name)
            if isinstance(place, tuple):  # *args
                yield from ((f"{name}_{n}", at, _part(axes, n, n)) for n, at in enumerate(place))
            elif isinstance(place, dict):  # **kwargs
                for n, key in enumerate(place):
                    yield key, key, shapes.get(key) or _part(axes, key, n)
            else:
                yield name, place, axes

    def _find_inputs(self, name: str, path: Path, value: Any, axes: Any) -> None:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        elif isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, torch.Tensor) or (type(value) is int and axes is not None):
            self._positions[path] = len(self.inputs)
            self.inputs.append(Input(name, value, axes))
        elif (members := _members(value)) is not None:
            for n, (key, member) in enumerate(members.items()):
                self._find_inputs(f"{name}_{key}", (*path, key), member, _part(axes, key, n))
        elif not isinstance(value, (*_CONSTANTS, torch.Size)):
            raise InvalidArgument(
                f"the example's {name} is a {type(value).__name__}, but it may hold only tensors, "
                "numbers, strings and None, in tuples, lists, dicts and dataclasses"
            )

    def _outputs(self, path: Path, value: Any, holds_place: bool) -> Iterator[Output]:
        name = ".".join(map(str, path)) if any(isinstance(key, str) for key in path) else None
        dtype = next((dtype for kind, dtype in _NUMBERS if isinstance(value, kind)), None)
        if value is None:
            yield from [Output(name, None)] if holds_place else []
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield Output(name, torch.as_tensor(value))
        elif dtype is not None:
            yield Output(name, torch.scalar_tensor(value, dtype=dtype))
        else:
            members = _members(value)
            # Such as a transformer's cache of keys and values.
            if members is None and isinstance(value, Iterable) and not isinstance(value, str):
                members = dict(enumerate(value))
            if members is None:
                raise InvalidArgument(
                    f"{self.name} returns a {type(value).__name__}{f' as {name}' if name else ''}, "
                    "but an executable can give only its tensors and numbers"
                )
            by_position = not path and isinstance(value, tuple | list)
            for key, member in members.items():
                key = str(key) if isinstance(value, Mapping) else key
                yield from self._outputs((*path, key), member, by_position)


def copied(inputs: Iterable[Any]) -> list[Any]:
    """The exporter takes a tensor that comes twice for one input, and a module may write to it."""
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def _part(axes: Any, key: Any, position: int) -> Any:
    if isinstance(axes, Mapping):
        return axes.get(key)
    return axes[position] if axes is not None and position < len(axes) else None


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return dict(zip(fields, value, strict=False))  # a namedtuple, or torch.max's result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    members, layout = pytree.tree_flatten(value, _is_not(value))
    return None if layout.is_leaf() else dict(enumerate(members))


def _with_members(value: Any, members: dict[Any, Any]) -> Any:
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key, member in members.items():
            value[key] = member
        return value
    if isinstance(value, Mapping):
        return members
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for key, member in members.items():
            object.__setattr__(value, key, member)  # It may be frozen.
        return value
    return pytree.tree_unflatten(members.values(), pytree.tree_flatten(value, _is_not(value))[1])


def _is_not(root: Any) -> Callable[[Any], bool]:
    return lambda value: value is not root
