"""Statements."""

import ast
import importlib

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.script import calls, exceptions, expressions, loops, objects
from farcall_vm.script.body import Body, Loop
from farcall_vm.script.captures import is_data
from farcall_vm.script.ir import Function, Known, Label, Operand
from farcall_vm.script.scopes import Definition, free_names, parameters_of
from farcall_vm.script.spellings import OPERATORS

_REFUSED: dict[type[ast.stmt], str] = {
    ast.TryStar: "a script cannot use `except*`; write `except`",
    ast.Match: "a script cannot use `match`; write if and elif",
    ast.ClassDef: "a script cannot define a class; define it outside, and use it here",
    ast.Global: "a script cannot use `global`: what it captures becomes a constant",
}


def run(body: Body, nodes: list[ast.stmt]) -> None:
    for node in nodes:
        with body.recovering(), body.at(node):
            _statement(body, node)


def _statement(body: Body, node: ast.stmt) -> None:
    match node:
        case ast.Pass() | ast.Nonlocal() | ast.AnnAssign(value=None):
            pass
        case ast.Expr(value):
            expressions.evaluate(body, value)
        case ast.Assign(targets, value):
            _assignment(body, node, targets, value)
        case ast.AnnAssign(target, _, ast.expr() as value):
            _assignment(body, node, [target], value)
        case ast.AugAssign():
            _augmented(body, node)
        case ast.Delete(targets):
            for each in targets:
                _delete(body, each)
        case ast.Return(result):
            _return(body, expressions.evaluate(body, result) if result else Known(None))
        case ast.If():
            _conditional(body, node)
        case ast.While() | ast.For():
            _loop(body, node)
        case ast.Break() | ast.Continue():
            label = body.loops[-1].out if isinstance(node, ast.Break) else body.loops[-1].again
            exceptions.leave(body, lambda: body.goto(label), len(body.loops))
        case ast.Try():
            exceptions.try_(body, node)
        case ast.With(items, nodes):
            exceptions.with_(body, items, nodes)
        case ast.Assert(test, message):
            expressions.jump_if(body, test, True, passed := Label())
            if message:
                body.fail("AssertionError", expressions.evaluate(body, message))
            else:
                body.fail(f"AssertionError: {ast.unparse(test)}")
            body.place(passed)
        case ast.Raise():
            exceptions.raise_(body, node)
        case ast.FunctionDef(name, decorator_list=decorators):
            wrappers = [expressions.evaluate(body, each) for each in decorators]
            slot = body.slots.get(name)
            made: Operand = make_closure(body, node, slot.variable.function if slot else None)
            for wrapper in reversed(wrappers):
                made = calls.call_operand(body, wrapper, "the decorator", calls.Arguments([made]))
            body.write(name, made)
        case ast.Import() | ast.ImportFrom():
            _import(body, node)
        case _:
            body.refuse(_REFUSED.get(type(node), f"a script cannot use {type(node).__name__}"))


def _bind(body: Body, node: ast.stmt, target: ast.expr, value: Operand) -> None:
    """Assign. A module, a function or the like is remembered instead, if the name keeps it."""
    lasting = node in body.sole_bindings
    if (
        lasting
        and isinstance(target, ast.Name)
        and isinstance(value, Known)
        and not is_data(value.value)
    ):
        body.slots[target.id].variable.alias = value
    else:
        assign(body, target, value)


def _assignment(body: Body, node: ast.stmt, targets: list[ast.expr], source: ast.expr) -> None:
    match targets, source:
        case [ast.Name() as variable], _:
            _bind(body, node, variable, expressions.evaluate(body, source))
        case [ast.Tuple(places)], ast.Tuple(items) if _pairs_up(places, items):
            values = [body.settled(expressions.evaluate(body, item)) for item in items]
            for place, value in zip(places, values, strict=True):
                _bind(body, node, place, value)
        case [ast.Tuple() | ast.List() as target], _:
            assign(body, target, loops.consumed(body, source))
        case _:
            value = body.settled(expressions.evaluate(body, source))
            for place in targets:
                assign(body, place, value)


def _pairs_up(places: list[ast.expr], items: list[ast.expr]) -> bool:
    return len(places) == len(items) and not any(isinstance(n, ast.Starred) for n in places + items)


def assign(body: Body, target: ast.expr, value: Operand) -> None:
    match target:
        case ast.Name(name):
            body.write(name, value)
        case ast.Subscript(container, key):
            operands = expressions.evaluate(body, container), expressions.evaluate(body, key)
            body.kernel("op.setitem", *operands, value)
        case ast.Starred(inner):
            assign(body, inner, value)
        case ast.Tuple(places) | ast.List(places):
            star = [Known(i) for i, place in enumerate(places) if isinstance(place, ast.Starred)]
            items = body.kernel("op.unpack", value, Known(len(places)), *star)
            for position, place in enumerate(places):
                assign(body, place, body.produce("field", [items], position))
        case ast.Attribute(owner, name):
            record = expressions.evaluate(body, owner)
            objects.set_attribute(body, record, body.source.mangled(name), value)


def _augmented(body: Body, node: ast.AugAssign) -> None:
    kernel, target = f"op.i{OPERATORS[type(node.op)]}", node.target
    if isinstance(target, ast.Subscript):
        container, key = (expressions.evaluate(body, part) for part in (target.value, target.slice))
        old = body.kernel("op.getitem", container, key)
        new = body.kernel(kernel, old, expressions.evaluate(body, node.value))
        body.kernel("op.setitem", container, key, new)
    elif isinstance(target, ast.Attribute):
        record, name = expressions.evaluate(body, target.value), body.source.mangled(target.attr)
        field = expressions.known_attribute(body, record, name) or objects.attribute(
            body, record, name
        )
        new = body.kernel(kernel, field, expressions.evaluate(body, node.value))
        objects.set_attribute(body, record, name, new)
    else:
        before = expressions.evaluate(body, target)
        assign(body, target, body.kernel(kernel, before, expressions.evaluate(body, node.value)))


def _delete(body: Body, target: ast.expr) -> None:
    if isinstance(target, ast.Name):
        body.read(target.id)
        body.write(target.id, Known(ABSENT))
    elif isinstance(target, ast.Subscript):
        container, key = (expressions.evaluate(body, part) for part in (target.value, target.slice))
        body.kernel("op.delitem", container, key)
    elif isinstance(target, ast.Attribute):
        record = expressions.evaluate(body, target.value)
        objects.set_attribute(body, record, body.source.mangled(target.attr), None)
    else:
        for each in getattr(target, "elts", ()):
            _delete(body, each)


def _conditional(body: Body, node: ast.If) -> None:
    end = Label()
    rest: list[ast.stmt] = [node]
    # A chain of elif is walked in a loop, so that its length does not matter.
    while len(rest) == 1 and isinstance(arm := rest[0], ast.If):
        with body.at(arm):
            truth = expressions.known_truth(body, arm.test)
        rest = arm.body if truth else arm.orelse
        if truth is None:
            expressions.jump_if(body, arm.test, False, otherwise := Label())
            run(body, arm.body)
            body.goto(end)
            body.place(otherwise)
    run(body, rest)
    body.place(end)


def _loop(body: Body, node: ast.While | ast.For) -> None:
    loop, exhausted = Loop(Label(), Label()), Label()
    if isinstance(node, ast.For):
        cursor = loops.open_cursor(body, node.iter)
        body.place(loop.again)
        assign(body, node.target, cursor(exhausted))
    else:
        body.place(loop.again)
        expressions.jump_if(body, node.test, False, exhausted)
    body.loops.append(loop)
    run(body, node.body)
    body.loops.pop()
    body.goto(loop.again)
    body.place(exhausted)
    run(body, node.orelse)
    body.place(loop.out)


def _return(body: Body, value: Operand) -> None:
    kept = body.settled(value) if body.cleanups else value
    exceptions.leave(body, lambda: body.emit("return", [kept]))


def _import(body: Body, node: ast.Import | ast.ImportFrom) -> None:
    """It happens here, while compiling."""
    module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
    scope = body.source.function.__globals__
    for alias in node.names:
        try:
            if isinstance(node, ast.ImportFrom):
                value = getattr(__import__(module, scope, {}, [alias.name], level), alias.name)
            else:
                value = (
                    importlib.import_module(alias.name) if alias.asname else __import__(alias.name)
                )
        except (ImportError, AttributeError) as error:
            body.refuse(f"this import fails: {error}")
        name = alias.asname or alias.name.partition(".")[0]
        _bind(body, node, ast.Name(name), Known(value, name))


def make_closure(body: Body, definition: Definition, function: Function | None = None) -> int:
    """Capture the cells and the defaults of a nested function, which is compiled later."""
    if function is None:
        function = body.program.declare_nested(body, definition)
    defaults = [
        expressions.evaluate(body, parameter.default)
        for parameter in parameters_of(definition).parameters.values()
        if parameter.default is not parameter.empty
    ]
    cells = [body.slots[name] for name in free_names(definition) if name in body.slots]
    body.program.define_nested(function, body.source, definition, [s.variable for s in cells])
    return body.produce("closure", [*(slot.register for slot in cells), *defaults], function)
