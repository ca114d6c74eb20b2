"""A request on its way, and whoever awaits it."""

import math
from collections.abc import Callable, Sequence
from operator import call
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from farcall_protos.v1.session_pb2 import ClientFrame, Reply, Request
from farcall_protos.v1.values_pb2 import Handle
from farcall_session.frames import with_released
from farcall_session.holes import padded, unpadded
from farcall_session.layouts import Layout
from farcall_vm.dtypes import Array
from farcall_vm.errors import Error
from farcall_vm.wire.tensors import Payload

if TYPE_CHECKING:
    from farcall.transport.lane import Lane
    from farcall.transport.shared_memory import SharedMemory


class Waiter(Protocol):
    """Whoever awaits a request. Any thread may call its methods, and the first outcome counts."""

    def take(self, reply: "Reply | Repeated", payload: memoryview | None) -> None:
        """A payload that is not writable is valid only until this returns."""

    def fail(self, error: Error) -> None: ...


class Pending:
    """A request without its final reply. Its frame holds just that request."""

    id = 0
    payload: Payload | None = None
    size = 0  # of the payload
    waiter: Waiter | None = None
    deadline = math.inf
    credit = 0
    sent = False
    stopped: Error | None = None
    for_model = False
    is_release = False
    released: Sequence[int] = ()  # what a `Repeat` carries for its frame's field of that name
    caller = 0  # the thread that is there to read the reply
    streamed_to = 0  # the thread that takes a stream's values, or -1 once a second has
    lane: "Lane | None" = None
    staged: "tuple[SharedMemory, int] | None" = None  # where its payload lies

    def __init__(self, frame: ClientFrame, payload: Payload | None, waiter: Waiter | None) -> None:
        self.frame = frame
        self.waiter = waiter
        if payload is not None and payload.parts:
            self.payload, self.size = payload, payload.size

    @property
    def request(self) -> Request:
        request = self.frame.requests[0]
        request.id = self.id
        return request

    def encode(self, acknowledged: int) -> bytes:
        self.frame.requests[0].id, self.frame.acknowledged = self.id, acknowledged
        return self.frame.SerializeToString()


class Repeat(Pending):
    """A call in a known layout, whose `frame` it shares and must not change."""

    def __init__(self, layout: Layout, args: Sequence[Any]) -> None:
        self.frame = layout.frame  # type: ignore[assignment]
        self.layout, self.for_model = layout, layout.for_model
        self._filling = tuple(map(call, layout.writers, args))

    def encode(self, acknowledged: int) -> bytes:
        frame = self.layout.template % (padded(self.id), *self._filling, padded(acknowledged))
        return with_released(self.released, frame) if self.released else frame


class Repeated:
    """The reply in a frame of a known layout: a call's result, or a stream's value."""

    __slots__ = ("_holes", "_large", "_layout", "id", "more")
    printed = ""

    def __init__(self, layout: Layout, data: bytes) -> None:
        self._layout, self._holes = layout, layout.holes.unpack(data)
        self.id, self.more = unpadded(self._holes[0]), layout.more

    @property
    def offset(self) -> int:
        """Of its payload, if it has one."""
        return unpadded(self._holes[1])

    def keep(self, payload: memoryview) -> None:
        """Take its large tensors, as copies unless the payload is writable and so its own."""
        self._large = {}
        for at, (shape, dtype, offset) in self._layout.large.items():
            array: Array = np.ndarray(shape, dtype, payload, offset)
            self._large[at] = array.copy() if payload.readonly else array

    def value(self, adopt: Callable[[Handle], object]) -> Any:
        layout = self._layout
        values = layout.values(self._holes, adopt)
        for at in layout.arrays:
            values[at] = self._large[at] if values[at] is None else values[at].copy()
        return tuple(values) if layout.is_tuple else values[0]
