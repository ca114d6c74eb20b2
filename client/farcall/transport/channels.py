"""gRPC channels to one server, and its unary methods."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

import grpc
from google.protobuf.message_factory import GetMessageClass

from farcall.transport.routes import Route
from farcall_protos.v1 import service_pb2
from farcall_session.auth import check_token
from farcall_session.failures import error_from
from farcall_vm.errors import (
    Error,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
)

DEFAULT_PORT = 9090
SERVICE = service_pb2.DESCRIPTOR.services_by_name["Farcall"]

T = TypeVar("T")
Pem: TypeAlias = str | os.PathLike[str] | bytes
Options: TypeAlias = Sequence[tuple[str, int | str]]

# A server that does not answer a ping in this many seconds is gone.
PING_WAIT = 20

_OPTIONS: Options = (
    ("grpc.max_receive_message_length", -1),
    # Otherwise cancels would share the connection of the transfers that they are to overtake.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_timeout_ms", 1000 * PING_WAIT),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_WAIT),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)

_process_using_grpc: int | None = None


@dataclass(frozen=True, repr=False)
class TLS:
    """Each part is the path of a PEM file, or its bytes.

    `ca` signed the server's certificate; left out, the usual public authorities are trusted.
    `cert` and `key` are the client's own, for a server that asks for them.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = None


class Credentials:
    """What every call to a server carries, and the route that it takes."""

    def __init__(
        self, token: str | None, tls: bool | TLS | None, route: Route | None = None
    ) -> None:
        self.route = route or Route()
        self.metadata = (("authorization", f"Bearer {check_token(token)}"),) if token else ()
        self.tls = _tls_credentials(TLS() if tls is True else tls) if tls else None

    def open_channel(
        self, target: str, options: Options = (), proxy: str | None = None
    ) -> grpc.Channel:
        global _process_using_grpc
        if _process_using_grpc not in (None, os.getpid()):
            raise Unavailable(
                "gRPC cannot be used in a process forked from one that has used it; "
                "start processes with multiprocessing's 'spawn' or 'forkserver' method"
            )
        _process_using_grpc = os.getpid()
        options = [
            *options,
            *_OPTIONS,
            ("grpc.keepalive_time_ms", self.route.keepalive_ms),
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        if self.tls is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self.tls, options)


def _tls_credentials(tls: TLS) -> grpc.ChannelCredentials:
    if not isinstance(tls, TLS):
        raise InvalidArgument(f"tls is True or a farcall.TLS, not a {type(tls).__name__}")
    if (tls.cert is None) != (tls.key is None):
        raise InvalidArgument("a client certificate needs both cert and key")
    return grpc.ssl_channel_credentials(
        _read_pem(tls.ca, "ca"), _read_pem(tls.key, "key"), _read_pem(tls.cert, "cert")
    )


def _read_pem(source: Pem | None, part: str) -> bytes | None:
    if source is None:
        return None
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InvalidArgument(
            f"cannot read the TLS {part} {source!s:.200}: {error.strerror}"
        ) from None
    if b"-----BEGIN " not in data:
        raise InvalidArgument(f"the TLS {part} is not in PEM form")
    return data


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and not (parts.path or parts.query or parts.username):
            return parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
    except (ValueError, AttributeError):
        pass
    raise InvalidArgument(f"an address is HOST:PORT, not {address!r:.200}")


def named_target(address: str, scheme: str = "dns:///") -> str:
    """A gRPC target that leaves the look-up to gRPC, or to its proxy."""
    host, port = split_address(address)
    return f"{scheme}[{host}]:{port}" if ":" in host else f"{scheme}{host}:{port}"


def resolve(address: str) -> list[str]:
    """A gRPC target for each IP address of the host."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot reach {address}: {error}") from None
    return [
        f"ipv6:[{ip}]:{port}" if family == socket.AF_INET6 else f"ipv4:{ip}:{port}"
        for family, *_, (ip, *_) in found
    ]


def method_of(channel: grpc.Channel, name: str, *, unparsed: bool = False) -> Any:
    """A callable for a method of the Farcall service. `unparsed` ones take and give bytes."""
    method = SERVICE.methods_by_name[name]
    kind = "_".join(
        "stream" if s else "unary" for s in (method.client_streaming, method.server_streaming)
    )
    codecs = (
        GetMessageClass(method.input_type).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )
    return getattr(channel, kind)(f"/{SERVICE.full_name}/{name}", *(() if unparsed else codecs))


class Endpoint:
    """One IP address of a server's name, so that a session stays on one server.

    Where `proxy` is set, the proxy looks the name up, and only gRPC can reach the server.
    """

    def __init__(self, address: str, target: str, credentials: Credentials) -> None:
        self.address = address
        self.host, self.port = split_address(address)
        self.proxy = credentials.route.proxy_for(self.host)
        self.metadata = credentials.metadata
        self.resets: deque[object] = deque(maxlen=3)  # where the last streams to be reset began
        self.is_encrypted = credentials.tls is not None
        self.ip = target.partition(":")[2].rpartition(":")[0].strip("[]")
        self._target = target
        self._credentials = credentials
        self.channel = self._open_channel()

    @cached_property
    def urgent_channel(self) -> grpc.Channel:
        return self._open_channel()

    def call(self, name: str, request: Any, timeout: float | None = None) -> Any:
        with translated_errors(self.address):
            return method_of(self.channel, name)(request, metadata=self.metadata, timeout=timeout)

    def ping(self, on_silence: Callable[[], None]) -> None:
        """Ask the server for an answer, and do not wait for it."""

        def judge(call: Any) -> None:
            if call.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE):
                on_silence()

        with suppress(Unavailable), translated_errors(self.address):
            describe = method_of(self.channel, "Describe", unparsed=True)
            describe.future(b"", metadata=self.metadata, timeout=PING_WAIT).add_done_callback(judge)

    def close(self) -> None:
        self.channel.close()
        if "urgent_channel" in vars(self):
            self.urgent_channel.close()

    def _open_channel(self) -> grpc.Channel:
        host = f"[{self.host}]" if ":" in self.host else self.host
        # The certificate is checked against the name that the user gave.
        names = [("grpc.default_authority", f"{host}:{self.port}")]
        if self._credentials.tls is not None:
            names.append(("grpc.ssl_target_name_override", self.host))
        return self._credentials.open_channel(self._target, names, self.proxy)


def on_first_reachable(
    address: str, credentials: Credentials, action: Callable[[Endpoint], T]
) -> T:
    """Try each IP address of the host in turn. Where it succeeds, `action` owns the endpoint."""
    failures = []
    proxy = credentials.route.proxy_for(split_address(address)[0])
    for target in [named_target(address)] if proxy else resolve(address):
        endpoint = Endpoint(address, target, credentials)
        try:
            return action(endpoint)
        except BaseException as error:
            endpoint.close()
            if not isinstance(error, Unavailable):
                raise
            failures.append(str(error))
    # An address that refuses outright has the least to tell.
    raise Unavailable(min(failures, key=lambda message: "refused" in message))


def call_once(
    address: str, credentials: Credentials, name: str, request: Any, timeout: float
) -> Any:
    def call(endpoint: Endpoint) -> Any:
        with closing(endpoint):
            return endpoint.call(name, request, timeout)

    return on_first_reachable(address, credentials, call)


def error_from_status(status: grpc.RpcError, address: str) -> Error:
    code, details = status.code(), " ".join((status.details() or "").split())
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return PermissionDenied(f"{address}: {details}")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return Unavailable(f"{address} is no farcall server, or too old a one: {details}")
    if "http2 header with status: 413" in details:
        return ResourceExhausted(f"a proxy at {address} limits the size of a request")
    if is_reset(status):
        return Unavailable(f"{address} or a proxy before it ended the stream: {details}")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
        if "too many pings" in details.lower().replace("_", " "):
            return Unavailable(f"{address} refuses pings this often; set a longer keepalive")
        cause = details.rpartition("last error: ")[2]
        if cause != details and "onnect" not in cause and "proxy" not in cause:
            cause += "; do both ends agree on TLS and its certificates?"
        return Unavailable(f"cannot reach {address}: {cause}")
    return error_from(code.value[0], details)


def is_reset(status: grpc.RpcError) -> bool:
    """Whether the stream ended as nginx ends one that passes a limit."""
    return status.code() == grpc.StatusCode.INTERNAL and "RST_STREAM" in (status.details() or "")


@contextmanager
def translated_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as status:
        raise error_from_status(status, address) from None
    except ValueError as error:  # gRPC's way of saying that another thread closed the channel
        if "closed channel" not in str(error).lower():
            raise
        raise Unavailable(f"the connection to {address} was closed") from None
