"""The models of a local session: in memory, each version with a thread for a worker."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from farcall_protos.v1 import models_pb2 as pb
from farcall_protos.v1.session_pb2 import Load, Loaded, ModelName, Reply, Request, ServerFrame
from farcall_session.failures import error_from, failure_from
from farcall_session.models.executor import ModelExecutor
from farcall_session.models.specs import check_spec, find_version
from farcall_session.workspace import Workspace
from farcall_vm.errors import Cancelled, Error
from farcall_vm.wire.tensors import Payload

Send: TypeAlias = Callable[[ServerFrame, Payload | None], None]

_LOAD_ID = 0  # A session's own ids begin at 1.


class _Version:
    def __init__(self, spec: pb.ModelSpec, workspace: Workspace, send: Send) -> None:
        self.number = 0
        self.status = pb.ModelStatus(spec=spec)
        self.executor = ModelExecutor(workspace, self._take, spec)
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.unfinished: set[int] = set()
        self.loaded: Future[Loaded] = Future()
        self._send = send
        self._retired = False
        self.executor.submit(Request(id=_LOAD_ID, load=Load()), None)
        threading.Thread(target=self._run, name="farcall model", daemon=True).start()

    def retire(self) -> None:
        self.inbox.put(partial(setattr, self, "_retired", True))

    def stop(self, reason: Error) -> None:
        for request_id in [_LOAD_ID, *self.unfinished]:
            self.executor.cancel(request_id, reason)
            self.inbox.put(partial(self.executor.wake, request_id))
        self.retire()

    def _run(self) -> None:
        while self.unfinished or not self._retired or not self.loaded.done():
            wait = self.executor.plan()
            if wait == 0 and self.inbox.empty():
                self.executor.step()
            else:
                with suppress(queue.Empty):
                    self.inbox.get(timeout=wait)()
        self.executor.clear()

    def _take(self, frame: ServerFrame, payload: Payload | None) -> None:
        reply = frame.replies[0]
        if reply.id == _LOAD_ID and reply.HasField("failure"):
            self.loaded.set_exception(error_from(reply.failure.kind, reply.failure.message))
        elif reply.id == _LOAD_ID:
            self.loaded.set_result(reply.loaded)
        else:
            self.status.batching_refused = reply.batching_refused or self.status.batching_refused
            self._send(frame, payload)
            if not reply.more:
                self.unfinished.discard(reply.id)


class LocalModels:
    """Has the server's methods for models, by the same names. Threads may share it."""

    def __init__(self, new_workspace: Callable[[], Workspace], send: Send) -> None:
        self._new_workspace = new_workspace
        self._send = send
        self._served: dict[str, _Version] = {}
        self._running: dict[int, _Version] = {}  # by request id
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
            old.retire()
        return version.status

    def ListModels(self, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        with self._lock:
            return pb.ListModelsResponse(models=[v.status for _, v in sorted(self._served.items())])

    def RemoveModel(self, request: pb.RemoveModelRequest) -> pb.RemoveModelResponse:
        with self._lock:
            find_version(self._served, ModelName(name=request.name)).retire()
            del self._served[request.name]
        return pb.RemoveModelResponse()

    def submit(self, request: Request, payload: memoryview | None) -> ServerFrame | None:
        """Returns the reply to a request that is refused."""
        with self._lock:
            try:
                version = self._running[request.id] = find_version(self._served, request.call.model)
            except Error as error:
                return ServerFrame(replies=[Reply(id=request.id, failure=failure_from(error))])
            version.unfinished.add(request.id)
            version.inbox.put(partial(version.executor.submit, request, payload))
        return None

    def cancel(self, request_id: int, reason: Error) -> None:
        if version := self._running.get(request_id):
            version.executor.cancel(request_id, reason)

    def wake(self, request_id: int, credit: int) -> None:
        if version := self._running.get(request_id):
            version.inbox.put(partial(version.executor.wake, request_id, credit))

    def close(self) -> None:
        with self._lock:
            for version in {*self._served.values(), *self._running.copy().values()}:
                version.stop(Cancelled("the session was closed"))
            self._served.clear()

    def _take(self, frame: ServerFrame, payload: Payload | None) -> None:
        self._send(frame, payload)
        if not frame.replies[0].more:
            self._running.pop(frame.replies[0].id, None)
