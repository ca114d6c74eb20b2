"""A session: executables and values on the devices of one server, or of this process."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy.typing as npt

from farcall.client import Client, Loadable, check_seconds
from farcall.functions import Machine, Model
from farcall.models import (
    ModelInfo,
    Pad,
    batching_request,
    list_models,
    publish,
    remove_model,
    rollback,
)
from farcall.remote_values import RemoteTensor, wrap_handle
from farcall.transport.channels import TLS, Credentials
from farcall.transport.connection import Connection
from farcall.transport.remote import TRANSPORTS, RemoteConnection
from farcall.transport.routes import Route
from farcall_vm.errors import InvalidArgument
from farcall_vm.target.gpus import offered_targets
from farcall_vm.target.messages import target_from_proto
from farcall_vm.target.target import Target, TargetLike


class SessionState:
    """What can be known of a session without asking it."""

    def __init__(self, client: Client, address: str | None, token: str | None) -> None:
        self.address = address  # None for a local session
        self.token = token
        self._client = client

    @property
    def targets(self) -> list[Target]:
        return list(map(target_from_proto, self._client.connection.description.targets))

    @property
    def shares_memory(self) -> bool:
        """Whether tensors now travel through shared memory."""
        return self.transport == "unix"

    @property
    def transport(self) -> str:
        """What carries the session's calls now: "unix", "tcp", "grpc" or "local"."""
        return self._client.connection.transport

    def __repr__(self) -> str:
        return f"<Session {self.address or 'in this process'}>"


class Session(SessionState):
    """Executables and values on one server. Threads may share it; its calls run in order.

    `connect`, `launch` and `local` make one.
    """

    def __init__(
        self, connection: Connection, address: str | None = None, token: str | None = None
    ) -> None:
        super().__init__(Client(connection, wrap_handle), address, token)

    def load(
        self,
        executable: Loadable,
        target: TargetLike | Sequence[TargetLike] | None = None,
        *,
        precision: str = "float32",
        progress: bool = False,
        jit: bool = True,
    ) -> Machine:
        """Load an executable or a file, sending only what the server lacks.

        `target` is the server's first by default; a list has one for each virtual device.
        `jit=False` keeps a script's hot regions from being compiled to native code.
        """
        return Machine(
            self._client, *self._client.load(executable, target, precision, progress, jit)
        )

    def put(self, value: Any, target: TargetLike | None = None) -> Any:
        """Copy a tensor, or a tuple of values, to a device and return its handle."""
        return self._client.put(value, target)

    def empty(
        self,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike = "float32",
        target: TargetLike | None = None,
    ) -> RemoteTensor:
        """A tensor of zeros on a device, for a kernel to fill."""
        tensor: RemoteTensor = self._client.empty(shape, dtype, target)
        return tensor

    def publish(
        self,
        name: str,
        executable: Loadable,
        target: TargetLike | Sequence[TargetLike] | None = None,
        *,
        precision: str = "float32",
        max_batch: int | None = None,
        max_delay: float = 0,
        pad: Pad | None = None,
        independent: bool = False,
        batch_inside: bool = False,
        progress: bool = False,
    ) -> ModelInfo:
        """Serve an executable to every client under a name, replacing any model of that name.

        With `max_batch`, concurrent calls of the default entry are joined, up to that many rows.
        A call waits up to `max_delay` seconds for others. `pad` is `{input: (axis, value)}`.
        `independent` vouches for the rows where no check can, as when results are random.
        A generator's calls run side by side instead, and their calls of linked models are joined.
        `batch_inside` asks the same for a script that does not yield.
        """
        batching = batching_request(max_batch, max_delay, pad, independent, batch_inside)
        return publish(self._client, name, executable, target, precision, batching, progress)

    def model(self, name: str, version: int | None = None) -> Model:
        """A published model. Each call goes to the served version, unless `version` is given."""
        return Model(self._client, name, version)

    def models(self) -> list[ModelInfo]:
        return list_models(self._client)

    def rollback(self, name: str, version: int | None = None) -> ModelInfo:
        """Serve a kept version again: by default, the one that the served version replaced."""
        return rollback(self._client, name, version)

    def remove_model(self, name: str) -> None:
        """Delete a published model. The calls that it has accepted still finish."""
        remove_model(self._client, name)

    def close(self) -> None:
        """Stop the session's calls, and free all that it holds."""
        self._client.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    address: str = "localhost:9090",
    token: str | None = None,
    tls: bool | TLS | None = None,
    *,
    transport: str = "auto",
    shared_memory: bool = True,
    timeout: float = 10.0,
    wait: bool = False,
    proxy: str | None = None,
    keepalive: float | None = None,
) -> Session:
    """Open a session on a server. `timeout` bounds the wait for an answer, or for a restart.

    A server that cannot be reached now is an error at once. With `wait`, as for one that is
    starting, it is tried again until `timeout` has passed.

    `transport` is "unix", "tcp" or "grpc", or "auto" for the fastest that works.
    `shared_memory=False` also means "grpc".

    `proxy` is an HTTP proxy's URL, and `keepalive` the seconds between pings. Left out, they are
    taken from FARCALL_PROXY and FARCALL_KEEPALIVE.
    """
    seconds = check_seconds("timeout", timeout)
    if not (isinstance(transport, str) and transport in TRANSPORTS):
        raise InvalidArgument(f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r:.80}")
    if not shared_memory:
        if transport not in ("auto", "grpc"):
            raise InvalidArgument(
                f"shared_memory=False means gRPC, so it cannot go with {transport}"
            )
        transport = "grpc"
    credentials = Credentials(token, tls, Route(proxy, keepalive))
    connection = RemoteConnection(address, credentials, transport, seconds, wait=wait)
    return Session(connection, address, token)


def local(target: TargetLike | Sequence[TargetLike] = "llvm") -> Session:
    """A session in this process. It isolates nothing, and may run native code."""
    from farcall.transport.in_process import InProcessConnection

    wanted: Any = target if isinstance(target, list | tuple) else [target]
    if not wanted:
        raise InvalidArgument("a session needs at least one Target")
    return Session(InProcessConnection(offered_targets(wanted)))
