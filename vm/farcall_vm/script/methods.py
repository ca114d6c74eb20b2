"""Calls of methods: those of the user's classes, and of Python's and numpy's values."""

import ast
import dataclasses
import functools
from collections import Counter, OrderedDict, deque
from types import GeneratorType
from typing import Any

import numpy as np

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.objects import classes
from farcall_vm.script import callables, calls, expressions, formats, loops, numpy_calls, objects
from farcall_vm.script.arguments import Arguments, dict_of, match
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Operand, Site
from farcall_vm.script.reach import OUTSIDE, Token
from farcall_vm.script.source import Refusal
from farcall_vm.script.spellings import METHODS

ANNOTATE = "for an object of your own, annotate the parameter that brings it with its class"
_OF_CONTAINERS = """
    keys values items get setdefault popitem popleft clear remove discard appendleft extendleft
    rotate most_common total subtract move_to_end update union intersection difference
    symmetric_difference issubset issuperset isdisjoint intersection_update difference_update
    symmetric_difference_update elements bit_length bit_count is_integer
"""
# The receiver is the kernel's first argument.
_KERNELS = {
    **{name.removeprefix("str."): name for name in LIBRARY if name.startswith("str.")},
    **{name: f"op.{name}" for name in _OF_CONTAINERS.split()},
    "add": "op.set_add",
    "_asdict": "op.fields",
    "_replace": "op.replace",
}
_PYTHONS = (np.ndarray, np.dtype, np.random.Generator, str, bytes, int, float, list, set, deque)
_PYTHONS += (Counter, OrderedDict, GeneratorType)  # type: ignore[assignment]


def is_built_in(name: str) -> bool:
    return name in METHODS or name in _KERNELS or name == "type"


def is_pythons(name: str) -> bool:
    """Whether one of the values that a script can hold has such an attribute in Python."""
    return any(hasattr(kind, name) for kind in _PYTHONS)


def call(body: Body, node: ast.Call, receiver: Operand, name: str) -> Operand:
    catalogue = body.program.catalogue
    if not is_built_in(name) and body.source.defines_later(name):
        body.refuse(f"the class that has .{name} is not defined", for_now=True)
    is_shared = any(name in catalogue.members(cls) for cls in catalogue.near)
    is_lazy = [type(each) for each in (*node.args, *node.keywords)] == [ast.GeneratorExp]
    if name in ("extend", "update") and is_lazy and not is_shared:

        def add(item: Operand) -> None:  # The next one may read the container as it grows.
            if name == "extend":
                body.kernel("op.append", receiver, item)
            else:
                body.kernel("op.update", receiver, body.produce("tuple", [item]))

        loops.each(body, node.args[0], add)
        return Known(None)
    if name == "format" and isinstance(receiver, Known) and type(receiver.value) is str:
        arguments = calls.evaluate_all(body, node)
        text = formats.in_line(body, receiver.value, arguments)
        return call_named(body, receiver, name, arguments) if text is None else text
    kernel = _KERNELS.get(name) or METHODS.get(name, "")
    is_consumed = calls.consumes(kernel) and (not is_shared or name == "join")
    return call_named(body, receiver, name, calls.evaluate_all(body, node, consumed=is_consumed))


def call_named(body: Body, receiver: Operand, name: str, arguments: Arguments) -> int:
    value, catalogue = body.held(receiver), body.program.catalogue

    def call_field(me: int) -> Operand:
        return calls.call_operand(body, objects.read_field(body, me, name), name, arguments.after())

    def expand(token: Token) -> None:
        if (cls := objects.class_of(token)) is None:
            return
        if name in catalogue.members(cls):
            method = lambda me: objects.call_member(body, cls, me, name, arguments)  # noqa: E731
            objects.arm(body, site, value, token, method, name)
        if catalogue.may_have(cls, name) or not (
            hasattr(cls, name) or token != cls or is_built_in(name)
        ):
            objects.arm(body, site, value, token, call_field)

    def judge(tokens: set[Token]) -> None:
        if site.problems:
            raise site.problems[0]
        if is_pythons(name) or OUTSIDE in tokens:
            advice = [_advice(name)] * is_pythons(name) + [ANNOTATE] * (OUTSIDE in tokens)
            body.refuse(f"a script cannot call the method .{name}: {'; '.join(advice)}")

    site, start = body.open_site(value, expand), len(body.function.ops)
    try:
        if is_built_in(name):
            return body.close_site(site, built_in(body, value, name, arguments))
    except Refusal as error:  # A class's method of that name may take these arguments.
        del body.function.ops[start:]
        site.problems.append(error)
    site.judge, site.is_required = judge, True
    objects.read_field(body, value, name)  # which raises what Python would, where it would
    body.kernel("op.refuse", Known(f"the method .{name} was not compiled for this value"))
    body.emit("stop")
    return body.close_site(site, Known(None))


def _advice(name: str) -> str:
    if hasattr(GeneratorType, name) and not name.startswith("__"):
        return "a generator can only be looped over, or given to next"
    return "no kernel stands for it, so do that before or after the call"


def call_super(body: Body, node: ast.Call, inner: ast.Call, name: str) -> Operand:
    """`super().name(...)`, whose meaning depends on the class of the instance."""
    first = body.source.definition.args.posonlyargs + body.source.definition.args.args
    given = inner.args or [ast.Name("__class__"), ast.Name(first[0].arg if first else "self")]
    owner, me = (expressions.evaluate(body, ast.copy_location(each, inner)) for each in given)
    if not (isinstance(owner, Known) and isinstance(after := owner.value, type)):
        body.refuse("`super()` must be in a method")
    arguments = calls.evaluate_all(body, node)
    if isinstance(me, Known):
        method = expressions.known_attribute(body, Known(super(after, me.value), "super()"), name)
        assert method is not None
        return calls.call_operand(body, method, method.name, arguments)

    def expand(token: Token) -> None:
        if (cls := objects.class_of(token)) and issubclass(cls, after):
            method = lambda me: objects.call_member(body, cls, me, name, arguments, after)  # noqa: E731
            objects.arm(body, site, me, token, method)

    site = body.open_site(me, expand)
    return _only_arms(body, site, f"super().{name}")


def call_own_class(body: Body, value: Operand, arguments: Arguments) -> Operand:
    """`type(value)(...)`."""
    if isinstance(value, Known):
        return calls.call_operand(body, Known(type(value.value)), "type(...)", arguments)

    def expand(token: Token) -> None:
        if cls := objects.class_of(token):
            objects.arm(
                body, site, value, token, lambda _: objects.construct(body, cls, arguments.after())
            )

    site = body.open_site(value, expand)
    return _only_arms(body, site, "type(...)(...)")


def _only_arms(body: Body, site: Site, shown: str) -> int:
    reason = f"in a script, {shown} is only for an instance of one of your classes"

    def judge(tokens: set[Token]) -> None:
        if site.problems:
            raise site.problems[0]
        body.refuse(reason)

    site.judge, site.is_required = judge, True
    body.kernel("op.refuse", Known(reason))
    body.emit("stop")
    return body.close_site(site, Known(None))


def built_in(body: Body, receiver: Operand, name: str, arguments: Arguments) -> Operand:
    if name == "type":  # of a dtype
        arguments = arguments.after()
        arguments.keywords["dtype"] = receiver
        return calls.call_kernel(body, "cast", ".type", arguments)
    if name in _KERNELS and name in METHODS:  # Both strings and tensors have it.
        result, other, end = body.register(), Label(), Label()
        if len(arguments.positional) == 1 and not arguments.keywords:
            test = body.kernel("op.isinstance", receiver, Known(("builtins.str",)))
            body.leave_if(test, other, equals=False)
            body.move(_pythons(body, receiver, name, arguments.after()), result)
            body.goto(end)
        body.place(other)
        body.move(_numpys(body, name, arguments.after(receiver)), result)
        body.place(end)
        return result
    if name in _KERNELS:
        return _pythons(body, receiver, name, arguments.after())
    return _numpys(body, name, arguments.after(receiver))


def _numpys(body: Body, name: str, arguments: Arguments) -> Operand:
    if not METHODS[name].startswith("op."):
        objects.check_has(body, arguments.positional[0], name)
    if name in ("reshape", "transpose", "item", "choose"):
        calls.one_or_all(body, arguments, 1)
    numpy_calls.respell_method(body, name, arguments)
    dtype = getattr(arguments.keywords.get("dtype", *arguments.positional[4:5]), "value", None)
    result = calls.call_kernel(body, METHODS[name], f".{name}", arguments)
    if name in ("integers", "randint") and (dtype is int or dtype is bool):
        result, end = body.produce("move", [result]), Label()  # One draw is then Python's number.
        test = body.kernel("op.isinstance", result, objects.keys_of(body, [np.ndarray]))
        body.leave_if(test, end)
        body.move(body.kernel("op.item", result), result)
        body.place(end)
    return result


def _pythons(body: Body, receiver: Operand, name: str, arguments: Arguments) -> Operand:
    kernel = _KERNELS[name]
    if name == "format":
        return body.kernel(kernel, receiver, arguments.gather(body), arguments.all_keywords(body))
    if name == "_replace":
        return replaced(body, receiver, arguments)
    if name in ("update", "union", "intersection", "difference") and arguments.spliced is None:
        others = list(arguments.positional)
        if name == "update" and arguments.keywords:
            others.append(dict_of(body, arguments.keywords))
        else:
            match(body, lambda *others: 0, f".{name}", arguments)
        for other in others:
            result = body.kernel(kernel, receiver, other)
            receiver = receiver if name == "update" else result
        if name == "update":
            return Known(None)
        return receiver if others else body.kernel("op.copy", receiver)
    if name == "union" and arguments.mapping is None:
        result = body.kernel("op.copy", receiver)
        others_ = arguments.gather(body)
        loops.over(body, others_, lambda item: body.move(body.kernel(kernel, result, item), result))
        return result
    return calls.call_kernel(body, kernel, f".{name}", arguments.after(receiver))


def replaced(body: Body, record: Operand, arguments: Arguments) -> int:
    """A copy of a namedtuple or a dataclass, with the keywords as its new fields."""
    if arguments.positional:
        body.refuse("the fields to replace are given by name")
    for field, value in arguments.keywords.items():
        body.program.dispatcher.reach.store(body.function, body.held(value), field)
    value = body.held(record)

    def remake(cls: Any, me: int) -> Operand:
        kept = (f.name for f in dataclasses.fields(cls) if f.init)
        fields: dict[str, Operand] = {name: objects.read_field(body, me, name) for name in kept}
        return objects.construct(
            body, cls, callables.joined(body, Arguments([], fields), arguments)
        )

    def expand(token: Token) -> None:
        if (cls := objects.class_of(token)) and "constructed" in classes.describe(cls).traits:
            objects.arm(body, site, value, token, functools.partial(remake, cls))

    site = body.open_site(value, expand)
    return body.close_site(site, body.kernel("op.replace", value, arguments.all_keywords(body)))
