"""Iteration: what `for`, comprehensions and `yield from` have in common."""

import ast
from collections.abc import Callable
from typing import TypeAlias

from farcall_vm.script import calls, expressions, statements
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Operand

# Emits the code that gives the next item, or jumps to the label when there is none.
Cursor: TypeAlias = Callable[[Label], Operand]
Consumer: TypeAlias = Callable[[Operand], object]


def _lazy_built_in(body: Body, node: ast.expr) -> object:
    """zip or enumerate, if the node calls one. They become loops, and never values."""
    callee = expressions.peek(body, node.func) if isinstance(node, ast.Call) else None
    return callee.value if callee and (callee.value is zip or callee.value is enumerate) else None


def open_cursor(body: Body, node: ast.expr) -> Cursor:
    with body.at(node):
        if (function := _lazy_built_in(body, node)) and isinstance(node, ast.Call):
            return _zip(body, node) if function is zip else _enumerate(body, node)
        return _plain(body, expressions.evaluate(body, node))


def _plain(body: Body, iterable: Operand) -> Cursor:
    iterator = body.kernel("op.iter", iterable)

    def advance(done: Label) -> Operand:
        item = body.kernel("op.next", iterator)
        body.leave_if(body.kernel("op.is_absent", item), done)
        return item

    return advance


def _enumerate(body: Body, node: ast.Call) -> Cursor:
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    if not node.args or len(arguments) > 2 or any(k.arg != "start" for k in node.keywords):
        body.refuse("enumerate takes something to loop over, and perhaps a start")
    inner = open_cursor(body, arguments[0])
    start = expressions.evaluate(body, arguments[1]) if arguments[1:] else Known(0)
    count = body.kernel("op.int", start)

    def advance(done: Label) -> Operand:
        pair = body.produce("tuple", [count, inner(done)])
        body.move(body.kernel("op.add", count, Known(1)), count)
        return pair

    return advance


def _zip(body: Body, node: ast.Call) -> Cursor:
    strict = False
    for keyword in node.keywords:
        truth = expressions.known_truth(body, keyword.value)
        if keyword.arg != "strict" or truth is None:
            body.refuse("the only keyword of zip is strict, which must be True or False")
        strict = truth
    if strict or not node.args or any(isinstance(arg, ast.Starred) for arg in node.args):
        columns = [
            expressions.sequence(body, [arg])
            if isinstance(arg, ast.Starred)
            else expressions.pack(body, [consumed(body, arg)])
            for arg in node.args
        ]
        joined = body.kernel("op.sum", expressions.pack(body, columns), Known(()))
        return _plain(body, body.kernel("op.zip", joined, Known(strict)))
    cursors = [open_cursor(body, arg) for arg in node.args]
    return lambda done: body.produce("tuple", [cursor(done) for cursor in cursors])


def _repeat(body: Body, cursor: Cursor, consume: Consumer) -> None:
    again, done = Label(), Label()
    body.place(again)
    consume(cursor(done))
    body.goto(again)
    body.place(done)


def each(body: Body, node: ast.expr, consume: Consumer) -> None:
    """Emit a loop that hands over each item of a comprehension or of any iterable."""
    if not isinstance(node, ast.ListComp | ast.GeneratorExp):
        _repeat(body, open_cursor(body, node), consume)
        return
    first = open_cursor(body, node.generators[0].iter)
    body.slots = body.slots.new_child()
    for clause in node.generators:
        for target in ast.walk(clause.target):
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                body.declare(target.id)
    _clauses(body, first, node.generators, lambda: consume(expressions.evaluate(body, node.elt)))
    body.slots = body.slots.parents


def _clauses(
    body: Body, cursor: Cursor, clauses: list[ast.comprehension], innermost: Callable[[], object]
) -> None:
    clause, *inner = clauses

    def step(item: Operand) -> None:
        skip = Label()
        statements.assign(body, clause.target, item)
        for test in clause.ifs:
            expressions.jump_if(body, test, False, skip)
        if inner:
            _clauses(body, open_cursor(body, inner[0].iter), inner, innermost)
        else:
            innermost()
        body.place(skip)

    _repeat(body, cursor, step)


def collect(body: Body, node: ast.expr) -> int:
    items = body.kernel("op.list")
    each(body, node, lambda item: body.kernel("op.append", items, item))
    return items


def mapped(body: Body, iterable: Operand, change: Callable[[Operand], Operand]) -> int:
    items = body.kernel("op.list")
    _repeat(
        body, _plain(body, iterable), lambda item: body.kernel("op.append", items, change(item))
    )
    return items


def consumed(body: Body, node: ast.expr) -> Operand:
    """An iterable that is about to be read to its end, so that a list can stand for a lazy one."""
    if isinstance(node, ast.GeneratorExp) or _lazy_built_in(body, node):
        return collect(body, node)
    return expressions.evaluate(body, node)


def total(body: Body, node: ast.expr, start: Operand) -> int:
    """`sum` of a generator expression, whose later items may change the earlier ones."""
    terms = body.kernel("op.list", body.produce("tuple", [start]))
    each(body, node, lambda item: body.kernel("op.add_term", terms, item))
    first = body.kernel("op.pop", terms, Known(0))
    return body.kernel("op.sum", terms, first)


def search(body: Body, node: ast.expr, truth: bool) -> int:
    """`any` if `truth`, else `all`. Both stop at the first item that settles the answer."""
    result, end = body.register(), Label()
    body.move(Known(truth), result)
    each(body, node, lambda item: body.leave_if(body.kernel("op.bool", item), end, equals=truth))
    body.move(Known(not truth), result)
    body.place(end)
    return result


def yield_from(body: Body, node: ast.expr) -> Operand:
    if isinstance(node, ast.Call) and calls.is_generator_call(body, node):
        return calls.call(body, node, delegating=True)
    if isinstance(node, ast.ListComp):
        _repeat(body, open_cursor(body, node), lambda item: body.kernel("vm.yield", item))
    else:
        each(body, node, lambda item: body.kernel("vm.yield", item))
    return Known(None)
