"""The values that travel as the name of their kind and a list of parts."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.dtypes import dtype_name, parse_dtype
from farcall_vm.errors import InvalidArgument
from farcall_vm.objects import classes
from farcall_vm.objects.containers import Deque, fill_set
from farcall_vm.objects.records import Record, check_key, frozen_set, record_type


def take_apart(value: Any, instances: bool, is_field: bool) -> tuple[str, Sequence[Any]] | None:
    """With `instances`, those of the caller's classes are records."""
    kind = type(value)
    if kind in (set, frozenset):
        return kind.__name__, list(value)
    if kind is deque or kind is Deque:
        return "deque", [value.maxlen, *value]
    if kind in (range, slice):
        return kind.__name__, [value.start, value.stop, value.step]
    if isinstance(value, np.dtype):
        return "dtype", [dtype_name(parse_dtype(value))]
    if kind is np.random.Generator:
        return "generator", _generator_parts(value, is_field)
    if kind is Record:
        described, fields = value.type, value.fields
        if "internal" in described.traits:
            raise InvalidArgument(f"a {described.name} cannot leave the script that made it")
    elif instances and classes.is_user_class(kind):
        described, fields = classes.describe(kind), classes.fields_of(value)
    else:
        return None
    return "record", [described.text, *fields, *fields.values()]


def _generator_parts(rng: Any, is_field: bool) -> list[Any]:
    if not is_field:
        raise InvalidArgument(
            "a random Generator cannot be sent, since a copy of it would repeat its draws; "
            "pass a seed, and call np.random.default_rng in the script"
        )
    if type(rng.bit_generator) is not np.random.PCG64:
        raise InvalidArgument("only a random Generator made by default_rng can be sent")
    return [rng.bit_generator.state, getattr(rng.bit_generator.seed_seq, "state", {})]


def _generator(state: Any, seeds: Any) -> np.random.Generator:
    # numpy flattens nested seeds by recursion in C, with no limit.
    flat = {k: [*map(int, v)] if np.iterable(v) else int(v) for k, v in seeds.items()}
    if flat.get("pool_size") not in range(1025):
        raise ValueError("the pool is too large")
    bits = np.random.PCG64(np.random.SeedSequence(**flat))  # type: ignore[arg-type]
    bits.state = state
    return np.random.Generator(bits)


def _record(parts: Sequence[Any], instances: bool) -> Any:
    kind, count = record_type(parts[0]), len(parts) // 2
    names = parts[1 : count + 1]
    if not all(type(name) is str for name in names) or {"tuple", "internal"} & {*kind.traits}:
        raise ValueError("it has no such fields")
    fields = dict(zip(names, parts[count + 1 :], strict=True))
    if instances:
        return classes.fill_instance(classes.blank_instance(kind), fields)
    return Record(kind, fields)


def _slice(*bounds: Any) -> slice:
    if not all(bound is None or isinstance(bound, int | np.integer) for bound in bounds):
        raise ValueError("its bounds must be integers")
    return slice(*bounds)


_MAKERS: dict[str, Callable[..., Any]] = {
    "set": lambda *items: fill_set(set(), [*map(check_key, items)]),
    "frozenset": lambda *items: frozen_set(items),
    "deque": lambda limit, *items: deque(items, limit),
    "range": range,
    "slice": _slice,
    "dtype": lambda name: parse_dtype(str.strip(name)),
    "generator": _generator,
}


def put_together(kind: str, parts: Sequence[Any], instances: bool) -> Any:
    if kind != "record" and kind not in _MAKERS:
        raise InvalidArgument(f"this version of farcall knows no value of the kind {kind!r:.80}")
    try:
        return _record(parts, instances) if kind == "record" else _MAKERS[kind](*parts)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise InvalidArgument(f"a {kind} is malformed: {error}") from None
