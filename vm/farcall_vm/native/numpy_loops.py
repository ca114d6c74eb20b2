"""numpy's own inner loops, which native code calls wherever only they give numpy's answer."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from farcall_vm.native.ir import Code, Word
from farcall_vm.native.values import Unsupported


class _Ufunc(ctypes.Structure):
    """`PyUFuncObject` after its header, as numpy's C interface documents it."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


@functools.cache
def find_loop(ufunc: np.ufunc, kinds: tuple[type, ...]) -> tuple[int, int]:
    """The addresses of the loop for these inputs and output, and of its data."""
    fields = _Ufunc.from_address(id(ufunc) + object.__basicsize__)
    *inputs, output = (np.dtype(kind).char for kind in kinds)
    spelling = f"{''.join(inputs)}->{output}"
    is_as_documented = (fields.nin, fields.ntypes) == (ufunc.nin, ufunc.ntypes)
    if is_as_documented and spelling in ufunc.types:
        index = ufunc.types.index(spelling)
        if function := fields.functions[index]:
            return function, (fields.data and fields.data[index]) or 0
    raise Unsupported(f"numpy has no plain loop for {ufunc.__name__} of these dtypes")


def call_loop(
    code: Code,
    ufunc: np.ufunc,
    kinds: Sequence[type],
    pointers: Sequence[str],
    sizes: Sequence[Word],
    strides: Sequence[Word],
) -> None:
    function, data = find_loop(ufunc, tuple(kinds))
    tables = [code.table(("ptr", pointer) for pointer in pointers)]
    tables += [code.table(("i64", word) for word in words) for words in (sizes, strides)]
    code.call("void", function, *(("ptr", table) for table in tables), ("ptr", code.pointer(data)))
