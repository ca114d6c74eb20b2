"""Which kernel stands for each of Python's and numpy's operators, functions and methods."""

import ast
import builtins
import functools
import math
import operator

import ml_dtypes
import numpy as np

from farcall_vm.kernels.declaring import EXACT
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import PackedFunction

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}

ATTRIBUTES = {
    **{name: name for name in ("shape", "ndim", "size", "real", "imag")},
    "T": "transpose",
    "dtype": "dtype_of",
}

_TENSOR_METHODS = """
    all any argmax argmin argpartition argsort astype clip cumprod cumsum diagonal dot
    fill flatten max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum
    swapaxes take trace transpose var
"""
_CONTAINER_METHODS = "append conjugate copy count extend index insert item pop reverse sort tolist"


def _exact(kernel: str) -> str:
    return EXACT + kernel if EXACT + kernel in LIBRARY else kernel


# The receiver is the kernel's first argument.
METHODS = {
    **{name: _exact(name) for name in _TENSOR_METHODS.split()},
    **{name: f"op.{name}" for name in _CONTAINER_METHODS.split()},
    **{name.removeprefix("random."): name for name in LIBRARY if name.startswith("random.")},
    "conj": "op.conjugate",
}
del METHODS["default_rng"]

_BUILT_INS = """
    abs all any bool complex divmod float int len list max min pow range reversed round slice
    sorted sum tuple
"""
# A script's np.empty is np.zeros, since no kernel shows memory that nothing wrote.
_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "empty": "zeros",
    "ndarray": "zeros",
    "empty_like": "zeros_like",
    "random.default_rng": "random.default_rng",
}
# numpy's names for parameters that the kernels call otherwise.
KEYWORD_SYNONYMS = {"a_min": "min", "a_max": "max"}


@functools.cache
def _kernels_by_id() -> dict[int, str]:
    numpy_names = {
        name: name for name in LIBRARY if name.startswith(("linalg.", "fft.")) or name in vars(np)
    }
    del numpy_names["ufunc"], numpy_names["mgrid"]
    functions = [
        *((operator.attrgetter(name)(np), k) for name, k in (numpy_names | _SYNONYMS).items()),
        *((getattr(math, name[5:]), name) for name in LIBRARY if name.startswith("math.")),
        *((getattr(builtins, name), f"op.{name}") for name in _BUILT_INS.split()),
        (ml_dtypes.finfo, "finfo"),
        (ml_dtypes.iinfo, "iinfo"),
    ]
    return {id(function): _exact(kernel) for function, kernel in functions}


def kernel_of(function: object) -> str | None:
    if isinstance(function, PackedFunction):
        return function.name
    return _kernels_by_id().get(id(function))
