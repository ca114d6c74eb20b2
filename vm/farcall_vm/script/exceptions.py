"""`raise`, `try` and `with`.

No instruction jumps on an error. Operations that may fail are put between `vm.try` and `vm.catch`,
which gives what they raised, and an ordinary branch follows. Variables are only written outside
such a run, so a handler finds them as Python would have left them.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType

import numpy as np

from farcall_vm.bytecode.catching import CATCH, TRY
from farcall_vm.errors import Error
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.kernels.library.exceptions import FAULTS
from farcall_vm.objects.classes import STANDARD_ERRORS
from farcall_vm.script import calls, expressions, objects, statements
from farcall_vm.script.body import Body, Cleanup
from farcall_vm.script.ir import Handler, Known, Label, Operand

_MAX_RUN = 200
_HARMLESS = ("constant", "tuple", "field", "closure", "captured")
_HARMLESS_KERNELS = ("op.is", "op.is_absent", "op.is_a", "op.isinstance", "op.errstate")
_CALLS = ("kernel", "call", "linked", "apply", "resume", "check", "own")
_DECORATED = np.errstate()(np.geterr).__code__


def raise_(body: Body, node: ast.Raise) -> None:
    if node.exc is None:
        if not body.handling:
            body.refuse("a bare `raise` must be inside the `except` whose error it raises again")
        return throw(body, body.handling[-1])
    call = node.exc if isinstance(node.exc, ast.Call) else ast.Call(node.exc, [], [])
    known = expressions.peek(body, call.func)
    kind = known.value if known and isinstance(known.value, type) else None
    is_simple = len(call.args) < 2 and not (call.keywords or node.cause)
    if kind in STANDARD_ERRORS and is_simple and ast.Starred not in map(type, call.args):
        assert kind is not None
        return body.fail(kind.__name__, *(expressions.evaluate(body, arg) for arg in call.args))
    if known and not (kind and issubclass(kind, BaseException)) and call.func is node.exc:
        body.refuse('`raise` needs an exception, as in raise ValueError("why")')
    error = expressions.evaluate(body, ast.copy_location(call, node) if kind else node.exc)
    if node.cause:
        expressions.evaluate(body, node.cause)
    throw(body, error)


def throw(body: Body, error: Operand) -> None:
    body.kernel("op.throw", error)
    body.emit("stop")


@contextmanager
def handled_by(body: Body, handler: Handler) -> Iterator[None]:
    outer, body.handler = body.handler, handler
    try:
        yield
    finally:
        body.handler = outer


def try_(body: Body, node: ast.Try) -> None:
    if node.finalbody:
        finally_(body, lambda: _except(body, node), lambda: statements.run(body, node.finalbody))
    else:
        _except(body, node)


def _except(body: Body, node: ast.Try) -> None:
    if not node.handlers:
        return statements.run(body, node.body)
    handler, end = Handler(Label(), body.register()), Label()
    with handled_by(body, handler):
        statements.run(body, node.body)
    statements.run(body, node.orelse)
    body.goto(end)
    error = arrive(body, handler)
    for clause in node.handlers:
        following = Label()
        with body.at(clause), body.recovering():
            if clause.type:
                test = body.kernel("op.isinstance", error, _keys(body, clause.type))
                body.leave_if(test, following, equals=False)
            else:
                body.program.learn("ducks")
            if clause.name:
                body.write(clause.name, error)
        body.handling.append(error)
        _handle(body, clause)
        body.handling.pop()
        body.goto(end)
        body.place(following)
    throw(body, error)
    body.place(end)


def _handle(body: Body, clause: ast.ExceptHandler) -> None:
    """However the clause is left, the name after `as` loses its value."""
    run = functools.partial(statements.run, body, clause.body)
    if (name := clause.name) and name in body.slots:
        finally_(body, run, lambda: body.write(name, Known(ABSENT)), has_effects=False)
    else:
        run()


def without_stopping(body: Body, nodes: list[ast.stmt]) -> None:
    """A generator's statements, whose StopIteration Python turns into a RuntimeError."""
    handler, other = Handler(Label(), body.register()), Label()
    with handled_by(body, handler):
        statements.run(body, nodes)
    body.emit("return", [Known(None)])
    error = arrive(body, handler)
    test = body.kernel("op.isinstance", error, objects.keys_of(body, [StopIteration]))
    body.leave_if(test, other, equals=False)
    body.fail("RuntimeError", Known("generator raised StopIteration"))
    body.place(other)
    throw(body, error)


def arrive(body: Body, handler: Handler) -> int:
    """Start the code that a handler leads to. Gives the error."""
    body.place(handler.label)
    return body.produce("move", [handler.error], about="caught")


def _keys(body: Body, node: ast.expr) -> Known:
    kinds = objects.classes_named(body, node)
    for kind in kinds:
        if issubclass(kind, Error | MemoryError | RecursionError):
            body.refuse(
                f"a script cannot catch {kind.__name__}: a timeout, a cancel, a limit or a refusal "
                "ends the call; catch it where the script is called"
            )
        if issubclass(AttributeError, kind):
            body.program.learn("ducks")
        if not issubclass(kind, BaseException):
            body.refuse(f"`except` needs a class of exceptions, which {kind.__name__} is not")
    return objects.keys_of(body, kinds)


def finally_(
    body: Body,
    protected: Callable[[], object],
    clean_up: Callable[[], object],
    has_effects: bool = True,
) -> None:
    """The clean-up is compiled once. A register says where to go after it."""
    cleanup = Cleanup(Label(), body.register(), len(body.loops), has_effects)
    handler, end = Handler(Label(), body.register()), Label()
    body.cleanups.append(cleanup)
    try:
        with handled_by(body, handler):
            protected()
        cleanup.enter(body, lambda: body.goto(end))
    finally:
        body.cleanups.pop()
    error = arrive(body, handler)
    cleanup.enter(body, lambda: throw(body, error))
    body.place(cleanup.label)
    clean_up()
    for number, go_on in enumerate(cleanup.exits):
        other = Label()
        if go_on is not cleanup.exits[-1]:
            body.leave_if(body.kernel("op.eq", cleanup.reason, Known(number)), other, equals=False)
        go_on()
        body.place(other)
    body.place(end)


def leave(body: Body, go: Callable[[], None], loops: int = 0) -> None:
    """Go out of all but that many loops, through each `finally` on the way."""
    if body.cleanups and body.cleanups[-1].loops >= loops:
        body.cleanups[-1].enter(body, lambda: leave(body, go, loops))
    else:
        go()


def with_(body: Body, items: list[ast.withitem], nodes: list[ast.stmt]) -> None:
    if not items:
        return statements.run(body, nodes)
    modes: dict[str, bool] = {}
    with body.recovering():
        modes = _error_modes(body, items[0])
    with_faults(body, modes, lambda: with_(body, items[1:], nodes))


def with_faults(body: Body, modes: dict[str, bool], protected: Callable[[], object]) -> None:
    """`modes` says which floating-point faults are to raise, and which not."""
    if any(modes.values()):
        body.program.learn("traps")
    if not (modes and "traps" in body.program.learnt):  # Then they are all quiet anyway.
        protected()
        return
    raising, quiet = (tuple(f for f in modes if modes[f] is wanted) for wanted in (True, False))
    before = body.kernel("op.errstate", Known(raising), Known(quiet))
    finally_(body, protected, lambda: body.kernel("op.errstate", before, Known(FAULTS)))


def decorating_modes(callee: object) -> dict[str, bool] | None:
    """What `@np.errstate(...)` asks for, if that has made the function."""
    if not isinstance(callee, FunctionType) or callee.__code__ is not _DECORATED:
        return None
    (state,) = (
        v for v in inspect.getclosurevars(callee).nonlocals.values() if type(v) is np.errstate
    )
    with np.errstate(all="print"):  # That marks the faults which it leaves as they were.
        modes = state(np.geterr)()
    return {fault: mode == "raise" for fault, mode in modes.items() if mode != "print"}


def _error_modes(body: Body, item: ast.withitem) -> dict[str, bool]:
    call = item.context_expr
    known = expressions.peek(body, call.func) if isinstance(call, ast.Call) else None
    if not (isinstance(call, ast.Call) and known and known.value is np.errstate):
        body.refuse("`with` takes only np.errstate in a script; write `try` and `finally`")
    given = calls.evaluate_all(body, call)
    modes: dict[str, bool] = {}
    for name in sorted(given.keywords, key=lambda name: name != "all"):
        mode = getattr(given.keywords[name], "value", ...)
        if name not in ("all", *FAULTS) or mode not in ("ignore", "warn", "raise", None):
            body.refuse(f'np.errstate takes {name}= only as a fixed "ignore", "warn" or "raise"')
        if mode is not None:
            modes |= dict.fromkeys(FAULTS if name == "all" else [name], mode == "raise")
    if given.positional or given.spliced is not None or item.optional_vars:
        body.refuse("np.errstate takes only keywords that are written out, and gives no value")
    return modes


def guard(body: Body) -> None:
    """Put the function's operations that have a handler into runs that lead to it."""
    ops, body.function.ops = body.function.ops, []
    handler, start = None, 0
    for op in ops:
        is_harmless = op.kind in _HARMLESS or (
            op.kind == "kernel" and op.detail in _HARMLESS_KERNELS
        )
        may_fail = op.kind in _CALLS and not is_harmless
        goes_on = op.handler is handler and (may_fail or is_harmless)
        if handler and not (goes_on and len(body.function.ops) - start < _MAX_RUN):
            body.emit("kernel", (), CATCH, dst=handler.error)
            body.leave_if(
                body.kernel("op.is", handler.error, Known(None)), handler.label, equals=False
            )
            handler = None
        if op.handler and may_fail and not handler:
            body.line, handler, start = op.source.line, op.handler, len(body.function.ops)
            body.kernel(TRY)
        body.function.ops.append(op)
