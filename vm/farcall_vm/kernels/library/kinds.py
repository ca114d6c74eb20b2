"""Questions about dtypes, and about what kind of value something is."""

from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.arguments import as_choice, as_dtype, check_plain, is_array
from farcall_vm.kernels.declaring import value_kernel

# numpy's families of dtypes, which bytecode gives by name.
FAMILIES: dict[str, type] = {
    family.__name__: family
    for family in (
        *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
        *(np.inexact, np.floating, np.complexfloating),
    )
}


def _dtype(value: Any) -> Any:
    """A tensor stands for its dtype."""
    return value.dtype if is_array(value) or isinstance(value, np.generic) else as_dtype(value)


@value_kernel("issubdtype")
def is_subtype(arg1: Any, arg2: Any) -> bool:
    first, second = (
        FAMILIES[each] if type(each) is str and each in FAMILIES else as_dtype(each)
        for each in (arg1, arg2)
    )
    return bool(np.issubdtype(first, second))


@value_kernel("isdtype")
def is_of_kind(dtype: Any, kind: Any) -> bool:
    check_plain("isdtype", [kind])
    return np.isdtype(_dtype(dtype), kind)


@value_kernel("result_type")
def result_type(operands: Any) -> Any:
    weak = (bool, int, float, complex)
    return as_dtype(np.result_type(*(x if type(x) in weak else _dtype(x) for x in operands)))


@value_kernel("promote_types")
def promote_types(type1: Any, type2: Any) -> Any:
    return np.promote_types(_dtype(type1), _dtype(type2))


@value_kernel("can_cast")
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(_dtype(from_), _dtype(to), as_choice(casting))  # type: ignore[arg-type]


@value_kernel("min_scalar_type")
def min_scalar_type(a: Any) -> Any:
    check_plain("min_scalar_type", [a])
    return as_dtype(np.min_scalar_type(a))


def _tensor(value: Any, attribute: str) -> Any:
    if not (is_array(value) or isinstance(value, np.generic)):
        raise InvalidArgument(f"a value of type {type(value).__name__} has no {attribute}")
    return value


value_kernel("isscalar", lambda element: ...)(np.isscalar)
value_kernel("iterable", lambda y: ...)(np.iterable)
value_kernel("iscomplexobj", lambda x: ...)(np.iscomplexobj)
value_kernel("isrealobj", lambda x: ...)(np.isrealobj)
value_kernel("nbytes")(lambda a: _tensor(a, "nbytes").nbytes)
value_kernel("itemsize")(
    lambda a: (a if isinstance(a, np.dtype) else _tensor(a, "itemsize").dtype).itemsize
)
