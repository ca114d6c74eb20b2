"""A private server, in a process that ends with its session."""

import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from farcall.containers import DEFAULT_IMAGE, PrivateContainer, Resources
from farcall.session import Session, connect
from farcall.transport.channels import TLS
from farcall_session.auth import read_token
from farcall_vm.errors import InvalidArgument, Unavailable

_READY = "listening on "
_USAGE_ERROR = 2
_STOP_WAIT = 10.0


def launch(
    *,
    token: str | None = None,
    tls: bool | TLS | None = None,
    docker: bool | str = False,
    cpus: float | None = None,
    memory: int | str | None = None,
    gpus: int | str | None = None,
    **flags: Any,
) -> Session:
    """Start a server on a free loopback port, with a temporary store, and connect to it.

    The keywords are `farcall serve`'s flags, such as `target="cuda"` or `max_sessions=4`. A list
    repeats a flag. `tls` is for the connection, as in `connect`.

    With `docker`, True or an image's name, the server runs in a container, which `cpus`, `memory`
    and `gpus` limit as they do for `docker run`.
    """
    resources = Resources(cpus, memory, gpus)
    if not docker and resources != Resources():
        raise InvalidArgument("cpus, memory and gpus limit a container, so they need docker=True")
    if not docker and sys.platform != "linux":
        raise Unavailable("a server needs 64-bit Linux; use farcall.local() or farcall.connect()")
    token_file = flags.pop("token_file", None)
    token = token or (read_token(token_file) if token_file else secrets.token_urlsafe(24))
    server: ServerProcess | PrivateContainer
    if docker:
        if taken := {"host", "store"}.intersection(flags):
            raise InvalidArgument(f"a container has its own {' and '.join(sorted(taken))}")
        image, port = DEFAULT_IMAGE if docker is True else docker, flags.pop("port", 0)
        arguments = list(command_line({"drain_time": 0, **flags}))
        server = PrivateContainer(image, port, arguments, resources, token)
    else:
        server = ServerProcess({"port": 0, "drain_time": 0, **flags}, token)
    try:
        session = connect(server.address, token, tls)
    except BaseException:
        server.stop()
        raise
    session._client.connection.on_close.callback(server.stop)
    return session


class ServerProcess:
    """A private server. It ends with its standard input, and so with this process."""

    def __init__(
        self,
        flags: Mapping[str, Any],
        token: str | None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        # A private server takes no settings from the environment; nor may `ps` show its token.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FARCALL_")}
        environment.update(variables or {})
        command = [sys.executable, "-P", "-m", "farcall_cli", "serve", "--private"]
        self.process = subprocess.Popen(
            [*command, *command_line(flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment | ({"FARCALL_TOKEN": token} if token else {}),
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is to stop a call, not the server.
        )
        self._early_lines: list[str] | None = []
        self._relay = threading.Thread(target=self._relay_errors, name="farcall log", daemon=True)
        self._relay.start()
        try:
            self.address = self._await_address()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        assert self.process.stdin is not None
        # Closing is not enough where a forked child holds the pipe too.
        with suppress(OSError, ValueError), self.process.stdin as pipe:
            pipe.write("\n")
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_WAIT)
        self.process.kill()
        self.process.wait()

    def _await_address(self) -> str:
        assert self.process.stdout is not None and self._early_lines is not None
        with self.process.stdout as output:
            line: str = output.readline()
        if line.startswith(_READY):
            early_lines, self._early_lines = self._early_lines, None
            sys.stderr.writelines(early_lines)
            return line.removeprefix(_READY).strip()
        status = self.process.wait()
        self._relay.join(_STOP_WAIT)
        reason = "".join(self._early_lines[-1:]).strip().removeprefix("farcall: ")
        error = InvalidArgument if status == _USAGE_ERROR else Unavailable
        raise error(f"the server did not start: {reason or f'exit status {status}'}")

    def _relay_errors(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                if (early_lines := self._early_lines) is not None:
                    early_lines.append(line)
                else:
                    with suppress(ValueError, OSError):  # Our own standard error is closed.
                        sys.stderr.write(line)


def command_line(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, given in flags.items():
        if name.endswith("token"):
            raise InvalidArgument(f"`ps` would show {name} on a command line; use {name}_file")
        flag = name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, bool | np.bool_):
                yield f"--{flag}" if value else f"--no-{flag}"
            elif value is not None:
                yield f"--{flag}={value}"
