"""Functions as values: partials, bound methods, classes, and calling whatever a register holds.

Those three are records rather than closures, so that a call of one is direct, and can be native.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from farcall_vm.kernels.library.records import bound_method_key
from farcall_vm.objects.records import new_type
from farcall_vm.script import calls, methods, objects
from farcall_vm.script.arguments import Arguments, pack
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Function, Known, Operand
from farcall_vm.script.reach import Inside


@dataclass(eq=False)
class Partial:
    """The form of the records that one place makes. What is not `Known` is a field's name."""

    key: str
    name: str
    callee: Known | str
    positional: list[Known | str]
    keywords: dict[str, Known | str]
    spliced: Known | str | None
    mapping: Known | str | None


class BuiltInMethod(NamedTuple):
    """A method of one of Python's or numpy's values, bound to it."""

    name: str

    @property
    def key(self) -> str:
        return bound_method_key(self.name)


def partial(body: Body, callee: Operand, name: str, arguments: Arguments) -> int:
    key, fields = body.program.new_key(), dict[str, Operand]()

    def kept(operand: Any) -> Any:
        if isinstance(operand, int):
            fields[field := f"{key} {len(fields)}"] = operand
            return field
        return operand

    keywords = {keyword: kept(value) for keyword, value in arguments.keywords.items()}
    rest = kept(arguments.spliced), kept(arguments.mapping)
    form = Partial(key, name, kept(callee), [*map(kept, arguments.positional)], keywords, *rest)
    described = new_type("function", lineage=[key], traits=["internal"], defines=["__call__"])
    return objects.new(body, described, fields, form)


def call_value(body: Body, callee: int, arguments: Arguments) -> int:
    def expand(token: Any) -> None:
        def arm(make: Any) -> None:
            objects.arm(body, site, callee, token, make)

        if isinstance(token, Partial):
            arm(lambda me: _call_partial(body, token, me, arguments.after()))
        elif isinstance(token, BuiltInMethod):
            arm(lambda me: methods.built_in(body, _field(body, me, "0"), token.name, arguments))
        elif (cls := objects.class_of(token)) and "__call__" in body.program.catalogue.members(cls):
            arm(lambda me: objects.call_member(body, cls, me, "__call__", arguments))

    def judge(tokens: set[Any]) -> None:
        if site.problems and all(isinstance(token, Partial | Inside) for token in tokens):
            raise site.problems[0]

    site = body.open_site(callee, expand)
    site.judge = judge
    result = apply(body, callee, arguments.after())
    site.fallback = body.function.ops[-1]
    return body.close_site(site, result)


def _field(body: Body, record: int, name: Any) -> Any:
    return objects.read_field(body, record, name) if isinstance(name, str) else name


def _call_partial(body: Body, form: Partial, record: int, later: Arguments) -> Operand:
    positional = [_field(body, record, each) for each in form.positional]
    keywords = {name: _field(body, record, each) for name, each in form.keywords.items()}
    earlier = Arguments(
        positional, keywords, *(_field(body, record, each) for each in (form.spliced, form.mapping))
    )
    return calls.call_operand(
        body, _field(body, record, form.callee), form.name, joined(body, earlier, later)
    )


def joined(body: Body, earlier: Arguments, later: Arguments) -> Arguments:
    """A partial's arguments and a call's, whose keywords win."""
    result = later.after(*earlier.positional)
    result.keywords = earlier.keywords | later.keywords
    if earlier.spliced is not None:
        result.positional = earlier.positional
        result.spliced = body.kernel("op.add", earlier.spliced, later.after().gather(body))
    if earlier.mapping is not None or later.mapping is not None:
        result.keywords = {}
        result.mapping = body.kernel("op.or", earlier.all_keywords(body), later.all_keywords(body))
    return result


def apply(
    body: Body, closure: Operand, arguments: Arguments, function: Function | None = None
) -> int:
    """Call a closure, whose parameters are matched when it runs."""
    if arguments.mapping is None:
        names: Operand = Known(tuple(arguments.keywords))
        values = pack(body, list(arguments.keywords.values()))
    else:
        keywords = arguments.all_keywords(body)
        names = body.kernel("op.tuple", keywords)
        values = body.kernel("op.tuple", body.kernel("op.values", keywords))
    ready = body.kernel("op.bind", closure, arguments.gather(body), names, values)
    return body.produce("apply", [ready], function)
