"""A session that runs on a thread of this process."""

import copy
import secrets
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from farcall.transport.connection import Connection, Progress
from farcall.transport.local_models import LocalModels
from farcall.transport.pending import Pending, Repeat, Repeated
from farcall_protos.v1.session_pb2 import (
    ClientFrame,
    Reply,
    ServerDescription,
    ServerFrame,
    ServerLimits,
)
from farcall_session.executor import InOrder, Task
from farcall_session.executor_thread import ExecutorThread
from farcall_session.failures import refusal
from farcall_session.frames import PROTOCOL_VERSION
from farcall_session.host import Host
from farcall_session.layouts import ReadLayouts
from farcall_session.workspace import Workspace
from farcall_vm import __version__
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import Cancelled, Error, NotFound, Unavailable
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.target.messages import target_to_proto
from farcall_vm.target.target import Target
from farcall_vm.wire.tensors import Payload

# A kernel that ignores being stopped is left to finish on its own.
_STOP_WAIT = 2.0


class InProcessConnection(Connection):
    """A connection to a thread. Values take their form on the wire, so all sessions act alike."""

    transport = "local"

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__()
        self.description = ServerDescription(
            protocol_version=PROTOCOL_VERSION,
            farcall_version=__version__,
            targets=map(target_to_proto, targets),
            limits=ServerLimits(max_nesting=DEFAULT_LIMITS.max_nesting),
        )
        self._executables: weakref.WeakValueDictionary[int, Executable]
        self._executables = weakref.WeakValueDictionary()
        new_workspace = partial(
            Workspace,
            targets,
            limits=DEFAULT_LIMITS,
            # It is the caller's own process, which may run whatever the caller loads.
            options=EngineOptions(allow_native=True),
            host=Host(),
            generation=secrets.randbits(64),
            lost={},
        )
        self._layouts = ReadLayouts()
        self._own = ExecutorThread(new_workspace(self._find_blob), InOrder, self._send)
        self._models = LocalModels(partial(new_workspace, shared=True), self._find_blob, self._send)
        self._start()

    def send_and_read(self, pending: Pending) -> Repeated | None:
        is_alone = not (self._pending or self._garbage or self._closed)
        if type(pending) is Repeat and is_alone and not pending.layout.has_timeout:
            holes = pending.layout.holes.unpack(pending.encode(0))
            data = self._own.repeat_here(pending.layout, holes)
            if data is not None and (layout := self._layouts.find(data)) is not None:
                return Repeated(layout, data)
        return super().send_and_read(pending)

    def upload(self, executable: Executable, progress: Progress | None = None) -> bool:
        self._executables[id(executable)] = executable
        return False

    def manage_models(self, method: str, request: Any) -> Any:
        self.check_open()
        self.check_may_wait()
        return getattr(self._models, method)(request)

    def _find_blob(self, digest: str) -> Blob:
        for reference in self._executables.valuerefs():
            if (executable := reference()) and (blob := executable.blobs().get(digest)):
                return blob
        raise NotFound(f"blob {digest} belongs to no loaded executable")

    def _stage(self, pending: Pending, detach: bool) -> None:
        assert pending.payload is not None
        pending.payload = Payload.of(pending.payload.to_buffer())

    def _transmit(self, pending: Pending) -> None:
        if not isinstance(pending, Repeat):
            request = pending.request
        elif pending.for_model:
            request = ClientFrame.FromString(pending.encode(0)).requests[0]
        else:
            return self._own.repeat(pending.layout, pending.layout.holes.unpack(pending.encode(0)))
        payload = pending.payload.parts[0][1].data if pending.payload else None
        if not pending.for_model:
            return self._own.submit(request, payload)
        try:
            self._models.submit(request, payload)
        except Error as error:  # Not on this thread, which holds the lock.
            self._own.do(partial(self._refuse, refusal(pending.id, error)))

    def _transmit_cancel(self, pending: Pending) -> None:
        assert pending.stopped is not None
        runner = self._models.running.get(pending.id) if pending.for_model else self._own
        if runner is not None:
            runner.cancel(pending.id, copy.copy(pending.stopped))

    def _transmit_credit(self, pending: Pending) -> None:
        runner = self._models.running.get(pending.id) if pending.for_model else self._own
        if runner is not None:
            runner.grant(pending.id, pending.credit)

    def _shut_down(self) -> None:
        self.fail_pending(Unavailable("the session was closed"), lambda pending: True)
        self._models.close()
        self._own.stop(Cancelled("the session was closed"))
        if self._own.thread is not threading.current_thread():
            self._own.thread.join(_STOP_WAIT)

    def _refuse(self, reply: Reply) -> None:
        self.mark_thread()
        self.deliver(reply, None)

    def _send(self, task: Task) -> None:
        self.mark_thread()
        if (data := task.encoded) is not None:
            if (layout := self._layouts.find(data)) is not None:
                return self.deliver(Repeated(layout, data), None)
            self._layouts.learn(frame := ServerFrame.FromString(data), data)
            return self.deliver(frame.replies[0], None)
        payload = task.outgoing
        self.deliver(task.reply, payload.to_buffer() if payload and payload.parts else None)
