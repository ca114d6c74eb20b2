"""Quantiles, correlations and histograms."""

from typing import Any

import numpy as np

from farcall_vm.kernels.declaring import host_kernels, numpy_kernels

_MANY_VALUES = 4096  # Fewer are left to numpy's own functions.
_BLOCK = 65536  # as in numpy's histogram, so that weights add up to the same bits


def _is_real(a: Any) -> bool:
    return type(a) is np.ndarray and a.dtype.isnative and a.dtype.char in "bBhHiIlLqQfd"


def _covariance(m: Any, rowvar: Any = True, **options: Any) -> Any:
    """numpy's, with fewer passes over memory."""
    is_plain = _is_real(m) and m.ndim == 2 and type(rowvar) is bool and not options
    if not (is_plain and m.size >= _MANY_VALUES and min(m.shape) > 1):
        return np.cov(m, rowvar=rowvar, **options)
    x = np.asarray(m if rowvar else m.T, np.float64)
    x = x - np.add.reduce(x, 1, keepdims=True) / x.shape[1]
    result = x @ x.T
    result *= 1 / (x.shape[1] - 1)
    return result


def _histogram(a: Any, bins: Any = 10, **options: Any) -> Any:
    """numpy's. For equal bins it finds each value's nearest edge, and then its side of that."""
    bounds, weights = options.get("range"), options.get("weights")
    if not (
        (_is_real(a) and a.size >= _MANY_VALUES and type(bins) is int)
        and (weights is None or (_is_real(weights) and weights.shape == a.shape))
        and (bounds is None or (type(bounds) is tuple and {*map(type, bounds)} <= {int, float}))
        and type(options.get("density", False)) is bool
    ):
        return np.histogram(a, bins, **options)
    edges = np.histogram_bin_edges(values := a.ravel(), bins, bounds)
    first, last = float(edges[0]), float(edges[-1])
    reach = max(abs(first), abs(last), 1e-30)
    # Rounding must be far too small to carry a value across half a bin.
    if not (reach < 2**52 and 100 * float(np.finfo(edges.dtype).eps) * reach * bins < last - first):
        return np.histogram(a, bins, **options)
    scale, lower = bins / (last - first), np.append(edges[:-1], edges.dtype.type(np.inf))
    counts = np.zeros(bins, np.intp if weights is None else weights.dtype)
    weights = None if weights is None else weights.ravel()
    for start in range(0, len(values), _BLOCK):
        x = values[start : start + _BLOCK].astype(edges.dtype, copy=False)
        w = None if weights is None else weights[start : start + _BLOCK]
        if bounds is not None and not (inside := (x >= first) & (x <= last)).all():
            x, w = x[inside], None if w is None else w[inside]
        places = x - (first - 0.5 / scale)
        places *= scale
        places = places.astype(np.intp)
        places -= x < lower.take(places, mode="clip")
        counts += np.bincount(places, w, bins).astype(counts.dtype, copy=False)
    if options.get("density"):
        return counts / np.diff(edges).astype(float) / counts.sum(), edges
    return counts, edges


numpy_kernels(
    "quantile percentile",
    lambda a, q, axis=None, *, keepdims=False, out=None, method="linear", weights=None: ...,
    host_from="out",
)
host_kernels(
    "nanquantile nanpercentile",
    lambda a, q, axis=None, out=None, *, method="linear", keepdims=False, weights=None: ...,
)
numpy_kernels(
    "average",
    lambda a, axis=None, weights=None, *, keepdims=False, returned=False: ...,
    host_from="returned",
)
numpy_kernels(
    "cov",
    lambda m, y=None, rowvar=True, bias=False, ddof=None, fweights=None, aweights=None,
    *, dtype=None: ...,
    host_from="bias",
    on_cpu=_covariance,
)  # fmt: skip
numpy_kernels("corrcoef", lambda x, y=None, rowvar=True, *, dtype=None: ..., host_from="dtype")

numpy_kernels("digitize", lambda x, bins, right=False: ...)
numpy_kernels("bincount", lambda x, weights=None, minlength=0: ...)
# Edges that are given come back themselves.
host_kernels(
    "histogram",
    lambda a, bins=10, range=None, density=None, weights=None: ...,
    lambda _: _histogram,
    outputs=0,
    shares="any",
)
host_kernels(
    "histogram2d",
    lambda x, y, bins=10, range=None, density=None, weights=None: ...,
    outputs=0,
    shares="any",
)
host_kernels(
    "histogramdd",
    lambda sample, bins=10, range=None, density=None, weights=None: ...,
    outputs=0,
    shares="any",
)
host_kernels("histogram_bin_edges", lambda a, bins=10, range=None, weights=None: ..., shares="any")
