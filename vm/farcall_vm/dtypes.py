"""The element types that tensors may have, as numpy and DLPack spell them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from farcall_protos.v1.values_pb2 import DataType
from farcall_vm.errors import InvalidArgument

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# String tensors are object arrays whose elements are all `str` or all `bytes`.
STRING: DType = np.dtype(object)

_SMALL_FLOATS = [name for name in DataType.Code.keys() if name.startswith("FLOAT") and "_" in name]  # noqa: SIM118

_DLPACK: dict[DType, tuple[DataType.Code.ValueType, int]] = {
    np.dtype(bool): (DataType.BOOL, 8),
    **{np.dtype(f"int{bits}"): (DataType.INT, bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): (DataType.UINT, bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): (DataType.FLOAT, bits) for bits in (16, 32, 64)},
    **{np.dtype(f"complex{bits}"): (DataType.COMPLEX, bits) for bits in (64, 128)},
    np.dtype(ml_dtypes.bfloat16): (DataType.BFLOAT, 16),
    **{np.dtype(n.lower()): (DataType.Code.Value(n), int(n[5])) for n in _SMALL_FLOATS},
    STRING: (DataType.STRING, 0),
}
_NUMPY: dict[tuple[int, int], DType] = {
    **{spelling: dtype for dtype, spelling in _DLPACK.items()},
    (DataType.UINT, 1): np.dtype(bool),  # TVM's spelling
    (DataType.BYTES, 0): STRING,
}


def dtype_to_proto(dtype: DType) -> DataType:
    if dtype not in _DLPACK:
        raise InvalidArgument(f"tensors of dtype {dtype} are not supported")
    code, bits = _DLPACK[dtype]
    return DataType(code=code, bits=bits, lanes=1)


def dtype_from_dlpack(code: int, bits: int, lanes: int = 1) -> DType:
    dtype = _NUMPY.get((code, bits))
    if dtype is None or lanes not in (0, 1):
        raise InvalidArgument(f"no supported dtype has code {code}, {bits} bits and {lanes} lanes")
    return dtype


def dtype_from_proto(message: DataType) -> DType:
    return dtype_from_dlpack(message.code, message.bits, message.lanes)


def parse_dtype(spelling: npt.DTypeLike) -> DType:
    """The supported dtype that a user's name or numpy type stands for."""
    if isinstance(spelling, str) and spelling == "string":
        return STRING
    try:
        dtype = np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidArgument(f"{spelling!r} is not a dtype") from None
    if dtype.kind in "UST":
        return STRING
    return dtype_from_proto(dtype_to_proto(dtype if dtype.isnative else dtype.newbyteorder()))


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name
