"""Expressions. Each gives an operand, and emits whatever computes it."""

import ast
from collections import defaultdict, deque
from typing import Any

import numpy as np

from farcall_vm.objects.containers import MAPS
from farcall_vm.script import (
    calls,
    displays,
    formats,
    generators,
    loops,
    numpy_calls,
    objects,
    standard,
    statements,
)
from farcall_vm.script.arguments import fixed, pack
from farcall_vm.script.body import Body
from farcall_vm.script.captures import is_data, is_literal
from farcall_vm.script.ir import Known, Label, Operand
from farcall_vm.script.source import Refusal
from farcall_vm.script.spellings import OPERATORS, kernel_of

# Where these lie in what the kernels finfo and iinfo return.
_LIMITS = {"min": 0, "max": 1, "eps": 2, "tiny": 3, "smallest_normal": 3}


def evaluate(body: Body, node: ast.expr) -> Operand:
    with body.recovering(), body.at(node):
        return _evaluate(body, node)
    return body.produce("move", [Known(None)])  # It was refused.


def _evaluate(body: Body, node: ast.expr) -> Operand:
    match node:
        case ast.Constant(value):
            return Known(value)
        case ast.Name(name):
            return body.read(name)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() | complex() as number)):
            return Known(-number)
        case ast.UnaryOp(op, operand):
            return body.kernel(f"op.{OPERATORS[type(op)]}", evaluate(body, operand))
        case ast.BinOp():
            return _arithmetic(body, node)
        case ast.BoolOp():
            return _short_circuit(body, node)
        case ast.Compare():
            return _comparison(body, node)
        case ast.IfExp():
            return _choice(body, node)
        case ast.NamedExpr(target, inner):
            result = body.settled(evaluate(body, inner))
            body.write(target.id, result)
            return result
        case ast.Tuple(items):
            return sequence(body, items)
        case ast.List(items):
            return body.kernel("op.list", sequence(body, items))
        case ast.ListComp():
            return loops.collect(body, node)
        case ast.Dict():
            return displays.dictionary(body, node)
        case ast.Set():
            return displays.set_(body, node)
        case ast.DictComp() | ast.SetComp():
            return displays.comprehension(body, node)
        case ast.GeneratorExp():
            return generators.lazy_expression(body, node)
        case ast.Subscript(container, key):
            return item(body, evaluate(body, container), evaluate(body, key), key)
        case ast.Slice(lower, upper, step):
            bounds = [evaluate(body, b) if b else Known(None) for b in (lower, upper, step)]
            values = fixed(bounds)
            return body.kernel("op.slice", *bounds) if values is None else Known(slice(*values))
        case ast.Attribute():
            return _attribute(body, node)
        case ast.Call():
            return calls.call(body, node)
        case ast.Lambda():
            return statements.make_closure(body, node)
        case ast.JoinedStr(parts):
            text = evaluate(body, parts[0]) if parts else Known("")
            for part in parts[1:]:
                text = body.kernel("op.add", text, evaluate(body, part))
            return text
        case ast.FormattedValue(inner, conversion, spec):
            shown, how = evaluate(body, inner), chr(conversion) if conversion > 0 else ""
            return standard.shown(body, shown, how, evaluate(body, spec) if spec else None)
        case ast.Yield(inner):
            generators.yield_(body, evaluate(body, inner) if inner else Known(None))
            return Known(None)
        case ast.YieldFrom(inner):
            return loops.yield_from(body, inner)
    body.refuse(f"a script cannot use {type(node).__name__} expressions")


def _arithmetic(body: Body, node: ast.expr) -> Operand:
    # A long sum leans left, and is walked in a loop so that its length does not matter.
    chain = []
    while isinstance(node, ast.BinOp):
        chain.append(node)
        node = node.left
    result = evaluate(body, node)
    for link in reversed(chain):
        right = evaluate(body, link.right)
        if isinstance(link.op, ast.Mod):
            result, right = formats.for_percent(body, result, right)
        result = body.kernel(f"op.{OPERATORS[type(link.op)]}", result, right)
    return result


def known_truth(body: Body, node: ast.expr) -> bool | None:
    """The truth of a literal or captured test. Only the arm that it picks is compiled."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        truth = known_truth(body, node.operand)
        return None if truth is None else not truth
    match node:
        case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            known = peek(body, left)
            return None if known is None else (known.value is None) == isinstance(op, ast.Is)
    known = peek(body, node)
    return bool(known.value) if known and is_literal(known.value) else None


def jump_if(body: Body, node: ast.expr, truth: bool, label: Label) -> None:
    """Jump to `label` if the expression has that truth, and otherwise go on."""
    with body.at(node):
        if (known := known_truth(body, node)) is not None:
            if known == truth:
                body.goto(label)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            jump_if(body, node.operand, not truth, label)
        elif isinstance(node, ast.BoolOp):
            decisive, onward = isinstance(node.op, ast.Or), Label()
            for value in node.values[:-1]:
                jump_if(body, value, decisive, label if decisive == truth else onward)
            jump_if(body, node.values[-1], truth, label)
            body.place(onward)
        else:
            body.leave_if(body.kernel("op.bool", evaluate(body, node)), label, equals=truth)


def _short_circuit(body: Body, node: ast.BoolOp) -> Operand:
    result, end = body.register(), Label()
    for value in node.values:
        body.move(evaluate(body, value), result)
        if value is not node.values[-1]:
            body.leave_if(body.kernel("op.bool", result), end, equals=isinstance(node.op, ast.Or))
    body.place(end)
    return result


def _choice(body: Body, node: ast.IfExp) -> Operand:
    if (truth := known_truth(body, node.test)) is not None:
        return evaluate(body, node.body if truth else node.orelse)
    result, otherwise, end = body.register(), Label(), Label()
    jump_if(body, node.test, False, otherwise)
    body.move(evaluate(body, node.body), result)
    body.goto(end)
    body.place(otherwise)
    body.move(evaluate(body, node.orelse), result)
    body.place(end)
    return result


def _comparison(body: Body, node: ast.Compare) -> Operand:
    if len(node.ops) == 1 and (instance := standard.type_of(body, node.left)):
        return _type_test(body, evaluate(body, instance), node.ops[0], node.comparators[0])
    left = evaluate(body, node.left)
    if len(node.ops) == 1:
        return _compare(body, node.ops[0], left, evaluate(body, node.comparators[0]))
    result, end = body.register(), Label()
    for op, comparator in zip(node.ops, node.comparators, strict=True):
        right = evaluate(body, comparator)
        body.move(_compare(body, op, left, right), result)
        if comparator is not node.comparators[-1]:
            body.leave_if(body.kernel("op.bool", result), end, equals=False)
        left = right
    body.place(end)
    return result


def _type_test(body: Body, value: Operand, op: ast.cmpop, classes: ast.expr) -> int:
    if isinstance(op, ast.In | ast.NotIn) and isinstance(classes, ast.List | ast.Set):
        classes = ast.Tuple(classes.elts)
    keys = objects.keys_of(body, objects.classes_named(body, classes))
    found = body.kernel("op.isinstance", value, keys, Known(True))
    return found if isinstance(op, ast.Is | ast.Eq | ast.In) else body.kernel("op.not", found)


def _compare(body: Body, op: ast.cmpop, left: Operand, right: Operand) -> int:
    if isinstance(op, ast.In | ast.NotIn):
        found = body.kernel("op.contains", right, left)
    elif isinstance(op, ast.Is | ast.IsNot):
        sides = [side.value for side in (left, right) if isinstance(side, Known)]
        if sides and not any(side is None or isinstance(side, bool) for side in sides):
            body.refuse("a script holds a copy of a constant, so `is` cannot tell; use ==")
        found = body.kernel("op.is" if sides else "op.same", left, right)
    else:
        return body.kernel(f"op.{OPERATORS[type(op)]}", left, right)
    return body.kernel("op.not", found) if isinstance(op, ast.NotIn | ast.IsNot) else found


def sequence(body: Body, nodes: list[ast.expr]) -> Operand:
    """A tuple of the values, with the starred ones spliced in."""
    parts: list[Operand] = []
    run: list[Operand] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            parts += [pack(body, run)] if run else []
            parts.append(body.kernel("op.tuple", loops.consumed(body, node.value)))
            run = []
        else:
            run.append(evaluate(body, node))
    result, *others = [*parts, pack(body, run)] if run or not parts else parts
    for part in others:
        result = body.kernel("op.add", result, part)
    return result


def item(body: Body, container: Operand, key: Operand, key_node: ast.expr) -> Operand:
    if (built := numpy_calls.index(body, container, key)) is not None:
        return built
    if isinstance(container, Known) and isinstance(key, Known) and is_literal(key.value):
        name = f"{container.name}[{key.value!r}]"
        is_made = isinstance(container.value, defaultdict) and key.value not in container.value
        if isinstance(container.value, tuple | list | dict) and not is_made:
            try:
                return Known(container.value[key.value], name)
            except (LookupError, TypeError):
                pass  # It fails when it runs, if it ever does.
    return body.kernel("op.getitem", container, key, about=_index_sort(key_node))


def _index_sort(key: ast.expr) -> str | None:
    """Gives "slice" if indexing an array is sure to give a view, and "row" for one integer."""
    if isinstance(key, ast.Constant) and type(key.value) is int:
        return "row"
    parts = key.elts if isinstance(key, ast.Tuple) else [key]
    sliced = any(isinstance(part, ast.Slice) for part in parts)
    basic = all(
        isinstance(part, ast.Slice) or _index_sort(part) == "row" for part in parts if sliced
    )
    return "slice" if sliced and basic else None


def peek(body: Body, node: ast.expr) -> Known | None:
    """The value of a literal or a dotted name, if it is known, without emitting anything."""
    if isinstance(node, ast.Constant):
        return Known(node.value)
    try:
        if isinstance(node, ast.Name):
            return body.peek(node.id)
        if isinstance(node, ast.Attribute) and (owner := peek(body, node.value)):
            return known_attribute(body, owner, body.source.mangled(node.attr))
    except Refusal:
        pass  # It comes again when the node is evaluated.
    return None


def stands_for(body: Body, node: ast.expr, value: object) -> bool:
    return (known := peek(body, node)) is not None and known.value is value


def is_container(value: object) -> bool:
    """Whether its methods are kernels, which run with the script."""
    return is_data(value) or type(value) in (*MAPS, set, frozenset, deque)


def known_attribute(body: Body, owner: Operand, name: str) -> Known | None:
    """An attribute of a module or of a captured object, which is read while compiling."""
    if not isinstance(owner, Known):
        return None
    value: Any = owner.value
    described = isinstance(value, np.ndarray) and name in ("shape", "ndim", "size", "dtype")
    if isinstance(value, np.random.Generator):
        body.held(owner)  # which refuses it
    is_field = isinstance(value, tuple) and name in getattr(value, "_fields", ())
    if is_container(value) and not described and not is_field:
        return None
    try:
        return Known(getattr(value, name), f"{owner.name}.{name}")
    except AttributeError:
        body.refuse(f"{owner.name} has no attribute {name!r}")


def _attribute(body: Body, node: ast.Attribute) -> Operand:
    name, inner = body.source.mangled(node.attr), node.value
    if name == "__name__" and (instance := standard.type_of(body, inner)):
        return body.kernel("op.type_name", evaluate(body, instance))
    if isinstance(inner, ast.Call) and name in _LIMITS and (callee := peek(body, inner.func)):
        kernel = kernel_of(callee.value)
        if kernel in ("finfo", "iinfo") and len(inner.args) == 1 and not peek(body, inner.args[0]):
            limits = body.kernel(kernel, evaluate(body, inner.args[0]))
            return body.produce("field", [limits], _LIMITS[name])
    owner = evaluate(body, inner)
    return known_attribute(body, owner, name) or objects.attribute(body, owner, name)
