"""Which names a function binds, and which it takes from around it."""

import ast
import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda


def statements_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.FunctionDef):
        return definition.body
    return [ast.copy_location(ast.Return(definition.body), definition.body)]


def own_nodes(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Every node but the bodies of nested functions and the targets of comprehensions."""
    pending = list(statements)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Definition):
            pending += filter(None, [*node.args.defaults, *node.args.kw_defaults])
            pending += getattr(node, "decorator_list", ())
        elif isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, ast.ClassDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)


def bound_names(statements: Sequence[ast.AST]) -> Counter[str]:
    """How many places bind each name."""
    counts: Counter[str] = Counter()
    for node in own_nodes(statements):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            counts[node.id] += 1
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
            counts.update(filter(None, [node.name]))
        elif isinstance(node, ast.alias):
            counts[node.asname or node.name.partition(".")[0]] += 1
    return counts


def local_names(definition: Definition) -> Counter[str]:
    """A function's own variables, and how many places, nested ones too, may bind each."""
    statements = statements_of(definition)
    counts = Counter(list(parameters_of(definition).parameters)) + bound_names(statements)
    for node in own_nodes(statements):
        for name in node.names if isinstance(node, ast.Nonlocal | ast.Global) else ():
            del counts[name]
    for node in ast.walk(definition):
        if isinstance(node, ast.Nonlocal):
            counts.update(name for name in node.names if name in counts)
    return counts


def free_names(definition: Definition) -> list[str]:
    """At least the names that a function, or one nested in it, takes from around it."""
    nodes = (node for statement in statements_of(definition) for node in ast.walk(statement))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return sorted(names - local_names(definition).keys())


def is_generator(definition: Definition) -> bool:
    nodes = own_nodes(statements_of(definition))
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


def only_delegates_to(parent: Definition, nested: ast.FunctionDef) -> bool:
    """Whether a nested function is named only in `yield from nested(...)`, there or in itself."""
    places = [*own_nodes(statements_of(parent)), *own_nodes(nested.body)]
    called = {
        getattr(node.value, "func", None) for node in places if isinstance(node, ast.YieldFrom)
    }
    uses = (n for n in ast.walk(parent) if isinstance(n, ast.Name) and n.id == nested.name)
    return called.issuperset(uses)


def as_function(node: ast.GeneratorExp) -> ast.FunctionDef:
    """The generator function that the expression stands for, which takes its first iterator."""
    definition = ast.parse("def genexpr(_iterator_): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    inner: ast.stmt = ast.Expr(ast.Yield(node.elt))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            inner = ast.If(test, [inner], [])
        items = ast.Name("_iterator_", ast.Load()) if clause is node.generators[0] else clause.iter
        inner = ast.For(clause.target, items, [inner], [])
    definition.body = [inner]
    return ast.fix_missing_locations(ast.copy_location(definition, node))


def parameters_of(definition: Definition) -> inspect.Signature:
    """The parameters, with syntax trees for their defaults."""
    args, Parameter = definition.args, inspect.Parameter
    positional = [*args.posonlyargs, *args.args]
    defaults = dict(zip(reversed(positional), reversed(args.defaults), strict=False))
    defaults |= {a: d for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d}
    groups: list[tuple[Any, Sequence[ast.arg | None]]] = [
        (Parameter.POSITIONAL_ONLY, args.posonlyargs),
        (Parameter.POSITIONAL_OR_KEYWORD, args.args),
        (Parameter.VAR_POSITIONAL, [args.vararg]),
        (Parameter.KEYWORD_ONLY, args.kwonlyargs),
        (Parameter.VAR_KEYWORD, [args.kwarg]),
    ]
    return inspect.Signature(
        [
            Parameter(arg.arg, kind, default=defaults.get(arg, Parameter.empty))
            for kind, group in groups
            for arg in filter(None, group)
        ]
    )
