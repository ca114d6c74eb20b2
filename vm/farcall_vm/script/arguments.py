"""A call's arguments, and matching them to parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from farcall_vm.script.body import Body
from farcall_vm.script.captures import is_literal
from farcall_vm.script.ir import Known, Operand

_INDEXES = (slice, type(...))


def pack(body: Body, operands: list[Operand]) -> Operand:
    values = fixed(operands)
    return body.produce("tuple", operands) if values is None else Known(values)


def fixed(operands: list[Operand]) -> tuple[object, ...] | None:
    """The values, if all are literals or literal parts of an index, and so need building once."""
    values = tuple(
        each.value
        for each in operands
        if isinstance(each, Known) and (is_literal(each.value) or type(each.value) in _INDEXES)
    )
    return values if len(values) == len(operands) else None


@dataclass
class Arguments:
    positional: list[Operand]
    keywords: dict[str, Operand] = field(default_factory=dict)
    # With a starred argument or a `mapping`: the tuple of all those that follow `positional`.
    spliced: Operand | None = None
    mapping: Operand | None = None  # the keywords whose names only the run can tell

    def gather(self, body: Body, first: int = 0) -> Operand:
        """Take out the positional arguments from `first` on, as one tuple."""
        rest, spliced = self.positional[first:], self.spliced
        self.positional = self.positional[:first]
        self.spliced = None if self.mapping is None else Known(())
        if spliced is None or (isinstance(spliced, Known) and spliced.value == ()):
            return pack(body, rest)
        return body.kernel("op.add", pack(body, rest), spliced) if rest else spliced

    def after(self, *leading: Operand) -> "Arguments":
        """A copy, with these first."""
        positional = [*leading, *self.positional]
        return Arguments(positional, dict(self.keywords), self.spliced, self.mapping)

    def all_keywords(self, body: Body) -> int:
        """A new dict."""
        keywords = dict_of(body, self.keywords)
        if self.mapping is not None:
            body.kernel("op.merge_keywords", keywords, self.mapping)
        return keywords


def dict_of(body: Body, items: dict[str, Operand]) -> int:
    pairs = [pack(body, [Known(name), value]) for name, value in items.items()]
    return body.kernel("op.dict", pack(body, pairs))


def match(
    body: Body, signature: inspect.Signature | Callable[..., Any], name: str, arguments: Arguments
) -> dict[str, Any]:
    """The operands by parameter, for a call that has no * or **."""
    if not isinstance(signature, inspect.Signature):
        signature = inspect.signature(signature)
    if arguments.spliced is not None:
        body.refuse(f"in a script, {name} takes no * or **; write its arguments out")
    try:
        return dict(signature.bind(*arguments.positional, **arguments.keywords).arguments)
    except TypeError as error:
        body.refuse(f"in a script, {name} takes ({', '.join(signature.parameters)}): {error}")


def bind(
    body: Body, parameters: inspect.Signature, name: str, arguments: Arguments
) -> list[Operand]:
    """One operand for each parameter. Their defaults are operands too."""
    if arguments.spliced is not None:
        return _bind_when_run(body, parameters, name, arguments)
    bound = match(body, parameters, name, arguments)
    return [
        pack(body, list(bound.get(p.name, ())))
        if p.kind is p.VAR_POSITIONAL
        else dict_of(body, bound.get(p.name, {}))
        if p.kind is p.VAR_KEYWORD
        else bound.get(p.name, p.default)
        for p in parameters.parameters.values()
    ]


def _bind_when_run(
    body: Body, signature: inspect.Signature, name: str, arguments: Arguments
) -> list[Operand]:
    parameters = list(signature.parameters.values())
    plain = [p.replace(default=p.empty if p.default is p.empty else 0) for p in parameters]
    words = str(inspect.Signature(plain)).strip("()").replace("=0", "=").replace(",", "")
    defaults = [Known(None) if p.default is p.empty else p.default for p in parameters]
    # The receiver of a method stays apart, so that it is not taken for any other argument.
    first = [p for p in parameters[: len(arguments.positional)] if p.kind < p.VAR_POSITIONAL]
    leading = arguments.positional[: len(first)]
    rest = Arguments(
        [*[Known(None)] * len(first), *arguments.positional[len(first) :]], {}, arguments.spliced
    )
    values = body.kernel(
        "op.arrange",
        Known(f"{''.join(name.split())} {words}"),
        pack(body, defaults),
        rest.gather(body),
        arguments.all_keywords(body),
    )
    others = range(len(first), len(parameters))
    return [*leading, *(body.produce("field", [values], position) for position in others)]
