"""Instances of the user's classes: making them, and their attributes and members."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType, NoneType, SimpleNamespace, UnionType
from typing import Any, get_args

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.library.records import PLAIN_ATTRIBUTES, TYPES
from farcall_vm.objects import classes
from farcall_vm.objects.records import RecordType
from farcall_vm.script import callables, calls, expressions, methods
from farcall_vm.script.arguments import Arguments, bind, match
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Operand, Site
from farcall_vm.script.reach import OUTSIDE, Only, Passed, Running, Token
from farcall_vm.script.spellings import ATTRIBUTES

_TYPE_KEYS = {kind: key for key, kind in TYPES.items()}


def class_of(token: Token) -> type | None:
    return token.cls if isinstance(token, Passed) else token if isinstance(token, type) else None


def described(body: Body, cls: type) -> RecordType:
    try:
        kind = classes.describe(cls)
    except InvalidArgument as error:
        body.refuse(f"{error}; use a plain class, a dataclass, a namedtuple or constants instead")
    body.program.catalogue.name(cls)
    return kind


def arm(
    body: Body, site: Site, value: int, token: Any, make: Callable[[int], Operand], name: str = ""
) -> None:
    """If the value is what the token stands for, and has no field `name`, `make` has the result."""
    if cls := class_of(token):
        key = classes.describe(cls).lineage[0]
    else:
        key = token.function.key if isinstance(token, Running) else token.key
    test = body.kernel("op.is_a", value, Known(key), *[Known(name)] * bool(name))
    body.leave_if(test, other := Label(), equals=False)
    body.move(make(body.produce("move", [value], about=Only(token))), site.result)
    body.goto(site.end)
    body.place(other)


def classes_named(body: Body, node: ast.expr) -> list[type]:
    """The classes in the second argument of `isinstance`, or after `except`."""
    match node:
        case ast.Tuple(parts):
            return [kind for part in parts for kind in classes_named(body, part)]
        case ast.BinOp(left, ast.BitOr(), right):
            return classes_named(body, left) + classes_named(body, right)
        case ast.Call(ast.Name("type"), [ast.Constant(None)]) | ast.Constant(None):
            return [NoneType]
    value = getattr(expressions.evaluate(body, node), "value", None)
    found = get_args(value) if isinstance(value, UnionType) else value
    kinds: list[Any] = [
        getattr(k, "__origin__", k) for k in (found if isinstance(found, tuple) else [found])
    ]
    if not all(isinstance(kind, type) for kind in kinds):
        body.refuse("name the classes here: a script cannot test against one held in a variable")
    return kinds


def keys_of(body: Body, kinds: list[type]) -> Known:
    for kind in kinds:
        if kind not in _TYPE_KEYS and not classes.is_user_class(kind):
            body.refuse(f"a script cannot test for {kind.__name__}, since it holds no such value")
        if kind not in _TYPE_KEYS and classes.has_virtual_subclasses(kind):
            body.refuse(
                f"a script cannot test for {kind.__name__}, which uses register or "
                "__subclasshook__; name the classes themselves"
            )
    return Known(tuple(_TYPE_KEYS.get(kind) or described(body, kind).lineage[0] for kind in kinds))


def new(body: Body, kind: RecordType, fields: Mapping[str, Operand], token: Token) -> int:
    values = [body.held(value) for value in fields.values()]
    for name, register in zip(fields, values, strict=True):
        body.program.dispatcher.reach.store(body.function, register, name)
    names = () if "tuple" in kind.traits else tuple(fields)
    operands = Known(kind.text), Known(tuple(fields)), body.produce("tuple", values, about=names)
    return body.kernel("op.new", *operands, about=Only(token, "tuple" in kind.traits))


def read_field(body: Body, record: Operand, name: str, *, is_method: bool = False) -> int:
    return body.kernel("op.attribute", record, Known(name), *[Known(True)] * is_method, about=name)


def check_has(body: Body, value: Operand, name: str) -> None:
    """Callers may pass a list for a tensor, unless the script could catch Python's error for it."""
    if "ducks" in body.program.learnt:
        body.kernel("op.check_has", value, Known(name))


def write_field(body: Body, record: Operand, name: str, value: Operand, *forced: Known) -> Known:
    body.kernel("op.set_attribute", record, Known(name), value, *forced, about=name)
    return Known(None)


def construct(body: Body, cls: Any, arguments: Arguments) -> Operand:
    kind, name = described(body, cls), cls.__name__
    if inspect.isabstract(cls):
        body.refuse(f"{name} is abstract, so it cannot be made")
    if "__new__" in kind.defines:
        body.refuse(f"{name} defines __new__, so a script cannot make one; pass it as an argument")
    if "tuple" in kind.traits:
        values = bind(body, _with_operands(inspect.signature(cls), name), name, arguments)
        return new(body, kind, dict(zip(kind.fields, values, strict=True)), cls)
    if cls is SimpleNamespace:
        return new(
            body, kind, match(body, lambda **named: 0, name, arguments).get("named", {}), cls
        )
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    if _is_generated(owner) and not hasattr(owner, "__post_init__"):
        return new(body, kind, _dataclass_fields(body, owner, arguments)[0], cls)
    fields = {"args": arguments.after().gather(body)} if "error" in kind.traits else {}
    instance = new(body, kind, fields, cls)
    call_member(body, cls, instance, "__init__", arguments)
    return instance


def _is_generated(owner: type) -> bool:
    return dataclasses.is_dataclass(owner) and not classes.is_written(vars(owner)["__init__"])


def _with_operands(signature: inspect.Signature, name: str) -> inspect.Signature:
    def default(p: inspect.Parameter) -> Any:
        if type(p.default).__name__ == "_HAS_DEFAULT_FACTORY_CLASS":
            return Known(ABSENT)
        return (
            p.empty if p.default is p.empty else Known(p.default, f"the default of {name}.{p.name}")
        )

    parameters = signature.parameters.values()
    return inspect.Signature(
        [p.replace(default=default(p), annotation=p.empty) for p in parameters]
    )


def _dataclass_fields(
    body: Body, cls: Any, arguments: Arguments
) -> tuple[dict[str, Operand], list[Operand]]:
    """What the generated `__init__` sets, and what it hands to `__post_init__`."""
    signature = _with_operands(inspect.signature(MethodType(cls.__init__, cls)), cls.__name__)
    values = bind(body, signature, cls.__name__, arguments.after())
    given, fields = dict(zip(signature.parameters, values, strict=True)), {}
    for field in dataclasses.fields(cls):
        default = ABSENT if field.default is dataclasses.MISSING else field.default
        value = given.pop(field.name, Known(default, f"the default of {field.name}"))
        is_left_out = isinstance(value, Known) and value.value is ABSENT
        if field.default_factory is dataclasses.MISSING:
            if is_left_out:
                continue
        elif is_left_out or arguments.spliced is not None:
            value, present = body.produce("move", [value]), Label()
            if not is_left_out:
                body.leave_if(body.kernel("op.is_absent", value), present, equals=False)
            factory = Known(field.default_factory)
            body.move(calls.call_operand(body, factory, field.name, Arguments([])), value)
            body.place(present)
        fields[field.name] = value
    return fields, list(given.values())


def call_member(
    body: Body, cls: type, me: Operand, name: str, arguments: Arguments, after: type | None = None
) -> Operand:
    """Call what the class has under that name. With `after`, as `super()` in that base does."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]
    owner = next((base for base in bases if name in vars(base)), None)
    if owner is None:
        body.refuse(f"{cls.__name__} has no method {name}")
    member, shown = vars(owner)[name], f"{owner.__name__}.{name}"
    if name == "__init__" and _is_generated(owner):
        fields, passed_on = _dataclass_fields(body, owner, arguments)
        for field, value in fields.items():
            write_field(body, me, field, value, Known(True))
        if hasattr(owner, "__post_init__"):
            call_member(body, cls, me, "__post_init__", Arguments(passed_on))
        return Known(None)
    if isinstance(member, FunctionType) or (
        inspect.ismethoddescriptor(member) and not isinstance(member, _BINDING)
    ):
        return calls.call_operand(body, Known(member), shown, arguments.after(me))
    return calls.call_operand(body, _bound(body, cls, me, member, shown), shown, arguments.after())


_BINDING = (staticmethod, classmethod, functools.cached_property)


def _bound(body: Body, cls: type, me: Operand, member: Any, shown: str) -> Operand:
    """What reading a class's member through an instance gives."""
    if isinstance(member, staticmethod | classmethod):
        return Known(member.__get__(None, cls), shown)
    if isinstance(member, FunctionType):
        return callables.partial(body, Known(member), shown, Arguments([me]))
    if isinstance(member, property):
        return calls.call_operand(body, Known(member.fget), shown, Arguments([me]))
    if isinstance(member, functools.cached_property):
        value = calls.call_operand(body, Known(member.func), shown, Arguments([me]))
        write_field(body, me, str(member.attrname), value, Known(True))
        return value
    if hasattr(type(member), "__get__"):
        body.refuse(f"{shown} is a {type(member).__name__}; a script takes a method or a property")
    return Known(member, shown)


def attribute(body: Body, owner: Operand, name: str, *, is_probe: bool = False) -> int:
    """With `is_probe`, as `hasattr` reads it."""
    value, catalogue = body.held(owner), body.program.catalogue
    is_method = methods.is_built_in(name)

    def expand(token: Token) -> None:
        if (cls := class_of(token)) and name in (members := catalogue.members(cls)):
            shown = f"{cls.__name__}.{name}"
            arm(
                body,
                site,
                value,
                token,
                lambda me: _bound(body, cls, me, members[name], shown),
                name,
            )
        elif cls and is_of_tensors and (isinstance(token, type) or catalogue.may_have(cls, name)):
            arm(body, site, value, token, lambda me: read_field(body, me, name))

    def judge(tokens: set[Token]) -> None:
        if site.problems:
            raise site.problems[0]
        known = [
            *filter(None, map(class_of, tokens)),
            *(catalogue.near if OUTSIDE in tokens else ()),
        ]
        is_field = any(catalogue.may_have(cls, name) for cls in known) or any(map(class_of, tokens))
        if name.startswith("__") or (methods.is_pythons(name) and not is_field):
            advice = f"; {methods.ANNOTATE}" if OUTSIDE in tokens else ""
            body.refuse(
                f"a script cannot use the attribute .{name} of Python's or numpy's values{advice}"
            )

    site = body.open_site(value, expand)
    is_of_tensors = not is_probe and (name in ATTRIBUTES or name == "mT")
    if not (
        is_probe or is_of_tensors or is_method or name in PLAIN_ATTRIBUTES or name == "_fields"
    ):
        site.judge = judge
    if is_of_tensors:
        check_has(body, value, name)
    if is_of_tensors and name == "mT":
        return body.close_site(site, body.kernel("swapaxes", value, Known(-1), Known(-2)))
    if is_of_tensors:
        return body.close_site(site, body.kernel(ATTRIBUTES[name], value))
    result = read_field(body, value, name, is_method=is_method or is_probe)
    if is_method:
        reach = body.program.dispatcher.reach
        reach.store(body.function, value, "0")
        reach.mark(body.function, result, callables.BuiltInMethod(name))
    return body.close_site(site, result)


def set_attribute(body: Body, owner: Operand, name: str, value: Operand | None) -> None:
    """Without a value, delete it."""
    if isinstance(owner, Known):
        body.refuse(
            f"this changes {owner.name or 'a value'}, which a script captures as a constant; "
            "pass it as an argument and return it, or make it in the script"
        )
    catalogue = body.program.catalogue
    if value is None:
        body.kernel("op.del_attribute", owner, Known(name))
        return

    def expand(token: Token) -> None:
        member = catalogue.members(cls).get(name) if (cls := class_of(token)) else None
        if isinstance(member, property) and member.fset:
            setter, given = Known(member.fset), Arguments([value])
            arm(
                body,
                site,
                owner,
                token,
                lambda me: calls.call_operand(body, setter, name, given.after(me)),
            )

    def judge(tokens: set[Token]) -> None:
        near = catalogue.near if OUTSIDE in tokens else ()
        if not any(map(class_of, tokens)) and not any(catalogue.may_have(c, name) for c in near):
            body.refuse(
                f"a script cannot set a tensor's .{name}; make a new tensor, as .reshape does"
            )

    site = body.open_site(owner, expand)
    site.judge = judge if name in ("shape", "dtype", "strides", "real", "imag", "flat") else None
    body.close_site(site, write_field(body, owner, name, value))
