"""The front's hold on one worker process."""

import mmap
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from farcall_protos.v1.worker_pb2 import WorkerControl, WorkerSetup
from farcall_server.workers.memory import create_memory, map_gauges, private_memory
from farcall_server.workers.pipe import Pipe
from farcall_server.workers.spawner import Spawner
from farcall_vm.errors import Error, Unavailable


class WorkerProcess:
    def __init__(
        self,
        spawner: Spawner,
        setup: WorkerSetup,
        *,
        requests: int,
        replies: int,
        locks: int,
        on_frames: Callable[[list[bytes]], None],
        on_death: Callable[["WorkerProcess", Error], None],
    ) -> None:
        self.generation = setup.generation
        self.slot = setup.lock_slot
        self.pid = 0
        self._spawner = spawner
        self._on_death = on_death
        self._process: psutil.Process | None = None
        self._killed_for: Error | None = None
        with ExitStack() as theirs:
            calls, their_calls = socket.socketpair()
            control, their_control = socket.socketpair()
            ends = [theirs.enter_context(end).fileno() for end in (their_calls, their_control)]
            gauges = create_memory("gauges", mmap.PAGESIZE)
            theirs.callback(os.close, gauges)
            self.gauges = map_gauges(gauges)
            self._number = spawner.start(self, [*ends, requests, replies, gauges, locks])
        # A worker without its pipe is of no use, even if it lives.
        self.calls = Pipe(calls, on_frames, on_end=lambda: spawner.kill(self._number))
        self._control = Pipe(control, lambda frames: None)
        self._control.write(setup.SerializeToString())

    def tell(self, control: WorkerControl) -> None:
        self._control.write(control.SerializeToString())

    def private_memory(self) -> int:
        with suppress(psutil.Error):
            if self._process is not None:
                return max(0, private_memory(self._process) - self._spawner.ready.base_memory)
        return 0

    def kill(self, reason: Error) -> None:
        if self._killed_for is None:
            self._killed_for = reason
            self._spawner.kill(self._number)

    def started(self, pid: int) -> None:
        self.pid = pid
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        # Replies that it wrote before it died still count.
        while self.calls.read():
            pass
        self.calls.close()
        self._control.close()
        # The last readings, without the mapping, whose descriptor would wait for a collection.
        self.gauges = memoryview(bytes(self.gauges)).cast("Q")
        self._on_death(self, reason or self._killed_for or Unavailable(_explain(exit_code)))


def _explain(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker exited with status {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"the worker was killed by signal {names.get(-exit_code, -exit_code)}"
