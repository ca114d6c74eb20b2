"""Servers in Docker containers. Nothing here pulls an image, or touches what it did not label."""

import math
import numbers
import re
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from farcall_vm.errors import InvalidArgument, NotFound, Unavailable

DEFAULT_IMAGE = "farcall"
LABEL = "farcall.server"
_PORT = "9090/tcp"
_START_TIME = 120.0
_STOP_TIME = 30


@dataclass(frozen=True)
class Resources:
    """As `docker run` takes them. `gpus` is a count, "all", or a list such as "device=0,2"."""

    cpus: float | None = None
    memory: int | str | None = None
    gpus: int | str | None = None

    def as_options(self) -> dict[str, Any]:
        import docker

        cpus: object = 1 if self.cpus is None else self.cpus
        if not (isinstance(cpus, numbers.Real) and 0.01 <= float(cpus) < math.inf):
            raise InvalidArgument(f"cpus is a number of cores from 0.01 up, not {cpus!r:.80}")
        try:
            memory = None if self.memory is None else docker.utils.parse_bytes(str(self.memory))
        except (docker.errors.DockerException, OverflowError, ValueError):
            memory = 0
        if memory is not None and memory <= 0:
            raise InvalidArgument(f"memory is a size such as 4g, not {self.memory!r:.80}")
        requests = [docker.types.DeviceRequest(capabilities=[["gpu"]], **g) for g in self._gpus()]
        return {
            "nano_cpus": self.cpus and round(float(self.cpus) * 1e9),
            "mem_limit": memory,
            "device_requests": requests,
        }

    def _gpus(self) -> list[dict[str, Any]]:
        text = str(self.gpus or 0).strip()
        if text == "all":
            return [{"count": -1}]
        if re.fullmatch(r"[0-9]{1,4}", text):
            return [{"count": int(text)}] if int(text) else []
        if devices := re.fullmatch(r"device=([\w:-]+(,[\w:-]+)*)", text):
            return [{"device_ids": devices[1].split(",")}]
        raise InvalidArgument(f"gpus is a count, 'all' or 'device=0,2', not {self.gpus!r:.80}")


@dataclass(frozen=True)
class Listing:
    name: str
    image: str
    address: str
    state: str


@contextmanager
def engine() -> Iterator["Engine"]:
    """The engine that DOCKER_HOST names, with its errors turned into ours."""
    try:
        import docker
    except ImportError:
        raise Unavailable(
            "this needs the `docker` package: install farcall's docker extra"
        ) from None
    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        raise Unavailable(
            f"no Docker engine answers ({_root_cause(error)}); start one, or set DOCKER_HOST"
        ) from None
    try:
        yield Engine(client)
    except docker.errors.APIError as error:
        raise Unavailable(f"Docker refused: {error.explanation}") from None
    except (docker.errors.DockerException, OSError) as error:
        if isinstance(error, BrokenPipeError):  # Our own output was closed, as by `head`.
            raise
        raise Unavailable(f"the Docker engine was lost: {_root_cause(error)}") from None
    finally:
        client.close()


class Engine:
    def __init__(self, client: Any) -> None:
        self.client = client

    def up(
        self, name: str, image: str, port: int, arguments: Sequence[str], resources: Resources
    ) -> tuple[str, str]:
        """Start a lasting server, whose store is a volume. Gives its address and token."""
        if not re.fullmatch(r"[a-zA-Z0-9][\w.-]{0,63}", name, re.ASCII):
            raise InvalidArgument(f"a name has letters, digits, '.', '_' or '-', not {name!r:.80}")
        if self._labelled(name):
            raise InvalidArgument(f"the server {name!r} exists; `farcall docker down` removes it")
        token = secrets.token_hex()
        options = self.options(name, image, port, arguments, resources, token)
        volume = self.client.volumes.create(options["name"], labels={LABEL: name})
        if LABEL not in (volume.attrs["Labels"] or ()):
            raise InvalidArgument(f"the volume {volume.name} is not farcall's; choose another name")
        container = self.client.containers.create(
            volumes=[f"{volume.name}:/var/lib/farcall"], **options
        )
        with ExitStack() as on_failure:
            on_failure.callback(container.remove, force=True)
            address = _start(container)
            container.update(restart_policy={"Name": "unless-stopped"})
            on_failure.pop_all()
        return address, token

    def down(self, name: str, remove_volume: bool = False) -> None:
        volumes = self.client.volumes.list(filters={"label": f"{LABEL}={name}"})
        if not (remove_volume and volumes) or self._labelled(name):
            container = self._find(name)
            container.stop(timeout=_STOP_TIME)
            _remove(container)
        for volume in volumes if remove_volume else ():
            volume.remove()

    def servers(self) -> list[Listing]:
        return sorted(map(_listing, self._labelled()), key=lambda server: server.name)

    def logs(self, name: str, follow: bool = False) -> Iterator[bytes]:
        yield from self._find(name).logs(stream=True, follow=follow)

    def _labelled(self, name: str | None = None) -> list[Any]:
        filters = {"label": LABEL if name is None else f"{LABEL}={name}"}
        return list(self.client.containers.list(all=True, filters=filters, ignore_removed=True))

    def _find(self, name: str) -> Any:
        for container in self._labelled(name):
            return container
        raise NotFound(f"farcall has started no server named {name!r:.80}; see `farcall docker ls`")

    def options(
        self,
        name: str,
        image: str,
        port: int,
        arguments: Sequence[str],
        resources: Resources,
        token: str,
    ) -> dict[str, Any]:
        import docker

        limits = resources.as_options()
        try:
            self.client.images.get(image)
        except (docker.errors.NotFound, docker.errors.NullResource):
            raise NotFound(
                f"Docker has no image {image!r:.200}; pull it, or build it in a clone of farcall "
                "with `docker build --tag NAME .`"
            ) from None
        # The server tells its clients both ports, so they are chosen before it starts.
        spare_port, direct_port = _free_ports(2)
        port, direct_port = port or spare_port, _named_direct_port(arguments) or direct_port
        return limits | {
            "image": image,
            "command": ["serve", *arguments],
            "name": f"farcall-{name}",
            "labels": {LABEL: name},
            # As variables, which an older image ignores.
            "environment": {
                "FARCALL_TOKEN": token,
                "FARCALL_PUBLISHED_PORT": str(port),
                "FARCALL_DIRECT_PORT": str(direct_port),
            },
            "ports": {_PORT: ("127.0.0.1", port), f"{direct_port}/tcp": ("127.0.0.1", direct_port)},
            "read_only": True,
            "tmpfs": {"/tmp": ""},
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "init": True,
        }


class PrivateContainer:
    """A server that goes, with its store, when it is stopped or this process ends in any way."""

    def __init__(
        self, image: str, port: int, arguments: Sequence[str], resources: Resources, token: str
    ) -> None:
        name, arguments = secrets.token_hex(4), ["--private", *arguments]
        with engine() as docker, ExitStack() as on_failure:
            options = docker.options(name, image, port, arguments, resources, token)
            # Without `detach`, the engine closes the server's input once `_lifeline` closes.
            container = docker.client.containers.create(
                auto_remove=True, stdin_open=True, detach=False, **options
            )
            on_failure.callback(_remove, container)
            self._lifeline = container.attach_socket(params={"stdin": 1, "stream": 1})
            on_failure.callback(self._lifeline.close)
            self.address = _start(container)
            self._container = container
            on_failure.pop_all()

    def stop(self) -> None:
        with suppress(OSError):
            _remove(self._container)
        self._lifeline.close()
        self._container.client.close()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _named_direct_port(arguments: Sequence[str]) -> int:
    named = re.findall(r"\0--direct-port[=\0]([0-9]{1,5})\0", "\0".join(["", *arguments, ""]))
    return int(named[-1]) if named else 0


def _start(container: Any) -> str:
    """Wait until the image's health check passes, and give the published address."""
    import docker

    # Attached beforehand, since a private container takes its logs with it when it fails.
    output = container.attach(stream=True)
    try:
        container.start()
        _, *check = container.attrs["Config"].get("Healthcheck", {}).get("Test", ["NONE"])
        if not check:
            raise InvalidArgument(f"{container.attrs['Config']['Image']} is not a farcall image")
        deadline = time.monotonic() + _START_TIME
        with suppress(docker.errors.APIError):
            while (ready := container.exec_run(check).exit_code == 0) or _is_running(container):
                if ready and _is_running(container):
                    return _listing(container).address
                if time.monotonic() > deadline:
                    raise Unavailable(f"the server was not healthy after {_START_TIME:g} s")
                time.sleep(0.2)
        if _is_running(container):
            raise Unavailable("Docker could not run the image's health check")
        last_words = b"".join(output).decode(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(f"the server's container ended: {last_words or 'is memory too low?'}")
    finally:
        output.close()


def _is_running(container: Any) -> bool:
    import docker

    try:
        container.reload()
    except docker.errors.NotFound:
        return False
    return bool(container.status == "running")


def _remove(container: Any) -> None:
    import docker

    with suppress(docker.errors.NotFound):
        try:
            container.remove(force=True, v=True)
        except docker.errors.APIError as error:
            if error.status_code != 409:  # The engine is removing it already.
                raise
            container.wait(condition="removed")


def _listing(container: Any) -> Listing:
    state = container.attrs["State"]
    bindings = container.ports.get(_PORT) or ()
    return Listing(
        container.labels[LABEL],
        container.attrs["Config"]["Image"],
        next((f"{binding['HostIp']}:{binding['HostPort']}" for binding in bindings), ""),
        state["Health"]["Status"] if state["Running"] and "Health" in state else state["Status"],
    )


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
