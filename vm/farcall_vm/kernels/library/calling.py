"""Matching arguments to parameters, where a script can only do so when it runs."""

import functools
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from farcall_vm.bytecode.signature import ValueSpec, after_captured, bind
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.declaring import LIBRARY, value_kernel
from farcall_vm.objects.nested import rebuild
from farcall_vm.objects.records import Record, Row
from farcall_vm.objects.values import Closure


@value_kernel("op.bind", shares="holder")
def bind_closure(
    function: Any, args: tuple[Any, ...], names: tuple[str, ...], values: tuple[Any, ...]
) -> Closure:
    """A closure that has captured all its arguments. "*name" and "**name" take the spare ones."""
    if type(function) is not Closure:
        if isinstance(function, Record | Row) and "__call__" in function.type.defines:
            function.type.refuse("__call__")
        if isinstance(function, np.dtype):
            raise InvalidArgument(
                "a type in a variable cannot be called; use np.asarray or .astype"
            )
        if callable(function):
            raise InvalidArgument(
                "a Python function cannot be passed to a script; name it in the script, "
                "or make the object that holds it there"
            )
        raise TypeError(f"a value of type {type(function).__name__} is no function")
    executable = function.machine.executable  # type: ignore[attr-defined]
    info = executable.functions[function.func_index]
    if info.name in ("op.min", "op.max") and len(args) > 1 and not function.captured:
        args = (args,)  # As in Python, several arguments are the items.
    fits = len(function.captured) + len(args) == info.num_args
    if fits and not names and "*" not in "".join(info.param_names):
        return Closure(function.machine, function.func_index, function.captured + tuple(args))
    if not all(type(name) is str for name in names):
        raise InvalidArgument("keywords are strings")
    keywords = dict(zip(names, values, strict=True))
    if info.num_args < 0 and info.name in LIBRARY and not function.captured:
        args = _for_kernel(info.name, tuple(args), keywords)
    else:
        signature = executable.signatures.get(info.name)
        if function.captured:
            info, signature = after_captured(len(function.captured), info, signature)
        for position, name in enumerate(info.param_names):
            if name.startswith("*") and not name.startswith("**"):
                args, keywords[name] = args[:position], tuple(args[position:])
        args = tuple(bind(info, signature, args, keywords))
        if signature:
            args = tuple(map(_own_if_default, signature.inputs, args))
    return Closure(function.machine, function.func_index, function.captured + args)


def _for_kernel(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """A kernel's keyword-only parameters are in another order than numpy's, or fewer."""
    if not keywords and len(args) <= _positions(name):
        return args
    signature = LIBRARY[name].signature
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise InvalidArgument(
            f"through *, ** or a variable, a script calls {name} as {signature}: {error}"
        ) from None
    bound.apply_defaults()
    return tuple(bound.arguments.values())


@functools.cache
def _positions(kernel: str) -> int:
    return sum(p.kind < p.KEYWORD_ONLY for p in LIBRARY[kernel].signature.parameters.values())


@value_kernel("op.arrange", shares="holder")
def arrange(
    parameters: str, defaults: tuple[Any, ...], args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, ...]:
    """One value for each parameter. Those are written as in "f a b= / c= *rest d **options"."""
    name, signature = _signature(str.strip(parameters))
    try:
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise TypeError(f"{name}(): {error}") from None
    empty: dict[object, object] = {Parameter.VAR_POSITIONAL: (), Parameter.VAR_KEYWORD: {}}
    return tuple(
        given[p.name] if p.name in given else empty[p.kind] if p.kind in empty else defaults[at]
        for at, p in enumerate(signature.parameters.values())
    )


@functools.lru_cache(maxsize=256)
def _signature(text: str) -> tuple[str, Signature]:
    name, *words = text.split()
    kind: Any = Parameter.POSITIONAL_ONLY if "/" in words else Parameter.POSITIONAL_OR_KEYWORD
    parameters = []
    for word in words:
        stars = len(word) - len(word.lstrip("*"))
        if bare := word.strip("*=/"):
            own = (kind, Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)[stars]
            default = None if word.endswith("=") else Parameter.empty
            parameters.append(Parameter(bare, own, default=default))
        if stars or word == "/":
            kind = Parameter.KEYWORD_ONLY if stars else Parameter.POSITIONAL_OR_KEYWORD
    return name, Signature(parameters)


def _own_if_default(spec: ValueSpec, value: Any) -> Any:
    """A default belongs to the executable, so a call gets its own copy of the lists in it."""
    return rebuild(value, lambda array: array) if value is spec.default else value


@value_kernel("op.sole", shares="any")
def sole(items: tuple[Any, ...]) -> Any:
    """For `f(*items)`, where f takes either one sequence or its items."""
    return items[0] if len(items) == 1 else items


@value_kernel("op.accept", shares="view")
def accept(value: Any, function: str, name: str, dtype: Any, shape: Any, optional: bool) -> Any:
    """Check and convert the argument of a linked function, as a call from outside does."""
    return ValueSpec(name, "tensor", dtype, shape, optional).accept(value, function)


@value_kernel("op.check_dimension")
def check_dimension(name: str, tensors: Any, places: tuple[tuple[str, int], ...]) -> None:
    """Each tensor's place is its parameter's name and an axis. All those sizes must be equal."""
    sizes = [
        (parameter, tensor.shape[axis])
        for tensor, (parameter, axis) in zip(tensors, places, strict=True)
        if tensor is not None
    ]
    if any(size != sizes[0][1] for _, size in sizes):
        found = " and ".join(f"{size} in {parameter}" for parameter, size in sizes)
        raise InvalidArgument(f"the dimension {name} must have one size, but is {found}")
