"""A session that runs on a thread of this process."""

import copy
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farcall.transport.connection import Connection, Pending, Progress
from farcall.transport.local_models import LocalModels
from farcall_protos.v1.session_pb2 import ServerDescription, ServerFrame, ServerLimits
from farcall_session.executor import Executor
from farcall_session.frames import PROTOCOL_VERSION
from farcall_session.host import Host
from farcall_session.workspace import Workspace
from farcall_vm import __version__
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import Executable
from farcall_vm.engines.base import EngineOptions
from farcall_vm.errors import Cancelled, NotFound, Unavailable
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.target.messages import target_to_proto
from farcall_vm.target.target import Target
from farcall_vm.wire.tensors import Payload

# A kernel that ignores being stopped is left to finish on its own.
_STOP_WAIT = 2.0


class InProcessConnection(Connection):
    """Values take the same form as on the wire, so that both kinds of session behave alike."""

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
            self._find_blob,
            limits=DEFAULT_LIMITS,
            # It is the caller's own process, which may run whatever the caller loads.
            options=EngineOptions(allow_native=True),
            host=Host(),
            generation=secrets.randbits(64),
            lost={},
        )
        self._profiles_queued_ns: dict[int, int] = {}
        self._executor = Executor(new_workspace(), self._take_frame)
        self._models = LocalModels(new_workspace, self._take_frame)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="farcall session", daemon=True)
        self._thread.start()
        self._start()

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
        payload = pending.payload.parts[0][1].data if pending.payload else None
        request = pending.frame.requests[0]
        if request.call.HasField("profile"):
            self._profiles_queued_ns[pending.id] = time.monotonic_ns()
        if not request.call.HasField("model"):
            self._inbox.put(partial(self._executor.submit, request, payload))
        elif (refusal := self._models.submit(request, payload)) is not None:
            self._inbox.put(partial(self._take_frame, refusal, None))

    def _transmit_cancel(self, pending: Pending) -> None:
        assert pending.stopped is not None
        for_model = pending.frame.requests[0].call.HasField("model")
        (self._models if for_model else self._executor).cancel(
            pending.id, copy.copy(pending.stopped)
        )
        self._transmit_credit(pending)

    def _transmit_credit(self, pending: Pending) -> None:
        self._inbox.put(partial(self._executor.wake, pending.id, pending.credit))
        self._models.wake(pending.id, pending.credit)

    def _shut_down(self) -> None:
        self._fail_pending(Unavailable("the session was closed"), lambda pending: True)
        self._inbox.put(None)
        self._models.close()
        self._executor.cancel_all(Cancelled("the session was closed"))
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_WAIT)

    def _run(self) -> None:
        executor = self._executor
        while not self._closed:
            if executor.ready and self._inbox.empty():
                executor.step()
            elif (order := self._inbox.get()) is not None:
                order()
                del order
        executor.clear()

    def _take_frame(self, frame: ServerFrame, payload: Payload | None) -> None:
        reply = frame.replies[0]
        if (queued := self._profiles_queued_ns.pop(reply.id, 0)) and reply.HasField("profile"):
            reply.profile.queue_ns = reply.profile.turn_ns - queued
        self._deliver(reply, payload.to_buffer() if payload and payload.parts else None)
