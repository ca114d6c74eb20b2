"""One gRPC channel that takes turns over the healthy ones of several servers."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import grpc

from farcall.transport.channels import (
    SERVICE,
    Credentials,
    method_of,
    named_target,
    resolve,
    split_address,
    translated_errors,
)
from farcall_protos.v1.service_pb2 import DescribeRequest
from farcall_protos.v1.session_pb2 import ServerDescription
from farcall_vm.errors import Error, InvalidArgument, Timeout, Unavailable

# gRPC looks a name up again only when it loses a server, so it would never find an added one.
RENEWAL_PERIOD = 30.0

_POLICY = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": SERVICE.full_name},
}


class Balancer:
    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        server_name: str | None,
        timeout: float,
    ) -> None:
        if not addresses:
            raise InvalidArgument("replicas need at least one address")
        self._addresses = addresses
        proxies = [credentials.route.proxy_for(_host_of(address)) for address in addresses]
        if any(proxies) and len(addresses) > 1:
            raise InvalidArgument("through a proxy, replicas have one address; see FARCALL_PROXY")
        self._proxy = proxies[0]
        self._host = server_name or _host_of(addresses[0])
        self.label = ", ".join(map(str, addresses[:3])) + ", ..." * (len(addresses) > 3)
        self.metadata = credentials.metadata
        self._credentials = credentials
        self._timeout = timeout
        self._lock = threading.Lock()
        self._current, self.description = self._open()
        # Calls in progress on each channel. Being the current one counts as a call.
        self._users = Counter([self._current])
        self._renew_at = time.monotonic() + RENEWAL_PERIOD

    @contextmanager
    def channel(self) -> Iterator[grpc.Channel]:
        with self._lock:
            if not self._users:
                raise Unavailable("the replicas are closed")
            channel = self._current
            self._users[channel] += 1
            if time.monotonic() > self._renew_at:
                self._renew_at = time.monotonic() + RENEWAL_PERIOD
                threading.Thread(target=self._renew, name="farcall look-up", daemon=True).start()
        try:
            yield channel
        finally:
            self._leave(channel)

    def close(self) -> None:
        with self._lock:
            channels, self._users = self._users, Counter()
        for channel in channels:
            channel.close()

    def _leave(self, channel: grpc.Channel) -> None:
        with self._lock:
            self._users -= Counter([channel])
            unused = channel not in self._users
        if unused:
            channel.close()

    def _renew(self) -> None:
        with suppress(Error):  # The channel in use may well outlast a failed look-up.
            spare, _ = self._open()
            with self._lock:
                if self._users:
                    self._users[spare] = 1
                    self._current, spare = spare, self._current
            self._leave(spare)

    def _open(self) -> tuple[grpc.Channel, ServerDescription]:
        options: list[tuple[str, int | str]] = [
            ("grpc.service_config", json.dumps(_POLICY)),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_retries", 0),  # They stop at 256 KiB, so calls are repeated above gRPC.
            ("grpc.default_authority", f"[{self._host}]" if ":" in self._host else self._host),
        ]
        if self._credentials.tls is not None:
            options.append(("grpc.ssl_target_name_override", self._host))
        channel = self._credentials.open_channel(_target(self._addresses), options, self._proxy)
        try:
            with translated_errors(self.label):
                describe = method_of(channel, "Describe")
                return channel, describe(
                    DescribeRequest(), metadata=self.metadata, timeout=self._timeout
                )
        except BaseException as error:
            channel.close()
            if isinstance(error, Timeout):
                raise Unavailable(f"{self.label} did not answer in {self._timeout:g} s") from None
            raise


def _is_grpc_name(address: object) -> bool:
    return isinstance(address, str) and address.startswith("dns://")


def _host_of(address: str) -> str:
    return split_address(address.rpartition("/")[2] if _is_grpc_name(address) else address)[0]


def _target(addresses: Sequence[str]) -> str:
    if len(addresses) == 1:
        (address,) = addresses
        prefix = address[: address.rindex("/") + 1] if _is_grpc_name(address) else "dns:///"
        return named_target(address.removeprefix(prefix), prefix)
    # gRPC takes one name, or a list of IP addresses of one family.
    found: dict[str, None] = {}
    failure = None
    for address in addresses:
        try:
            found |= dict.fromkeys(resolve(address))
        except Unavailable as error:
            failure = error
    if failure is not None and not found:
        raise failure
    return "ipv6:" + ",".join(map(_as_ipv6, found))


def _as_ipv6(target: str) -> str:
    """gRPC dials a mapped IPv4 address over IPv4."""
    family, _, address = target.partition(":")
    return address if family == "ipv6" else "[::ffff:{}]:{}".format(*address.split(":"))
