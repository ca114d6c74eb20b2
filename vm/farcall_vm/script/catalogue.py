"""The classes whose instances a script may meet."""

import ast
import contextlib
import dis
import itertools
import sys
import typing
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from farcall_vm.objects import classes
from farcall_vm.script.captures import home_of

_INSTALLED = {"site-packages", "dist-packages"}


class Catalogue:
    """`named` classes appear in the compiled code. `near` ones can be seen from its files."""

    def __init__(self, root: FunctionType) -> None:
        self.named: dict[type, None] = {}
        self.near: dict[type, None] = {}
        self._package = str(root.__module__).partition(".")[0]
        self._seen: set[int] = set()
        self._members: dict[type, dict[str, Any]] = {}
        self._words: dict[type, set[str]] = {}
        # A namedtuple's fields would be taken for a tensor's, so none is left to be overlooked.
        self._note(kind for kind in tuple.__subclasses__() if kind.__module__ == root.__module__)

    def is_library(self, value: Any) -> bool:
        """Whether a function, a class or a module is from a package that someone else wrote."""
        name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        name = home_of(value) if isinstance(value, FunctionType) else name
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package != self._package and (
            package in ("farcall", "farcall_vm", *sys.stdlib_module_names)
            or not _INSTALLED.isdisjoint(PurePath(file).parts)
        )

    def survey(self, function: FunctionType) -> None:
        """Take in what a function that is being compiled can see."""
        self._annotations(function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                self._note([cell.cell_contents])
        if id(function.__globals__) not in self._seen and not self.is_library(function):
            self._seen.add(id(function.__globals__))
            values = list(function.__globals__.values())
            modules: list[Any] = [each for each in values if type(each) is ModuleType]
            own: list[Any] = [vars(each).values() for each in modules if not self.is_library(each)]
            self._note(itertools.chain(values, *own))

    def name(self, cls: type) -> None:
        if cls not in self.named and classes.is_plain(cls):
            self.named[cls] = self.near[cls] = None
            self._annotations(cls)
            if cls not in classes.STANDARD_ERRORS:
                subclasses: list[type] = type.__subclasses__(cls)
                for each in subclasses:
                    if not self.is_library(each):
                        self.name(each)

    def members(self, cls: type) -> dict[str, Any]:
        if cls not in self._members:
            self._members[cls] = classes.own_members(cls)
        return self._members[cls]

    def may_have(self, cls: type, name: str) -> bool:
        """Whether its instances may have such a field, to judge by the names that its code uses."""
        if cls not in self._words:
            functions = [m for m in self.members(cls).values() if isinstance(m, FunctionType)]
            self._words[cls] = {word for each in functions for word in _stored_names(each)}
            self._words[cls].update(classes.describe(cls).fields)
        return name in self._words[cls]

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            cls = value if issubclass(type(value), type) else type(value)
            if cls not in self.near and not self.is_library(cls) and classes.is_plain(cls):
                self.near[cls] = None
                self._note(type.__subclasses__(cls))

    def _annotations(self, owner: Any) -> None:
        module = sys.modules.get(owner.__module__)
        scope = getattr(owner, "__globals__", vars(module) if module else {})
        try:
            hints = list(getattr(owner, "__annotations__", {}).values())
        except NameError:  # From Python 3.14, reading them evaluates them.
            return
        for hint in hints:
            for cls in _classes_in(hint, scope):
                self.name(cls)


def _stored_names(function: FunctionType) -> Iterator[str]:
    return (each.argval for each in dis.get_instructions(function) if each.opname == "STORE_ATTR")


def _classes_in(hint: Any, scope: dict[str, Any]) -> Iterator[type]:
    """An annotation that is text is searched for names, and never evaluated."""
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, str):
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse(hint, mode="eval")):
                if isinstance(found := _look_up(node, scope), type):
                    yield found
    elif typing.get_args(hint):
        for inner in (typing.get_origin(hint), *typing.get_args(hint)):
            yield from _classes_in(inner, scope)
    elif isinstance(hint, type):
        yield hint


def _look_up(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_look_up(node.value, scope), "__dict__", {}).get(node.attr)
    return scope.get(node.id) if isinstance(node, ast.Name) else None
