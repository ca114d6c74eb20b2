"""The built-in kernels. Their names and the order of their parameters are stored format.

Bytecode can call any of them with any values, so none takes an attribute's name, a path, a
callback or strides, and none returns memory that it has not written.
"""

from farcall_vm.kernels.declaring import LIBRARY
from farcall_vm.kernels.library import (
    algebra,
    calling,
    containers,
    control,
    creation,
    elementwise,
    exceptions,
    grids,
    kinds,
    layout,
    mappings,
    numbers,
    operators,
    records,
    reductions,
    sampling,
    special,
    statistics,
    text,
)

__all__ = [
    "LIBRARY",
    "algebra",
    "calling",
    "containers",
    "control",
    "creation",
    "elementwise",
    "exceptions",
    "grids",
    "kinds",
    "layout",
    "mappings",
    "numbers",
    "operators",
    "records",
    "reductions",
    "sampling",
    "special",
    "statistics",
    "text",
]
