"""Whether two implementations of a model gave the same result, but for rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array, dtype_name

# Shares of an element's size plus that of its tensor's usual element.
FULL_PRECISION = 1e-3
LOW_PRECISION = 1e-1
# What is left where terms of ordinary size cancel, as a share of the tolerance.
_NOISE = 1e-2
# Rounding can tip an argmax or a threshold, and so change a rare element altogether.
_STRAY_SHARE = 1e-3
# Enough that even one random bit shows itself.
_DRAWS = 16


def difference(found: Array, expected: Array, tolerance: float = FULL_PRECISION) -> str | None:
    """How `found` departs from `expected`, as in "is 1, not 2, at [0]"; None if it does not.

    Where `expected` is NaN, the inputs were outside the model's domain, and anything will do.
    """
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {_describe(found)}, not {_describe(expected)}"
    if expected.dtype.name.startswith(("int", "uint", "bool")):
        wrong = found != expected
    else:
        if expected.itemsize < 4:
            tolerance = LOW_PRECISION
            found, expected = found.astype(np.float32), expected.astype(np.float32)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        # Not the largest, which a masked logit would make huge.
        usual = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
        with np.errstate(all="ignore"):
            close = np.isclose(found, expected, tolerance, tolerance * (usual + _NOISE))
        wrong = ~(close | np.isnan(expected))
    if (count := np.count_nonzero(wrong)) <= _STRAY_SHARE * wrong.size:
        return None
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return (
        f"is {found[at]!s}, not {expected[at]!s}, at {list(at)} "
        f"({count:,} of {wrong.size:,} elements differ)"
    )


def varies(run: Callable[[int], Any]) -> bool:
    """Whether a result is random, and so cannot be compared. `run` gets a seed."""
    first = np.asarray(run(0)).tobytes()
    return any(np.asarray(run(seed)).tobytes() != first for seed in range(1, _DRAWS))


def _describe(tensor: Array) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
