"""Reshaping, joining, indexing and writing in place."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from farcall_vm.devices.access import frozen
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import (
    as_choice,
    as_number,
    as_numbers,
    as_output,
    wrapped,
)
from farcall_vm.kernels.arguments import numeric_target as numeric_target
from farcall_vm.kernels.declaring import (
    Syntax,
    host_kernel,
    host_kernels,
    numpy_kernels,
    tensor_kernel,
    value_kernel,
)


def _attribute(name: str) -> Syntax:
    return Syntax(f"{{dst}} = {{0}}.{name} if type({{0}}) is ndarray else {{call}}")


numpy_kernels("ndim", lambda a: ..., syntax=_attribute("ndim"))
numpy_kernels("size", lambda a, axis=None: ..., syntax=_attribute("size"))

numpy_kernels(
    "reshape", lambda a, shape, order="C", *, copy=None: ..., shares="view", host_from="copy"
)
numpy_kernels("ravel", lambda a, order="C": ..., shares="view")
numpy_kernels("swapaxes", lambda a, axis1, axis2: ..., shares="view")
numpy_kernels("moveaxis", lambda a, source, destination: ..., shares="view")
numpy_kernels("expand_dims", lambda a, axis: ..., shares="view")
numpy_kernels("squeeze flip", lambda a, axis=None: ..., shares="view")
numpy_kernels("fliplr flipud", lambda m: ..., shares="view")
numpy_kernels("atleast_1d atleast_2d atleast_3d", lambda a: ..., shares="view")
numpy_kernels("broadcast_to", lambda array, shape: ..., shares="view")
numpy_kernels("diagonal", lambda a, offset=0, axis1=0, axis2=1: ..., shares="view")
numpy_kernels("diag", lambda v, k=0: ..., shares="view")
numpy_kernels(
    "rollaxis", lambda a, axis, start=0: ..., shares="view", converters={"start": as_number}
)
numpy_kernels("rot90", lambda m, k=1, axes=(0, 1): ..., shares="view")
numpy_kernels("hsplit vsplit dsplit", lambda ary, indices_or_sections: ..., outputs=0, shares="any")
numpy_kernels("tril triu", lambda m, k=0: ...)
numpy_kernels(
    "split array_split", lambda ary, indices_or_sections, axis=0: ..., outputs=0, shares="any"
)

numpy_kernels(
    "concatenate stack",
    lambda arrays, axis=0, *, dtype=None, out=None, casting="same_kind": ...,
    host_from="out",
)
numpy_kernels(
    "hstack vstack", lambda tup, *, dtype=None, casting="same_kind": ..., host_from="dtype"
)
numpy_kernels("dstack column_stack", lambda tup: ...)
host_kernels("block", lambda arrays: ...)
host_kernels("resize", lambda a, new_shape: ...)
host_kernels("compress", lambda condition, a, axis=None, out=None: ...)
host_kernels("extract", lambda condition, arr: ...)
numpy_kernels("append", lambda arr, values, axis=None: ...)
numpy_kernels("insert", lambda arr, obj, values, axis=None: ...)
numpy_kernels("delete", lambda arr, obj, axis=None: ...)
numpy_kernels("roll", lambda a, shift, axis=None: ...)

# numpy's mode "empty" would show memory that nothing wrote.
_PAD_MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
_PAD_MODES += ["linear_ramp", "maximum", "mean", "median", "minimum"]


@value_kernel("shape", syntax=_attribute("shape"))
def shape(a: Any) -> Any:
    return a.shape if type(a) is np.ndarray else np.shape(a)


@tensor_kernel("transpose", shares="view")
def transpose(xp: Any, a: Any, axes: Any = None) -> Any:
    return a.transpose(axes) if type(a) is np.ndarray else xp.transpose(a, axes)


@tensor_kernel("take", host_from="out")
def take(
    xp: Any, a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise", out: Any = None
) -> Any:
    if mode == "raise" and out is None:
        return a.take(indices, axis) if type(a) is np.ndarray else xp.take(a, indices, axis)
    indices = wrapped(indices, np.size(a, axis if np.ndim(a) else None), mode)
    return xp.take(a, indices, axis, out=out, mode=mode)


@host_kernel("choose")
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    a = wrapped(a, len(choices), mode)
    if out is None:
        return np.choose(a, choices, mode=mode)
    # In some modes, numpy writes to its output as if that were dense, and so outside it.
    out[...] = np.choose(a, choices, out.copy(), mode)
    return out


def _check_copies(a: Any, copies: Any) -> None:
    """numpy's count of the result would wrap around, and it would write past what it allocates."""
    if copies * max(a.size, 1) >= 2**62:
        raise ValueError("array is too big")


@tensor_kernel("tile")
def tile(xp: Any, A: Any, reps: Any) -> Any:
    reps = tuple(reps) if isinstance(reps, Iterable) else (reps,)
    _check_copies(A := xp.asarray(A), math.prod(max(operator.index(n), 1) for n in reps))
    return xp.tile(A, reps)


@tensor_kernel("repeat")
def repeat(xp: Any, a: Any, repeats: Any, axis: Any = None) -> Any:
    most = repeats if type(repeats) is int else np.asarray(repeats, float).max(initial=0)
    _check_copies(a := xp.asarray(a), most)
    return a.repeat(repeats, axis)


@tensor_kernel("pad", host_from="end_values")
def pad(
    xp: Any,
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = None,
    stat_length: Any = None,
    reflect_type: Any = None,
) -> Any:
    if mode not in _PAD_MODES:
        raise InvalidArgument(f"pad: the mode is one of {', '.join(_PAD_MODES)}")
    given = {"end_values": end_values, "stat_length": stat_length, "reflect_type": reflect_type}
    options = {name: value for name, value in given.items() if value is not None}
    options |= {"constant_values": constant_values} if mode == "constant" else {}
    return xp.pad(array, pad_width, mode, **options)


@tensor_kernel("matrix_transpose", shares="view")
def matrix_transpose(xp: Any, x: Any) -> Any:
    if xp.ndim(x) < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {xp.ndim(x)}")
    return xp.swapaxes(x, -1, -2)


@tensor_kernel("unstack", outputs=0, shares="any")
def unstack(xp: Any, x: Any, *, axis: Any = 0) -> Any:
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(xp.moveaxis(x, axis, 0))


@tensor_kernel("broadcast_arrays", outputs=0, shares="any")
def broadcast_arrays(xp: Any, arrays: Any) -> Any:
    """Those that are stretched are read-only, as numpy means to make them."""
    arrays = [xp.asarray(each) for each in arrays]
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    return tuple(a if a.shape == shape else xp.broadcast_to(a, shape) for a in arrays)


@host_kernel("broadcast_shapes", outputs=0)
def broadcast_shapes(shapes: Any) -> Any:
    return np.broadcast_shapes(*shapes)


numpy_kernels(
    "trim_zeros",
    lambda filt, trim="fb", axis=None: ...,
    shares="any",
    host_from="axis",
    converters={"trim": as_choice},
)


@tensor_kernel("sliding_window_view", shares="view")
def sliding_window_view(xp: Any, x: Any, window_shape: Any, axis: Any = None) -> Any:
    x = numeric_target(xp.asarray(x))
    windows = xp.lib.stride_tricks.sliding_window_view(x, as_numbers(window_shape), axis)
    return frozen(_based_on(x, windows) if xp is np and windows.size else windows)


def _based_on(array: Any, view: Any) -> Any:
    """The view, with the `base` that tells a machine whose memory it is. numpy's hides that."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    memory = owner.ravel("K")
    if not np.may_share_memory(memory, owner):
        raise InvalidArgument("windows need a tensor that is dense in memory; pass a .copy()")
    offset = view.ctypes.data - memory.ctypes.data
    return np.ndarray(view.shape, view.dtype, memory.view(np.uint8), offset, view.strides)


@tensor_kernel("take_along_axis")
def take_along_axis(xp: Any, arr: Any, indices: Any, axis: Any = -1) -> Any:
    return xp.take_along_axis(arr, indices, axis)


@tensor_kernel("flatten")
def flatten(xp: Any, a: Any, order: str = "C") -> Any:
    return xp.asarray(a).flatten(order)


@value_kernel("dtype_of")
def dtype_of(a: Any) -> Any:
    return a.dtype


def _slice_index(a: Any, bounds: tuple[Any, Any, Any], axis: int) -> tuple[slice, ...]:
    if not -a.ndim <= axis < a.ndim:
        raise InvalidArgument(f"axis {axis} is out of range for a tensor of rank {a.ndim}")
    return (*[slice(None)] * (axis % a.ndim), slice(*map(as_number, bounds)))


@tensor_kernel("slice", shares="view")
def slice_axis(xp: Any, a: Any, start: Any, stop: Any, step: Any = 1, axis: int = 0) -> Any:
    return a[_slice_index(a, (start, stop, step), axis)]


@tensor_kernel("assign_slice", shares="view", writes=0)
def assign_slice(
    xp: Any, a: Any, value: Any, start: Any, stop: Any, step: Any = 1, axis: int = 0
) -> Any:
    numeric_target(a)[_slice_index(a, (start, stop, step), axis)] = value
    return a


@tensor_kernel("put_along_axis", outputs=0, writes=0)
def put_along_axis(xp: Any, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    xp.put_along_axis(numeric_target(arr), indices, values, axis)


@tensor_kernel("copyto", outputs=0, writes=0)
def copyto(xp: Any, dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    xp.copyto(numeric_target(dst), src, casting=casting, where=where)


def _writing(name: str) -> Any:
    return lambda target, *args, **options: getattr(np, name)(as_output(target), *args, **options)


host_kernels("fill_diagonal", lambda a, val, wrap=False: ..., _writing, outputs=0, writes=0)
host_kernels("putmask", lambda a, mask, values: ..., _writing, outputs=0, writes=0)
host_kernels("place", lambda arr, mask, vals: ..., _writing, outputs=0, writes=0)


@host_kernel("put", outputs=0, writes=0)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    np.put(as_output(a), wrapped(ind, a.size, mode), v, mode)


@tensor_kernel("fill", outputs=0, writes=0)
def fill(xp: Any, a: Any, value: Any) -> None:
    numeric_target(a).fill(value)
