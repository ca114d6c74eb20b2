"""A server's settings. docs/server.md explains each."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import psutil

from farcall_protos.v1.session_pb2 import ServerLimits
from farcall_session.models.history import KEEP_VERSIONS
from farcall_vm.errors import InvalidArgument
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.target.detect import usable_memory

GIB = 1 << 30


def _share_of_memory(fraction: float) -> int:
    return int(usable_memory(psutil.virtual_memory().total) * fraction)


@dataclass(frozen=True)
class Settings:
    """A server's flags. docs/server.md explains each."""

    host: str = "127.0.0.1"
    port: int = 9090
    health_port: int | None = None
    metrics_port: int | None = None
    http_port: int | None = None
    allowed_origins: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # none: the CPU, and then every GPU
    store: Path | None = None
    plugins: tuple[str, ...] = ()
    allow_native: bool = False
    sandbox: Literal["auto", "require", "off"] = "auto"
    allow_read: tuple[Path, ...] = ()
    shared_memory: bool = True
    direct: bool = True
    direct_port: int = 0
    published_port: int | None = None
    jit: bool = True

    token: str | None = field(default=None, repr=False)
    publish_token: str | None = field(default=None, repr=False)
    # Where those came from, which workers must not be able to read.
    token_file: Path | None = None
    publish_token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False

    max_session_memory: int = _share_of_memory(0.75)
    max_sessions: int = 256
    max_models: int = 256
    keep_versions: int = KEEP_VERSIONS
    max_queued_calls: int = 65_536
    max_queued_bytes: int = _share_of_memory(0.5)
    max_call_time: float = 3600.0
    max_upload_size: int = 32 * GIB
    max_store_size: int = 64 * GIB
    max_instructions: int = DEFAULT_LIMITS.max_instructions
    max_registers: int = DEFAULT_LIMITS.max_registers
    max_call_depth: int = DEFAULT_LIMITS.max_call_depth
    max_nesting: int = DEFAULT_LIMITS.max_nesting

    resume_grace: float = 30.0
    keep_warm: float = 120.0
    kill_grace: float = 2.0
    drain_time: float = 20.0
    keepalive: float = 10.0

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, is_port = getattr(self, setting.name), setting.name.endswith("port")
            if setting.type not in (int, float, int | None) or value is None:
                continue
            may_be_zero = is_port or setting.name.endswith(("grace", "drain_time"))
            if not (0 <= value < (2**16 if is_port else 2**63) and (value or may_be_zero)):
                wanted = "from 0 to 65535" if is_port else "0 or more" if may_be_zero else "above 0"
                if value >= 2**63 and not is_port:
                    wanted = "below 2**63"
                raise InvalidArgument(
                    f"--{setting.name.replace('_', '-')} is {wanted}, not {value}"
                )

    def limits(self) -> ServerLimits:
        names = ServerLimits.DESCRIPTOR.fields_by_name
        return ServerLimits(**{name: getattr(self, name) for name in names})
