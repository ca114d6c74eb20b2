"""Values that stay on the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy.typing as npt

from farcall.callees import closure_function
from farcall.client import Client
from farcall.functions import Function
from farcall.handles import Held, HeldFields, HeldTensor, kind_of
from farcall.waiters import Future, Stream
from farcall_protos.v1.values_pb2 import Handle
from farcall_vm.dtypes import Array


class RemoteValue(Held):
    """Pass it to any function of its session, in place of the value."""

    def fetch(self) -> Any:
        """A copy of the value."""
        return self._client.fetch(self)


class RemoteTensor(HeldTensor, RemoteValue):
    def numpy(self) -> Array:
        return self._client.fetch_tensor(self, self.shape, self.dtype)

    fetch = numpy

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a remote tensor cannot be read without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)


class RemoteTuple(HeldFields, RemoteValue):
    """A tuple, a list or an ADT. Indexing it gives handles of its fields."""

    def __getitem__(self, index: int | slice) -> Any:
        return self._select(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._client.unpack(self, range(len(self))))


class RemoteClosure(RemoteValue):
    def options(
        self, *, keep: bool | Sequence[bool] | None = None, timeout: float | None = None
    ) -> Function:
        return closure_function(self, Function).options(keep=keep, timeout=timeout)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.options()(*args, **kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> Future:
        return self.options().submit(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        return self.options().stream(*args, **kwargs)


_CLASSES = {
    "tensor": RemoteTensor,
    "tuple": RemoteTuple,
    "closure": RemoteClosure,
    "value": RemoteValue,
}


def wrap_handle(client: Client, handle: Handle) -> RemoteValue:
    return _CLASSES[kind_of(handle)](client, handle)
