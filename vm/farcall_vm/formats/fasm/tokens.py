"""Splits text into tokens, and points at a line and column when one is out of place."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from farcall_vm.errors import InvalidArgument, InvalidExecutable
from farcall_vm.wire.tensors import encode_text

VERSION = 1

_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_NEWLINE = re.compile(r"\r\n?|\n")
_TOKEN = re.compile(
    rf"""[^\S\r\n]*+ (?:\#[^\r\n]*+)? (?:
      (?P<word> {_WORD.pattern} )
    | (?P<mark> -> | [][(){{}},:=?] )
    | (?P<newline> {_NEWLINE.pattern} )
    | (?P<number> (?: [-+]?[0-9.] | [-+](?=inf|nan) ) (?: [eE][-+] | [A-Za-z0-9_.] )*+ )
    | (?P<string> " (?: [^"\\\r\n]++ | \\[^\r\n] )*+ " )
    | (?P<end> \Z )
    | (?P<stray> . )
    )""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_MAX_DEPTH = 64

_Item = TypeVar("_Item")


class Token(NamedTuple):
    kind: str
    text: str
    offset: int

    def __str__(self) -> str:
        if self.kind in ("newline", "end"):
            return f"the end of the {'line' if self.kind == 'newline' else 'text'}"
        return repr(self.text if len(self.text) <= 40 else f"{self.text[:37]}...")


def quote(text: str) -> str:
    """A string literal. Control characters are escaped, so that a listing is safe to print."""
    literal = json.dumps(text, ensure_ascii=False)
    return literal if literal.isprintable() else json.dumps(text)


def quote_name(name: str) -> str:
    return name if _WORD.fullmatch(name) else quote(name)


def locate(text: str, offset: int) -> str:
    lines = _NEWLINE.split(text[:offset])
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"


class Tokens:
    """A cursor over the text. Inside brackets, a line's end is only space."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._open: list[Token] = []
        self._rest = self._scan()
        self.next = next(self._rest)

    def _scan(self) -> Iterator[Token]:
        for match in _TOKEN.finditer(self._text):
            kind = match.lastgroup or ""
            token = Token(kind, match[kind], match.start(kind))
            if kind == "stray":
                quoted = token.text == '"'
                raise self.error(
                    token, "this string has no closing quote" if quoted else f"unexpected {token}"
                )
            if kind != "newline" or not self._open:
                yield token

    def error(self, token: Token, problem: str) -> InvalidExecutable:
        return InvalidExecutable(f"{locate(self._text, token.offset)}: {problem}")

    def unexpected(self, wanted: str) -> InvalidExecutable:
        problem = f"expected {wanted}, but found {self.next}"
        if self._open and _NEWLINE.search(self._text, self._open[-1].offset, self.next.offset):
            opener = self._open[-1]
            problem += f", inside the {opener} at {locate(self._text, opener.offset)}"
        return self.error(self.next, problem)

    @contextmanager
    def blame(self, token: Token) -> Iterator[None]:
        """Give a position to the refusals of code that knows nothing of the text."""
        try:
            yield
        except (InvalidArgument, OverflowError, TypeError, ValueError) as error:
            raise self.error(token, str(error)) from None

    def take(self) -> Token:
        token = self.next
        self.next = next(self._rest, token)
        return token

    def accept(self, text: str) -> bool:
        if found := self.next.text == text:
            self.take()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def take_kind(self, kind: str, wanted: str) -> Token:
        if self.next.kind != kind:
            raise self.unexpected(wanted)
        return self.take()

    @property
    def at_line_end(self) -> bool:
        return self.next.kind in ("newline", "end")

    def string(self) -> str:
        token = self.take_kind("string", "a string in double quotes")
        try:
            text: str = json.loads(token.text, strict=False)
            encode_text(text)
        except json.JSONDecodeError as error:
            at = token._replace(offset=token.offset + error.pos)
            raise self.error(at, r"unknown escape in a string; write \\ for a backslash") from None
        except InvalidArgument as error:
            raise self.error(token, str(error)) from None
        return text

    def name(self) -> Token:
        """A word, or any text in quotes."""
        if self.next.kind == "string":
            offset = self.next.offset
            return Token("word", self.string(), offset)
        return self.take_kind("word", "a name")

    def integer(self) -> int:
        token = self.take_kind("number", "an integer")
        try:
            value = parse_integer(token.text)
        except ValueError:
            raise self.error(token, f"expected an integer, but found {token}") from None
        if not -(2**63) <= value < 2**63:
            raise self.error(token, f"{token} does not fit in 64 bits")
        return value

    def numbered(self, prefix: str, wanted: str) -> int:
        """The 3 of r3 or d3."""
        digits = self.next.text[1:]
        if not (self.next.text.startswith(prefix) and digits.isdigit() and len(digits) <= 18):
            raise self.unexpected(f"{wanted} such as {prefix}0")
        self.take()
        return int(digits)

    def listed(self, opener: str, read: Callable[[], _Item]) -> list[_Item]:
        """Items between brackets, separated by commas. One more comma may end them."""
        if self.next.text != opener:
            raise self.unexpected(repr(opener))
        if len(self._open) == _MAX_DEPTH:
            raise self.error(self.next, f"brackets nest deeper than {_MAX_DEPTH}; use `let`")
        self._open.append(self.next)
        self.take()
        items, closer = [], _CLOSERS[opener]
        while self.next.text != closer:
            items.append(read())
            if self.next.text != closer and not self.accept(","):
                raise self.unexpected(f"',' or {closer!r}")
        self._open.pop()
        self.take()
        return items


def parse_integer(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)
