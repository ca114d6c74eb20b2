"""Raising and catching. A script sees an exception as a record, with its classes and `args`."""

import contextvars
import functools
import re
from typing import Any, NoReturn

import numpy as np

from farcall_vm.bytecode.catching import CATCH, TRY
from farcall_vm.errors import Error, ExecutionError, InvalidArgument
from farcall_vm.kernels.declaring import value_kernel
from farcall_vm.kernels.library.text import check_printable, to_text
from farcall_vm.objects.classes import STANDARD_ERRORS, error_members, key_of
from farcall_vm.objects.records import Record, RecordType, new_type

# The machine gives these their meaning: `vm.catch` gives what was raised since `vm.try`, or None.
value_kernel(TRY)(lambda: None)
value_kernel(CATCH, shares="any")(lambda: None)

FAULTS = ("divide", "over", "under", "invalid")
# The floating-point faults that raise in the present call. Native code notices none.
TRAPS: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("traps", default=())
_BY_NAME = {kind.__name__: kind for kind in STANDARD_ERRORS}
_NAMED = re.compile(r"(\w+): (.*)", re.DOTALL)


class Raised(ExecutionError):
    """An exception that a script has raised."""

    def __init__(self, record: Record, text: str) -> None:
        super().__init__(text)
        self.record = record


@functools.lru_cache(maxsize=128)
def _type_of(kind: type) -> RecordType:
    lineage = [key_of(base) for base in kind.__mro__ if issubclass(base, BaseException)]
    return new_type(
        kind.__name__, lineage=lineage, traits=["error"], defines=sorted(error_members(kind))
    )


def _record(kind: type, args: tuple[Any, ...]) -> Record:
    return Record(_type_of(kind), {"args": args})


def caught(error: BaseException) -> Record | None:
    """What the script sees of an error, or None for one that ends the call whatever it does.

    Those are the stops, the limits and what only farcall refuses: Python would have gone on.
    """
    if isinstance(error, Raised):
        record = error.record
    elif isinstance(error, Error):
        named = _NAMED.fullmatch(str(error)) if type(error) is ExecutionError else None
        if not named or named[1] not in _BY_NAME or "read-only" in named[2]:
            return None
        record = _record(_BY_NAME[named[1]], (named[2],))
    elif (
        isinstance(error, MemoryError | RecursionError | SystemError)
        or not isinstance(error, Exception)
        or (type(error) is ValueError and _is_refusal(error))
    ):
        return None
    else:
        args = error.args if type(error) is KeyError else (str(error),) * bool(error.args)
        record = _record(type(error), args)
    record.cause = error
    return record


def _is_refusal(error: ValueError) -> bool:
    return any(type(text) is str and "read-only" in text for text in error.args)


@value_kernel("op.raise", lambda kind, message="": ...)
def fail(kind: str, *message: Any) -> NoReturn:
    """`kind` names one of Python's exceptions, and may go on with a colon and a remark."""
    text = ": ".join(filter(None, map(_shown, (kind, *message))))
    if (named := _BY_NAME.get(to_text(kind).partition(":")[0])) is None:
        raise ExecutionError(text)
    raise Raised(_record(named, message), text)


def _shown(value: Any) -> str:
    try:
        return to_text(value)
    except Error:
        return "..."


@value_kernel("op.throw")
def throw(record: Any) -> NoReturn:
    if type(record) is not Record or "error" not in record.type.traits:
        raise TypeError("exceptions must derive from BaseException")
    if record.cause is not None:  # It keeps the line at which it was first raised.
        raise record.cause
    try:
        check_printable(record.fields.get("args"))
        text = str(record)
    except Error:
        text = "..."
    raise Raised(record, f"{record.type.name}: {text}" if text else record.type.name)


@value_kernel("op.refuse")
def refuse(reason: Any) -> NoReturn:
    """Stands for a method that could not be compiled, and that the script may never need."""
    raise InvalidArgument(reason if type(reason) is str else "this value cannot be called here")


@value_kernel("op.errstate")
def errstate(raising: tuple[str, ...], quiet: tuple[str, ...]) -> tuple[str, ...]:
    """Change which floating-point faults raise. Gives those that did."""
    before, up, down = TRAPS.get(), {*map(str.strip, raising)}, {*map(str.strip, quiet)}
    after = tuple(name for name in FAULTS if name in up or (name in before and name not in down))
    if after != before:
        TRAPS.set(after)
        np.seterr(**{name: "raise" if name in after else "ignore" for name in FAULTS})
    return before
