"""Iteration: what `for`, comprehensions and `yield from` have in common."""

import ast
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from farcall_vm.script import calls, expressions, generators, objects, statements
from farcall_vm.script.arguments import pack
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Label, Operand
from farcall_vm.script.reach import Running, Token

# Emits the code that gives the next item, or jumps to the label when there is none.
Cursor: TypeAlias = Callable[[Label], Operand]
Consumer: TypeAlias = Callable[[Operand], object]


class Inline(NamedTuple):
    """A lambda of one parameter that is called on the spot, and so needs no closure."""

    node: ast.Lambda

    @classmethod
    def of(cls, node: ast.expr) -> "Inline | None":
        if not isinstance(node, ast.Lambda) or not re.fullmatch(r"\w+", ast.unparse(node.args)):
            return None
        scoped = (ast.Lambda, ast.GeneratorExp, ast.NamedExpr, ast.Yield, ast.YieldFrom)
        return None if any(isinstance(n, scoped) for n in ast.walk(node.body)) else cls(node)

    def call(self, body: Body, *operands: Operand) -> Operand:
        body.slots = body.slots.new_child()
        body.declare(self.node.args.args[0].arg, body.produce("move", operands))
        result = expressions.evaluate(body, self.node.body)
        body.slots = body.slots.parents
        return result


def _lazy_built_in(body: Body, node: ast.expr) -> object:
    """zip or enumerate, if the node calls one. In a loop they need no generator."""
    callee = expressions.peek(body, node.func) if isinstance(node, ast.Call) else None
    return callee.value if callee and (callee.value is zip or callee.value is enumerate) else None


def open_cursor(body: Body, node: ast.expr) -> Cursor:
    with body.at(node):
        if (function := _lazy_built_in(body, node)) and isinstance(node, ast.Call):
            return _zip(body, node) if function is zip else _enumerate(body, node)
        return _plain(body, expressions.evaluate(body, node))


def _plain(body: Body, iterable: Operand) -> Cursor:
    return _advancing(body, body.kernel("op.iter", iterable))


def _advancing(body: Body, iterator: int) -> Cursor:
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
            else pack(body, [consumed(body, arg)])
            for arg in node.args
        ]
        joined = body.kernel("op.sum", pack(body, columns), Known(()))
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
    over_clauses(body, node.generators, lambda: consume(expressions.evaluate(body, node.elt)))


def over(body: Body, iterable: Operand, consume: Consumer) -> None:
    _repeat(body, _plain(body, iterable), consume)


def over_clauses(
    body: Body, clauses: list[ast.comprehension], innermost: Callable[[], object]
) -> None:
    if any(clause.is_async for clause in clauses):
        body.refuse("a script cannot use `async`")
    cursor = open_cursor(body, clauses[0].iter)
    body.slots = body.slots.new_child()
    for clause in clauses:
        for target in ast.walk(clause.target):
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                body.declare(target.id)
    _clauses(body, cursor, clauses, innermost)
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
    over(body, iterable, lambda item: body.kernel("op.append", items, change(item)))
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


def first(body: Body, node: ast.expr, *default: Operand) -> int:
    """`next` of a generator expression."""
    result, end = body.register(), Label()

    def take(item: Operand) -> None:
        body.move(item, result)
        body.goto(end)

    each(body, node, take)
    body.move(default[0], result) if default else body.fail("StopIteration")
    body.place(end)
    return result


def yield_from(body: Body, node: ast.expr) -> Operand:
    is_stream = body.function.resumer is None
    if (
        is_stream
        and isinstance(node, ast.Call)
        and (done := calls.delegate(body, node)) is not None
    ):
        return done
    if isinstance(node, ast.GeneratorExp) or _lazy_built_in(body, node):
        each(body, node, lambda item: generators.yield_(body, item))
        return Known(None)
    iterator = body.kernel("op.iter", expressions.evaluate(body, node))
    _repeat(body, _advancing(body, iterator), lambda item: generators.yield_(body, item))

    def returned(token: Token) -> None:
        if isinstance(token, Running):
            objects.arm(
                body, site, iterator, token, lambda g: objects.read_field(body, g, "result")
            )

    site = body.open_site(iterator, returned)
    return body.close_site(site, Known(None))
