"""Generators that the script itself loops over.

Calling one gives a record with its place and variables. A second function takes that record, runs
on to the next `yield`, and puts them back. So the machine sees only ordinary calls.
"""

import ast

from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.objects.records import new_type
from farcall_vm.script import expressions
from farcall_vm.script.body import Body
from farcall_vm.script.flow import Block
from farcall_vm.script.ir import Known, Label, Op, Operand
from farcall_vm.script.scopes import as_function, free_names


def yield_(body: Body, value: Operand) -> None:
    if body.function.resumer is None:
        body.kernel("vm.yield", value)
    elif any(cleanup.has_effects for cleanup in body.cleanups):
        body.refuse(
            "a generator that the script loops over cannot yield inside `finally`'s try or "
            "`with`, since nothing closes it when a loop is left; move the `yield` out"
        )
    else:
        body.emit("yield", [value])


def lazy_expression(body: Body, node: ast.GeneratorExp) -> Operand:
    """A generator expression that is not read on the spot, and so needs a function of its own."""
    if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        body.refuse("this generator expression cannot use :=; write a list comprehension")
    first = body.kernel("op.iter", expressions.evaluate(body, node.generators[0].iter))
    definition = as_function(node)
    cells = [body.slots[name] for name in free_names(definition) if name in body.slots]
    if not all(slot.variable.is_cell for slot in cells):
        body.program.learn(body.source.place_of(node))  # The next try makes them cells.
    function = body.program.declare_nested(body, definition)
    body.program.define_nested(function, body.source, definition, [s.variable for s in cells])
    return body.produce("call", [*(slot.register for slot in cells), first], function)


def split(body: Body, blocks: list[Block]) -> None:
    """Give the generator's function and its resumer their operations."""
    function, resumer = body.function, body.function.resumer
    assert resumer is not None
    first = body.register()  # The resumer has the record in register 0.

    def renamed(registers: list[int] | tuple[int, ...]) -> list[int]:
        return [register or first for register in registers]

    parameters, start = list(range(len(function.signature.inputs))), Label()
    places = [(start, renamed(parameters))]
    kept = {op: sorted(live) for b in blocks for op, live in b.backwards() if op.kind == "yield"}
    function.ops = []
    body.place(start)
    for op in (op for block in blocks for op in block.ops):
        args, body.line = renamed(op.args), op.source.line
        if op.kind == "yield":
            places.append((Label(), renamed(kept[op])))
            _store(body, "state", body.produce("tuple", [Known(len(places) - 1), *places[-1][1]]))
            body.emit("return", args)
            body.place(places[-1][0])
        elif op.kind == "return":
            _store(body, "result", args[0])
            body.emit("return", [Known(ABSENT)])
        elif op.kind == "check":  # Where the value came from can no longer be seen.
            body.kernel("op.check_bound", args[0], Known(op.detail))
        else:
            dst = None if op.dst is None else op.dst or first
            function.ops.append(Op(op.kind, dst, tuple(args), op.detail, op.source, op.about))
    steps, function.ops, body.line = function.ops, [], body.source.definition.lineno
    _restore(body, places)
    resumer.ops, resumer.register_count = function.ops + steps, function.register_count

    function.ops = []
    described = new_type("generator", lineage=[function.key], traits=["internal"], defines=_DEFINED)
    values: list[Operand] = [body.produce("tuple", [Known(0), *parameters]), Known(None)]
    fields = Known(("state", "result")), body.produce("tuple", values)
    body.emit("return", [body.kernel("op.new", Known(described.text), *fields)])


_DEFINED = ("__iter__", "__next__", "close", "send", "throw")


def _store(body: Body, name: str, value: Operand) -> None:
    body.kernel("op.set_attribute", 0, Known(name), value, Known(True))


def _restore(body: Body, places: list[tuple[Label, list[int]]]) -> None:
    state = body.kernel("op.resume", 0)
    number = body.produce("field", [state], 0)
    for wanted, (label, registers) in reversed(list(enumerate(places))):
        body.leave_if(body.kernel("op.eq", number, Known(wanted)), other := Label(), equals=False)
        for position, register in enumerate(registers, 1):
            body.emit("field", [state], position, dst=register)
        body.goto(label)
        body.place(other)
    body.emit("return", [Known(ABSENT)])
