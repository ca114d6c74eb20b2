"""Turns literals and captured Python values into constants, closures and records."""

from collections import deque
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.streaming import entry_yields
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.objects import classes
from farcall_vm.objects.containers import MAPS, flavour_of
from farcall_vm.objects.records import items_of
from farcall_vm.objects.values import ADT
from farcall_vm.script import arguments, callables, linking, objects
from farcall_vm.script.body import Body
from farcall_vm.script.captures import ARRAYS, dtype_text, is_literal, is_user_function
from farcall_vm.script.ir import Known
from farcall_vm.script.spellings import kernel_of


def load(body: Body, known: Known) -> int:
    """A register that holds the value."""
    if is_literal(known.value) or known.value is ABSENT:
        return _constant(body, known, known.value)
    if known.value is NotImplemented:
        return _constant(body, known, ABSENT)
    if id(known.value) not in body.hoisted:
        with body.aside(body.prologue, None, body.needs, 0):
            register = _build(body, known)
            body.emit("captured", [register], known, dst=register)
        body.hoisted[id(known.value)] = known, register
    return body.hoisted[id(known.value)][1]


def _constant(body: Body, known: Known, value: object) -> int:
    try:
        sort = None if isinstance(value, tuple | dict | ADT) else "tensor"
        return body.produce("constant", detail=body.program.constant(value), about=sort)
    except InvalidArgument as error:
        body.refuse(f"{known.name or 'this value'} cannot be a constant: {error}")


def _build(body: Body, known: Known) -> int:
    value, name = known.value, known.name
    if isinstance(value, np.generic):
        return _constant(body, known, value)
    if type(value) in ARRAYS:
        # Constants are row-major. The layout decides the order of sums, and so their rounding.
        if value.flags.f_contiguous and not value.flags.c_contiguous:
            return body.kernel("transpose", _constant(body, known, value.T))
        register = _constant(body, known, value)
        # A script that gets one object twice copies it once, so equal arrays need a view each.
        is_twin = body.program.is_twin(value)
        return body.kernel("op.getitem", register, Known(...)) if is_twin else register
    is_instance = classes.is_user_class(type(value)) and not isinstance(value, Executable)
    if is_instance and (hasattr(value, "_fields") or not isinstance(value, tuple)):
        return _instance(body, known)
    if isinstance(value, tuple):
        return _items(body, name, value)
    if type(value) in (list, set, frozenset, deque):
        bound = [Known(value.maxlen)] if type(value) is deque else []
        return body.kernel(f"op.{type(value).__name__}", _items(body, name, value), *bound)
    if type(value) in MAPS:
        return _mapping(body, known)
    if isinstance(value, ADT):
        return _constant(body, known, value)
    if isinstance(value, range | slice):
        bounds = map(Known, (value.start, value.stop, value.step))
        return body.kernel(f"op.{type(value).__name__}", *bounds)
    if value is Ellipsis:
        return body.kernel("op.ellipsis")
    if isinstance(value, np.dtype) or _is_number_type(value):
        return body.kernel("dtype", Known(dtype_text(body, value)))
    if kernel := kernel_of(value):
        return body.produce("closure", detail=kernel)
    if isinstance(value, Executable) or (type(value) is FunctionType and is_user_function(value)):
        if isinstance(value, Executable) and linking.is_linked(value) and not entry_yields(value):
            linking.link_as(body, value, name)
        return body.produce("closure", detail=body.program.function_for(body, value))
    if callable(value):
        return _callable(body, known)
    body.refuse(_why_not(name, value))


def _items(body: Body, name: str, values: Any) -> int:
    if all(map(is_literal, values)):
        return body.held(Known(tuple(values)))
    return body.produce("tuple", [Known(v, f"{name}[{i}]") for i, v in enumerate(values)])


def _mapping(body: Body, known: Known) -> int:
    value, flavour = known.value, flavour_of(known.value)
    if not flavour and {str, int}.issuperset(map(type, value)) and is_literal((*value.values(),)):
        return _constant(body, known, value)
    if flavour == "defaultdict function":
        body.refuse(f"{known.name} has a function as its factory; make it in the script")
    pairs = [
        body.produce("tuple", [Known(key, known.name), Known(item, f"{known.name}[{key!r}]")])
        for key, item in value.items()
    ]
    return body.kernel("op.dict", body.produce("tuple", pairs), Known(flavour))


def _instance(body: Body, known: Known) -> int:
    value = known.value
    try:
        kind = classes.describe(type(value))
    except InvalidArgument as error:
        if callable(value):
            return _callable(body, known)
        body.refuse(f"{known.name} cannot be a value in a script: {error}; read its attributes")
    is_tuple = isinstance(value, tuple)
    fields = (
        dict(zip(kind.fields, items_of(value), strict=True))
        if is_tuple
        else classes.fields_of(value)
    )
    operands = {name: Known(item, f"{known.name}.{name}") for name, item in fields.items()}
    return objects.new(body, objects.described(body, type(value)), operands, type(value))


def _callable(body: Body, known: Known) -> int:
    return callables.partial(body, known, known.name, arguments.Arguments([]))


def _is_number_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic | int | float | complex)


def _why_not(name: str, value: object) -> str:
    if isinstance(value, np.random.Generator):
        return (
            f"{name} is a random generator, whose state cannot be shared with a script; "
            "pass a seed and call np.random.default_rng inside"
        )
    if isinstance(value, ModuleType):
        return f"{name} cannot be used as a value in a script"
    return (
        f"{name} is of type {type(value).__name__}; a script captures only numbers, strings, "
        "numpy arrays, functions, executables, and containers and plain objects of those"
    )
