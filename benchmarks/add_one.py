"""The program that the call and transfer benchmarks run, and the check of its result."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import farcall

ADD_ONE = farcall.assemble("""
    packed add
    const one = float32[] (1)
    function main(x)
        signature (x: float32[n]) -> (y: float32[n])
        LoadConst one, d0 -> r1
        Invoke add, [r0, r1] -> r2
        Ret r2
""")


def checked(
    functions: Mapping[str, Callable[[np.ndarray], np.ndarray]], x: np.ndarray
) -> dict[str, Callable[[], object]]:
    """Each function, bound to `x`, once it has given the right answer. An echo adds nothing."""
    for name, function in functions.items():
        np.testing.assert_array_equal(
            function(x), x if "echo" in name else x + 1, name, strict=True
        )
    return {name: partial(function, x) for name, function in functions.items()}
