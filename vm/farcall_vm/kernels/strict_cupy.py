"""CuPy, made to refuse wherever it would silently differ from numpy."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from farcall_vm.devices.access import frozen
from farcall_vm.kernels.declaring import Function
from farcall_vm.kernels.library.elementwise import HOST_BINARY, HOST_UNARY

# How CuPy says that it lacks something, or that arguments are wrong. CUDA's errors are not here.
REFUSALS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
)


def _require(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _has_numbers(a: Any, axis: Any = None, **options: Any) -> Any:
    return (a == a).any(axis).all()


def _is_rising(vector: Any) -> Any:
    return (vector[1:] >= vector[:-1]).all()


def _no_negative_integers(base: Any, exponent: Any, *args: Any, **options: Any) -> Any:
    kinds = {getattr(x, "dtype", np.dtype(type(x))).kind for x in (base, exponent)}
    return not kinds <= set("biu") or not np.any(exponent < 0)


def _is_inexact(a: Any, dtype: Any = None, **options: Any) -> bool:
    return dtype is None or dtype.kind not in "biu"


def _has_quantiles(a: Any, q: Any) -> Any:
    is_plain = a.size and a.dtype.kind in "iuf"
    return is_plain and np.min(q) >= 0 and np.max(q) <= 1 and (a == a).all()


# When CuPy's function gives numpy's result.
_CONDITIONS: dict[str, Function] = {
    **dict.fromkeys(["nanargmax", "nanargmin"], _has_numbers),
    **dict.fromkeys(["mean", "nanmean", "std", "var"], _is_inexact),
    **dict.fromkeys(["split", "array_split"], lambda a, n, **_: np.ndim(n) or n > 0),
    **dict.fromkeys(["degrees", "radians", "round"], lambda x, *_, **__: x.dtype != bfloat16),
    **dict.fromkeys(f"{HOST_UNARY} {HOST_BINARY}".split(), lambda *_, **__: False),
    "convolve": lambda a, v, **_: a.ndim == v.ndim == 1,
    "digitize": lambda x, bins, **_: _is_rising(bins),
    "kron": lambda a, b: a.ndim and b.ndim,
    "pad": lambda a, width, mode, **_: mode in ("constant", "edge", "reflect", "symmetric", "wrap"),
    "percentile": lambda a, q, **_: _has_quantiles(a, np.divide(q, 100)),
    "power": _no_negative_integers,
    "quantile": lambda a, q, **_: _has_quantiles(a, q),
    "reciprocal": lambda x, *_, **__: x.dtype.kind not in "biu",
    **dict.fromkeys(["median", "unique"], lambda a, **_: a.ndim),
}


class StrictCupy:
    """The array module that kernels are built with for a GPU. What is not here is CuPy's own."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._any_outside = cupy.ReductionKernel(
            "T index, int64 low, int64 high",
            "bool outside",
            "(long long)index < low || (long long)index >= high",
            "a || b",
            "outside = a",
            "false",
            "farcall_any_outside",
        )
        self.linalg = SimpleNamespace(**vars(cupy.linalg))
        for name in ("cholesky", "inv", "solve"):
            setattr(self.linalg, name, _raising_if_singular(getattr(cupy.linalg, name)))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._cupy, name, lambda *args, **options: _require(False))
        if name not in _CONDITIONS:
            return function

        def checked(*args: Any, **options: Any) -> Any:
            _require(_CONDITIONS[name](*args, **options))
            return function(*args, **options)

        return checked

    def operator(self, name: str, function: Function) -> Function:
        def power(a: Any, b: Any) -> Any:
            _require(_no_negative_integers(a, b))
            return function(a, b)

        def multiply_into(a: Any, b: Any) -> Any:
            product = self.matmul(a, b)
            _require(product.shape == a.shape)
            self.copyto(a, product)
            return a

        forms: dict[str, Function] = {"matmul": self.matmul, "imatmul": multiply_into}
        return power if name in ("pow", "ipow") else forms.get(name, function)

    def matmul(self, x1: Any, x2: Any, out: Any = None) -> Any:
        """numpy multiplies bfloat16 matrices into float32."""
        x1, x2 = (x.astype(np.float32) if x.dtype == bfloat16 else x for x in (x1, x2))
        return self._cupy.matmul(x1, x2, out=out)

    # CuPy widens bfloat16 in these three.
    def where(self, condition: Any, x: Any, y: Any) -> Any:
        chosen = self._cupy.where(condition, x, y)
        return chosen.astype(self._cupy.result_type(x, y), copy=False)

    def tril(self, m: Any, k: int = 0) -> Any:
        return self._cupy.tril(m, k).astype(m.dtype, copy=False)

    def triu(self, m: Any, k: int = 0) -> Any:
        return self._cupy.triu(m, k).astype(m.dtype, copy=False)

    def allclose(self, *args: Any, **options: Any) -> bool:
        return bool(self._cupy.allclose(*args, **options))

    def array_equal(self, *args: Any, **options: Any) -> bool:
        return bool(self._cupy.array_equal(*args, **options))

    def broadcast_to(self, array: Any, shape: Any) -> Any:
        return frozen(self._cupy.broadcast_to(array, shape))

    def diagonal(self, a: Any, **options: Any) -> Any:
        return frozen(self._cupy.diagonal(a, **options))

    def diag(self, v: Any, k: int = 0) -> Any:
        return self.diagonal(v, offset=k) if v.ndim == 2 else self._cupy.diag(v, k)

    def sort_in_place(self, a: Any, axis: Any = -1, reverse: Any = False, key: Any = None) -> None:
        _require(not reverse and key is None)
        a.sort(axis)

    def copyto(self, dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
        mask = None if where is True else self._apart(where, dst)
        self._cupy.copyto(dst, self._apart(src, dst), casting, mask)

    def getitem(self, a: Any, key: Any) -> Any:
        parts = self._checked_key(a, key)
        item = a[parts]
        return item if item.ndim or any(part is ... for part in parts) else item.get()[()]

    def setitem(self, a: Any, key: Any, value: Any) -> None:
        parts = tuple(self._apart(part, a) for part in self._checked_key(a, key))
        if not isinstance(value, self._cupy.ndarray):
            converted = np.empty((), a.dtype)
            converted[()] = value
            value = converted[()]
        elif value.size > 1:
            # Of several writes to one element, numpy keeps the last and a GPU any.
            _require(not self._repeats(a, parts))
        a[parts] = self._apart(value, a)

    def take(self, a: Any, indices: Any, axis: Any = None) -> Any:
        indices = self._cupy.asarray(indices)
        self._check_bounds(indices, a.size if axis is None else a.shape[axis])
        return a.take(indices, axis)

    def take_along_axis(self, arr: Any, indices: Any, axis: Any) -> Any:
        self._check_bounds(indices, arr.size if axis is None else arr.shape[axis])
        return self._cupy.take_along_axis(arr, indices, axis)

    def put_along_axis(self, arr: Any, indices: Any, values: Any, axis: Any) -> None:
        _require(indices.ndim == arr.ndim and indices.dtype.kind in "iu")
        key = list(self._cupy.ix_(*map(self._cupy.arange, arr.shape)))
        key[axis] = indices
        self.setitem(arr, tuple(key), values)

    def delete(self, arr: Any, obj: Any, axis: Any = None) -> Any:
        if isinstance(obj, self._cupy.ndarray) and obj.dtype != bool:
            self._check_bounds(obj, arr.size if axis is None else arr.shape[axis])
        return self._cupy.delete(arr, obj, axis)

    def _apart(self, value: Any, target: Any) -> Any:
        """numpy reads all of a source before it writes."""
        is_tensor = isinstance(value, self._cupy.ndarray)
        return value.copy() if is_tensor and self._cupy.may_share_memory(value, target) else value

    def _checked_key(self, a: Any, key: Any) -> tuple[Any, ...]:
        parts = tuple(
            self._cupy.asarray(part)
            if isinstance(part, list | tuple | range | np.ndarray)
            else part
            for part in (key if isinstance(key, tuple) else [key])
        )
        for indices, size in self._index_tensors(a, parts):
            if indices.dtype != bool:
                self._check_bounds(indices, size)
        return parts

    def _check_bounds(self, indices: Any, size: int) -> None:
        """CuPy wraps an index around."""
        lowest = -size if indices.dtype.kind == "i" else 0
        _require(indices.dtype.kind in "iu" and not self._any_outside(indices, lowest, size))

    def _index_tensors(self, a: Any, parts: tuple[Any, ...]) -> list[tuple[Any, int]]:
        """Each tensor in the key, with the size of the first axis that it indexes."""
        widths = list(map(_width, parts))
        found, axis = [], 0
        for part, width in zip(parts, widths, strict=True):
            if isinstance(part, self._cupy.ndarray) and width:
                found.append((part, a.shape[axis]))
            axis += a.ndim - sum(widths) if part is ... else width
        return found

    def _repeats(self, a: Any, parts: tuple[Any, ...]) -> bool:
        """Whether the key may name an element twice."""
        tensors = self._index_tensors(a, parts)
        if not tensors or any(indices.dtype == bool for indices, _ in tensors):
            return False
        places: Any = 0
        for indices, size in tensors:
            places = places * size + indices.astype(np.int64) % size
        return places.size > 1 and bool(self._cupy.unique(places).size < places.size)


def _width(part: Any) -> int:
    """How many axes a part of a key indexes."""
    if isinstance(part, bool) or getattr(part, "dtype", None) == np.bool_:
        return np.ndim(part)
    return 0 if part is None or part is ... else 1


def _raising_if_singular(function: Function) -> Function:
    def call(*args: Any) -> Any:
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            return function(*args)

    return call


strict_cupy = functools.cache(StrictCupy)
