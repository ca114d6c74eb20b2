"""The front's end of the socket on which a worker asks for things. Nothing on it is trusted."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.workers.pipe import Pipe
from farcall_session.failures import failure_from
from farcall_vm.errors import Error, ResourceExhausted, Unavailable

# Nothing, descriptors to hand over and close, or work that has to end first.
Answer: TypeAlias = list[int] | Coroutine[Any, Any, None] | None

MAX_BLOBS_AT_ONCE = 200  # Linux passes up to 253 descriptors with one message.
MAX_LOG_SIZE = 64 << 10
_MAX_SIZE = 8 << 20
_LEVELS = ("debug", "info", "warning", "error", "critical")


class Questions:
    """A process's questions, one at a time. Whatever breaks the rules gets it killed."""

    def __init__(
        self,
        connection: socket.socket,
        answer: Callable[[WorkerQuestion], Answer],
        kill: Callable[[Error], None],
    ) -> None:
        self.pipe = Pipe(connection, self._take, max_size=_MAX_SIZE)
        self._answer = answer
        self._kill = kill
        self._work: asyncio.Task[None] | None = None

    def close(self) -> None:
        self.pipe.close()
        if self._work is not None:
            self._work.cancel()

    def _take(self, frames: list[bytes]) -> None:
        for frame in frames:
            try:
                question = WorkerQuestion.FromString(frame)
                if self._work is not None or self.pipe.unsent:
                    raise ValueError("it has not waited for the last answer")
                answer = self._answer(question)
            except Error as error:
                self._refuse(error)
                continue
            except Exception:
                self.close()
                return self._kill(Unavailable("the worker was killed for a broken message"))
            if isinstance(answer, list):
                self._hand_over(answer)
            elif answer is not None:
                self._work = asyncio.create_task(answer)
                self._work.add_done_callback(self._finish)
            elif question.WhichOneof("question") not in ("log", "broken"):
                self.pipe.write(b"")

    def _finish(self, work: asyncio.Task[None]) -> None:
        self._work = None
        if not work.cancelled():
            self._refuse(error) if (error := work.exception()) else self.pipe.write(b"")

    def _hand_over(self, descriptors: list[int]) -> None:
        if not self.pipe.write_with(b"", *descriptors):
            self._refuse(ResourceExhausted("the server cannot pass on more files (ulimit -n)"))
        for descriptor in descriptors:
            os.close(descriptor)

    def _refuse(self, error: BaseException) -> None:
        self.pipe.write(failure_from(error).SerializeToString())


def read_log_line(text: str) -> tuple[str, str, dict[str, object]]:
    """A level, an event, and fields that cannot stand in for those or for the time."""
    if len(text) > MAX_LOG_SIZE:
        raise ValueError("the line is too long")
    level, event, fields = json.loads(text)
    is_flat = all(not isinstance(value, list | dict) for value in fields.values())
    if level not in _LEVELS or not is_flat or fields.keys() & {"time", "level", "event"}:
        raise ValueError("it is no line of the log")
    return level, str(event), fields
