"""The models of a local session: in memory, each version with a thread for a worker."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

from farcall_protos.v1 import models_pb2 as pb
from farcall_protos.v1.session_pb2 import Load, Loaded, ModelName, Release, Request
from farcall_session.executor import Send, Task
from farcall_session.executor_thread import ExecutorThread
from farcall_session.failures import error_from
from farcall_session.models.history import (
    KEEP_VERSIONS,
    History,
    after_publishing,
    after_rolling_back,
    changed_options,
    digests_of,
    find_kept,
    in_order,
    needed_by,
)
from farcall_session.models.scheduler import Batching
from farcall_session.models.specs import check_spec, find_version
from farcall_session.workspace import Workspace
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.errors import Cancelled

Fetch: TypeAlias = Callable[[str], Blob]

_LOAD_ID = 0  # A session's own ids begin at 1.
_RELEASE_ID = 2**64 - 1


class _Version(ExecutorThread):
    """One version of a model, on a thread of its own."""

    def __init__(self, spec: pb.ModelSpec, workspace: Workspace, send: Send) -> None:
        self.number = 0
        self.status = pb.ModelStatus(spec=spec)
        self.history: History = []
        self.blobs: dict[str, Blob] = {}  # of all the versions in it
        self.loaded: Future[Loaded] = Future()
        self._send_on = send
        super().__init__(workspace, partial(Batching, spec=spec), self._take)
        self.submit(Request(id=_LOAD_ID, load=Load()), None)

    def serve(self, history: History, blobs: dict[str, Blob]) -> None:
        self.history, self.blobs = history, {d: blobs[d] for d in needed_by(history)}
        self.status.version = self.number = history[-1].version
        self.status.published = history[-1].published
        self.status.kept.extend(in_order(history))

    def withdraw(self) -> None:
        """End after the calls that it has, none of which is to wait for a batch."""
        self.submit(Request(id=_RELEASE_ID, release=Release()), None)
        self.retire()

    def _take(self, task: Task) -> None:
        reply = task.reply
        self.status.batching_refused = reply.batching_refused or self.status.batching_refused
        if task.id == _RELEASE_ID:
            return
        if task.id != _LOAD_ID:
            self._send_on(task)
        elif reply.HasField("failure"):
            self.loaded.set_exception(error_from(reply.failure.kind, reply.failure.message))
        else:
            self.loaded.set_result(reply.loaded)


class LocalModels:
    """A local session's models, with the server's methods for them. Threads may share it."""

    def __init__(
        self, new_workspace: Callable[[Fetch], Workspace], fetch: Fetch, send: Send
    ) -> None:
        self._new_workspace = new_workspace
        self._fetch = fetch
        self._send = send
        self._served: dict[str, _Version] = {}
        self.running: dict[int, _Version] = {}  # by request id
        self._lock = threading.Lock()

    def Publish(self, spec: pb.ModelSpec) -> pb.ModelStatus:
        check_spec(spec)
        blobs = {d: self._fetch(d) for d in digests_of(spec)}
        return self._serve(spec, blobs, lambda h: after_publishing(h, spec, KEEP_VERSIONS))

    def Rollback(self, wanted: ModelName) -> pb.ModelStatus:
        with self._lock:
            served = find_version(self._served, ModelName(name=wanted.name))
        kept = find_kept(served.history, wanted.version)
        if kept.version == served.number:
            return served.status

        return self._serve(kept.spec, served.blobs, lambda h: after_rolling_back(h, kept))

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

    def _serve(
        self, spec: pb.ModelSpec, blobs: dict[str, Blob], change: Callable[[History], History]
    ) -> pb.ModelStatus:
        version = _Version(spec, self._new_workspace(blobs.__getitem__), self._take)
        try:
            version.status.loaded.CopyFrom(version.loaded.result())
            with self._lock:
                old = self._served.get(spec.name)
                version.serve(
                    change(old.history if old else []), (old.blobs if old else {}) | blobs
                )
                self._served[spec.name] = version
        except BaseException:
            version.stop(Cancelled("publishing was interrupted"))
            raise
        answer = pb.ModelStatus()
        answer.CopyFrom(version.status)
        if old is not None:
            old.withdraw()
            answer.changed_options.extend(changed_options(old.status.spec, spec))
        return answer

    def _take(self, task: Task) -> None:
        self._send(task)
        if not task.reply.more:
            self.running.pop(task.id, None)
