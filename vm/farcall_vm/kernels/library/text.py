"""Strings: formatting, and their methods."""

import string
from collections import deque
from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument, ResourceExhausted
from farcall_vm.kernels.arguments import is_array
from farcall_vm.kernels.declaring import Function, value_kernel
from farcall_vm.kernels.library.methods import lacking, method_kernel
from farcall_vm.objects.containers import ScriptFactory
from farcall_vm.objects.records import Record, Row, items_of

_PRINTABLE = (str, bytes, int, float, complex, type(None), np.generic, np.dtype, range)
_MAX_DEPTH, _MAX_PARTS = 100, 10_000_000


def check_printable(value: Any) -> Any:
    """Other objects would print their addresses."""
    if isinstance(value, _PRINTABLE):
        return value
    level, room = [value], _MAX_PARTS
    for _ in range(_MAX_DEPTH):
        inner: list[Any] = []
        for item in level:
            inner += _shown_parts(item)
            if len(inner) > room:
                raise ResourceExhausted(f"a value of over {_MAX_PARTS:,} parts cannot be formatted")
        if not inner:
            return value
        level, room = inner, room - len(inner)
    raise InvalidArgument(f"a value nested over {_MAX_DEPTH} deep cannot be formatted")


def _shown_parts(item: Any) -> Any:
    if isinstance(item, _PRINTABLE) or is_array(item):
        return ()
    if isinstance(item, Record | Row):
        for name in {"__repr__", "__str__", "__format__"}.intersection(item.type.defines):
            item.type.refuse(name)
        if isinstance(item, Record):
            return item.values(("args",) if "error" in item.type.traits else item.type.shown)
    if isinstance(item, tuple):
        return items_of(item)
    if isinstance(item, dict) and type(getattr(item, "default_factory", 0)) is not ScriptFactory:
        return [*item, *item.values()]
    if isinstance(item, list | set | frozenset | deque | MappingView):
        return item
    raise InvalidArgument(f"a value of type {type(item).__name__} cannot be formatted")


class _Formatter(string.Formatter):
    """Python's own would follow a field such as {0.__class__}."""

    def get_field(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "." in name or "[" in name:
            raise InvalidArgument(f"a format's field is a number or a name, not {name!r:.80}")
        value, key = super().get_field(name, args, kwargs)
        return check_printable(value), key


_FORMATTER = _Formatter()


@value_kernel("op.format")
def to_text(value: Any, spec: str = "", conversion: str = "") -> str:
    """One field of an f-string."""
    return format(_FORMATTER.convert_field(check_printable(value), conversion or None), spec)


@value_kernel("str.format")
def format_fields(text: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    if not isinstance(text, str):
        lacking(text, "format")
    return _FORMATTER.vformat(text, tuple(args), dict.copy(keywords))


def _string_methods(names: str, stub: Function) -> None:
    def declare(name: str) -> None:
        method = getattr(str, name)

        def call(text: Any, *args: Any) -> Any:
            return method(text, *args) if isinstance(text, str) else lacking(text, name)

        value_kernel(f"str.{name}", stub)(call)

    for name in names.split():
        declare(name)


_string_methods("lower upper title capitalize casefold swapcase", lambda text: ...)
_string_methods("isalnum isalpha isascii isdecimal isdigit isnumeric", lambda text: ...)
_string_methods("isidentifier islower isspace istitle isupper", lambda text: ...)
_string_methods("strip lstrip rstrip", lambda text, chars=None: ...)
_string_methods("split rsplit", lambda text, sep=None, maxsplit=-1: ...)
_string_methods("splitlines", lambda text, keepends=False: ...)
_string_methods("partition rpartition removeprefix removesuffix", lambda text, part: ...)
_string_methods("startswith endswith find rfind rindex", lambda text, part, start=0, end=None: ...)
_string_methods("ljust rjust center", lambda text, width, fillchar=" ": ...)
_string_methods("zfill", lambda text, width: ...)
_string_methods("replace", lambda text, old, new, count=-1: ...)
_string_methods("translate", lambda text, table: ...)
_string_methods("join", lambda text, iterable: ...)


def _codec(encoding: Any) -> str:
    """Another name would make Python import a module."""
    if str.lower(encoding) not in ("utf-8", "utf8", "ascii", "latin-1", "latin1"):
        raise InvalidArgument("the encoding is utf-8, ascii or latin-1")
    return str(encoding)


@value_kernel("str.encode")
def encode(text: Any, encoding: str = "utf-8", errors: str = "strict") -> bytes:
    return (
        text.encode(_codec(encoding), errors) if isinstance(text, str) else lacking(text, "encode")
    )


@value_kernel("str.decode")
def decode(data: Any, encoding: str = "utf-8", errors: str = "strict") -> str:
    is_bytes = isinstance(data, bytes)
    return str(data, _codec(encoding), errors) if is_bytes else lacking(data, "decode")


PRINT = "vm.print"


@value_kernel(PRINT)
def printed(texts: Any, sep: Any = None, end: Any = None) -> str:
    """What `print` writes. The machine hands that to the caller."""
    line = str.join(" " if sep is None else sep, texts)
    return str.__add__(line, "\n" if end is None else end)


for _function in (ord, chr, bin, hex, oct):
    value_kernel(f"op.{_function.__name__}", lambda x: ...)(_function)
value_kernel("op.maketrans", lambda x, y=None, z=None: ..., shares="holder")(str.maketrans)
method_kernel("bit_length", lambda x: ..., (int, bool))
method_kernel("bit_count", lambda x: ..., (int, bool))
method_kernel("is_integer", lambda x: ..., (float, np.float16, np.float32, np.float64))
value_kernel("op.bytes", lambda iterable=(): ...)(lambda iterable=(): bytes(iterable))
