"""JSON text and its arrays, to and from tensors. No conversion changes a value in silence."""

import json
import math
from codecs import BOM_UTF8
from collections import deque
from itertools import chain
from typing import Any

import jiter
import numpy as np
import orjson

from farcall_server.workers.effort import Effort
from farcall_vm.bytecode.signature import convert_data
from farcall_vm.dtypes import STRING, Array, DType, dtype_name
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects.values import ADT
from farcall_vm.wire.tensors import MAX_RANK

# JSON has no such numbers. These are the spellings of protobuf's JSON and of JavaScript's Number().
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_KINDS = {dict: "an object", list: "an array", str: "a string", type(None): "null"}
_DIGITS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")


def parse_object(text: memoryview, effort: Effort) -> dict[str, Any]:
    """The parser refuses what is nested more than about 200 deep. No text is an empty object."""
    effort.spend(len(text))
    data = bytes(text).removeprefix(BOM_UTF8) or b"{}"
    try:
        value = jiter.from_json(data, catch_duplicate_keys=True)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested too deeply")
        if reason.startswith(prefix := "Detected duplicate key "):
            raise InvalidArgument(f"the body repeats the key {reason[len(prefix) :]}") from None
        raise InvalidArgument(f"the body is not JSON: {reason}") from None
    if not isinstance(value, dict):
        raise InvalidArgument(f"the body must be a JSON object, not {kind_of(value)}")
    # The parser reads as infinity what is too large. That takes a long exponent, or many digits.
    if b"0e000" in (outline := data.translate(_DIGITS_ALIKE, b"+")) or b"0" * 200 in outline:
        json.loads(data, parse_float=_check_finite)
    return value


def _check_finite(number: str) -> None:
    if math.isinf(float(number)):
        raise InvalidArgument(f'float64 cannot hold {number:.80}; infinity is written "Infinity"')


def kind_of(value: object) -> str:
    return _KINDS.get(type(value)) or f"{value!r:.80}".lower()


def flatten(data: object) -> tuple[tuple[int, ...], list[Any], set[type]]:
    """As far as nested arrays are of equal lengths: their shape, their items, and those's types."""
    shape: list[int] = []
    items: list[Any] = [data]
    while (types := set(map(type, items))) == {list} and len(shape) < MAX_RANK:
        if len(lengths := set(map(len, items))) > 1:
            break
        shape.append(lengths.pop())
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return tuple(shape), items, types


def to_array(data: object, dtype: DType | None) -> Array:
    """Without a dtype it is bool, int64, float64 or string."""
    shape, items, types = flatten(data)
    if list in types:
        raise InvalidArgument(f"its arrays differ in length, or pass {MAX_RANK} dimensions")
    if dtype is None:
        dtype = _natural_dtype(types)
    is_real = not dtype_name(dtype).startswith(("int", "uint", "bool", "string"))
    if is_real and str in types:
        items = [_NOT_FINITE.get(item, item) if type(item) is str else item for item in items]
        types = set(map(type, items))
    if wrong := types - ({str} if dtype == STRING else {bool, int, float}):
        item = next(item for item in items if type(item) in wrong)
        raise InvalidArgument(f"{dtype_name(dtype)} cannot hold {kind_of(item)}")
    if float in types and not is_real:
        _check_exact(items)
    try:
        if dtype == STRING:
            return np.array(items, STRING).reshape(shape)
        numbers = np.array(items, np.float64) if is_real else items
        return convert_data(numbers, dtype).reshape(shape)
    except (TypeError, OverflowError):
        raise InvalidArgument(f"{dtype.name} cannot hold a number that large") from None
    except ValueError as error:
        raise InvalidArgument(str(error)) from None


def are_numbers(items: list[Any], types: set[type]) -> bool:
    """Whether they make a tensor unasked: booleans, or numbers of which some may be in words."""
    if str in types and len(types) > 1 and types <= {str, int, float}:
        return all(item in _NOT_FINITE for item in items if type(item) is str)
    return types in ({bool}, {int}, {float}, {int, float})


def _check_exact(items: list[Any]) -> None:
    for item in items:
        if type(item) is float and 2**53 <= abs(item) <= 2**64:
            raise InvalidArgument(
                f"{item!r} may have been rounded; write so large an integer in digits alone"
            )


def _natural_dtype(types: set[type]) -> DType:
    if types == {str}:
        return STRING
    return np.dtype(bool if types == {bool} else np.int64 if types == {int} else np.float64)


def write_json(value: Any, effort: Effort) -> bytes:
    """One line. Tensors become nested arrays."""
    effort.spend_on_writing(value)
    try:
        return orjson.dumps(_plain(value))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the result cannot be written as JSON: {error}") from None


def _plain(value: Any) -> Any:
    """The writer would make null of a number that is not finite, and refuse a long integer."""
    if isinstance(value, str | bool) or value is None:
        return value
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        is_plain = kind in "biu" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, dict):
        members = {_key(key): _plain(member) for key, member in value.items()}
        if len(members) < len(value):
            raise ValueError("two keys of a map are the same as text")
        return members
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(map(_plain, value))
    if isinstance(value, int):
        return value if abs(value) < 2**63 else orjson.Fragment(str(value))
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, complex):
        return str(value).strip("()")
    if isinstance(value, ADT):
        return {"tag": value.tag, "fields": _plain(value.fields)}
    raise ValueError(f"it holds a {type(value).__name__}")


def _key(key: Any) -> str:
    if isinstance(key, tuple):
        return ",".join(map(_key, key))
    return text if isinstance(text := _plain(key), str) else orjson.dumps(text).decode()
