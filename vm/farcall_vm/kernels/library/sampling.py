"""numpy's own random draws. They are made on the host, so a seed means the same on any device."""

import functools
import inspect
import operator
from typing import Any

import numpy as np

from farcall_vm.devices.access import on_host
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_number, as_numbers, as_output
from farcall_vm.kernels.declaring import (
    Function,
    host_kernel,
    host_kernels,
    tensor_kernel,
    value_kernel,
)

# For the last parameter of a draw that, in the older generator, rejects every sample beyond it.
_LEGACY_LIMITS = {"zipf": 1024.0, "vonmises": 1e15}


def _seed(seed: Any) -> Any:
    seed = as_numbers(seed)
    # numpy flattens nested seeds by recursion in C, with no limit.
    return [operator.index(part) for part in seed] if isinstance(seed, tuple | list) else seed


@value_kernel("random.default_rng")
def default_rng(seed: Any = None) -> np.random.Generator:
    return np.random.default_rng(_seed(seed))


@value_kernel("random.RandomState")
def legacy_generator(seed: Any = None) -> np.random.RandomState:
    # It takes a tensor of one element for a number, which gives other draws than a list of one.
    return np.random.RandomState(_seed(as_number(seed)))


def _generator(rng: Any) -> Any:
    """InvokePacked passes only tensors, so a seed may stand in for a generator."""
    if rng is None:
        raise InvalidArgument("a draw needs a generator or a seed")
    is_generator = isinstance(rng, np.random.Generator | np.random.RandomState)
    return rng if is_generator else default_rng(as_number(rng))


def _draw(method: str, rng: Any, /, *args: Any, **options: Any) -> Any:
    if type(rng) is np.random.RandomState and method in _LEGACY_LIMITS:
        most = _LEGACY_LIMITS[method]
        if np.any(np.asarray(args[-1]) > most):
            raise InvalidArgument(f"RandomState.{method} never ends past {most:g}; use default_rng")
    drawn = getattr(_generator(rng), method)(*args, **options)
    # Between no bounds, numpy gives as many unwritten integers as `size` asks for.
    if method in ("integers", "randint") and type(drawn) is np.ndarray and drawn.size:
        bounds: Any = args[0], options.get("high")
        if any(type(bound) is not int and not np.size(bound) for bound in bounds):
            raise ValueError("the bounds of the integers are empty")
    return drawn


def _draws(method: str, stub: Function, **traits: Any) -> None:
    def draw(xp: Any, rng: Any, *args: Any, **options: Any) -> Any:
        options = {name: on_host(value) for name, value in options.items()}
        drawn = _draw(method, rng, *map(on_host, args), **options)
        return xp.asarray(drawn) if isinstance(drawn, np.ndarray) else drawn

    draw.__signature__ = inspect.signature(stub)  # type: ignore[attr-defined]
    tensor_kernel(f"random.{method}", **traits)(draw)


_draws("random", lambda xp, rng, size=None, dtype=None, out=None: ..., host_from="out")
_draws("standard_normal", lambda xp, rng, size=None, dtype=None, out=None: ..., host_from="out")
_draws("integers", lambda xp, rng, low, high=None, size=None, dtype=None, endpoint=False: ...)
_draws("normal", lambda xp, rng, loc=0.0, scale=1.0, size=None: ...)
_draws("gumbel", lambda xp, rng, loc=0.0, scale=1.0, size=None: ...)
_draws("uniform", lambda xp, rng, low=0.0, high=1.0, size=None: ...)
_draws("exponential", lambda xp, rng, scale=1.0, size=None: ...)
_draws("choice", lambda xp, rng, a, size=None, replace=True, p=None, axis=0, shuffle=True: ...)
_draws("permutation", lambda xp, rng, x, axis=0: ...)


def _method(name: str) -> Function:
    return functools.partial(_draw, name.removeprefix("random."))


def _distributions(names: str, stub: Function, **traits: Any) -> None:
    names = " ".join(f"random.{name}" for name in names.split())
    host_kernels(
        names, stub, _method, converters={"n": None, "shape": None, "mode": None}, **traits
    )


_distributions("standard_cauchy random_sample", lambda rng, size=None: ...)
_distributions("pareto power weibull zipf", lambda rng, a, size=None: ...)
_distributions("chisquare standard_t", lambda rng, df, size=None: ...)
_distributions("geometric logseries", lambda rng, p, size=None: ...)
_distributions("binomial negative_binomial", lambda rng, n, p, size=None: ...)
_distributions("laplace logistic", lambda rng, loc=0.0, scale=1.0, size=None: ...)
_distributions("beta", lambda rng, a, b, size=None: ...)
_distributions("dirichlet", lambda rng, alpha, size=None: ...)
_distributions("f", lambda rng, dfnum, dfden, size=None: ...)
_distributions("gamma", lambda rng, shape, scale=1.0, size=None: ...)
_distributions("hypergeometric", lambda rng, ngood, nbad, nsample, size=None: ...)
_distributions("lognormal", lambda rng, mean=0.0, sigma=1.0, size=None: ...)
_distributions("multinomial", lambda rng, n, pvals, size=None: ...)
_distributions(
    "multivariate_hypergeometric", lambda rng, colors, nsample, size=None, method="marginals": ...
)
_distributions(
    "multivariate_normal",
    lambda rng, mean, cov, size=None, check_valid="warn", tol=1e-08, *, method="svd": ...,
)
_distributions("noncentral_chisquare", lambda rng, df, nonc, size=None: ...)
_distributions("noncentral_f", lambda rng, dfnum, dfden, nonc, size=None: ...)
_distributions("permuted", lambda rng, x, *, axis=None, out=None: ...)
_distributions("poisson", lambda rng, lam=1.0, size=None: ...)
_distributions("randint", lambda rng, low, high=None, size=None, dtype=None: ...)
_distributions("rayleigh", lambda rng, scale=1.0, size=None: ...)
_distributions(
    "standard_exponential", lambda rng, size=None, dtype=None, method="zig", out=None: ...
)
_distributions("standard_gamma", lambda rng, shape, size=None, dtype=None, out=None: ...)
_distributions("triangular", lambda rng, left, mode, right, size=None: ...)
_distributions("vonmises", lambda rng, mu, kappa, size=None: ...)
_distributions("wald", lambda rng, mean, scale, size=None: ...)
_distributions("bytes", lambda rng, length: ..., outputs=0)
_distributions("spawn", lambda rng, n_children: ..., outputs=0)
host_kernel("random.rand")(lambda rng, sizes: _generator(rng).rand(*sizes))
host_kernel("random.randn")(lambda rng, sizes: _generator(rng).randn(*sizes))


@tensor_kernel("random.shuffle", outputs=0, writes=1)
def shuffle(xp: Any, rng: Any, x: Any, axis: Any = 0) -> None:
    options = {"axis": axis} if axis else {}  # The legacy generator takes none.
    items = x if type(x) is list else on_host(as_output(x))
    _generator(rng).shuffle(items, **options)
    if items is not x:
        x[...] = xp.asarray(items)
