"""Reshaping, joining, indexing and writing in place."""

from typing import Any

import numpy as np

from farcall_vm.dtypes import STRING
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_number, is_array
from farcall_vm.kernels.declaring import numpy_kernels, tensor_kernel, value_kernel

numpy_kernels("ndim", lambda a: ...)
numpy_kernels("size", lambda a, axis=None: ...)

numpy_kernels("reshape", lambda a, shape, order="C": ..., shares="view")
numpy_kernels("ravel", lambda a, order="C": ..., shares="view")
numpy_kernels("swapaxes", lambda a, axis1, axis2: ..., shares="view")
numpy_kernels("moveaxis", lambda a, source, destination: ..., shares="view")
numpy_kernels("expand_dims", lambda a, axis: ..., shares="view")
numpy_kernels("squeeze flip", lambda a, axis=None: ..., shares="view")
numpy_kernels("fliplr flipud", lambda m: ..., shares="view")
numpy_kernels("atleast_1d atleast_2d", lambda a: ..., shares="view")
numpy_kernels("broadcast_to", lambda array, shape: ..., shares="view")
numpy_kernels("diagonal", lambda a, offset=0, axis1=0, axis2=1: ..., shares="view")
numpy_kernels("diag", lambda v, k=0: ..., shares="view")
numpy_kernels("tril triu", lambda m, k=0: ...)
numpy_kernels(
    "split array_split", lambda ary, indices_or_sections, axis=0: ..., outputs=0, shares="any"
)

numpy_kernels("concatenate stack", lambda arrays, axis=0, *, dtype=None: ...)
numpy_kernels("hstack vstack dstack column_stack", lambda tup: ...)
numpy_kernels("append", lambda arr, values, axis=None: ...)
numpy_kernels("insert", lambda arr, obj, values, axis=None: ...)
numpy_kernels("delete", lambda arr, obj, axis=None: ...)
numpy_kernels("tile", lambda A, reps: ...)
numpy_kernels("repeat", lambda a, repeats, axis=None: ...)
numpy_kernels("roll", lambda a, shift, axis=None: ...)
numpy_kernels("take", lambda a, indices, axis=None, *, mode="raise": ...)

# numpy's mode "empty" would show memory that nothing wrote.
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@value_kernel("shape")
def shape(a: Any) -> Any:
    return a.shape if type(a) is np.ndarray else np.shape(a)


@tensor_kernel("transpose", shares="view")
def transpose(xp: Any, a: Any, axes: Any = None) -> Any:
    return a.transpose(axes) if type(a) is np.ndarray else xp.transpose(a, axes)


@tensor_kernel("pad")
def pad(
    xp: Any, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Any:
    if mode not in _PAD_MODES:
        raise InvalidArgument(f"pad: the mode is one of {', '.join(_PAD_MODES)}")
    options = {"constant_values": constant_values} if mode == "constant" else {}
    return xp.pad(array, pad_width, mode, **options)


@tensor_kernel("meshgrid", outputs=0)
def meshgrid(xp: Any, vectors: Any, *, indexing: str = "xy") -> Any:
    return xp.meshgrid(*vectors, indexing=indexing)


@tensor_kernel("mgrid")
def mgrid(xp: Any, slices: Any) -> Any:
    return xp.asarray(np.mgrid[slices])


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


def numeric_target(a: Any) -> Any:
    """`a`, unless writing to it could put arbitrary objects in a tensor."""
    if not is_array(a):
        raise InvalidArgument(f"a value of type {type(a).__name__} cannot be written to")
    if a.dtype == STRING:
        raise InvalidArgument("a string tensor cannot be written to")
    return a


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


@tensor_kernel("fill", outputs=0, writes=0)
def fill(xp: Any, a: Any, value: Any) -> None:
    numeric_target(a).fill(value)
