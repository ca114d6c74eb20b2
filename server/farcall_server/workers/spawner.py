"""The front's end of the template: starts and kills workers, and hears of their deaths."""

import asyncio
import itertools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from farcall_protos.v1.worker_pb2 import TemplateReady
from farcall_server.workers.confinement import Policy, WorkerFolder, without_secrets
from farcall_server.workers.files import remove_later
from farcall_server.workers.output import Output
from farcall_server.workers.template_messages import MESSAGE, Command, Report
from farcall_vm.errors import Error, InvalidArgument, ResourceExhausted, Unavailable

log = logging.getLogger(__name__)
_RETRY_PAUSE = 1.0


class Child(Protocol):
    """A worker that the template has been asked to fork."""

    def started(self, pid: int) -> None: ...

    def ended(self, exit_code: int, reason: Error | None = None) -> None:
        """Negative for a signal, as in `subprocess`."""


class Spawner:
    """The front's end of the template, which forks and kills workers."""

    ready: TemplateReady

    def __init__(
        self, plugins: Sequence[str], cores: int, allow_native: bool, policy: Policy | None
    ) -> None:
        self._arguments = [str(cores), str(int(allow_native)), json.dumps(policy), *plugins]
        self._hides_variables = policy is not None and not plugins  # A plugin may need any.
        self._outputs: dict[int, Output] = {}
        self._numbers = itertools.count(1)
        self._children: dict[int, Child] = {}
        self._commands: deque[tuple[bytes, list[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._replacing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Secrets reach the server in FARCALL_* variables, and workers have no use for them.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FARCALL_")}
        if self._hides_variables:
            environment = without_secrets(environment)
        module = [sys.executable, "-P", "-m", "farcall_server.in_worker.template"]
        with theirs:
            self._process = subprocess.Popen(
                [*module, str(theirs.fileno()), *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C at the terminal is for the front alone.
            )
        self._socket.setblocking(False)
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            ready = TemplateReady.FromString(await asyncio.to_thread(pipe.read))
        if ready.error:
            raise InvalidArgument(ready.error)
        if not ready.base_memory:
            raise Unavailable("the process that starts workers ended as it began")
        if hasattr(self, "ready") and ready.sandbox_gaps != self.ready.sandbox_gaps:
            raise Unavailable("workers can no longer be confined as they were at the start")
        self.ready = ready
        self._loop.add_reader(self._socket, self._read_report)
        self._send_commands()

    def start(
        self,
        child: Child,
        descriptors: Sequence[int],
        how: Command = Command.START,
        folder: WorkerFolder | None = None,
    ) -> int:
        number = next(self._numbers)
        copies: list[int] = []
        try:
            copies.extend(map(os.dup, descriptors))
            if self.ready.is_confining:
                self._outputs[number] = output = Output()
                copies.append(output.writer)
        except OSError:
            for copy in copies:
                os.close(copy)
            if folder is not None:
                remove_later(folder.path)
            raise
        self._command(how, number, copies, bytes(folder.path) if folder else b"")
        self._children[number] = child
        return number

    def kill(self, number: int) -> None:
        self._command(Command.KILL, number, [])

    @property
    def pid(self) -> int:
        """The template's, until it is reaped, and then 0."""
        return self._process.pid if self._process.returncode is None else 0

    def ping(self) -> None:
        self.kill(0)  # No worker has that number.

    def close(self) -> None:
        if self._replacing is not None:
            self._replacing.cancel()
        self._end_template()

    def _command(
        self, command: Command, number: int, descriptors: list[int], path: bytes = b""
    ) -> None:
        self._commands.append((MESSAGE.pack(command, number, 0) + path, descriptors))
        self._send_commands()

    def _send_commands(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._loop.remove_writer(self._socket)
        while self._commands:
            message, descriptors = self._commands[0]
            try:
                socket.send_fds(self._socket, [message], descriptors)
            except BlockingIOError:
                self._loop.add_writer(self._socket, self._send_commands)
                return
            except ConnectionError:  # `_read_report` is about to see the same.
                return
            self._drop_first_command()

    def _drop_first_command(self) -> None:
        for descriptor in self._commands.popleft()[1]:
            os.close(descriptor)

    def _read_report(self) -> None:
        try:
            message = self._socket.recv(MESSAGE.size)
        except BlockingIOError:
            return
        except ConnectionError:
            message = b""
        if not message:
            log.error("the process that starts workers has died, and is being replaced")
            self._end_template()
            self._replacing = self._loop.create_task(self._replace())
            self._report_all_dead()
            return
        report, number, detail = MESSAGE.unpack(message)
        if report == Report.STARTED:
            self._children[number].started(detail)
            if number in self._outputs:
                self._outputs[number].pid = detail
        elif report == Report.REFUSED:
            reason = ResourceExhausted(f"the server cannot start a worker: {os.strerror(detail)}")
            self._forget(number).ended(1, reason)
        else:
            self._forget(number).ended(detail)

    def _forget(self, number: int) -> Child:
        if number in self._outputs:
            self._outputs.pop(number).close()
        return self._children.pop(number)

    def _report_all_dead(self) -> None:
        for child in list(map(self._forget, list(self._children))):
            child.ended(-signal.SIGKILL)

    async def _replace(self) -> None:
        while True:
            try:
                return await self.open()
            except (InvalidArgument, Unavailable, OSError) as error:
                log.error("workers cannot be started", extra={"reason": str(error)})
                self._end_template()
                self._report_all_dead()
                await asyncio.sleep(_RETRY_PAUSE)

    def _end_template(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
        while self._commands:
            self._drop_first_command()
        if self._process.returncode is None:
            # Its group holds the workers and whatever they have started.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
