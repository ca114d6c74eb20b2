"""Calls: of kernels, Python functions, classes, closures and other executables."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.library.exceptions import FAULTS
from farcall_vm.kernels.registry import PackedFunction, packed_signature
from farcall_vm.objects import classes
from farcall_vm.script import (
    callables,
    exceptions,
    expressions,
    linking,
    loops,
    methods,
    numpy_calls,
    objects,
    standard,
)
from farcall_vm.script.arguments import Arguments as Arguments
from farcall_vm.script.arguments import bind, dict_of, match
from farcall_vm.script.body import Body
from farcall_vm.script.captures import dtype_text, is_user_function
from farcall_vm.script.ir import Function, Known, Label, Operand
from farcall_vm.script.left_out import why_left_out
from farcall_vm.script.spellings import called_kernel

_KEYED = ("op.max", "op.min", "op.sort", "op.sorted")


def iterable_of(kernel: str) -> int | None:
    """The position of the argument that the kernel reads to its end."""
    names = list(LIBRARY[kernel].signature.parameters) if kernel in LIBRARY else []
    if "iterable" in names and kernel != "op.iter":
        return names.index("iterable")
    return 0 if kernel in ("op.unpack", "fromiter", "math.prod", "math.fsum") else None


def consumes(kernel: str) -> bool:
    return kernel in _KEYED or iterable_of(kernel) is not None


def evaluate_all(body: Body, node: ast.Call, *, consumed: bool = False) -> Arguments:
    """With `consumed`, the callee reads each iterable to its end, and at once calls its `key`."""
    starred = [i for i, arg in enumerate(node.args) if isinstance(arg, ast.Starred)]
    plain = node.args[: starred[0]] if starred else node.args
    evaluate = loops.consumed if consumed else expressions.evaluate
    arguments = Arguments([evaluate(body, arg) for arg in plain])
    if starred:
        arguments.spliced = expressions.sequence(body, node.args[starred[0] :])
    for keyword in node.keywords:
        if consumed and keyword.arg == "key" and (inline := loops.Inline.of(keyword.value)):
            arguments.keywords["key"] = Known(inline, "this key")
            continue
        for name, value in _named(body, keyword):
            if name is None or arguments.mapping is not None:  # The order of keywords is kept.
                if arguments.mapping is None:
                    arguments.mapping = body.kernel("op.dict")
                if arguments.spliced is None:
                    arguments.spliced = Known(())
                more = value if name is None else dict_of(body, {name: value})
                body.kernel("op.merge_keywords", arguments.mapping, more)
            elif name in arguments.keywords:
                body.refuse(f"the argument {name} is given twice")
            else:
                arguments.keywords[name] = value
    return arguments


def _named(body: Body, keyword: ast.keyword) -> Iterator[tuple[str | None, Operand]]:
    """Gives None for the name of a whole dict, unless its keys are known."""
    node = keyword.value
    keys: list[Any] = [getattr(key, "value", None) for key in getattr(node, "keys", [None])]
    if keyword.arg is None and isinstance(node, ast.Dict) and all(type(k) is str for k in keys):
        values = [expressions.evaluate(body, value) for value in node.values]
        yield from dict(zip(keys, values, strict=True)).items()
        return
    value = expressions.evaluate(body, node)
    known = value.value if isinstance(value, Known) and keyword.arg is None else None
    if isinstance(value, Known) and type(known) is dict and all(type(k) is str for k in known):
        yield from ((key, Known(item, f"{value.name}[{key!r}]")) for key, item in known.items())
    else:
        yield keyword.arg, value


def _name_of(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name_of(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "(...)"


def _nested_callee(body: Body, node: ast.expr) -> Function | None:
    slot = body.slots.get(node.id) if isinstance(node, ast.Name) else None
    return slot.variable.function if slot else None


def delegate(body: Body, node: ast.Call) -> Operand | None:
    """For `yield from` in a stream: a call that yields straight to the caller, if it can."""
    if function := _nested_callee(body, node.func):
        return call(body, node) if function.is_generator and not function.resumer else None
    callee: Any = getattr(expressions.peek(body, node.func), "value", None)
    if linking.is_linked(callee):
        is_generator = entry_yields(callee)
    else:
        python = (
            (linking.waiting_source(callee) or [])[0] if isinstance(callee, Executable) else callee
        )
        is_generator = is_user_function(python) and inspect.isgeneratorfunction(python)
    if not is_generator:
        return None
    return _compiled(body, callee, _name_of(node.func), evaluate_all(body, node), streams=True)


def call(body: Body, node: ast.Call) -> Operand:
    name, target = _name_of(node.func), node.func
    if function := _nested_callee(body, target):
        closure = body.read(name)
        operands = bind(body, function.parameters, function.name, evaluate_all(body, node))
        return body.produce("apply", [closure, *operands], function)
    if instance := standard.type_of(body, target):
        value = expressions.evaluate(body, instance)
        return methods.call_own_class(body, value, evaluate_all(body, node))
    if isinstance(target, ast.Attribute):
        method, inner = body.source.mangled(target.attr), target.value
        if isinstance(inner, ast.Call) and expressions.stands_for(body, inner.func, super):
            return methods.call_super(body, node, inner, method)
        owner = expressions.evaluate(body, inner)
        callee: Operand | None = expressions.known_attribute(body, owner, method)
        if callee is None:
            return methods.call(body, node, owner, method)
    else:
        callee = expressions.evaluate(body, target)
    assert callee is not None
    if not isinstance(callee, Known):
        return callables.call_value(body, callee, evaluate_all(body, node))
    if (result := _in_line(body, node, callee.value)) is not None:
        return result
    consumed = consumes(_kernel_of(callee.value) or "") or any(
        callee.value is each for each in standard.CONSUMERS
    )
    arguments = evaluate_all(body, node, consumed=consumed)
    return call_operand(body, callee, callee.name or name, arguments)


def _kernel_of(callee: Any) -> str | None:
    return called_kernel(callee) or standard.kernel_for(callee)


def _in_line(body: Body, node: ast.Call, callee: Any) -> Operand | None:
    """The calls that need their arguments' syntax."""
    if callee is isinstance:
        return standard.is_instance(body, node)
    if callee is np.random.Generator or callee is np.random.default_rng:
        match node:
            case ast.Call(_, [ast.Call(bits) as inner], []) if expressions.stands_for(
                body, bits, np.random.PCG64
            ):
                return call_kernel(body, "random.default_rng", "PCG64", evaluate_all(body, inner))
    is_keyed = len(node.args) == 1 and [each.arg for each in node.keywords] == ["key"]
    if (callee is min or callee is max) and is_keyed and type(node.args[0]) is not ast.Starred:
        return _best(body, f"op.{callee.__name__}", node.args[0], node.keywords[0].value)
    if not (node.args and isinstance(items := node.args[0], ast.GeneratorExp)):
        return None
    if (callee is any or callee is all) and len(node.args) == 1 and not node.keywords:
        return loops.search(body, items, callee is any)
    if callee is sum:
        rest = evaluate_all(body, ast.Call(node.func, node.args[1:], node.keywords))
        given = match(body, LIBRARY["op.sum"].signature, "sum", rest.after(Known(())))
        return loops.total(body, items, given.get("start", Known(0)))
    if callee is next and not node.keywords and len(node.args) < 3:
        default = [body.settled(expressions.evaluate(body, each)) for each in node.args[1:]]
        return loops.first(body, items, *default)
    return None


def _best(body: Body, kernel: str, source: ast.expr, key_node: ast.expr) -> int:
    """`min` or `max`, which finds each item's key before it asks for the next item."""
    is_lazy = isinstance(source, ast.GeneratorExp)
    iterable = None if is_lazy else body.settled(expressions.evaluate(body, source))
    inline, scope = loops.Inline.of(key_node), body.slots
    key = Known(inline, "this key") if inline else expressions.evaluate(body, key_node)
    items, keys = body.kernel("op.list"), body.kernel("op.list")

    def take(item: Operand) -> None:
        body.kernel("op.append", items, item)
        found, end = body.produce("move", [item]), Label()
        if not isinstance(key, Known):
            body.leave_if(body.kernel("op.is", key, Known(None)), end)
        if getattr(key, "value", ...) is not None:
            inner, body.slots = body.slots, scope
            body.move(
                call_operand(body, key, getattr(key, "name", "key"), Arguments([item])), found
            )
            body.slots = inner
        body.place(end)
        body.kernel("op.append", keys, found)

    loops.each(body, source, take) if iterable is None else loops.over(body, iterable, take)
    return body.kernel(kernel, items, keys)


def call_operand(body: Body, operand: Operand, name: str, arguments: Arguments) -> Operand:
    """It may change `arguments`."""
    if not isinstance(operand, Known):
        return callables.call_value(body, operand, arguments)
    callee = operand.value
    if isinstance(callee, PackedFunction):
        return call_kernel(body, callee.name, name, arguments)
    if isinstance(callee, loops.Inline):
        return callee.call(body, *arguments.positional)
    if form := standard.form_for(callee):
        return form(body, callee, name, arguments)
    if kernel := _kernel_of(callee):
        return _spelled(body, callee, kernel, name, arguments)
    if isinstance(callee, type) and issubclass(callee, np.generic):
        arguments.keywords["dtype"] = Known(callee)
        return call_kernel(body, "cast", name, arguments)
    if (modes := exceptions.decorating_modes(callee)) is not None:
        inner, value = Known(callee.__wrapped__), body.register()
        exceptions.with_faults(
            body, modes, lambda: body.move(call_operand(body, inner, name, arguments), value)
        )
        return value
    if isinstance(callee, Executable) or is_user_function(callee):
        return _compiled(body, callee, name, arguments)
    if isinstance(callee, functools.partial):
        keywords = {key: Known(v, f"{key} of {name}") for key, v in callee.keywords.items()}
        fixed = Arguments([Known(v, f"an argument of {name}") for v in callee.args], {**keywords})
        return call_operand(
            body, Known(callee.func), name, callables.joined(body, fixed, arguments)
        )
    if classes.is_user_class(callee):
        return objects.construct(body, callee, arguments)
    if (result := _method(body, operand, name, arguments)) is not None:
        return result
    reason = why_left_out(callee) or standard.advice(callee)
    reason = reason or "it is not a Python function or a kernel; farcall.register_func can add one"
    body.refuse(
        f"a script cannot call {name}: {reason if callable(callee) else 'it is no function'}"
    )


def _method(body: Body, known: Known, name: str, arguments: Arguments) -> Operand | None:
    """For a captured object that can be called, and for a method as a captured value."""
    callee = known.value
    own_name, receiver = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
    if own_name == "_make" and isinstance(receiver, type):
        items = match(body, lambda iterable: 0, name, arguments)["iterable"]
        return objects.construct(body, receiver, Arguments([], {}, body.kernel("op.tuple", items)))
    if type(callee).__module__ == "torch.nn.modules.module" or hasattr(callee, "state_dict"):
        body.refuse(f"{name} is a PyTorch module; call what farcall.from_torch makes of it")
    if isinstance(getattr(type(callee), "__call__", None), FunctionType):  # noqa: B004
        method = Known(callee.__call__, known.name)
        return (
            call_operand(body, method, name, arguments) if is_user_function(method.value) else None
        )
    if not methods.is_built_in(own_name):
        return None
    if hasattr(callee, "__objclass__") and arguments.positional:  # such as str.lower
        return methods.built_in(body, arguments.positional.pop(0), own_name, arguments)
    is_held = expressions.is_container(receiver) or isinstance(receiver, np.random.Generator)
    if is_held and receiver is not None and not isinstance(callee, MethodType):
        return methods.built_in(body, Known(receiver, name.rpartition(".")[0]), own_name, arguments)
    return None


def _compiled(
    body: Body, callee: Any, name: str, arguments: Arguments, *, streams: bool = False
) -> Operand:
    if not linking.is_linked(callee) or (entry_yields(callee) and not streams):
        function = body.program.function_for(body, callee, streams=streams)
        return body.produce("call", bind(body, function.parameters, name, arguments), function)
    linking.link_as(body, callee, name)
    result = body.register()

    def call_linked() -> int:
        if arguments.spliced is None:
            return linking.call(body, callee, arguments.positional, arguments.keywords)
        function = body.program.function_for(body, callee, streams=streams)
        return callables.apply(body, body.produce("closure", detail=function), arguments, function)

    if "traps" not in body.program.learnt:
        return call_linked()
    quiet = dict.fromkeys(FAULTS, False)  # as a call of it from Python starts
    exceptions.with_faults(body, quiet, lambda: body.move(call_linked(), result))
    return result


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
    if kernel.startswith("atleast_") and (count or 0) > 1 and not arguments.keywords:
        return body.produce("tuple", [body.kernel(kernel, each) for each in arguments.positional])
    if kernel in ("op.min", "op.max"):
        if "default" in arguments.keywords and count == 1:
            return _or_default(body, kernel, name, arguments)
        one_or_all(body, arguments, 0)
    elif kernel == "op.slice" and count == 1:
        arguments.positional.insert(0, Known(None))
    elif kernel == "op.int" and (count == 2 or "base" in arguments.keywords):
        kernel = "op.parse_int"
    elif kernel in ("op.int", "op.float", "op.bool") and count == 0 and not arguments.keywords:
        return Known(callee())
    elif not kernel.startswith(("op.", "heapq.", "itertools.")):
        kernel = numpy_calls.respell(body, callee, kernel, name, arguments)
    return call_kernel(body, kernel, name, arguments)


def _or_default(body: Body, kernel: str, name: str, arguments: Arguments) -> int:
    result, end = body.produce("move", [arguments.keywords.pop("default")]), Label()
    items = arguments.positional[0] = body.kernel("op.list", arguments.positional[0])
    body.leave_if(body.kernel("op.not", items), end)
    body.move(call_kernel(body, kernel, name, arguments), result)
    body.place(end)
    return result


def one_or_all(body: Body, arguments: Arguments, first: int) -> None:
    """For a function that takes either one sequence, or its items as separate arguments."""
    several, spliced = len(arguments.positional) > first + 1, arguments.spliced is not None
    if several or spliced:
        items = arguments.gather(body, first)
        arguments.positional.append(items if several else body.kernel("op.sole", items))


def _find_keys(body: Body, kernel: str, name: str, arguments: Arguments) -> None:
    """Replace the `key` function with what it gives for each item."""
    key = arguments.keywords["key"]
    if isinstance(key, Known) and key.value is None:
        return
    if not arguments.positional:
        body.refuse(f"with key=, {name} needs its items as a plain first argument")
    if kernel != "op.sort":  # They are read twice, and may be an iterator.
        arguments.positional[0] = body.kernel("op.list", arguments.positional[0])
    keys, end = body.produce("move", [Known(None)]), Label()
    if not isinstance(key, Known):
        body.leave_if(body.kernel("op.is", key, Known(None)), end)

    def find(item: Operand) -> Operand:
        return call_operand(body, key, getattr(key, "name", "key"), Arguments([item]))

    body.move(loops.mapped(body, arguments.positional[0], find), keys)
    body.place(end)
    arguments.keywords["key"] = keys


def call_kernel(body: Body, kernel: str, name: str, arguments: Arguments) -> int:
    signature = packed_signature(kernel)
    if kernel in _KEYED and "key" in arguments.keywords:
        _find_keys(body, kernel, name, arguments)
    if arguments.spliced is not None:
        return callables.apply(body, body.produce("closure", detail=kernel), arguments)
    if signature is None or (kernel not in LIBRARY and not arguments.keywords):
        if arguments.keywords:
            body.refuse(f"{kernel} is not registered here, so pass its arguments by position")
        return body.kernel(kernel, *arguments.positional)
    bound = match(body, signature, name, arguments)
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
