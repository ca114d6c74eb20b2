"""What compiled scripts need for loops, variables and calls."""

import contextvars
import operator
from collections.abc import Iterator
from typing import Any

from farcall_vm.errors import ExecutionError, InvalidArgument
from farcall_vm.kernels.arguments import checked_elements, is_array
from farcall_vm.kernels.declaring import Syntax, value_kernel
from farcall_vm.kernels.library.text import to_text
from farcall_vm.objects.containers import CHANGEABLE
from farcall_vm.objects.nested import FLAT, identities, mutable_parts, rebuild
from farcall_vm.objects.records import Record
from farcall_vm.objects.values import ADT, Closure

# Stands for no value: an unbound variable, an argument left out, the end of a loop.
ABSENT = ADT(-(2**31))


def _unless_adt(otherwise: str, arity: int = 1) -> Syntax:
    text = f"{{dst}} = {{call}} if type({{0}}) is {{ADT}} else {otherwise}"
    return Syntax(text, arity=arity, is_instant=True, ADT=ADT)


@value_kernel("op.is_absent", syntax=_unless_adt("False"))
def is_absent(value: object) -> bool:
    return type(value) is ADT and value.tag == ABSENT.tag


@value_kernel("op.check_bound", syntax=_unless_adt("None", arity=2))
def check_bound(value: object, name: str) -> None:
    if is_absent(value):
        raise ExecutionError(f"UnboundLocalError: the variable '{to_text(name)}' has no value yet")


value_kernel("op.iter", shares="holder")(lambda iterable: iter(checked_elements(iterable)))
value_kernel("op.reversed", shares="holder")(lambda sequence: reversed(checked_elements(sequence)))


@value_kernel("op.next", shares="any", syntax=Syntax("{dst} = next({0}, {end})", end=ABSENT))
def next_item(iterator: Iterator[Any]) -> Any:
    return next(iterator, ABSENT)


@value_kernel("op.resume", shares="any", writes=0)
def resume(generator: Record) -> tuple[Any, ...]:
    """Take out a generator's place and variables. Unless they are put back, it has ended."""
    state: tuple[Any, ...] = generator.fields.pop("state", (-1,))
    return state


@value_kernel("op.zip", shares="holder")
def zip_all(columns: Any, strict: bool = False) -> list[Any]:
    # A list, since advancing deeply nested lazy iterators would overflow the C stack.
    return list(zip(*columns, strict=strict))


@value_kernel("op.cell", shares="holder")
def make_cell(value: object) -> list[object]:
    """A variable that nested functions share. As a list, it is copied when it leaves a call."""
    return [value]


@value_kernel("op.cell_get", shares="any")
def cell_get(cell: list[object], name: str) -> object:
    if type(value := cell[0]) is ADT:
        check_bound(value, name)
    return value


@value_kernel("op.cell_set", writes=0)
def cell_set(cell: list[object], value: object) -> None:
    list.__setitem__(cell, 0, value)


def _copy(array: Any) -> Any:
    return array.copy(order="K")


def _is_writable(array: Any) -> bool:
    return bool(getattr(array.flags, "writeable", True))  # CuPy has no such flag


@value_kernel("op.own", shares="any")
def own(value: Any, itself: bool, members: bool) -> Any:
    """A value whose own memory, or whose members' memory, the program may write to."""
    if is_array(value):
        return _copy(value) if itself else value
    if members:
        return rebuild(value, _copy, closures=False)
    if itself and type(value) is Record:
        return Record(value.type, dict(value.fields))
    return value.copy() if itself and type(value) in CHANGEABLE else value


@value_kernel("op.own_all", shares="holder")
def own_all(arguments: tuple[Any, ...], plans: tuple[tuple[bool, bool], ...]) -> Any:
    """`op.own` for each argument, but those that share something with an object go on doing so."""
    copies: dict[int, Any] = {}
    if not FLAT.issuperset(map(type, arguments)):
        parts = [identities(value) for value in arguments]
        held = set().union(*(ids for ids in parts if Record in ids.values()))
        joined = {at: ids for at, ids in enumerate(parts) if not held.isdisjoint(ids)}
        if sum(map(len, joined.values())) > len(set().union(*joined.values())):
            written = set().union(*(ids for at, ids in joined.items() if any(plans[at])))
            shared = {at: arguments[at] for at in joined}
            copies = rebuild(shared, lambda a: _copy(a) if id(a) in written else a, closures=False)
    pairs = enumerate(zip(arguments, plans, strict=True))
    return tuple(
        [
            copies[at] if at in copies else own(v, *plan) if any(plan) else v
            for at, (v, plan) in pairs
        ]
    )


# The present call's captured values by their keys, and their changeable parts by id, with a name.
_CAPTURED: contextvars.ContextVar[dict[object, Any]] = contextvars.ContextVar("captured")
CHANGES_CAPTURED = (
    "this changes {}, which a script captures as a constant; "
    "change a .copy() of it, or pass it as an argument"
)


@value_kernel("op.capture", shares="any")
def capture(value: Any, script: Closure, number: int, name: str) -> Any:
    """The call's first value of that script and number, whose parts `op.check_free` refuses.

    The lists in a list or a tuple are left free, since released scripts change them.
    """
    if type(script) is not Closure:
        raise InvalidArgument("op.capture takes its script as a closure")
    if (known := _CAPTURED.get(None)) is None:
        _CAPTURED.set(known := {})
    if (identity := (script, operator.index(number))) not in known:
        known[identity] = value
        free = list if isinstance(value, list | tuple) else None
        parts = (part for part in mutable_parts(value) if type(part) is not free)
        known.update({id(part): (part, str.strip(name)) for part in parts})
    return known[identity]


@value_kernel("op.check_free")
def check_free(value: Any) -> None:
    if found := _CAPTURED.get({}).get(id(value)):
        raise InvalidArgument(CHANGES_CAPTURED.format(found[1]))


def _owner(array: Any) -> int:
    return id(array if array.base is None else array.base)


@value_kernel("op.detach", shares="any")
def detach(result: Any, arguments: Any) -> Any:
    """`result`, with copies of whatever could still be changed through `arguments`."""
    passed: list[Any] = []

    def note(array: Any) -> Any:
        passed.append(array)
        return array

    def unshared(array: Any) -> Any:
        return _copy(array) if _owner(array) in changeable else array

    rebuild(arguments, note, closures=False)
    changeable = {_owner(array) for array in passed if _is_writable(array)}
    return rebuild(result, unshared, closures=False)
