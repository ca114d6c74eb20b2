"""Requests as short streams, each to the next replica, repeated where one is lost."""

import itertools
import queue
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from farcall.transport.balancer import Balancer
from farcall.transport.channels import method_of, translated_errors
from farcall.transport.connection import Connection, Progress
from farcall.transport.grpc_link import read_payload
from farcall.transport.pending import Pending
from farcall_protos.v1.session_pb2 import Failure, Load, Reply
from farcall_protos.v1.stateless_pb2 import StatelessRequest, StatelessResponse
from farcall_session.failures import failure_from
from farcall_session.frames import PROTOCOL_VERSION, chunk_frames
from farcall_vm.bytecode.executable import Executable
from farcall_vm.context import print_here
from farcall_vm.errors import InvalidArgument, NotFound, Unavailable
from farcall_vm.wire.tensors import Payload

MAX_IN_FLIGHT = 128  # Each takes two threads; further calls wait their turn.
# A call that kills its worker would do so on every replica.
_MAX_WORKER_DEATHS = 3
_FEWEST_TRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_RELEASES_TOLD = 32

Answer: TypeAlias = tuple[Reply, memoryview | None]


class _Errand(NamedTuple):
    """All that a request needs, whatever is unloaded or cancelled meanwhile."""

    pending: Pending
    payload: Payload | None
    program: tuple[Load, Executable] | None  # None for a published model


class StatelessConnection(Connection):
    """A connection to replicas, which have no session."""

    transport = "grpc"
    takes_repeats = False

    def __init__(self, balancer: Balancer, patience: float) -> None:
        super().__init__()
        self.description = balancer.description
        self._balancer = balancer
        self._patience = patience
        self._secret = secrets.token_bytes(16)
        self._offered = weakref.WeakValueDictionary[int, Executable]()
        # No request reaches a replica of our choosing, so every call tells of these.
        self._released: deque[int] = deque(maxlen=_RELEASES_TOLD)
        self._errands: deque[_Errand] = deque()
        self._runners = 0
        self._streams: dict[int, Any] = {}
        self._start()

    def upload(self, executable: Executable, progress: Progress | None = None) -> bool:
        """Nothing is sent until a replica asks."""
        self._offered[id(executable)] = executable
        return False

    def manage_models(self, method: str, request: Any) -> Any:
        if method != "ListModels":
            raise InvalidArgument("models are published on each server; connect to one")
        balancer = self._balancer
        with balancer.channel() as channel, translated_errors(balancer.label):
            return method_of(channel, method)(request, metadata=balancer.metadata)

    def send(self, pending: Pending, *, detach: bool = False) -> None:
        call = pending.frame.requests[0].call
        if feature := "keep" if call.HasField("keep") else call.WhichOneof("mode"):
            name = "time_evaluator" if feature == "measure" else feature
            raise InvalidArgument(
                f"replicas take only stateless calls; {name} needs a session from farcall.connect"
            )
        super().send(pending, detach=detach)

    def _stage(self, pending: Pending, detach: bool) -> None:
        if detach and pending.payload is not None:
            pending.payload.snapshot()

    def _transmit(self, pending: Pending) -> None:
        request, program = pending.request, None
        if request.HasField("release"):
            self._released.extend(request.release.machines)
            return self._forget(pending)
        if request.HasField("load"):
            offered = filter(None, (reference() for reference in self._offered.valuerefs()))
            program = request.load, next(e for e in offered if e.digest == request.load.digest)
        elif request.call.HasField("machine"):
            program = self.loads.get(request.call.machine)
        if pending.payload is not None:
            request.payload.size = pending.size
        self._errands.append(_Errand(pending, pending.payload, program))
        if self._runners < MAX_IN_FLIGHT:
            self._runners += 1
            threading.Thread(target=self._run, name="farcall replica call", daemon=True).start()

    def _transmit_cancel(self, pending: Pending) -> None:
        self._forget(pending)
        if stream := self._streams.get(pending.id):
            stream.cancel()

    def _transmit_credit(self, pending: Pending) -> None:
        """There are no streamed results."""

    def _shut_down(self) -> None:
        self._balancer.close()

    def _run(self) -> None:
        self.mark_thread()
        while (errand := self._next_errand()) is not None:
            answer: Answer
            try:
                answer = self._persist(errand)
            except Exception as error:
                answer = Reply(failure=failure_from(error)), None
            answer[0].id = errand.pending.id
            self.deliver(*answer)
            del errand, answer

    def _next_errand(self) -> _Errand | None:
        with self.lock:
            if self._errands:
                return self._errands.popleft()
            self._runners -= 1
            return None

    def _persist(self, errand: _Errand) -> Answer:
        deaths = losses = 0
        give_up_at = None
        while True:
            try:
                reply, payload = self._try_once(errand)
            except Unavailable:
                self.check_open()
                losses += 1
                give_up_at = give_up_at or time.monotonic() + self._patience
                if errand.pending.stopped or (
                    losses >= _FEWEST_TRIES and time.monotonic() > give_up_at
                ):
                    raise
                time.sleep(min(_FIRST_PAUSE * (losses - 1) ** 2, _LONGEST_PAUSE))
                continue
            deaths += 1
            if reply.failure.kind != Failure.UNAVAILABLE or deaths == _MAX_WORKER_DEATHS:
                return reply, payload

    def _try_once(self, errand: _Errand) -> Answer:
        pending, balancer = errand.pending, self._balancer
        head = StatelessRequest(
            protocol_version=PROTOCOL_VERSION,
            client_secret=self._secret,
            request=pending.frame.requests[0],
        )
        with self.lock:
            head.released.extend(self._released)
        if pending.stopped:
            raise Unavailable("the call was given up")
        outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        outbox.put([head.SerializeToString()])
        if errand.payload is not None:
            outbox.put(chunk_frames(errand.payload))
        messages = itertools.chain.from_iterable(iter(outbox.get, None))
        with balancer.channel() as channel, translated_errors(balancer.label):
            method = method_of(channel, "StatelessCall", unparsed=True)
            stream = self._streams[pending.id] = method(messages, metadata=balancer.metadata)
            try:
                if pending.stopped:  # It was cancelled before there was a stream to cancel.
                    stream.cancel()
                return _converse(stream, outbox, errand)
            finally:
                del self._streams[pending.id]
                outbox.put(None)
                stream.cancel()


def _converse(
    stream: Iterator[bytes], outbox: queue.SimpleQueue[Iterable[bytes] | None], errand: _Errand
) -> Answer:
    for data in stream:
        response = StatelessResponse.FromString(data)
        if response.reply.printed:
            print_here(response.reply.printed)
            continue
        if response.HasField("reply"):
            reply, size = response.reply, response.reply.payload.size
            return reply, read_payload(stream, size, response.chunk) if size else None
        if errand.program is None:
            raise NotFound("the executable has been unloaded")
        load, executable = errand.program
        blobs = executable.blobs()
        if response.wants_executable:
            sizes = {digest: blob.size for digest, blob in blobs.items()}
            outbox.put([StatelessRequest(executable=load, blobs=sizes).SerializeToString()])
        for digest in response.missing.digests:
            outbox.put(chunk_frames(Payload.of(blobs[digest].data)))
    raise Unavailable("a replica ended the call without a reply")
