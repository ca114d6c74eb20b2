"""Turns literals and captured Python values into constants and closures."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType, NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_dtype
from farcall_vm.kernels.library.control import ABSENT
from farcall_vm.objects.values import ADT
from farcall_vm.script import linking
from farcall_vm.script.ir import Known
from farcall_vm.script.spellings import kernel_of

if TYPE_CHECKING:
    from farcall_vm.script.body import Body

_ATOMS = (NoneType, bool, int, float, complex, str, bytes)
_ARRAYS = (np.ndarray, np.memmap)


def is_literal(value: object) -> bool:
    """Whether the value is immutable, and reads back from a constant exactly as it is."""
    return type(value) in _ATOMS or (type(value) is tuple and all(map(is_literal, value)))


def is_data(value: object) -> bool:
    return isinstance(value, (*_ATOMS, np.ndarray, np.generic, tuple, list, range))


def is_storable(value: object) -> bool:
    """Whether a constant can hold the value. It would make one array of two equal ones."""
    leaves = list(_leaves(value))
    arrays = {id(leaf): leaf for leaf in leaves if type(leaf) in _ARRAYS}.values()
    return len({(a.dtype, a.shape, a.tobytes()) for a in arrays}) == len(arrays) and all(
        type(leaf) in _ATOMS + _ARRAYS or isinstance(leaf, np.generic) for leaf in leaves
    )


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list):
        for member in value:
            yield from _leaves(member)
    else:
        yield value


def dtype_text(body: Body, spelling: Any) -> str | None:
    try:
        dtype = as_dtype(spelling)
    except InvalidArgument as error:
        body.refuse(str(error))
    return None if dtype is None else dtype.name


def load(body: Body, known: Known) -> int:
    """A register that holds the value."""
    if is_literal(known.value) or known.value is ABSENT:
        return _constant(body, known, known.value)
    if id(known.value) not in body.hoisted:
        ops, body.function.ops = body.function.ops, body.prologue
        register = _build(body, known)
        body.emit("captured", [register], known, dst=register)
        body.function.ops = ops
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
    if type(value) in _ARRAYS:
        # Constants are row-major. The layout decides the order of sums, and so their rounding.
        if value.flags.f_contiguous and not value.flags.c_contiguous:
            return body.kernel("transpose", _constant(body, known, value.T))
        register = _constant(body, known, value)
        # A script that gets one object twice copies it once, so equal arrays need a view each.
        is_twin = body.program.is_twin(value)
        return body.kernel("op.getitem", register, Known(...)) if is_twin else register
    if isinstance(value, tuple) or type(value) is list:
        if all(map(is_literal, value)):
            items: Any = Known(tuple(value))
        else:
            items = body.produce("tuple", [Known(v, f"{name}[{i}]") for i, v in enumerate(value)])
        return body.kernel("op.list", items) if type(value) is list else body.held(items)
    if type(value) is dict or isinstance(value, ADT):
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
    if isinstance(value, Executable) or is_user_function(value):
        linking.link_as(body, value, name)
        function = body.program.function_for(body, value)
        if function.is_generator:
            body.refuse(f"{name} is a generator, which a script can only call with `yield from`")
        return body.produce("closure", detail=function)
    body.refuse(_why_not(name, value))


def _is_number_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic | int | float | complex)


def is_user_function(value: object) -> bool:
    """Whether it is compiled from its source. numpy's, scipy's and Python's own are not."""
    if not isinstance(value, FunctionType):
        return False
    package = (value.__module__ or "").partition(".")[0]
    return package not in ("numpy", "scipy") and package not in sys.stdlib_module_names


def _why_not(name: str, value: object) -> str:
    if isinstance(value, np.random.Generator):
        return (
            f"{name} is a random generator, whose state cannot be shared with a script; "
            "pass a seed and call np.random.default_rng inside"
        )
    if isinstance(value, ModuleType) or callable(value):
        return f"{name} cannot be used as a value in a script"
    return (
        f"{name} is of type {type(value).__name__}; a script captures only numbers, strings, "
        "numpy arrays, functions, executables, and tuples and lists of those"
    )
