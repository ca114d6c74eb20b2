"""TVM's `kind -key=value ...` grammar, and the tag and JSON spellings of a Target."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from farcall_vm.errors import InvalidArgument
from farcall_vm.target.kinds import Attribute, find_kind
from farcall_vm.target.tags import TAGS

MAX_LENGTH = 65536

_QUOTED = re.compile(r"'((?:\\.|[^'\\])*)'", re.DOTALL)
_PIECE = re.compile(_QUOTED.pattern + r"|\\?.", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")


def parse_target(text: str) -> dict[str, Any]:
    """The dict form of a tag, a JSON object or a string of options."""
    if len(text) > MAX_LENGTH:
        raise InvalidArgument(f"a Target has {len(text)} characters; the limit is {MAX_LENGTH}")
    text = text.removeprefix("\ufeff").lstrip()
    if text.startswith("{"):
        return _parse_json(text)
    words = _split(text, str.isspace)
    if not words:
        raise InvalidArgument("a Target cannot be empty; try 'llvm'")
    if words[0] in TAGS:
        if len(words) > 1:
            raise InvalidArgument(f"the tag {words[0]} takes no options, but got {words[1]!r}")
        return TAGS[words[0]]
    kind = find_kind(words[0])
    options = [
        (name, _parse_value(name, value, kind.option_type(name)))
        for name, value in _options(words[1:])
    ]
    return _without_repeats([("kind", kind.name), *options])


def format_attribute(value: Attribute) -> str:
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, str):
        escaped = _escape(value)
        return f"'{escaped}'" if re.search(r"\s", value) else escaped
    # An item is decoded twice: once with the whole list, and once alone.
    items = (f"'{_escape(item)}'" if "," in item else _escape(item) for item in value)
    return format_attribute(",".join(items))


def _escape(text: str) -> str:
    return re.sub(r"['\\]", r"\\\g<0>", text)


def _parse_json(text: str) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"a Target that starts with '{{' must be JSON: {error}") from None
    return config


def _without_repeats(options: list[tuple[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, value in options:
        if name in config:
            raise InvalidArgument(f"the Target gives {name!r} twice")
        config[name] = value
    return config


def _split(text: str, is_separator: Callable[[str], bool]) -> list[str]:
    """The non-empty parts between separators that are neither quoted nor escaped."""
    parts: list[list[str]] = [[]]
    for match in _PIECE.finditer(text):
        if match[0] == "'":
            raise InvalidArgument(f"the Target has an unclosed quote: {text[match.start() :]:.40}")
        if is_separator(match[0]):
            parts.append([])
        else:
            parts[-1].append(match[0])
    return ["".join(part) for part in parts if part]


def _options(words: list[str]) -> Iterator[tuple[str, str | None]]:
    remaining = words[::-1]
    while remaining:
        word = remaining.pop()
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not name or (equals and not value):
            raise InvalidArgument(
                f"a Target's option is written -name=value, with single quotes around a value "
                f"that has spaces; found {word!r}"
            )
        if not equals and remaining and not remaining[-1].startswith("-"):
            value = remaining.pop()
        yield name, value or None


def _decode(value: str) -> str:
    """Drop quotes around the whole value. Quotes around a part stay, with their escapes."""
    if whole := _QUOTED.fullmatch(value):
        return _ESCAPE.sub(r"\1", whole[1])
    return _PIECE.sub(lambda piece: piece[0] if piece[1] is not None else piece[0][-1], value)


def _parse_value(name: str, written: str | None, option_type: type) -> Attribute:
    if written is None:
        if option_type is not bool:
            raise InvalidArgument(f"the Target's -{name} needs a value")
        return True
    value = _decode(written).strip()
    if option_type is str:
        return value
    if option_type is tuple:
        items = (_decode(item).strip() for item in _split(value, ",".__eq__))
        return tuple(item for item in items if item)
    value = {"true": "1", "false": "0"}.get(value.lower(), value)
    if not _INTEGER.fullmatch(value):
        wanted = "true or false" if option_type is bool else "a 32-bit integer"
        raise InvalidArgument(f"the Target's -{name} must be {wanted}, not {value!r}")
    return bool(int(value)) if option_type is bool else int(value)
