"""Flags that several commands share are declared once, as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer wants it, with a parameter for each field of its dataclasses."""

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        _call(command, flags)

    flat.__signature__ = inspect.Signature(list(_flags(command)))  # type: ignore[attr-defined]
    flat.__annotations__ = {flag.name: flag.annotation for flag in _flags(command)}
    return flat


def _flags(taker: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(taker).parameters.values():
        if _is_group(parameter):
            yield from _flags(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call(taker: Callable[..., Any], flags: dict[str, Any]) -> Any:
    values = {
        name: _call(parameter.annotation, flags) if _is_group(parameter) else flags[name]
        for name, parameter in inspect.signature(taker).parameters.items()
    }
    return taker(**values)


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
