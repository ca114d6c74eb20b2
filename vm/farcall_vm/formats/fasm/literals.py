"""Values as text: reading them, and writing what reads back with the same bits."""

import base64
import math
import struct
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from farcall_protos.v1.values_pb2 import Values
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.constants import member_lists
from farcall_vm.bytecode.signature import convert_data
from farcall_vm.dtypes import STRING, Array, DType, dtype_name, parse_dtype
from farcall_vm.errors import InvalidArgument
from farcall_vm.formats.fasm.tokens import Token, Tokens, parse_integer, quote
from farcall_vm.objects.values import ADT, ShapeTuple
from farcall_vm.wire.tensors import count_bytes, raw_bytes
from farcall_vm.wire.values import decode_values

OMITTED = "omitted"
_WORDS = {"none": None, "true": True, "false": False}
_DOUBLE = struct.Struct(">d")
# A larger tensor is written in base64.
_MAX_LISTED = 256
# A longer part of a value gets its own line, which also bounds the nesting of brackets.
_MAX_PART_LENGTH = 80


def read_dtype(tokens: Tokens) -> DType:
    return _as_dtype(tokens, tokens.take_kind("word", "a dtype"))


def _as_dtype(tokens: Tokens, token: Token) -> DType:
    with tokens.blame(token):
        # numpy also takes `float`, `int` and `f4`, whose meaning a reader could mistake.
        if token.text in ("string", *np.sctypeDict):
            dtype = parse_dtype(token.text)
            if dtype_name(dtype) == token.text:
                return dtype
    raise tokens.error(token, f"{token} is not a dtype; those have names such as float32")


def read_bytes(tokens: Tokens) -> bytes:
    if tokens.next.text == OMITTED:
        raise tokens.error(tokens.next, "this listing was printed without its data")
    tokens.expect("base64")
    with tokens.blame(tokens.next):
        return base64.b64decode(tokens.string(), validate=True)


class ValueReader:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.parts: dict[str, Any] = {}  # what `let` has named

    def read(self) -> Any:
        tokens = self._tokens
        first = tokens.next
        if first.kind == "string":
            return tokens.string()
        if first.kind == "number" or first.text in ("inf", "nan"):
            return self._number()
        match first.text:
            case "(":
                return tuple(tokens.listed("(", self.read))
            case "[":
                return tokens.listed("[", self.read)
            case "{":
                return dict(tokens.listed("{", self._pair))
            case "base64" | "omitted":
                return read_bytes(tokens)
        tokens.take_kind("word", "a value")
        with tokens.blame(first):
            return self._after_word(first)

    def _after_word(self, word: Token) -> Any:
        tokens = self._tokens
        if word.text in _WORDS:
            return _WORDS[word.text]
        if word.text == "adt":
            tag, fields = tokens.integer(), tokens.listed("(", self.read)
            return ADT(tag, fields) if tag else tuple(fields)
        if word.text == "shape":
            return ShapeTuple(tokens.listed("[", tokens.integer))
        if word.text == "complex":
            return complex(*tokens.listed("(", self._number))
        if word.text == "scalar":
            if (tensor := self._tensor(read_dtype(tokens))).ndim:
                raise ValueError("a scalar has no dimensions, as in scalar float32[] (1)")
            return tensor[()]
        if tokens.next.text == "[":
            return self._tensor(_as_dtype(tokens, word))
        if word.text not in self.parts:
            raise ValueError(f"{word} is no value; a tensor looks like float32[2] (1, 2)")
        return self.parts[word.text]

    def _number(self) -> int | float:
        tokens = self._tokens
        token = tokens.take()
        try:
            if token.text == "nan" and tokens.next.kind == "string":
                return float(_DOUBLE.unpack(bytes.fromhex(tokens.string()))[0])
            if "x" in token.text.lower() or not token.text.strip("+-_0123456789"):
                return parse_integer(token.text)
            value = float(token.text)
        except (ValueError, struct.error):
            raise tokens.error(token, f"expected a number, but found {token}") from None
        if math.isinf(value) and "inf" not in token.text.lower():
            raise tokens.error(token, f"{token} is too large for a float")
        return value

    def _pair(self) -> tuple[Any, Any]:
        token, key = self._tokens.next, self.read()
        if not isinstance(key, str | bytes | int | float | np.integer | np.floating | np.bool_):
            raise self._tokens.error(token, "a map's key is a number or a string")
        self._tokens.expect(":")
        return key, self.read()

    def _tensor(self, dtype: DType) -> Array:
        tokens = self._tokens
        shape = tuple(tokens.listed("[", tokens.integer))
        size = count_bytes(dtype, shape)
        described = f"{dtype_name(dtype)}{list(shape)}"
        if dtype != STRING and tokens.next.text in ("base64", OMITTED):
            data = read_bytes(tokens)
            if len(data) != size:
                raise ValueError(f"{described} takes {size} bytes, but {len(data)} came")
            return np.ndarray(shape, dtype, data)
        items = tokens.listed("(", self.read)
        if len(items) != math.prod(shape):
            raise ValueError(f"{described} has {math.prod(shape)} elements, but {len(items)} came")
        if not all(isinstance(item, int | float | complex | str | bytes) for item in items):
            raise ValueError("a tensor's elements are numbers or strings, in one flat list")
        return convert_data(items, dtype).reshape(shape)


class ValueWriter:
    """Works from a value's flat table, so that deep or shared parts cost only their size."""

    def __init__(self, lines: list[str], *, data: bool) -> None:
        self._lines = lines  # where `let` lines go
        self._data = data
        self._parts = 0

    def write(self, table: Values, payload: Blob | None = None) -> str:
        entries = table.table
        root = table.roots[0] if table.roots else 0
        values = decode_values(Values(table=entries), payload.data if payload else None)
        uses = Counter(at for entry in entries for members in member_lists(entry) for at in members)
        texts: list[str] = []
        for position, value in enumerate(values[: root + 1]):
            members = [[texts[at] for at in found] for found in member_lists(entries[position])]
            text = _container(value, members) if members else self._leaf(value)
            shared = members and uses[position] > 1
            if position != root and (shared or len(text) > _MAX_PART_LENGTH):
                self._lines.append(f"let v{self._parts} = {text}")
                text, self._parts = f"v{self._parts}", self._parts + 1
            texts.append(text)
        return texts[root]

    def write_bytes(self, data: memoryview) -> str:
        if not self._data and len(data) > _MAX_LISTED:
            return f"{OMITTED} {len(data)} bytes"
        return _base64(data)

    def _leaf(self, value: Any) -> str:
        if isinstance(value, ShapeTuple):
            return f"shape{list(value)}"
        if isinstance(value, np.generic):
            return f"scalar {self._leaf(np.asarray(value))}"
        if not isinstance(value, np.ndarray):
            return _scalar(value)
        elements = _elements(value)
        data = self.write_bytes(raw_bytes(value)) if elements is None else f"({_join(elements)})"
        return f"{dtype_name(value.dtype)}{list(value.shape)} {data}"


def _join(texts: Iterable[str]) -> str:
    return ", ".join(texts)


def _container(value: object, members: list[list[str]]) -> str:
    if isinstance(value, dict):
        return "{" + _join(f"{key}: {item}" for key, item in zip(*members, strict=True)) + "}"
    if isinstance(value, list):
        return f"[{_join(members[0])}]"
    prefix = f"adt {value.tag} " if isinstance(value, ADT) else ""
    return f"{prefix}({_join(members[0])})"


def _base64(data: bytes | memoryview) -> str:
    return f'base64 "{base64.b64encode(data).decode()}"'


def _scalar(value: object) -> str:
    match value:
        case str():
            return quote(value)
        case bytes():
            return _base64(value)
        case complex():
            return f"complex({_scalar(value.real)}, {_scalar(value.imag)})"
        case float() if value != value and _DOUBLE.pack(value) != _DOUBLE.pack(math.nan):
            return f'nan "{_DOUBLE.pack(value).hex()}"'
        case int() if value.bit_length() > 64:
            return hex(value)  # Python's decimal conversion is quadratic, and has a limit.
    return repr(value).lower()


def _elements(tensor: Array) -> list[str] | None:
    """The elements in decimal, if they are few and that keeps their bits."""
    if tensor.dtype == STRING:
        return [_scalar(item) for item in tensor.flat]
    if tensor.size > _MAX_LISTED:
        return None
    flat = tensor.reshape(-1)
    # A float32's own shortest digits are fewer than those of the double that equals it.
    items = [float(str(item)) for item in flat] if flat.dtype.char in "ef" else flat.tolist()
    try:
        exact = convert_data(items, flat.dtype).tobytes() == flat.tobytes()
    except (InvalidArgument, TypeError, ValueError):
        return None
    return [_scalar(item) for item in items] if exact else None
