"""Other libraries' tensors as numpy arrays."""

import sys
from typing import Any

import numpy as np

from farcall_vm.dtypes import Array, parse_dtype
from farcall_vm.errors import InvalidArgument
from farcall_vm.target.kinds import CPU


def from_dlpack(tensor: Any) -> Array:
    """The values of anything with `__dlpack__`, in host memory, shared where they can be."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(tensor, torch.Tensor):
            return _from_torch(torch, tensor)
        # Older producers fail when asked for a device, even for the one that they are on.
        return np.from_dlpack(
            tensor, device=None if tensor.__dlpack_device__()[0] == CPU else "cpu"
        )
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot read a {type(tensor).__name__}: {error}") from None


def _from_torch(torch: Any, tensor: Any) -> Array:
    """DLPack refuses a tensor that has a gradient, and numpy's reader refuses bfloat16."""
    dtype = parse_dtype(str(tensor.dtype).removeprefix("torch."))
    if dtype.isbuiltin == 2:
        tensor = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: Array = tensor.numpy(force=True)
    return array.view(dtype)
