"""One device of a worker: its server, and the session through which `map` uses it."""

import concurrent.futures
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from farcall.functions import Function, Machine
from farcall.launcher import ServerProcess
from farcall.pool.blob_cache import BlobCache
from farcall.pool.jobs import CHUNK_BYTES, CHUNK_SECONDS, Job, Outcome, pack, unpack
from farcall.session import Session, connect
from farcall.transport.channels import TLS, Credentials, call_once
from farcall_protos.v1.service_pb2 import StatusRequest
from farcall_vm.errors import Cancelled, Error, ResourceExhausted, Unavailable
from farcall_vm.target.matching import select_target
from farcall_vm.target.messages import target_from_proto
from farcall_vm.target.target import Target

_LOADED_EXECUTABLES = 4
_STATUS_WAIT = 3.0
_CANCEL_CHECK = 0.25


@dataclass(frozen=True)
class Access:
    address: str
    token: str = field(repr=False)
    tls: bool | TLS | None

    def connect(self) -> Session:
        return connect(self.address, self.token, self.tls)

    def status(self) -> Any:
        credentials = Credentials(self.token, self.tls)
        return call_once(self.address, credentials, "Status", StatusRequest(), _STATUS_WAIT)


class Device:
    """Its server allows one session: this worker's own, or a lease."""

    access: Access
    target: Target

    def __init__(
        self, flags: Mapping[str, Any], tls: bool | TLS | None, variables: Mapping[str, str]
    ) -> None:
        self._variables = variables
        self._flags = {**flags, "port": 0, "max_sessions": 1}
        self._tls = tls
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._machines: OrderedDict[tuple[str, Target], Machine] = OrderedDict()
        self._stopped = False
        self._start()

    def is_leased(self) -> bool:
        with self._lock:
            self._revive()
            try:
                return self._session is None and bool(self.access.status().sessions)
            except Error:
                return True

    def vacate(self) -> Access:
        """End the worker's own session, to make room for a lease."""
        with self._lock:
            session, self._session = self._session, None
            self._machines.clear()
            if session is not None:
                session.close()
            return self.access

    def run(
        self, job: Job, blobs: BlobCache, inputs: list[bytes], is_wanted: Callable[[], bool]
    ) -> Outcome | None:
        """None if the job cannot run here now. `Unavailable` is raised, for Dask to retry."""
        outcome = Outcome()
        try:
            if (session := self._occupy()) is None:
                return None
            function = self._load(session, job, blobs)[job.function].options(timeout=job.timeout)
            start, size = time.perf_counter(), 0
            for args, kwargs in map(unpack, inputs):
                result = _call(function, args, kwargs, is_wanted)
                outcome.results.append(pack(result))
                outcome.seconds = time.perf_counter() - start
                size += len(outcome.results[-1])
                # The task was sized by earlier calls, and these have turned out heavier.
                if outcome.seconds > 3 * CHUNK_SECONDS or size > 2 * CHUNK_BYTES:
                    break
        except FileNotFoundError:
            return None
        except Unavailable:
            self.vacate()
            raise
        except Error as error:
            outcome.error = error.with_traceback(None)
        return outcome

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self.vacate()
            self._server.stop()

    def _start(self) -> None:
        token = secrets.token_hex()
        self._server = ServerProcess(self._flags, token, self._variables)
        self.access = Access(self._server.address, token, self._tls)
        try:
            self.target = target_from_proto(self.access.status().targets[0])
        except BaseException:
            self._server.stop()
            raise

    def _revive(self) -> None:
        if self._server.process.poll() is not None and not self._stopped:
            self.vacate()
            self._server.stop()
            self._start()

    def _occupy(self) -> Session | None:
        with self._lock:
            self._revive()
            try:
                self._session = self._session or self.access.connect()
            except ResourceExhausted:
                return None
            return self._session

    def _load(self, session: Session, job: Job, blobs: BlobCache) -> Machine:
        _, target = select_target(job.target_without_index, [self.target])
        key = job.digest, target
        if (machine := self._machines.pop(key, None)) is None:
            executable = blobs.load(job.digest)
            if len(self._machines) == _LOADED_EXECUTABLES:
                self._machines.popitem(last=False)
            try:
                machine = session.load(executable, target)
            except ResourceExhausted:  # Those kept for earlier maps may be in the way.
                self._machines.clear()
                machine = session.load(executable, target)
        self._machines[key] = machine
        return machine


def _call(function: Function, args: Any, kwargs: Any, is_wanted: Callable[[], bool]) -> Any:
    call = function.submit(*args, **kwargs)
    while not concurrent.futures.wait([call], _CANCEL_CHECK).done:
        if not is_wanted():
            call.cancel()
            raise Cancelled("the map was closed")
    return call.result()
