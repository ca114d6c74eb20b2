"""The `math` module's functions of integers and sequences, and its rarer ones of floats."""

import math
import operator
from typing import Any

from farcall_vm.errors import ResourceExhausted
from farcall_vm.kernels.declaring import value_kernel
from farcall_vm.kernels.library.operators import MAX_INTEGER_BITS, checked_size

_UNARY = "acosh asinh atanh cbrt degrees erfc exp2 frexp fsum gamma isqrt lgamma modf radians ulp"
for _name in _UNARY.split():
    value_kernel(f"math.{_name}", lambda x: ...)(getattr(math, _name))
for _name in ("dist", "ldexp", "nextafter", "remainder"):
    value_kernel(f"math.{_name}", lambda x, y: ...)(getattr(math, _name))
value_kernel("math.lcm")(lambda x, y: checked_size(math.lcm(x, y)))
value_kernel("op.parse_int")(lambda text, base: checked_size(int(text, base)))


@value_kernel("math.isclose")
def is_close(a: Any, b: Any, rel_tol: Any = 1e-09, abs_tol: Any = 0.0) -> bool:
    return math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)


def _check_product(n: Any, terms: Any) -> None:
    """For a product of that many integers, none above `n`."""
    if terms * operator.index(n).bit_length() > MAX_INTEGER_BITS:
        raise ResourceExhausted(f"an integer could pass the limit of {MAX_INTEGER_BITS} bits")


@value_kernel("math.factorial")
def factorial(n: Any) -> int:
    _check_product(n, operator.index(n))
    return math.factorial(n)


@value_kernel("math.perm")
def permutations(n: Any, k: Any = None) -> int:
    n, k = operator.index(n), operator.index(n if k is None else k)
    _check_product(n, k if k <= n else 0)
    return math.perm(n, k)


@value_kernel("math.comb")
def combinations(n: Any, k: Any) -> int:
    n, k = operator.index(n), operator.index(k)
    _check_product(n, min(k, n - k))
    return math.comb(n, k)
