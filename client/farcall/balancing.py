"""Stateless calls, spread over servers that stand in for each other."""

from collections.abc import Iterable, Sequence
from typing import Self

from farcall.client import Client, Loadable, check_seconds
from farcall.functions import Machine, Model
from farcall.remote_values import wrap_handle
from farcall.transport.balancer import Balancer
from farcall.transport.channels import TLS, Credentials
from farcall.transport.stateless import StatelessConnection
from farcall_vm.errors import InvalidArgument
from farcall_vm.target.target import TargetLike


class Replicas:
    """Made by `replicas`. Threads may share it; its calls run at once, in no set order."""

    def __init__(self, balancer: Balancer, patience: float) -> None:
        self._label = balancer.label
        self._client = Client(StatelessConnection(balancer, patience), wrap_handle)

    def load(
        self,
        executable: Loadable,
        target: TargetLike | Sequence[TargetLike] | None = None,
        *,
        precision: str = "float32",
    ) -> Machine:
        """Load an executable or a file on one replica. Each other gets it with its first call."""
        return Machine(self._client, *self._client.load(executable, target, precision, False))

    def model(self, name: str, version: int | None = None) -> Model:
        """A model that has been published on every replica."""
        return Model(self._client, name, version)

    def close(self) -> None:
        """Stop the calls in progress, and disconnect."""
        self._client.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Replicas {self._label}>"


def replicas(
    addresses: str | Iterable[str],
    token: str | None = None,
    tls: bool | TLS | None = None,
    *,
    server_name: str | None = None,
    timeout: float = 10.0,
) -> Replicas:
    """Connect to several servers: a list of addresses, or one name that has several.

    A call is repeated on another replica when its own is lost, so it may run more than once.
    `timeout` bounds the wait while no replica answers. `server_name` is what every replica's
    certificate must name; the default is the first address's host.
    """
    if not isinstance(addresses, Iterable):
        raise InvalidArgument(f"replicas take HOST:PORT or a list of them, not {addresses!r:.200}")
    listed = addresses.split(",") if isinstance(addresses, str) else list(addresses)
    seconds = check_seconds("timeout", timeout)
    return Replicas(Balancer(listed, Credentials(token, tls), server_name, seconds), seconds)
