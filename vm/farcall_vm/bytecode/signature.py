"""What a function takes and returns, and binding a call's arguments to that."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, TypeAlias

import numpy as np

from farcall_vm.bytecode.executable import VMFuncInfo
from farcall_vm.dtypes import STRING, Array, DType, dtype_name, parse_dtype
from farcall_vm.errors import InvalidArgument

ValueKind: TypeAlias = Literal["any", "tensor", "sequence", "map"]
# A fixed size, a name, or nothing. Only fixed sizes are checked.
Dimension: TypeAlias = int | str | None


class _NoDefault(Enum):
    NO_DEFAULT = 0


NO_DEFAULT = _NoDefault.NO_DEFAULT
_PYTHON_DATA = (bool, int, float, complex, str, bytes, list, tuple, range)


@dataclass(frozen=True, slots=True)
class ValueSpec:
    """An input or output. For a sequence, `dtype` and `shape` describe each item."""

    name: str
    kind: ValueKind = "any"
    dtype: DType | None = None
    shape: tuple[Dimension, ...] | None = None
    optional: bool = False  # whether the value may be None
    default: Any = NO_DEFAULT
    # Whether a shape of () admits every shape. An executable sets this, and never stores it.
    any_rank: bool = field(default=False, repr=False, compare=False)
    _fixed: tuple[tuple[int, int], ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", parse_dtype(self.dtype))
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
        fixed = ((axis, n) for axis, n in enumerate(self.shape or ()) if isinstance(n, int))
        object.__setattr__(self, "_fixed", tuple(fixed))

    @property
    def has_default(self) -> bool:
        return self.default is not NO_DEFAULT

    @property
    def type_text(self) -> str:
        text = "any" if self.kind == "any" else _tensor_text(self.dtype, self.shape)
        if self.kind in ("sequence", "map"):
            text = self.kind if text == "tensor" else f"{self.kind} of {text}"
        return f"optional {text}" if self.optional else text

    def __str__(self) -> str:
        parts = [self.name] if self.name else []
        if self.kind != "any" or not parts:
            parts.append(self.type_text)
        return ": ".join(parts) + (f" = {reprlib.repr(self.default)}" if self.has_default else "")

    def accept(self, value: Any, function: str) -> Any:
        """The value to pass for this input of `function`, converted if it is Python data."""
        kind = self.kind
        if kind == "any" or (kind == "tensor" and type(value) is np.ndarray and self._fits(value)):
            return value
        if value is None and (self.optional or self.default is None):
            return None
        if kind == "tensor":
            return self._accept_tensor(value, function)
        if kind == "map" and isinstance(value, dict):
            return value
        if kind == "sequence" and isinstance(value, list | tuple):
            if self.dtype is None and self.shape is None:
                return list(value)
            return [self._accept_tensor(item, function, "an item of ") for item in value]
        raise self._refusal(function, _describe(value))

    def _fits(self, tensor: Any) -> bool:
        dtype = self.dtype
        if dtype is not None and tensor.dtype is not dtype and tensor.dtype != dtype:
            return False
        if self.shape is None:
            return True
        shape = tensor.shape
        for axis, size in self._fixed:
            if axis >= len(shape) or shape[axis] != size:
                return False
        return len(shape) == len(self.shape) or self.any_rank

    def _accept_tensor(self, value: Any, function: str, part: str = "") -> Any:
        if isinstance(value, np.ndarray | np.str_ | np.bytes_):
            value = np.asarray(value)
            value = value.astype(parse_dtype(value.dtype), copy=False)
        elif isinstance(value, np.generic):  # stays a scalar, which behaves unlike a 0-d array
            if parse_dtype(value.dtype) != self.dtype and self.dtype is not None:
                return self._accept_tensor(value.item(), function, part)
        elif isinstance(value, _PYTHON_DATA):
            try:
                value = convert_data(value, self.dtype)
            except (TypeError, ValueError, OverflowError) as error:
                came = f"{part}{_describe(value)}"
                raise self._refusal(function, came, f" ({error})") from None
            value.setflags(write=False)  # What a kernel wrote here would reach nobody.
        if not _is_tensor(value) or not self._fits(value):
            raise self._refusal(function, part + _describe(value))
        return value

    def _refusal(self, function: str, came: str, detail: str = "") -> InvalidArgument:
        return InvalidArgument(
            f"{function}: input {self.name!r} must be {self.type_text}, but {came} came{detail}"
        )


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: tuple[ValueSpec, ...] = ()
    outputs: tuple[ValueSpec, ...] = ()

    def with_loose_scalars(self) -> "Signature":
        inputs = [replace(spec, any_rank=spec.shape == ()) for spec in self.inputs]
        return Signature(tuple(inputs), self.outputs)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"({inputs}) -> ({outputs})" if self.outputs else f"({inputs})"


def bind(
    info: VMFuncInfo,
    signature: Signature | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
) -> list[Any]:
    """One checked value for each parameter, or `InvalidArgument`."""
    if kwargs or len(args) != info.num_args:
        if info.num_args < 0:
            if kwargs:
                raise InvalidArgument(f"{info.name} takes its arguments by position only")
            return list(args)
        args = _arrange(info, signature, args, kwargs or {})
    if signature is None:
        return list(args)
    name = info.name
    return [spec.accept(value, name) for spec, value in zip(signature.inputs, args)]  # noqa: B905


def after_captured(
    count: int, info: VMFuncInfo, signature: Signature | None
) -> tuple[VMFuncInfo, Signature | None]:
    """The parameters that a closure leaves to its caller."""
    if info.num_args < 0:
        return info, None
    rest = replace(info, num_args=info.num_args - count, param_names=info.param_names[count:])
    return rest, signature and replace(signature, inputs=signature.inputs[count:])


def _arrange(
    info: VMFuncInfo, signature: Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    specs = signature.inputs if signature else ()
    names = info.param_names or tuple(spec.name for spec in specs)
    takes = f"{info.name} takes {info.num_args} argument{'' if info.num_args == 1 else 's'}"
    if names:
        takes += f" ({', '.join(names)})"
    if len(args) > info.num_args or not (names or kwargs):
        raise InvalidArgument(f"{takes}, but {len(args) + len(kwargs)} came")

    positions = {name: position for position, name in enumerate(names)}
    values = [*args, *[NO_DEFAULT] * (len(names) - len(args))]
    if len(args) < len(names) and names[-1].startswith("**"):
        values[-1] = {name: value for name, value in kwargs.items() if name not in positions}
        kwargs = {name: value for name, value in kwargs.items() if name in positions}
    for name, value in kwargs.items():
        if name not in positions:
            raise InvalidArgument(f"{takes}, and none is named {name!r}")
        if positions[name] < len(args):
            raise InvalidArgument(f"{takes}, but {name!r} came both by position and by name")
        values[positions[name]] = value
    for position, spec in enumerate(specs):
        if values[position] is NO_DEFAULT:
            values[position] = spec.default
    if missing := [name for name, value in zip(names, values, strict=True) if value is NO_DEFAULT]:
        raise InvalidArgument(
            f"{takes}, but {len(args) + len(kwargs)} came; missing: {', '.join(missing)}"
        )
    return values


def convert_data(data: Any, dtype: DType | None) -> Array:
    """Python data as a tensor. Floats may be rounded, but no other value may change."""
    found = np.array(data)
    if found.dtype.kind in "US" and (dtype is None or dtype == STRING):
        strings = np.array(data, STRING)
        if len({type(item) for item in strings.flat}) > 1:
            raise TypeError("it mixes strings with other values")
        return strings
    if found.dtype.kind in "OUS":
        raise TypeError("it holds something other than numbers of at most 64 bits")
    if dtype is None or found.size == 0:
        return np.array(data, dtype)
    if dtype == STRING or (found.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"it holds {found.dtype} numbers")
    if found.dtype.kind == "f" and dtype.kind in "iu":
        found = np.array(data, object)  # numpy rounds [2**63, 1] and [2**60 + 1, 2.0] to floats
    with np.errstate(all="ignore"):
        converted = found.astype(dtype)
    if dtype.name.startswith(("int", "uint", "bool")):
        kept = converted.astype(found.dtype) == found
        kept &= (converted < 0) == (found < 0)
    else:
        kept = np.isfinite(converted) | ~np.isfinite(found)
    if not kept.all():
        raise ValueError(f"{dtype.name} cannot hold {found[~kept].flat[0]}")
    return converted


def _is_tensor(value: object) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")


def _tensor_text(dtype: DType | None, shape: Sequence[Dimension] | None) -> str:
    text = "tensor" if dtype is None else dtype_name(dtype)
    if shape is None:
        return text
    return f"{text}[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _describe(value: Any) -> str:
    if _is_tensor(value):
        return _tensor_text(value.dtype, value.shape)
    return "None" if value is None else f"a value of type {type(value).__name__}"
