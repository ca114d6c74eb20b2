"""The values that a session keeps for its client."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farcall_protos.v1.values_pb2 import Handle
from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.objects.registry import is_instance, type_key
from farcall_vm.objects.values import ADT, NDArray
from farcall_vm.wire.tensors import describe_tensor


@dataclass(slots=True)
class _Entry:
    """A value that a handle stands for."""

    id: int
    value: Any
    references: int = 0


class HandleTable:
    """One entry for each object, counting how often the client has been given its handle."""

    def __init__(self, generation: int, lost: Mapping[int, str]) -> None:
        self._generation = generation
        self._lost = lost  # why each earlier worker of the session ended, by generation
        self._by_id: dict[int, _Entry] = {}
        self._by_object: dict[int, _Entry] = {}
        self._last_id = 0
        self.refusal = ""  # why it gives no handles, if it does not

    def __len__(self) -> int:
        return len(self._by_id)

    def export(self, value: Any) -> Handle:
        if self.refusal:
            raise InvalidArgument(self.refusal)
        handle = Handle(generation=self._generation, type_key=type_key(value))
        if is_instance(value, NDArray):
            handle.tensor.CopyFrom(describe_tensor(value.dtype, value.shape))
        elif isinstance(value, tuple | list):
            handle.length = len(value)
        elif isinstance(value, ADT):
            handle.length, handle.tag = len(value.fields), value.tag
        entry = self._by_object.get(id(value))
        if entry is None:
            self._last_id += 1
            entry = _Entry(self._last_id, value)
            self._by_id[entry.id] = self._by_object[id(value)] = entry
        entry.references += 1
        handle.id = entry.id
        return handle

    def resolve(self, handle: Handle) -> Any:
        if handle.generation != self._generation:
            reason = self._lost.get(handle.generation, "its session or worker has ended")
            raise NotFound(f"the value of handle {handle.id} was lost: {reason}")
        if handle.id not in self._by_id:
            raise NotFound(f"handle {handle.id} is stale: its value has been freed")
        return self._by_id[handle.id].value

    def release(self, generation: int, handle_id: int) -> None:
        if generation == self._generation and (entry := self._by_id.get(handle_id)):
            entry.references -= 1
            if not entry.references:
                del self._by_id[entry.id], self._by_object[id(entry.value)]
