"""Puts a server together, runs it, and drains it when it is told to stop."""

import asyncio
import errno
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import grpc
import platformdirs
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from farcall_protos.v1 import service_pb2
from farcall_protos.v1.session_pb2 import ServerDescription
from farcall_server.kserve import service as kserve
from farcall_server.kserve.inference import Inference
from farcall_server.models.catalog import Catalog
from farcall_server.models.model_store import ModelStore
from farcall_server.rpc.handlers import ignore_lost_statuses, service_handler
from farcall_server.rpc.reflection import enable_reflection
from farcall_server.rpc.security import TokenGuard, check_exposure, tls_credentials
from farcall_server.rpc.service import FarcallService
from farcall_server.rpc.wake_ups import reading_all_wake_ups
from farcall_server.sessions.listener import LinkListener
from farcall_server.sessions.table import SessionTable
from farcall_server.settings import Settings
from farcall_server.state import ServerState
from farcall_server.store import Store
from farcall_server.workers.confinement import assess, policy_for
from farcall_server.workers.gauges import Gauge
from farcall_server.workers.spawner import Spawner
from farcall_session.frames import MAX_FRAME_SIZE, PROTOCOL_VERSION
from farcall_vm import __version__
from farcall_vm.errors import Unavailable
from farcall_vm.target.detect import usable_cores
from farcall_vm.target.gpus import offered_targets
from farcall_vm.target.messages import target_to_proto
from farcall_vm.target.target import Target

log = logging.getLogger(__name__)

_FARCALL = service_pb2.DESCRIPTOR.services_by_name["Farcall"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_MOST_PENDING = 1 << 20


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Run until SIGTERM or SIGINT. `on_ready` is given the address."""
    # Each session and each mapped blob takes descriptors, and the usual soft limit is 1024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(settings, on_ready))


async def _serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    check_exposure(settings)
    credentials = tls_credentials(settings)
    targets = offered_targets(settings.targets or None)
    stop_requests = asyncio.Semaphore(0)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requests.release)

    gc.freeze()  # Or each full collection would stall every client while it walks the modules.
    async with AsyncExitStack() as stack:
        tokens = filter(None, (settings.token, settings.publish_token))
        guards = [TokenGuard(*tokens)] if settings.token else []
        ignore_lost_statuses()
        with reading_all_wake_ups():
            server = grpc.aio.server(interceptors=guards, options=_grpc_options(settings))
        port = _bind(server, settings.host, settings.port, credentials)
        state = await _open_state(settings, targets, stack)
        model_store = stack.enter_context(closing(ModelStore(_data_folder(settings) / "models")))
        models = stack.enter_context(closing(Catalog(state, model_store)))
        sessions = SessionTable(state, models)
        links = stack.enter_context(closing(LinkListener()))
        state.description.port = settings.published_port or port
        if settings.shared_memory:
            links.listen_unix()

        # Each call asks the services in this order, and KServe's calls are the many.
        inference = Inference(models)
        triton = kserve.InferenceService(inference)
        server.add_generic_rpc_handlers(
            [service_handler(kserve.DESCRIPTOR, triton, triton.UNPARSED, n) for n in kserve.NAMES]
        )
        service = FarcallService(state, models, sessions, links, port)
        server.add_generic_rpc_handlers([service_handler(_FARCALL, service, service.UNPARSED)])
        health_service = health.aio.HealthServicer()
        server.add_generic_rpc_handlers([service_handler(_HEALTH, health_service)])
        for name in (_FARCALL.full_name, *kserve.NAMES):
            await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
        enable_reflection(server)

        if settings.metrics_port is not None:
            from farcall_server.monitoring.metrics import serving_metrics  # slow to import

            stack.enter_context(
                serving_metrics(settings.host, settings.metrics_port, models, sessions)
            )
        if settings.http_port is not None:
            from farcall_server.http.listener import serving_http  # slow to import

            sockets = _listening_sockets(settings.host, settings.http_port)
            state.description.http_port = sockets[0].getsockname()[1]
            await stack.enter_async_context(serving_http(sockets, inference))
            address = _address(settings.host, state.description.http_port)
            log.info("serving HTTP", extra={"address": address})
        # A worker cannot end TLS without the server's key, which it is not given.
        if settings.direct and credentials is None:
            state.description.direct_port = links.listen_tcp(_direct_sockets(settings))
        await server.start()
        stack.push_async_callback(server.stop, 0.5)
        if settings.health_port is not None:
            await _serve_health(health_service, settings.host, settings.health_port, stack)
        on_ready(_address(settings.host, port))
        await stop_requests.acquire()

        log.info("draining")
        state.drain()
        for version in models:
            version.hurry()
        await health_service.enter_graceful_shutdown()
        with suppress(TimeoutError):
            await asyncio.wait_for(_drain(state, sessions, stop_requests), settings.drain_time)
        for session in sessions:
            session.close(Unavailable("the server has shut down"))


async def _serve_health(
    service: health_pb2_grpc.HealthServicer, host: str, port: int, stack: AsyncExitStack
) -> None:
    """Health alone and in plain text, for probes that cannot use TLS."""
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    server.add_generic_rpc_handlers([service_handler(_HEALTH, service)])
    _bind(server, host, port, None)
    await server.start()
    stack.push_async_callback(server.stop, 0)


async def _open_state(
    settings: Settings, targets: list[Target], stack: AsyncExitStack
) -> ServerState:
    root = settings.store or platformdirs.user_cache_path("farcall") / "store"
    try:
        store = Store(root.absolute(), settings.max_store_size, settings.max_upload_size)
    except OSError as error:
        raise Unavailable(f"cannot use the store {root}: {error.strerror}") from None
    stack.callback(store.close)
    cores = max(target.get_attr("num-cores") or usable_cores() for target in targets)
    policy = policy_for(settings, gpu=any(target.kind == "cuda" for target in targets))
    spawner = Spawner(settings.plugins, cores, settings.allow_native, policy)
    stack.callback(spawner.close)
    await spawner.open()
    sandbox = assess(settings, spawner.ready, root, _data_folder(settings))
    description = ServerDescription(
        protocol_version=PROTOCOL_VERSION,
        farcall_version=__version__,
        targets=map(target_to_proto, targets),
        limits=settings.limits(),
        kernels=spawner.ready.kernels,
    )
    state = ServerState(settings, description, store, spawner, sandbox)
    stack.callback(state.close)
    return state


def _data_folder(settings: Settings) -> Path:
    return (settings.store or platformdirs.user_data_path("farcall")).absolute()


async def _drain(
    state: ServerState, sessions: SessionTable, stop_requests: asyncio.Semaphore
) -> None:
    """Wait until every call is answered, or for a second request to stop."""

    def is_busy() -> bool:
        # A model's result counts as queued bytes while it is copied from the worker to its caller.
        if state.queued_bytes or any(
            s.queued_calls or s.staging.freeing for s in state.supervisors
        ):
            return True
        return any(
            each.outbox.unsent or each.outbox.large_payloads or each.supervisor.gauge(Gauge.SENDING)
            for each in sessions
            if each.link is not None
        )

    while is_busy() and stop_requests.locked():
        await asyncio.sleep(0.02)


def _grpc_options(settings: Settings) -> list[tuple[str, int]]:
    keepalive_ms = round(settings.keepalive * 1000)
    return [
        ("grpc.so_reuseport", 0),  # or two servers would share a port in silence
        ("grpc.enable_channelz", 0),  # Nothing reads its counts.
        ("grpc.max_receive_message_length", MAX_FRAME_SIZE),
        # Or gRPC would cancel, with no reason, calls that come faster than the front takes them.
        ("grpc.server.max_pending_requests", _MOST_PENDING),
        ("grpc.server.max_pending_requests_hard_limit", _MOST_PENDING),
        ("grpc.keepalive_time_ms", keepalive_ms),
        ("grpc.keepalive_timeout_ms", 2 * keepalive_ms),
        ("grpc.http2.ping_timeout_ms", 2 * keepalive_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ]


def _bind(
    server: grpc.aio.Server, host: str, port: int, credentials: grpc.ServerCredentials | None
) -> int:
    # gRPC does not say why it could not bind, and a plain socket does.
    for probe in _listening_sockets(host, port):
        probe.close()
    address = _address(host, port)
    try:
        if credentials is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise Unavailable(f"cannot listen on {address}: {error}") from None


def _direct_sockets(settings: Settings) -> list[socket.socket]:
    """The image names a port, which may be taken, or be this server's own for something else."""
    try:
        if settings.direct_port and settings.direct_port == settings.health_port:
            raise Unavailable(f"{settings.direct_port} is the health port")
        return _listening_sockets(settings.host, settings.direct_port)
    except Unavailable as error:
        log.warning("direct links take a free port", extra={"reason": str(error)})
        return _listening_sockets(settings.host, 0)


def _listening_sockets(host: str, port: int) -> list[socket.socket]:
    """One for each address of the host that this machine has, all on the same port."""
    sockets: list[socket.socket] = []
    reason = ""
    try:
        addresses = socket.getaddrinfo(host, None, 0, socket.SOCK_STREAM)
    except socket.gaierror as error:
        addresses, reason = [], str(error.strerror)
    for family, *_, (ip, *_) in dict.fromkeys(addresses):
        try:
            sockets.append(
                socket.create_server((ip, port), family=family, dualstack_ipv6=ip == "::")
            )
            port = sockets[0].getsockname()[1]
        except OSError as error:
            reason = reason or os.strerror(error.errno or 0)
            if error.errno == errno.EADDRINUSE:  # Or one name would reach two servers.
                while sockets:
                    sockets.pop().close()
                break
    if not sockets:
        raise Unavailable(f"cannot listen on {_address(host, port)}: {reason}")
    return sockets


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
