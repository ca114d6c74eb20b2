"""What Python's operators and built-ins do with a generator, or with a class's own methods."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.objects import classes
from farcall_vm.script import calls, loops, objects, prelude, stand_ins
from farcall_vm.script.arguments import Arguments
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Op, Operand, Site
from farcall_vm.script.reach import FACTORY, Inside, Running, Token

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()  # noqa: SIM905
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_DIRECT = "neg pos invert abs len round getitem setitem delitem contains"
# By kernel and operand: the methods that may stand for it, best first.
_METHODS: dict[str, tuple[tuple[str, ...], ...]] = {
    **{f"op.{name}": ((name,), (f"r{name}",)) for name in _ARITHMETIC},
    **{f"op.i{name}": ((f"i{name}", name), (f"r{name}",)) for name in _ARITHMETIC},
    **{f"op.{name}": ((name,), (other,)) for name, other in _MIRRORED.items()},
    **{f"op.{name}": ((name,),) for name in _DIRECT.split()},
    "op.ne": (("ne", "eq"), ("ne", "eq")),
    "op.bool": (("bool", "len"),),
    "op.not": (("bool", "len"),),
    "op.format": (("format", "str", "repr"),),
    "op.iter": (("iter", "getitem"),),
    "op.reversed": (("reversed", "getitem"),),
    "op.int": (("int", "index"),),
    "op.float": (("float", "index"),),
    "op.next": (("next",),),
    "op.add_term": ((), ()),
}
# By kernel: the operands for which Python calls `__index__`. A key only gets it in a sequence.
_INDEXES: dict[str, tuple[int, ...]] = {"op.range": (0, 1, 2), "op.slice": (0, 1, 2)}
_INDEXES |= dict.fromkeys(["op.getitem", "op.setitem", "op.delitem"], (1,))
_SEQUENCES = [list, tuple, deque, str, bytes, range, np.ndarray]
# By kernel: the position of the keys, which it compares instead of the items.
_KEYS = {"op.min": 1, "op.max": 1, "op.sorted": 2, "op.sort": 3}
_AS_ASCII = "ascii", "backslashreplace"
_LAZY = {"op.any": stand_ins.any_, "op.all": stand_ins.all_, "op.contains": stand_ins.contains}
# Those that are seldom in the midst of arithmetic, and so get arms for any class that is near.
CHEAP = {"op.format", "op.iter", "op.len", *stand_ins.FOR_SEARCHING, *stand_ins.FOR_ORDERING}
CHEAP -= {"op.min", "op.max"}
# Those whose arms depend on what their first operand holds.
OF_ITEMS = {"op.sum", "op.zip", "op.format", *stand_ins.FOR_SEARCHING, *stand_ins.FOR_ORDERING}
OF_ITEMS |= {"op.any", "op.all"}


def _iterable(kernel: str) -> int | None:
    return 1 if kernel == "op.iadd" else calls.iterable_of(kernel)


@functools.cache
def _positions(kernel: str) -> list[int]:
    positions: set[Any] = {*range(len(_METHODS.get(kernel, ()))), _iterable(kernel)}
    positions.update(_INDEXES.get(kernel, ()))
    return sorted((positions | {0} if kernel in OF_ITEMS else positions) - {None})


def watched(op: Op) -> list[int]:
    """The positions of the operands that could give the operation an arm."""
    return [at for at in _positions(op.detail) if at < len(op.args)] if op.kind == "kernel" else []


def expand(body: Body, op: Op, site: Site, position: int, token: Token) -> None:
    """Emit the arm for the token, if it needs one."""
    kernel, cls = op.detail, objects.class_of(token)
    members = body.program.catalogue.members(cls) if cls else {}
    choices = _METHODS.get(kernel, ())[position:][:1] or [()]
    skipped = (
        ("format", "str")[: {"a": 2, "r": 2, "s": 1}.get(op.about, 0)]
        if kernel == "op.format"
        else ()
    )
    if kernel == "op.ne" and cls and issubclass(cls, tuple):  # It has the __ne__ of tuples.
        skipped = ("eq",)
    method = next((n for n in choices[0] if f"__{n}__" in members and n not in skipped), None)
    is_iterable = _is_iterable(body, token)

    def arm(make: Callable[[int], Operand]) -> None:
        objects.arm(body, site, op.args[position], token, make)

    if kernel == "op.iter" and (isinstance(token, Running) or (op.about and "__next__" in members)):
        arm(lambda me: me)
    elif kernel == "op.next" and isinstance(token, Running):
        arm(lambda me: body.produce("resume", [me], token.function))
    elif cls and method and not (kernel == "op.iter" and op.about):
        _by_method(body, op, site, position, token, method)
    elif cls and "__index__" in members and position in _INDEXES.get(kernel, ()):
        _by_index(body, op, site, position, token)
    elif kernel == "op.add_term" and position and {"__add__", "__radd__"} & members.keys():
        arm(lambda me: _prelude(body, stand_ins.add_term, op.args[0], me))
    elif kernel in _LAZY and is_iterable:
        arm(lambda me: _prelude(body, _LAZY[kernel], me, *op.args[1:]))
    elif position == _iterable(kernel) and is_iterable and op.about != "read":
        before, after = op.args[:position], op.args[position + 1 :]
        if function := stand_ins.FOR_GENERATORS.get(kernel):
            arm(lambda me: _prelude(body, function, *before, me, *after))
        else:
            arm(lambda me: body.kernel(kernel, *before, _drained(body, me), *after, about="read"))
    elif kernel == "op.getitem" and token == FACTORY and not position:
        _supply_missing(body, *op.args)
    elif kernel == "op.zip" and isinstance(token, Inside) and _is_iterable(body, token.token):
        _replace(body, op, site, prelude.zip_all)
    elif isinstance(token, Inside) and (inner := objects.class_of(token.token)) and not position:
        _by_items(body, op, site, inner)


def _is_iterable(body: Body, token: Token) -> bool:
    members = body.program.catalogue.members(cls) if (cls := objects.class_of(token)) else {}
    return isinstance(token, Running) or "__iter__" in members or "__getitem__" in members


def _prelude(body: Body, function: Any, *operands: Operand) -> Operand:
    return calls.call_operand(body, Known(function), function.__name__, Arguments(list(operands)))


def _drained(body: Body, iterable: Operand) -> int:
    return loops.mapped(body, iterable, lambda item: item)


def _by_index(body: Body, op: Op, site: Site, position: int, token: Token) -> None:
    cls, onward = objects.class_of(token), Label()
    assert cls is not None

    def make(me: int) -> int:
        index = objects.call_member(body, cls, me, "__index__", Arguments([]))
        return body.kernel(op.detail, *op.args[:position], index, *op.args[position + 1 :])

    if op.detail.endswith("item"):
        test = body.kernel("op.isinstance", op.args[0], objects.keys_of(body, _SEQUENCES))
        body.leave_if(test, onward, equals=False)
    objects.arm(body, site, op.args[position], token, make)
    body.place(onward)


def _by_method(body: Body, op: Op, site: Site, position: int, token: Token, method: str) -> None:
    kernel, others = op.detail, [*op.args[:position], *op.args[position + 1 :]]
    cls, onward = objects.class_of(token), Label()
    assert cls is not None

    def make(me: int) -> Operand:
        if kernel == "op.next":
            return _prelude(body, stand_ins.next_of, me)
        if kernel != "op.getitem" and method == "getitem":
            is_forward = kernel == "op.iter"
            return _prelude(body, stand_ins.by_index if is_forward else stand_ins.backwards, me)
        given: list[Operand] = [
            *(others[: int(method == "format")] if kernel == "op.format" else others)
        ]
        if position and not hasattr(cls, "__array_priority__"):
            given = [_as_numpy_passes(body, others[0], cls, onward)]
        is_left = len(_METHODS[kernel]) == 2 and not position
        if is_left and not method.startswith("i") and cls.__subclasses__():
            _unless_declined(body, site, _reflected(body, op, cls))
        result = objects.call_member(body, cls, me, f"__{method}__", Arguments(given))
        if kernel == "op.format":
            if op.about == "a":
                escaped = body.kernel("str.encode", result, *map(Known, _AS_ASCII))
                result = body.kernel("str.decode", escaped)
            return result if method == "format" else body.kernel(kernel, result, others[0])
        if kernel in ("op.iter", "op.bool", "op.not", "op.contains"):
            return body.kernel(
                "op.bool" if kernel == "op.contains" else kernel, result, about="made"
            )
        if len(_METHODS[kernel]) == 1:
            return body.kernel(kernel, result) if method == "index" else result
        _unless_declined(body, site, _answer(body, op, method, result))
        if kernel not in ("op.eq", "op.ne"):
            body.goto(onward)
        elif is_left:
            _unless_declined(body, site, _reflected(body, op))
        same = body.kernel("op.is", *op.args)
        return body.kernel("op.not", same) if kernel == "op.ne" else same

    if position:  # A tensor would have applied the method to each of its elements.
        body.leave_if(body.kernel("op.isinstance", op.args[0], Known(("numpy.ndarray",))), onward)
    if position and method.startswith("r"):  # It is only for a left operand of another class.
        key = Known(classes.describe(cls).lineage[0])
        body.leave_if(body.kernel("op.is_a", op.args[0], key), onward)
    objects.arm(body, site, op.args[position], token, make)
    body.place(onward)


def _as_numpy_passes(body: Body, left: int, cls: type, onward: Label) -> int:
    """A numpy scalar makes an array of a sequence, and gives any other object a Python number."""
    value, end = body.produce("move", [left]), Label()
    body.leave_if(body.kernel("op.isinstance", left, Known(("numpy.generic",))), end, equals=False)
    if hasattr(cls, "__len__") and hasattr(cls, "__getitem__"):
        body.goto(onward)
    else:
        body.move(body.kernel("op.item", left), value)
    body.place(end)
    return value


def _unless_declined(body: Body, site: Site, result: int) -> None:
    """NotImplemented is compiled as no value at all."""
    body.leave_if(body.kernel("op.is_absent", result), declined := Label())
    body.move(result, site.result)
    body.goto(site.end)
    body.place(declined)


def _answer(body: Body, op: Op, method: str, result: Operand) -> int:
    answer, end = body.produce("move", [result]), Label()
    if (op.detail, method) == ("op.ne", "eq"):
        body.leave_if(body.kernel("op.is_absent", answer), end)
        body.move(body.kernel("op.not", answer), answer)
        body.place(end)
    return answer


def _reflected(body: Body, op: Op, base: type | None = None) -> int:
    """What the right operand's method answers. With `base`, only where a subclass overrides it."""
    left, right = op.args

    def expand(token: Token) -> None:
        if not (cls := objects.class_of(token)) or (base and not issubclass(cls, base)):
            return
        members = body.program.catalogue.members(cls)
        method = next((n for n in _METHODS[op.detail][1] if f"__{n}__" in members), None)
        name = f"__{method}__"
        if method is None or (base and getattr(base, name, None) is members[name]):
            return

        def make(me: int) -> int:
            result = objects.call_member(body, cls, me, name, Arguments([left]))
            return _answer(body, op, method, result)

        objects.arm(body, site, right, token, make)

    site = body.open_site(right, expand)
    return body.close_site(site, Known(ABSENT))


def _by_items(body: Body, op: Op, site: Site, cls: type) -> None:
    """For a kernel that would call a method of the items. Its stand-in suits any others too."""
    members = body.program.catalogue.members(cls).keys()
    function = stand_ins.FOR_ORDERING.get(op.detail) if {"__lt__", "__gt__"} & members else None
    if op.detail == "op.sum" and "__add__" in members:
        function = stand_ins.sum_
    if op.detail in ("op.any", "op.all") and {"__bool__", "__len__"} & members:
        function = _LAZY[op.detail]
    if op.detail in stand_ins.FOR_SEARCHING and "__eq__" in members:
        _replace(body, op, site, stand_ins.FOR_SEARCHING[op.detail], (list, tuple, deque))
    elif op.detail == "op.format" and "__repr__" in members and op.about != "a":
        _replace(body, op, site, stand_ins.listing, (list, tuple, dict))
    elif function:
        _replace(body, op, site, function)


def _replace(body: Body, op: Op, site: Site, function: Any, kinds: Sequence[type] = ()) -> None:
    """The function takes containers of those kinds, or without any, those that hold a record."""
    if len(op.args) > function.__code__.co_argcount or site.is_replaced:
        return
    site.is_replaced, plain = True, Label()
    if kinds:
        test = body.kernel(
            "op.isinstance", op.args[0], objects.keys_of(body, [*kinds]), Known(True)
        )
        body.leave_if(test, plain, equals=False)
    if op.detail != "op.format":
        keys = op.args[_KEYS.get(op.detail, len(op.args)) :][:1]
        body.leave_if(body.kernel("op.has_record", *keys or op.args[:2]), plain, equals=False)
    body.move(_prelude(body, function, *op.args), site.result)
    body.goto(site.end)
    body.place(plain)


def _supply_missing(body: Body, mapping: int, key: int) -> None:
    factory, present = body.kernel("op.factory_for", mapping, key), Label()
    body.leave_if(body.kernel("op.is", factory, Known(None)), present)
    value = calls.call_operand(body, factory, "the factory", Arguments([]))
    body.kernel("op.setitem", mapping, key, value)
    body.place(present)
