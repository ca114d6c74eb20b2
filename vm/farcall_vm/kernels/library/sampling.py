"""numpy's own random draws. They are made on the host, so a seed means the same on any device."""

import inspect
import operator
from typing import Any

import numpy as np

from farcall_vm.devices.access import on_host
from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_number, as_numbers
from farcall_vm.kernels.declaring import Function, tensor_kernel, value_kernel
from farcall_vm.kernels.library.layout import numeric_target


@value_kernel("random.default_rng")
def default_rng(seed: Any = None) -> np.random.Generator:
    seed = as_numbers(seed)
    # numpy flattens nested seeds by recursion in C, with no limit.
    if isinstance(seed, tuple | list):
        seed = [operator.index(part) for part in seed]
    return np.random.default_rng(seed)


def _generator(rng: Any) -> np.random.Generator:
    """InvokePacked passes only tensors, so a seed may stand in for a generator."""
    if rng is None:
        raise InvalidArgument("a draw needs a generator or a seed")
    return rng if isinstance(rng, np.random.Generator) else default_rng(as_number(rng))


def _draws(method: str, stub: Function) -> None:
    def draw(xp: Any, rng: Any, *args: Any, **options: Any) -> Any:
        options = {name: on_host(value) for name, value in options.items()}
        drawn = getattr(_generator(rng), method)(*map(on_host, args), **options)
        return xp.asarray(drawn) if isinstance(drawn, np.ndarray) else drawn

    draw.__signature__ = inspect.signature(stub)  # type: ignore[attr-defined]
    tensor_kernel(f"random.{method}")(draw)


_draws("random", lambda xp, rng, size=None, dtype=None: ...)
_draws("standard_normal", lambda xp, rng, size=None, dtype=None: ...)
_draws("integers", lambda xp, rng, low, high=None, size=None, dtype=None, endpoint=False: ...)
_draws("normal", lambda xp, rng, loc=0.0, scale=1.0, size=None: ...)
_draws("gumbel", lambda xp, rng, loc=0.0, scale=1.0, size=None: ...)
_draws("uniform", lambda xp, rng, low=0.0, high=1.0, size=None: ...)
_draws("exponential", lambda xp, rng, scale=1.0, size=None: ...)
_draws("choice", lambda xp, rng, a, size=None, replace=True, p=None, axis=0, shuffle=True: ...)
_draws("permutation", lambda xp, rng, x, axis=0: ...)


@tensor_kernel("random.shuffle", outputs=0, writes=1)
def shuffle(xp: Any, rng: Any, x: Any, axis: Any = 0) -> None:
    if type(x) is list:
        _generator(rng).shuffle(x)
    else:
        x[...] = xp.asarray(_generator(rng).permutation(on_host(numeric_target(x)), axis))
