"""Dicts and sets, written out or as comprehensions."""

import ast

from farcall_vm.script import expressions, loops
from farcall_vm.script.arguments import pack
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Known, Operand


def dictionary(body: Body, node: ast.Dict) -> int:
    result = None
    pairs: list[Operand] = []

    def flush() -> int:
        if result is None:
            return body.kernel("op.dict", pack(body, pairs))
        if pairs:
            body.kernel("op.update", result, pack(body, pairs))
        return result

    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            result, pairs = flush(), []
            body.kernel("op.ior", result, expressions.evaluate(body, value))
        else:
            pairs.append(pack(body, [expressions.evaluate(body, each) for each in (key, value)]))
    return flush()


def set_(body: Body, node: ast.Set) -> int:
    items = expressions.sequence(body, node.elts)
    if isinstance(items, Known) and len(node.elts) > 2:  # As Python does, which sets their order.
        items = body.kernel("op.frozenset", items)
    return body.kernel("op.set", items)


def comprehension(body: Body, node: ast.DictComp | ast.SetComp) -> int:
    result = body.kernel("op.dict" if isinstance(node, ast.DictComp) else "op.set")

    def add() -> None:
        if isinstance(node, ast.SetComp):
            body.kernel("op.set_add", result, expressions.evaluate(body, node.elt))
        else:
            key, value = (expressions.evaluate(body, each) for each in (node.key, node.value))
            body.kernel("op.setitem", result, key, value)

    loops.over_clauses(body, node.generators, add)
    return result
