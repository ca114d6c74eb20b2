"""Quantiles, correlations and histograms."""

from farcall_vm.kernels.declaring import host_kernels, numpy_kernels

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
)  # fmt: skip
numpy_kernels("corrcoef", lambda x, y=None, rowvar=True, *, dtype=None: ..., host_from="dtype")

numpy_kernels("digitize", lambda x, bins, right=False: ...)
numpy_kernels("bincount", lambda x, weights=None, minlength=0: ...)
# Edges that are given come back themselves.
host_kernels(
    "histogram",
    lambda a, bins=10, range=None, density=None, weights=None: ...,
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
