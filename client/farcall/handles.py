"""What the client knows of a value that stays on the server."""

import math
import operator
from typing import TYPE_CHECKING, Any, Self

from farcall_protos.v1.values_pb2 import Handle
from farcall_vm.dtypes import dtype_from_proto, dtype_name
from farcall_vm.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from farcall.client import Client


class Held:
    """Freed by `free`, by being collected, or when its session ends."""

    def __init__(self, client: "Client", handle: Handle) -> None:
        self._client = client
        self._type_key = handle.type_key
        # A list, since popping is atomic: however threads race, it is released once.
        self._reference = [Handle(id=handle.id, generation=handle.generation)]

    def reference(self, client: "Client") -> Handle:
        if client is not self._client:
            raise InvalidArgument(f"{self!r} belongs to another session")
        for handle in self._reference:
            return handle
        raise NotFound(f"{self!r} is stale: it has been freed")

    def free(self) -> None:
        self.__del__()
        self._client.connection.flush_releases()

    def __del__(self) -> None:
        try:
            self._client.connection.release_soon(self._reference.pop())
        except IndexError:
            return

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise InvalidArgument(f"{self!r} lives in its session, and cannot be pickled")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe()}>"

    def _describe(self) -> str:
        return self._type_key


class HeldTensor(Held):
    def __init__(self, client: "Client", handle: Handle) -> None:
        super().__init__(client, handle)
        self.shape = tuple(handle.tensor.shape)
        self.dtype = dtype_from_proto(handle.tensor.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _describe(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


class HeldFields(Held):
    def __init__(self, client: "Client", handle: Handle) -> None:
        super().__init__(client, handle)
        self.tag = handle.tag
        self._length = handle.length

    def __len__(self) -> int:
        return self._length

    def _select(self, index: int | slice) -> Any:
        positions = range(self._length)
        if isinstance(index, slice):
            return tuple(self._client.unpack(self, positions[index]))
        if not -self._length <= operator.index(index) < self._length:
            raise IndexError(f"there is no field {index}: the value has {self._length}")
        return self._client.unpack(self, [positions[index]])[0]

    def _describe(self) -> str:
        return f"of {self._length}"


def kind_of(handle: Handle) -> str:
    if handle.HasField("tensor"):
        return "tensor"
    if handle.HasField("length"):
        return "tuple"
    return "closure" if handle.type_key == "vm.Closure" else "value"
