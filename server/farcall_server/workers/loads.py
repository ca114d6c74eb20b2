"""The executables that a session has loaded."""

from collections.abc import Iterable, Iterator

from farcall_protos.v1.session_pb2 import Load
from farcall_server.bounds import MAX_MACHINES, MAX_PLAIN_SIZE, check_limit, check_load
from farcall_server.store import Store


class Loads:
    """A session's `Load` requests by machine. Their blobs stay in the store for a new worker."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_machine: dict[int, Load] = {}
        self._bytes = 0  # of the requests

    def __iter__(self) -> Iterator[Load]:
        return iter(self._by_machine.values())

    def __len__(self) -> int:
        return len(self._by_machine)

    @property
    def size(self) -> int:
        """Of their blobs, which a worker maps."""
        return self._store.size_of({d for load in self for d in (load.digest, *load.blobs)})

    def add(self, load: Load) -> None:
        check_load(load)
        old = self._by_machine.get(load.machine)
        check_limit(len(self) + (old is None), MAX_MACHINES, "executables in one session")
        others = self._bytes - (0 if old is None else old.ByteSize())
        check_limit(
            others + load.ByteSize(), MAX_PLAIN_SIZE, "bytes of one session's Load requests"
        )
        self._store.hold({load.digest, *load.blobs})
        self.drop([load.machine])
        self._bytes += load.ByteSize()
        # A copy, or it would keep the whole frame that it came in.
        self._by_machine[load.machine] = Load.FromString(load.SerializeToString())

    def drop(self, machines: Iterable[int]) -> None:
        for machine in machines:
            if (load := self._by_machine.pop(machine, None)) is not None:
                self._bytes -= load.ByteSize()
                self._store.let_go({load.digest, *load.blobs})

    def clear(self) -> None:
        self.drop(list(self._by_machine))
