"""What a forked process asks of the front."""

import os
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from farcall_protos.v1.session_pb2 import Failure
from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.workers.questions import MAX_BLOBS_AT_ONCE
from farcall_session.failures import error_from
from farcall_session.frames import READ_SIZE, FrameSplitter, with_length
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.errors import ResourceExhausted


class Front:
    """A socket for questions to the front, which threads may share."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._handed: deque[int] = deque()
        self.answers = frames_from(self._socket, self._handed)
        self._asking = threading.Lock()

    def ask(self, question: WorkerQuestion) -> list[int]:
        """Gives the descriptors that come with the answer, or raises the front's refusal."""
        with self._asking:
            self._socket.sendall(with_length(question.SerializeToString()))
            answer = b"" if question.HasField("log") else next(self.answers)
            descriptors = list(self._handed)
            self._handed.clear()
        if answer:
            failure = Failure.FromString(answer)
            raise error_from(failure.kind, failure.message)
        return descriptors

    def map_blobs(self, digests: Iterable[str], *, trust: bool = True) -> dict[str, Blob]:
        """Without `trust`, a blob's `digest` is worked out from its bytes."""
        wanted, blobs = list(dict.fromkeys(digests)), {}
        for start in range(0, len(wanted), MAX_BLOBS_AT_ONCE):
            some = wanted[start : start + MAX_BLOBS_AT_ONCE]
            descriptors = self.ask(WorkerQuestion(blobs=WorkerQuestion.Blobs(digests=some)))
            try:
                if len(descriptors) < len(some):
                    raise ResourceExhausted("the worker cannot open more files (ulimit -n)")
                for digest, descriptor in zip(some, descriptors, strict=True):
                    blobs[digest] = Blob.map_descriptor(descriptor, digest if trust else None)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
        return blobs


def frames_from(front: socket.socket, descriptors: deque[int]) -> Iterator[bytes]:
    """Descriptors that come with the frames are appended. The process ends with the socket."""
    splitter = FrameSplitter()
    with suppress(ConnectionError):
        while (message := socket.recv_fds(front, READ_SIZE, MAX_BLOBS_AT_ONCE))[0]:
            descriptors.extend(message[1])
            yield from splitter.frames(message[0])
    os._exit(0)
