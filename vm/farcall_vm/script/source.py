"""Finding a function's syntax tree, and the values that it captures."""

import ast
import builtins
import functools
import inspect
import itertools
import linecache
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

from farcall_vm.bytecode.executable import SourceLine
from farcall_vm.errors import InvalidExecutable
from farcall_vm.script.scopes import Definition, bound_names


class NotDefinedYet(InvalidExecutable):
    """A name that the code around the script binds further down."""


class Refusal(InvalidExecutable):
    """One thing that a script cannot do, or with `is_inherited` a library that the line calls."""

    def __init__(self, where: SourceLine, reason: str, *, is_inherited: bool = False) -> None:
        text = f"\n    {where.text}" if where.text else ""
        super().__init__(f'File "{where.file}", line {where.line}: {reason}{text}')
        self.where, self.reason, self.is_inherited = where, reason, is_inherited


@dataclass(frozen=True)
class Source:
    function: FunctionType
    definition: Definition
    module: ast.Module
    lines: list[str]

    def line(self, number: int) -> SourceLine:
        return SourceLine(
            self.function.__code__.co_filename, number, self.lines[number - 1].strip()
        )

    def captured(self, name: str) -> object:
        """What the name means around the function. Raises KeyError if it means nothing yet."""
        function = self.function
        if name in function.__code__.co_freevars and function.__closure__:
            try:
                return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
            except ValueError:
                raise KeyError(name) from None
        if name in function.__globals__ or self.binds_later(name):
            return function.__globals__[name]
        return vars(builtins)[name]

    def binds_later(self, name: str) -> bool:
        """Whether the name will get a value once the code around the function has run on."""
        is_later = _last_bindings(self.module).get(name, 0) >= self.definition.lineno
        return is_later or name in self.function.__code__.co_freevars

    def defines_later(self, method: str) -> bool:
        """Whether a class that is yet to be made, further down, has such a method."""
        return any(
            isinstance(node, ast.ClassDef)
            and node.name not in self.function.__globals__
            and method in bound_names(node.body)
            for node in self.module.body
        )

    def place_of(self, node: ast.expr) -> object:
        return self.function.__code__.co_filename, node.lineno, node.col_offset

    def mangled(self, name: str) -> str:
        """An attribute's true name, which inside a class differs if it is private."""
        if not name.startswith("__") or name.endswith("__"):
            return name
        scopes = itertools.pairwise(self.function.__code__.co_qualname.split("."))
        owners = [outer for outer, inner in scopes if "<locals>" not in (outer, inner)]
        return f"_{owners[-1].lstrip('_')}{name}" if owners else name


@functools.lru_cache(maxsize=8)
def _last_bindings(module: ast.Module) -> dict[str, int]:
    return {name: node.lineno for node in module.body for name in bound_names([node])}


def find_source(function: FunctionType) -> Source:
    code = function.__code__
    where = SourceLine(code.co_filename, code.co_firstlineno)
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Refusal(where, f"{code.co_name} is an async function, which a script cannot be")
    try:
        # The whole file or notebook cell, since a function's own lines may not parse alone.
        linecache.checkcache(code.co_filename)  # inspect would first search every module.
        lines = linecache.getlines(code.co_filename) or inspect.findsource(code)[0]
        module, definitions = _parse("".join(lines))
    except (OSError, SyntaxError):
        raise Refusal(
            where,
            f"the source of {code.co_name} cannot be read; define it in a file or a notebook cell",
        ) from None
    found = [d for d in definitions.get((code.co_name, code.co_firstlineno), ()) if _spans(d, code)]
    if not found or _is_outdated(function, module):
        raise Refusal(where, f"the file has changed since {code.co_name} was defined; reload it")
    return Source(function, found[-1], module, lines)


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> tuple[ast.Module, dict[tuple[str, int], list[Definition]]]:
    """The tree, and its functions by name and first line, outermost first."""
    module = ast.parse(text)
    definitions: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first = (node.decorator_list[0] if node.decorator_list else node).lineno
            definitions.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
    return module, definitions


def _is_outdated(function: FunctionType, module: ast.Module) -> bool:
    """Whether the file was edited after it was imported, and now says something else."""
    loader, code = function.__globals__.get("__loader__"), function.__code__
    # Another loader, such as pytest's, may have changed the code on purpose.
    if type(loader) is not SourceFileLoader or loader.path != code.co_filename:
        return False
    return code not in _compiled(module)


@functools.lru_cache(maxsize=8)
def _compiled(module: ast.Module) -> set[CodeType]:
    codes = [compile(module, "<script>", "exec", dont_inherit=True)]
    for code in codes:  # grows as it is read
        codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(codes)


def _spans(definition: Definition, code: CodeType) -> bool:
    """Whether the code was compiled from this definition, and not from another on its line."""
    if isinstance(definition, ast.FunctionDef):
        return True
    body = definition.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    )
