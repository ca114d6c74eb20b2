"""Calls: of kernels, methods, Python functions, closures and other executables."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import PackedFunction, packed_signature
from farcall_vm.script import expressions, linking, loops, numpy_calls
from farcall_vm.script.body import Body
from farcall_vm.script.captures import dtype_text, is_user_function
from farcall_vm.script.ir import Function, Known, Operand
from farcall_vm.script.left_out import why_left_out
from farcall_vm.script.spellings import METHODS, called_kernel, kernel_of

# These read their argument to its end, so it may be a generator expression.
_CONSUMERS = {
    *(f"op.{name}" for name in "all any extend list max min sorted sum tuple".split()),  # noqa: SIM905
    *("fromiter", "math.fsum", "math.prod"),
}
_KEYED = ("op.max", "op.min", "op.sort", "op.sorted")
_REASONS: list[tuple[object, str]] = [
    (print, "it runs on the server; return or yield the value"),
    (zip, "outside a loop, wrap it in list or tuple"),
    (enumerate, "outside a loop, wrap it in list or tuple"),
    (map, "write a list comprehension"),
    (filter, "write a list comprehension"),
]


@dataclass
class Arguments:
    positional: list[Operand]
    keywords: dict[str, Operand]
    # With a starred argument: the tuple of all those that follow `positional`.
    spliced: Operand | None = None

    def gather(self, body: Body, first: int = 0) -> Operand:
        """Take out the positional arguments from `first` on, as one tuple."""
        rest, spliced = self.positional[first:], self.spliced
        self.positional, self.spliced = self.positional[:first], None
        if spliced is None:
            return expressions.pack(body, rest)
        return body.kernel("op.add", expressions.pack(body, rest), spliced) if rest else spliced


def _arguments(body: Body, node: ast.Call, kernel: str | None = None) -> Arguments:
    starred = [i for i, arg in enumerate(node.args) if isinstance(arg, ast.Starred)]
    plain = node.args[: starred[0]] if starred else node.args
    evaluate = loops.consumed if kernel in _CONSUMERS else expressions.evaluate
    arguments = Arguments([evaluate(body, arg) for arg in plain], {})
    if starred:
        arguments.spliced = expressions.sequence(body, node.args[starred[0] :])
    for keyword in node.keywords:
        for name, value in _named(body, keyword):
            if name in arguments.keywords:
                body.refuse(f"the argument {name} is given twice")
            arguments.keywords[name] = expressions.evaluate(body, value)
    return arguments


def _named(body: Body, keyword: ast.keyword) -> Iterator[tuple[str, ast.expr]]:
    """`**{"a.b": x}` is the only way to name a model's input that is no identifier."""
    if keyword.arg is not None:
        yield keyword.arg, keyword.value
        return
    reason = "after ** a script takes only a dict written out in place; or pass a *tuple"
    if not isinstance(keyword.value, ast.Dict):
        body.refuse(reason)
    for key, value in zip(keyword.value.keys, keyword.value.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
            body.refuse(reason)
        yield key.value, value


def _name_of(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name_of(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "(...)"


def _nested_callee(body: Body, node: ast.expr) -> Function | None:
    slot = body.slots.get(node.id) if isinstance(node, ast.Name) else None
    return slot.variable.function if slot else None


def is_generator_call(body: Body, node: ast.Call) -> bool:
    function = _nested_callee(body, node.func)
    known = expressions.peek(body, node.func)
    if known and linking.is_linked(known.value):
        return entry_yields(known.value)
    if known and (isinstance(known.value, Executable) or is_user_function(known.value)):
        function = body.program.function_for(body, known.value)
    return bool(function and function.is_generator)


def call(body: Body, node: ast.Call, *, delegating: bool = False) -> Operand:
    name = _name_of(node.func)
    if not delegating and is_generator_call(body, node):
        body.refuse(f"{name} is a generator, which a script can only call with `yield from`")
    if function := _nested_callee(body, node.func):
        closure = body.read(name, calling=True)
        return _apply(body, closure, _arguments(body, node), function)
    if isinstance(node.func, ast.Attribute):
        owner = expressions.evaluate(body, node.func.value)
        callee: Operand | None = expressions.known_attribute(body, owner, node.func.attr)
        if callee is None:
            return _method(body, node, owner, node.func.attr)
    else:
        callee = expressions.evaluate(body, node.func)
    if isinstance(callee, Known):
        return _known_call(body, node, callee.value, callee.name or name)
    assert callee is not None
    return _apply(body, callee, _arguments(body, node))


def _known_call(body: Body, node: ast.Call, callee: Any, name: str) -> Operand:
    kernel = called_kernel(callee)
    if isinstance(callee, PackedFunction):
        return _kernel(body, callee.name, name, _arguments(body, node))
    if kernel in ("op.any", "op.all") and [type(arg) for arg in node.args] == [ast.GeneratorExp]:
        return loops.search(body, node.args[0], kernel == "op.any")
    if kernel == "op.sum" and node.args and isinstance(node.args[0], ast.GeneratorExp):
        rest = _arguments(body, ast.Call(node.func, node.args[1:], node.keywords))
        rest.positional.insert(0, Known(()))
        if rest.spliced is None:
            start = _match(body, LIBRARY[kernel].signature, name, rest).get("start", Known(0))
            return loops.total(body, node.args[0], start)
        body.refuse("sum takes no *tuple after a generator expression")
    if kernel:
        return _spelled(body, callee, kernel, name, _arguments(body, node, kernel))
    if isinstance(callee, type) and issubclass(callee, np.generic):
        arguments = _arguments(body, node)
        arguments.keywords["dtype"] = Known(callee)
        return _kernel(body, "cast", name, arguments)
    if callee is str and len(node.args) == 1:
        shown = expressions.evaluate(body, node.args[0])
        return body.kernel("op.format", shown, Known(""), Known("s"))
    if isinstance(callee, Executable) or is_user_function(callee):
        linking.link_as(body, callee, name)
        arguments = _arguments(body, node)
        if linking.is_linked(callee) and arguments.spliced is None:
            return linking.call(body, callee, arguments.positional, arguments.keywords)
        function = body.program.function_for(body, callee)
        if arguments.spliced is not None:
            return _apply(body, body.produce("closure", detail=function), arguments, function)
        return body.produce("call", _bind(body, function.parameters, name, arguments), function)
    reason = next((reason for function, reason in _REASONS if function is callee), None)
    reason = reason or why_left_out(callee)
    reason = reason or "it is not a Python function or a kernel; farcall.register_func can add one"
    body.refuse(f"a script cannot call {name}: {reason}")


def _spelled(body: Body, callee: Any, kernel: str, name: str, arguments: Arguments) -> Operand:
    """A function of Python's or numpy's, whose arguments may differ from its kernel's."""
    count = len(arguments.positional) if arguments.spliced is None else None
    if kernel in ("finfo", "iinfo"):
        if count != 1 or not isinstance(dtype := arguments.positional[0], Known):
            body.refuse(f"read the limit straight from the call, as in {name}(x.dtype).max")
        try:
            return Known(callee(dtype.value), f"{name}(...)")
        except (TypeError, ValueError) as error:
            body.refuse(f"{name}: {error}")
    if kernel in ("op.min", "op.max"):
        _one_or_all(body, arguments, 0)
    elif kernel == "op.slice" and count == 1:
        arguments.positional.insert(0, Known(None))
    elif not kernel.startswith("op."):
        kernel = numpy_calls.respell(body, callee, kernel, name, arguments)
    return _kernel(body, kernel, name, arguments)


def _one_or_all(body: Body, arguments: Arguments, first: int) -> None:
    """For a function that takes either one sequence, or its items as separate arguments."""
    several, spliced = len(arguments.positional) > first + 1, arguments.spliced is not None
    if several or spliced:
        items = arguments.gather(body, first)
        arguments.positional.append(items if several else body.kernel("op.sole", items))


def _method(body: Body, node: ast.Call, receiver: Operand, name: str) -> Operand:
    if name not in METHODS and name != "type":
        body.refuse(f"a script cannot call the method .{name}")
    if name == "extend" and [type(a) for a in (*node.args, *node.keywords)] == [ast.GeneratorExp]:
        # Its items may read the list as it grows.
        loops.each(body, node.args[0], lambda item: body.kernel("op.append", receiver, item))
        return Known(None)
    arguments = _arguments(body, node, METHODS.get(name))
    if name == "type":  # of a dtype
        arguments.keywords["dtype"] = receiver
        return _kernel(body, "cast", ".type", arguments)
    arguments.positional.insert(0, receiver)
    if name in ("reshape", "transpose"):
        _one_or_all(body, arguments, 1)
    numpy_calls.respell_method(body, name, arguments)
    return _kernel(body, METHODS[name], f".{name}", arguments)


def _find_keys(body: Body, kernel: str, name: str, arguments: Arguments) -> None:
    """Replace the `key` function with what it gives for each item."""
    key = arguments.keywords["key"]
    if isinstance(key, Known) and key.value is None:
        return
    if not arguments.positional:
        body.refuse(f"with key=, {name} needs its items as a plain first argument")
    if isinstance(key, Known) and (named := kernel_of(key.value)):  # `float` is also a dtype
        key = body.produce("closure", detail=named)
    if kernel != "op.sort":  # They are read twice, and may be an iterator.
        arguments.positional[0] = body.kernel("op.list", arguments.positional[0])
    arguments.keywords["key"] = loops.mapped(
        body, arguments.positional[0], lambda item: _apply(body, key, Arguments([item], {}))
    )


def _kernel(body: Body, kernel: str, name: str, arguments: Arguments) -> int:
    signature = packed_signature(kernel)
    if kernel in _KEYED and "key" in arguments.keywords:
        _find_keys(body, kernel, name, arguments)
    if arguments.spliced is not None:
        return _apply(body, body.produce("closure", detail=kernel), arguments)
    if signature is None or (kernel not in LIBRARY and not arguments.keywords):
        if arguments.keywords:
            body.refuse(f"{kernel} is not registered here, so pass its arguments by position")
        return body.kernel(kernel, *arguments.positional)
    bound = _match(body, signature, name, arguments)
    # Bytecode passes every argument by position, up to the last one given.
    operands: list[Operand] = []
    for parameter in signature.parameters.values():
        if not bound:
            break
        if kernel not in LIBRARY and parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            body.refuse(f"{name} is a packed function, so it cannot be given {parameter.name}")
        operand = bound.pop(parameter.name, Known(parameter.default))
        if kernel in LIBRARY and parameter.name == "dtype" and isinstance(operand, Known):
            operand = Known(dtype_text(body, operand.value))
        operands.append(operand)
    return body.kernel(kernel, *operands)


def _match(
    body: Body, signature: inspect.Signature, name: str, arguments: Arguments
) -> dict[str, Any]:
    try:
        return dict(signature.bind(*arguments.positional, **arguments.keywords).arguments)
    except TypeError as error:
        body.refuse(f"in a script, {name} takes ({', '.join(signature.parameters)}): {error}")


def _bind(
    body: Body, parameters: inspect.Signature, name: str, arguments: Arguments
) -> list[Operand]:
    """One operand for each parameter of a compiled function."""
    bound = _match(body, parameters, name, arguments)
    return [
        expressions.pack(body, list(bound.get(parameter.name, ())))
        if parameter.kind is parameter.VAR_POSITIONAL
        else bound.get(parameter.name, parameter.default)
        for parameter in parameters.parameters.values()
    ]


def _apply(
    body: Body, closure: Operand, arguments: Arguments, function: Function | None = None
) -> int:
    """Call a closure. Unless its parameters are known here, they are matched when it runs."""
    if function and arguments.spliced is None:
        operands = _bind(body, function.parameters, function.name, arguments)
        return body.produce("apply", [closure, *operands], function)
    positional = arguments.gather(body)
    names, values = Known(tuple(arguments.keywords)), list(arguments.keywords.values())
    ready = body.kernel("op.bind", closure, positional, names, expressions.pack(body, values))
    return body.produce("apply", [ready], function)
