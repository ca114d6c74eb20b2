"""Reads the dtypes and shapes given to `script(inputs=...)`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from farcall_vm.bytecode.signature import Dimension, ValueSpec
from farcall_vm.errors import InvalidArgument

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any]

_TYPE = re.compile(r"\s*(\w+)\s*(?:\[(.*)\])?\s*", re.DOTALL)
_FORMS = 'a dtype, a (dtype, shape) pair or text such as "float32[batch, 3]"'


def read_inputs(function: str, names: Sequence[str], inputs: Inputs | None) -> dict[str, ValueSpec]:
    """The declared parameters, by name. None leaves a parameter open."""
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping):
        if not isinstance(inputs, list | tuple):
            raise InvalidArgument(f"inputs is a dict by parameter name or a list, not {inputs!r}")
        if len(inputs) > len(names):
            raise InvalidArgument(
                f"inputs has {len(inputs)} entries, but {function} takes ({', '.join(names)})"
            )
        inputs = dict(zip(names, inputs, strict=False))
    specs = {}
    for name, declared in inputs.items():
        if name not in names:
            raise InvalidArgument(
                f"inputs names {name!r}, but {function} takes ({', '.join(names)})"
            )
        try:
            if declared is not None:
                specs[name] = read_spec(name, declared)
        except InvalidArgument as error:
            raise InvalidArgument(f"{function}: the input {name!r}: {error}") from None
    return specs


def read_spec(name: str, declared: Any) -> ValueSpec:
    dtype: Any
    match declared:
        case str() if found := _TYPE.fullmatch(declared):
            dtype, sizes = found.groups()
            shape = None if sizes is None else [size.strip() for size in sizes.split(",")]
            if shape and not shape[-1]:
                shape.pop()
            dtype = None if dtype == "tensor" else dtype
        case (dtype, list() | tuple() | None as shape):
            pass
        case np.dtype() | type():
            dtype, shape = declared, None
        case _:
            raise InvalidArgument(f"wanted {_FORMS}, got {declared!r}")
    return ValueSpec(name, "tensor", dtype, None if shape is None else tuple(map(_size, shape)))


def _size(size: object) -> Dimension:
    if size is None or size in ("?", "-1", -1):
        return None
    if isinstance(size, int | np.integer | str) and str(size).isdecimal():
        return int(size)
    if isinstance(size, str) and size.isidentifier():
        return size
    raise InvalidArgument(f"a dimension is a size, a name or None, not {size!r}")
