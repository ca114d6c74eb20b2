"""Which kernel stands for each of Python's and numpy's operators, functions and methods."""

import ast
import builtins
import functools
import math
import operator
import sys
from types import BuiltinMethodType

import ml_dtypes
import numpy as np

from farcall_vm.kernels.declaring import EXACT
from farcall_vm.kernels.library import LIBRARY, special
from farcall_vm.kernels.library.elementwise import UFUNCS
from farcall_vm.kernels.registry import PackedFunction

# Kernels of our own. What numpy has, or comes to have, by such a name means something else.
NOT_NUMPYS = {"ufunc", "top_k", "softmax", "log_softmax", "cast", "fill", "flatten", "slice"}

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
    **{
        name: name
        for name in ("shape", "ndim", "size", "real", "imag", "flat", "nbytes", "itemsize")
    },
    "T": "transpose",
    "dtype": "dtype_of",
}

_TENSOR_METHODS = """
    all any argmax argmin argpartition argsort astype choose clip compress cumprod cumsum diagonal
    dot fill flatten max mean min nonzero prod put ravel repeat reshape round searchsorted squeeze
    std sum swapaxes take trace transpose var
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
    "partition": "partition_over",
}
del METHODS["default_rng"], METHODS["RandomState"]

_BUILT_INS = """
    abs all any bool complex divmod float int len list max min pow range reversed round slice
    sorted sum tuple
"""
# A script's np.empty is np.zeros, since no kernel shows memory that nothing wrote.
_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "asanyarray": "asarray",
    "empty": "zeros",
    "empty_like": "zeros_like",
    "lib.stride_tricks.sliding_window_view": "sliding_window_view",
    "linalg.matmul": "matmul",
    "linalg.matrix_transpose": "matrix_transpose",
    "linalg.tensordot": "tensordot",
    "ndarray": "zeros",
    "random.default_rng": "random.default_rng",
    "random.RandomState": "random.RandomState",
    **({"row_stack": "vstack"} if "row_stack" in vars(np) else {}),
}
# These kernels take numpy's arguments from this position on as one tuple.
GATHERED = {
    **dict.fromkeys(["broadcast_arrays", "broadcast_shapes", "ix_", "meshgrid"], 0),
    **dict.fromkeys(["ndindex", "result_type"], 0),
    **dict.fromkeys(["einsum", "gradient", "random.rand", "random.randn"], 1),
}


@functools.cache
def _kernels_by_id() -> dict[int, str]:
    numpy_names = {
        name: name
        for name in LIBRARY
        if name.startswith(("linalg.", "fft.")) or callable(vars(np).get(name))
    }
    for name in NOT_NUMPYS:
        numpy_names.pop(name, None)
    functions = [
        *((operator.attrgetter(name)(np), k) for name, k in (numpy_names | _SYNONYMS).items()),
        *((getattr(math, name[5:]), name) for name in LIBRARY if name.startswith("math.")),
        *((getattr(builtins, name), f"op.{name}") for name in _BUILT_INS.split()),
        (ml_dtypes.finfo, "finfo"),
        (ml_dtypes.iinfo, "iinfo"),
    ]
    return {id(function): _exact(kernel) for function, kernel in functions}


def _scipy_kernel(function: object) -> str | None:
    """Without importing scipy: whoever has one of its functions has done that."""
    name = getattr(function, "__name__", None) if callable(function) else None
    name = "digamma" if name == "psi" else name
    if special.PREFIX + str(name) not in LIBRARY:
        return None
    is_scipys = getattr(sys.modules.get("scipy.special"), str(name), None) is function
    return special.PREFIX + str(name) if is_scipys else None


def kernel_of(function: object) -> str | None:
    """The kernel that takes the function's own arguments, and so can stand for it as a value."""
    kernel = called_kernel(function)
    is_respelled = kernel in GATHERED or (kernel or "").startswith("ufunc.")
    return None if is_respelled and not isinstance(function, PackedFunction) else kernel


def called_kernel(function: object) -> str | None:
    """The kernel for a call of the function, whose arguments `numpy_calls` may have to change."""
    if isinstance(function, PackedFunction):
        return function.name
    if isinstance(function, BuiltinMethodType) and isinstance(function.__self__, np.ufunc):
        kernel = f"ufunc.{function.__name__}"
        return kernel if kernel in LIBRARY and kernel_of(function.__self__) in UFUNCS else None
    return _kernels_by_id().get(id(function)) or _scipy_kernel(function)
