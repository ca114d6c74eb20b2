"""One request on its way through a session, and the reply being written for it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farcall_protos.v1.session_pb2 import Reply, Request, ServerFrame
from farcall_protos.v1.values_pb2 import Handle, Values
from farcall_session.failures import failure_from
from farcall_session.layouts import Layout
from farcall_session.workspace import Workspace
from farcall_vm.context import CallContext
from farcall_vm.dtypes import Array
from farcall_vm.machine.frames import ModelCall
from farcall_vm.objects.nested import map_host_tensors
from farcall_vm.objects.values import Closure
from farcall_vm.wire.tensors import Payload
from farcall_vm.wire.values import decode_values, encode_values, refuse_value


class Exchange:
    """A request with its payload, and the reply being written for it.

    A call that came in a known `layout` has its arguments in `holes`, and shares its `request`
    with the others of that layout. Its reply may be `encoded` without a `frame`, and if it
    `is_direct`, also with a payload. `reply` is then the layout's, and must not be changed.
    """

    is_direct = False
    layout: Layout | None = None
    holes: tuple[Any, ...]
    encoded: bytes | None = None
    frame: ServerFrame
    reply = Reply()  # the frame's only one
    outgoing: Payload | None = None
    # Asked before each call of a linked model. While a call is paused there, it has no new reply.
    pause: Callable[[ModelCall], bool] | None = None
    paused_at: ModelCall | None = None
    news: Reply | None = None  # what a model's scheduler adds to the next reply
    batch_rows = 0  # of the batch that this call was the first of
    linked_rows = 0  # of the first linked model's run that it has led since its last reply
    ran_ns = 0  # towards its next reply, in a batch or before it last paused
    resumed_ns = 0  # when its turn began, by `perf_counter_ns`
    outgoing_at = 0  # in shared memory
    _exported: list[Handle]

    def __init__(
        self, workspace: Workspace, request_id: int, request: Request, incoming: memoryview | None
    ) -> None:
        self.workspace = workspace
        self.id = request_id
        self.request = request
        self.incoming = incoming
        self.context = CallContext()
        self.arrived_ns = time.monotonic_ns()

    def begin_reply(self) -> Reply:
        self.frame, self.encoded, self.outgoing, self._exported = ServerFrame(), None, None, []
        self.reply = self.frame.replies.add(id=self.id)
        return self.reply

    def forget_reply(self) -> None:
        """It has been sent, so its handles are now the client's."""
        self.outgoing, self._exported = None, []

    def read(self, message: Values) -> list[Any]:
        workspace = self.workspace
        return decode_values(
            message, self.incoming, workspace.handles.resolve, workspace.limits.max_nesting
        )

    def write(self, values: Sequence[object], reply: Reply) -> None:
        self.write_into(values, reply.values)

    def write_into(self, values: Sequence[object], message: Values) -> None:
        self.outgoing = Payload()
        message.SetInParent()
        max_nesting = self.workspace.limits.max_nesting
        encode_values(values, message, self.outgoing, self._convert, max_nesting)

    def keep(self, value: object) -> Handle:
        """The handle that stands for the value in the reply that has been begun."""
        if self.incoming is not None:
            value = map_host_tensors(value, self._out_of_payload)
        self._exported.append(handle := self.workspace.handles.export(value))
        return handle

    def forward_prints(self) -> None:
        """Send what the call prints as it goes. Only a task has anywhere to send it."""

    def fail(self, error: BaseException) -> Reply:
        """Replace the reply, and take back the handles that the client will now never see."""
        for handle in vars(self).get("_exported", ()):
            self.workspace.handles.release(handle.generation, handle.id)
        reply = self.begin_reply()
        reply.failure.CopyFrom(failure_from(error))
        return reply

    def _convert(self, value: object) -> Array | Handle:
        if isinstance(value, Handle):
            return value
        if isinstance(value, Closure):
            return self.keep(value)
        for device in self.workspace.devices.values():
            if device.holds(value):
                return device.to_host(value)  # type: ignore[arg-type]
        return refuse_value(value)

    def _out_of_payload(self, array: Array) -> Array:
        """The payload's memory serves the next request, so nothing that is kept may lie in it."""
        assert self.incoming is not None
        shared = np.may_share_memory(array, np.frombuffer(self.incoming, np.uint8))
        return array.copy() if shared else array
