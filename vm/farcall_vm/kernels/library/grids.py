"""Grids of indices, numpy's indexing helpers, and walks over a tensor's elements."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from farcall_vm.devices.access import on_host
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import (
    TensorLike,
    as_numbers,
    as_output,
    check_plain,
    checked_elements,
    is_array,
)
from farcall_vm.kernels.declaring import (
    host_kernel,
    host_kernels,
    numpy_kernels,
    tensor_kernel,
    value_kernel,
)

host_kernels("indices", lambda dimensions, dtype=None, sparse=False: ..., outputs=0)
host_kernels("diag_indices", lambda n, ndim=2: ..., outputs=0)
host_kernels("diag_indices_from", lambda arr: ..., outputs=0)
host_kernels("tril_indices triu_indices", lambda n, k=0, m=None: ..., outputs=2)
host_kernels("tril_indices_from triu_indices_from", lambda arr, k=0: ..., outputs=2)
host_kernels(
    "ravel_multi_index",
    lambda multi_index, dims, mode="raise", order="C": ...,
    converters={"mode": None},
)
numpy_kernels("unravel_index", lambda indices, shape, order="C": ..., outputs=0, host_from="order")


@tensor_kernel("meshgrid", outputs=0, host_from="sparse")
def meshgrid(xp: Any, vectors: Any, *, indexing: str = "xy", sparse: Any = False) -> Any:
    return xp.meshgrid(*vectors, indexing=indexing, sparse=sparse)


@host_kernel("meshgrid_views", outputs=0, shares="any")
def meshgrid_views(
    vectors: Any, *, indexing: Any = "xy", sparse: Any = False, copy: Any = False
) -> Any:
    """`meshgrid`, whose results are views of the vectors unless `copy` is true."""
    return np.meshgrid(*vectors, indexing=indexing, sparse=sparse, copy=copy)


@tensor_kernel("mgrid")
def mgrid(xp: Any, slices: Any) -> Any:
    return xp.asarray(np.mgrid[slices])


@host_kernel("ogrid", outputs=0)
def ogrid(slices: Any) -> Any:
    return np.ogrid[slices]


@host_kernel("ix_", outputs=0, shares="any")
def open_mesh(vectors: Any) -> Any:
    return np.ix_(*vectors)


def _parts(key: Any) -> tuple[Any, ...]:
    """Given only a string, numpy would look its words up among the caller's variables."""
    parts = key if isinstance(key, tuple) else (key,)
    if isinstance(key, str) or any(isinstance(part, str) and part in "rc" for part in parts):
        raise InvalidArgument("r_ and c_ cannot make an np.matrix; use np.block")
    return parts


host_kernel("r_")(lambda key: np.r_[_parts(key)])
host_kernel("c_")(lambda key: np.c_[_parts(key)])
value_kernel("index_exp", shares="holder")(lambda key: key if isinstance(key, tuple) else (key,))


@value_kernel("ndindex")
def all_indices(shape: Any) -> Iterator[tuple[int, ...]]:
    sizes = as_numbers(shape)
    sizes = sizes if isinstance(sizes, tuple | list) else (sizes,)
    if any(size < 0 for size in sizes):
        raise ValueError("negative dimensions are not allowed")
    return itertools.product(*map(range, sizes))


class Flat(TensorLike):
    """What `a.flat` gives: the elements in row-major order, on any device."""

    def __init__(self, array: Any) -> None:
        self._array, self._position = array, 0

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Any:
        if self._position >= len(self):
            raise StopIteration
        self._position += 1
        if type(array := self._array) is np.ndarray:
            return array.flat[self._position - 1]
        return on_host(array[np.unravel_index(self._position - 1, array.shape)])[()]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if (host := on_host(self._array)) is not self._array:
            host.flags.writeable = False  # A write to it would not reach the device.
        return np.asarray(host.flatten() if copy else host.flat, dtype)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __lt__(self, other: Any) -> Any:
        return np.asarray(self) < other

    def __le__(self, other: Any) -> Any:
        return np.asarray(self) <= other

    def __gt__(self, other: Any) -> Any:
        return np.asarray(self) > other

    def __ge__(self, other: Any) -> Any:
        return np.asarray(self) >= other

    def __getitem__(self, key: Any) -> Any:
        check_plain("flat", [key])
        self._position = 0  # as in numpy
        return on_host(self._array).flat[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        check_plain("flat", [key, value])
        self._position = 0
        host = on_host(array := as_output(self._array))
        host.flat[key] = on_host(value)
        if host is not array:
            moved = type(array)(array.shape, array.dtype)
            moved.set(np.ascontiguousarray(host).reshape(array.shape))
            array[...] = moved


@value_kernel("flat", shares="view")
def flat(a: Any) -> Flat:
    if not (is_array(a) or isinstance(a, np.generic)):
        raise InvalidArgument(f"a value of type {type(a).__name__} has no attribute flat")
    return Flat(checked_elements(a) if is_array(a) else np.asarray(a))


@value_kernel("ndenumerate", shares="holder")
def with_indices(arr: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    check_plain("ndenumerate", [arr])
    arr = arr if is_array(arr) else np.asarray(arr)
    return zip(all_indices(arr.shape), flat(arr), strict=True)
