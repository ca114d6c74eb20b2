"""The models of a local session: in memory, each version with a thread for a worker."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from farcall_protos.v1 import models_pb2 as pb
from farcall_protos.v1.session_pb2 import Load, Loaded, ModelName, Release, Request
from farcall_session.executor import Send, Task
from farcall_session.executor_thread import ExecutorThread
from farcall_session.failures import error_from
from farcall_session.models.scheduler import Batching
from farcall_session.models.specs import check_spec, find_version
from farcall_session.workspace import Workspace
from farcall_vm.errors import Cancelled

_LOAD_ID = 0  # A session's own ids begin at 1.
_RELEASE_ID = 2**64 - 1


class _Version(ExecutorThread):
    """One version of a model, on a thread of its own."""

    def __init__(self, spec: pb.ModelSpec, workspace: Workspace, send: Send) -> None:
        self.number = 0
        self.status = pb.ModelStatus(spec=spec)
        self.loaded: Future[Loaded] = Future()
        self._send_on = send
        super().__init__(workspace, partial(Batching, spec=spec), self._take)
        self.submit(Request(id=_LOAD_ID, load=Load()), None)

    def withdraw(self) -> None:
        """End after the calls that it has, none of which is to wait for a batch."""
        self.submit(Request(id=_RELEASE_ID, release=Release()), None)
        self.retire()

    def _take(self, task: Task) -> None:
        reply = task.reply
        self.status.batching_refused = reply.batching_refused or self.status.batching_refused
        if reply.id == _RELEASE_ID:
            return
        if reply.id != _LOAD_ID:
            self._send_on(task)
        elif reply.HasField("failure"):
            self.loaded.set_exception(error_from(reply.failure.kind, reply.failure.message))
        else:
            self.loaded.set_result(reply.loaded)


class LocalModels:
    """A local session's models, with the server's methods for them. Threads may share it."""

    def __init__(self, new_workspace: Callable[[], Workspace], send: Send) -> None:
        self._new_workspace = new_workspace
        self._send = send
        self._served: dict[str, _Version] = {}
        self.running: dict[int, _Version] = {}  # by request id
        self._lock = threading.Lock()

    def Publish(self, spec: pb.ModelSpec) -> pb.ModelStatus:
        check_spec(spec)
        version = _Version(spec, self._new_workspace(), self._take)
        try:
            version.status.loaded.CopyFrom(version.loaded.result())
        except BaseException:
            version.stop(Cancelled("publishing was interrupted"))
            raise
        with self._lock:
            old, self._served[spec.name] = self._served.get(spec.name), version
            version.status.version = version.number = 1 if old is None else old.number + 1
        if old is not None:
            old.withdraw()
        return version.status

    def ListModels(self, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        with self._lock:
            return pb.ListModelsResponse(models=[v.status for _, v in sorted(self._served.items())])

    def RemoveModel(self, request: pb.RemoveModelRequest) -> pb.RemoveModelResponse:
        with self._lock:
            find_version(self._served, ModelName(name=request.name)).withdraw()
            del self._served[request.name]
        return pb.RemoveModelResponse()

    def submit(self, request: Request, payload: memoryview | None) -> None:
        """Raises if there is no such model."""
        with self._lock:
            version = self.running[request.id] = find_version(self._served, request.call.model)
            version.submit(request, payload)

    def close(self) -> None:
        with self._lock:
            for version in {*self._served.values(), *self.running.copy().values()}:
                version.stop(Cancelled("the session was closed"))
            self._served.clear()

    def _take(self, task: Task) -> None:
        self._send(task)
        if not task.reply.more:
            self.running.pop(task.request.id, None)
