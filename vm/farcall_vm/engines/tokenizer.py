"""Text to tokens and back, by Hugging Face's `tokenizers`. A kernel's code is a tokenizer.json."""

import importlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel
from farcall_vm.context import CallContext
from farcall_vm.devices.access import on_host
from farcall_vm.devices.base import Device
from farcall_vm.dtypes import Array
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import (
    Error,
    ExecutionError,
    InvalidArgument,
    InvalidExecutable,
    ResourceExhausted,
    Unavailable,
)
from farcall_vm.objects.nested import is_array

# Stored executables pass these by position, so a parameter is only ever added at the end.
_ENCODING = "add_special_tokens = true, split_special_tokens = false, max_length = none"
SIGNATURES = {
    "encode": f"(text, pair = none, {_ENCODING}) -> (ids: int64[tokens])",
    "encode_batch": (
        f"(texts, pairs = none, {_ENCODING}, pad_to = none, pad_side = none, pad_id = none) -> "
        "(ids: int64[batch, tokens], mask: int64[batch, tokens], type_ids: int64[batch, tokens])"
    ),
    "decode": "(ids, skip_special_tokens = true) -> (text)",
    "decode_batch": "(ids, skip_special_tokens = true) -> (texts)",
    "decode_step": "(ids, state = none, skip_special_tokens = true) -> (text, state)",
    "token_to_id": "(token) -> (id)",
}

# The library cannot be stopped within a text, and needs some 200 bytes for each character.
MAX_CHARACTERS = 4_000_000
_MAX_ID = 2**32 - 1
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD, _LONGEST_CHARACTER = 32, 4  # in tokens

_parsed: weakref.WeakValueDictionary[str, "Tokenizer"] = weakref.WeakValueDictionary()
_parsing = threading.Lock()


class Tokenizer:
    """One parsed file, which all of its kernels share. `lock` guards a setting of the library's."""

    def __init__(self, code: Blob) -> None:
        try:
            library = importlib.import_module("tokenizers")
        except ImportError as error:
            raise Unavailable(
                "a tokenizer runs on Hugging Face's tokenizers, which cannot be imported where "
                f"it is to run ({error}); install farcall there with the extra 'tokenizers'"
            ) from None
        with _failing(InvalidExecutable, f"tokenizers {library.__version__} cannot read it"):
            self.native = native = library.Tokenizer.from_buffer(bytes(code.data))
        self.lock = threading.Lock()
        self.is_random = bool(getattr(native.model, "dropout", None))
        self.truncation = native.truncation or {}
        self.padding = native.padding or {}
        native.no_padding()
        native.no_truncation()
        added = native.get_added_tokens_decoder()
        self.special = {number for number, token in added.items() if token.special}


def parse(code: Blob) -> Tokenizer:
    with _parsing:
        if (tokenizer := _parsed.get(code.digest)) is None:
            tokenizer = _parsed[code.digest] = Tokenizer(code)
        return tokenizer


class TokenizerKernel:
    """One of the functions in `SIGNATURES`. It runs on the host, whatever the device."""

    def __init__(self, kernel: CompiledKernel, device: Device, options: EngineOptions) -> None:
        if kernel.symbol not in SIGNATURES:
            raise InvalidExecutable(
                f"a tokenizer has no function {kernel.symbol!r:.80}, only {', '.join(SIGNATURES)}"
            )
        self._name, self._device = kernel.symbol, device
        self._tokenizer = parse(kernel.code)
        self._native = self._tokenizer.native
        self.keeps_state = self._tokenizer.is_random  # as BPE with dropout is

    def call(self, args: Sequence[Any], context: CallContext) -> Any:
        try:
            with _failing(ExecutionError, f"{self._name}: the tokenizer failed"):
                return getattr(self, self._name)(context, *args)
        except (InvalidArgument, ResourceExhausted) as error:
            raise type(error)(f"{self._name}: {error}") from None

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any], context: CallContext) -> None:
        raise InvalidArgument(f"{self._name} fills no tensors: call it with Invoke")

    def encode(self, context: CallContext, text: Any, pair: Any, *options: Any) -> Array:
        pair = None if pair is None else _text("pair", pair)
        encoding = self._encode(_text("text", text), pair, *options)
        return self._device.to_device(np.array(encoding.ids, np.int64))

    def encode_batch(
        self, context: CallContext, texts: Any, pairs: Any, *options: Any
    ) -> tuple[Array, ...]:
        *options_of_each, pad_to, side, pad_id = options
        padding = self._tokenizer.padding
        side = padding.get("direction", "right") if side is None else side
        if not isinstance(side, str) or side not in ("left", "right"):
            raise InvalidArgument(f"pad_side must be 'left' or 'right', not {side!r:.80}")
        pad_id = padding.get("pad_id", 0) if pad_id is None else _number("pad_id", pad_id)
        texts = _texts("texts", texts)
        pairs = [None] * len(texts) if pairs is None else _texts("pairs", pairs)
        if len(pairs) != len(texts):
            raise InvalidArgument(f"{len(texts)} texts came, but {len(pairs)} pairs")

        rows = []
        for text, pair in zip(texts, pairs, strict=True):
            context.check()
            encoding = self._encode(text, pair, *options_of_each)
            rows.append(np.array([encoding.ids, encoding.attention_mask, encoding.type_ids]))
        longest = max((row.shape[1] for row in rows), default=0)
        width = longest if pad_to is None else _number("pad_to", pad_to)
        if width < longest:
            raise InvalidArgument(
                f"pad_to is {width}, but a text has {longest} tokens; max_length would cut it"
            )

        # One long text widens every row, so the table counts against the memory limit.
        table = self._device.empty((3, len(rows), width), np.int64)
        table[0], table[2] = pad_id, padding.get("pad_type_id", 0)
        for position, row in enumerate(rows):
            start = width - row.shape[1] if side == "left" else 0
            table[:, position, start : start + row.shape[1]] = self._device.xp.asarray(row)
        return tuple(table)

    def _encode(self, text: str, pair: str | None, add: Any, split: Any, max_length: Any) -> Any:
        add, split = _flag("add_special_tokens", add), _flag("split_special_tokens", split)
        native, truncation = self._native, self._tokenizer.truncation
        limit = truncation.get("max_length") if max_length is None else max_length
        with self._tokenizer.lock:
            native.encode_special_tokens = split
            if limit is None:
                return native.encode(text, pair, add_special_tokens=add)
            # The library's own truncation pairs each piece that it cuts off with each of the other
            # text's, which takes gigabytes for two texts of a few pages.
            added = native.num_special_tokens_to_add(pair is not None) if add else 0
            if (room := _number("max_length", limit) - added) < 1:
                raise InvalidArgument(f"max_length must be at least {added + 1}, not {limit}")
            parts = [native.encode(text, add_special_tokens=False)]
            if pair is not None:
                parts.append(native.encode("", pair, add_special_tokens=False))
            kept = _shares(list(map(len, parts)), room, truncation.get("strategy", "longest_first"))
            for part, length in zip(parts, kept, strict=True):
                for each in (length + 1, length):  # The second cut forgets the first one's pieces.
                    part.truncate(each, direction=truncation.get("direction", "right"))
            return native.post_process(*parts, add_special_tokens=add)

    def decode(self, context: CallContext, ids: Any, skip: Any) -> str:
        return self._decode(_ids("ids", ids), _flag("skip_special_tokens", skip))

    def decode_batch(self, context: CallContext, ids: Any, skip: Any) -> list[str]:
        if not (isinstance(ids, list | tuple) or (is_array(ids) and ids.ndim == 2)):
            raise InvalidArgument(f"ids must be a matrix or a list of rows, not {_describe(ids)}")
        texts = []
        for row in ids:
            context.check()
            if _is_integer(row):
                raise InvalidArgument("ids must be a list of rows, and decode takes a single one")
            texts.append(self.decode(context, row, skip))
        return texts

    def _decode(self, ids: Sequence[int], skip: bool = False) -> str:
        with self._tokenizer.lock:
            return str(self._native.decode(ids, skip_special_tokens=skip))

    def decode_step(self, context: CallContext, ids: Any, state: Any, skip: Any) -> tuple[str, Any]:
        """The state has the ids of the last piece, on which spacing depends, and those held back.

        The library's own DecodeStream cannot be a value, and never gives up what it holds back.
        """
        state = ((), ()) if state is None else state
        if not (isinstance(state, list | tuple) and len(state) == 2):
            raise InvalidArgument(f"state must be what the last step gave, not {_describe(state)}")
        last, held = (_ids("state", part) for part in state)
        skipped = self._tokenizer.special if _flag("skip_special_tokens", skip) else ()
        if ids is None:
            return self._text_after(last, held), None
        held += tuple(each for each in _ids("ids", ids) if each not in skipped)
        text = self._text_after(last, held)
        if text and not text.endswith(_UNFINISHED):
            return text, (held, ())
        if len(held) > _MAX_HELD:  # Bytes that spell nothing: only the last few still may.
            for cut in range(-_LONGEST_CHARACTER, -2 * _LONGEST_CHARACTER, -1):
                start = self._text_after(last, held[:cut])
                if start and start + self._text_after(held[:cut], held[cut:]) == text:
                    return start, (held[:cut], held[cut:])
        return "", (last, held)

    def _text_after(self, last: tuple[int, ...], ids: tuple[int, ...]) -> str:
        given, text = self._decode(last), self._decode(last + ids)
        # With byte fallback, one stray byte spoils the characters just before it too.
        return text[len(given) :] if text.startswith(given) else self._decode(ids)

    def token_to_id(self, context: CallContext, token: Any) -> int:
        with self._tokenizer.lock:
            number: int | None = self._native.token_to_id(token := _text("token", token))
        if number is None:
            raise InvalidArgument(f"the vocabulary has no token {token!r:.80}")
        return number


def _shares(lengths: list[int], room: int, strategy: str) -> list[int]:
    """How many tokens each of one or two texts keeps, by the library's rules."""
    if (excess := sum(lengths) - room) <= 0:
        return lengths
    if strategy != "longest_first":
        cut = int(strategy == "only_second")
        if cut >= len(lengths) or lengths[cut] <= excess:
            raise InvalidArgument(f"the tokenizer's {strategy} cannot cut {excess} tokens off this")
        return [length - excess * (at == cut) for at, length in enumerate(lengths)]
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


@contextmanager
def _failing(kind: type[Error], what: str) -> Iterator[None]:
    """The library raises bare exceptions, and for a panic one that `except Exception` misses."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{what}: {error!s:.300}") from None


def _text(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "OUST":
        value = value.item()  # as KServe's clients send a string
    if not isinstance(value, str | bytes):
        advice = "; encode_batch takes several" if name == "text" and _is_many(value) else ""
        raise InvalidArgument(f"{name} must be a string, not {_describe(value)}{advice}")
    if len(value) > MAX_CHARACTERS:
        raise ResourceExhausted(
            f"{name} has {len(value):,} characters, but the limit is {MAX_CHARACTERS:,}"
        )
    try:  # A str may hold half of a surrogate pair.
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError as error:
        raise InvalidArgument(f"{name} is not valid text: {error}") from None


def _texts(name: str, values: Any) -> list[str]:
    if not _is_many(values):
        raise InvalidArgument(f"{name} must be a list of strings, not {_describe(values)}")
    return [_text(f"{name}[{position}]", value) for position, value in enumerate(values)]


def _is_many(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _ids(name: str, value: Any) -> tuple[int, ...]:
    if is_array(value) and value.ndim < 2:
        value = on_host(value).tolist()
    if _is_integer(value):
        value = (value,)
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f"{name} must be an id or a row of them, not {_describe(value)}")
    return tuple(_number("an id", each) for each in value)


def _is_integer(value: Any) -> bool:
    if is_array(value) or isinstance(value, np.generic):
        return bool(value.ndim == 0 and value.dtype.kind in "iu")
    return isinstance(value, int) and not isinstance(value, bool)


def _number(name: str, value: Any) -> int:
    if type(value) is not int:
        if not _is_integer(value):
            raise InvalidArgument(f"{name} must be an integer, not {_describe(value)}")
        value = int(value)
    if not 0 <= value <= _MAX_ID:
        raise InvalidArgument(f"{name} must be from 0 to {_MAX_ID}, not {value}")
    return int(value)


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be True or False, not {_describe(value)}")
    return value


def _describe(value: Any) -> str:
    if is_array(value):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
