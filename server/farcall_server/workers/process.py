"""The front's hold on one worker process."""

import mmap
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerQuestion, WorkerSetup
from farcall_server.state import ServerState
from farcall_server.workers.confinement import WorkerFolder
from farcall_server.workers.files import Blobs, create_folder, remove_later
from farcall_server.workers.gauges import GAUGES_SIZE, split_gauges
from farcall_server.workers.memory import create_memory, memory_beyond
from farcall_server.workers.pipe import Pipe
from farcall_server.workers.prepared_kernels import PreparedKernels
from farcall_server.workers.pulse import Pulse
from farcall_server.workers.questions import Answer, Questions
from farcall_server.workers.scratch_watch import Writer
from farcall_vm.errors import Error, Unavailable


class WorkerProcess:
    """One worker process, with its pipes and its gauges."""

    def __init__(
        self,
        state: ServerState,
        setup: WorkerSetup,
        *,
        requests: int,
        replies: int,
        blobs: Blobs,
        on_frames: Callable[[list[bytes]], None],
        on_question: Callable[[WorkerQuestion], None],
        on_death: Callable[["WorkerProcess", Error], None],
    ) -> None:
        state.check_room_for_worker()
        self.generation = setup.generation
        self.pid = 0
        self.pulse: Pulse | None = None
        self.fitted_at = time.monotonic()  # when it was last seen within its limit on memory
        self.link = ""  # the kind of direct link that it has been handed
        self._spawner = spawner = state.spawner
        self._locks = state.locks
        self._writers = state.scratch.writers
        self._blobs = blobs
        self._folder: WorkerFolder | None = None
        self._prepared: PreparedKernels | None = None
        self._on_question = on_question
        self._on_death = on_death
        self._killed_for: Error | None = None
        with ExitStack() as theirs:
            calls, their_calls = socket.socketpair()
            control, their_control = socket.socketpair()
            questions, their_questions = socket.socketpair()
            their_ends = their_calls, their_control, their_questions
            ends = [theirs.enter_context(end).fileno() for end in their_ends]
            gauges = create_memory("gauges", GAUGES_SIZE)
            theirs.callback(os.close, gauges)
            self.gauges, self.tally = split_gauges(memoryview(mmap.mmap(gauges, GAUGES_SIZE)))
            if spawner.ready.is_confining:
                self._folder = create_folder(state.store.scratch_folder)
                self._prepared = PreparedKernels(state, blobs, self._folder)
            descriptors = [*ends, requests, replies, gauges]
            self._number = spawner.start(self, descriptors, folder=self._folder)
        self._locks.join(self.gauges)
        # A worker without its pipe is of no use, even if it lives.
        self.calls = Pipe(calls, on_frames, on_end=lambda: spawner.kill(self._number))
        self._control = Pipe(control, lambda frames: None, max_size=0)
        self._questions = Questions(questions, self._answer, self.kill)
        self._control.write(setup.SerializeToString())

    def tell(self, control: WorkerControl) -> None:
        self._control.write(control.SerializeToString())

    def hand_over(self, connection: socket.socket, acknowledged: int) -> None:
        """Give it a client's socket. If that fails the client sees an end, and dials again."""
        self.link = "unix" if connection.family == socket.AF_UNIX else "tcp"
        control = WorkerControl(link=WorkerControl.Link(acknowledged=acknowledged))
        self._control.write_with(control.SerializeToString(), connection.fileno())

    def private_memory(self) -> int:
        return memory_beyond(self._spawner.ready.base_memory, self.pid)

    def kill(self, reason: Error) -> None:
        if self._killed_for is None:
            self._killed_for = reason
            self._spawner.kill(self._number)

    def started(self, pid: int) -> None:
        self.pid = pid
        if self._folder is not None:
            self._writers[self._folder.scratch] = Writer(pid, self.kill)

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        # Replies that it wrote before it died still count.
        while self.calls.read() or self._questions.pipe.read():
            pass
        for pipe in (self.calls, self._control, self._questions):
            pipe.close()
        self.pulse = None
        self._locks.leave(self.gauges)
        if self._folder is not None:
            self._writers.pop(self._folder.scratch, None)
            remove_later(self._folder.path)
        # The last readings, without the mapping, whose descriptor would wait for a collection.
        self.gauges, self.tally = split_gauges(memoryview(bytearray(self.gauges.obj)))
        self._on_death(self, reason or self._killed_for or Unavailable(_explain(exit_code)))

    def _answer(self, question: WorkerQuestion) -> Answer:
        kind = question.WhichOneof("question")
        if kind == "blobs":
            return self._blobs.open(question.blobs.digests)
        if kind == "prepared" and self._prepared is not None:
            return self._prepared.lend(question.prepared)
        if kind == "hold":
            self._locks.hold(self.gauges, question.hold)
        elif kind == "broken":
            self.kill(Unavailable(f"the worker was replaced: {question.broken:.200}"))
        else:
            self._on_question(question)
        return self._prepared.take_back() if kind == "unloaded" and self._prepared else None


def _explain(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker exited with status {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"the worker was killed by signal {names.get(-exit_code, -exit_code)}"
