"""What the front decides about confining its workers, and what it reports of that."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from farcall_protos.v1.service_pb2 import ServerStatus
from farcall_protos.v1.worker_pb2 import TemplateReady
from farcall_server.settings import Settings
from farcall_vm.errors import InvalidArgument, Unavailable

log = logging.getLogger(__name__)

# The variables that Python, the C library and the engines read. Others may hold secrets.
_VARIABLES = {"PATH", "HOME", "USER", "TZ", "TMPDIR", "LOCPATH", "CONDA_PREFIX", "VIRTUAL_ENV"}
_PREFIXES = """
    LANG LC_ LD_ GLIBC_ MALLOC_ PYTHON QEMU_ NPY_ NUMPY_ OPENBLAS_ GOTO_ MKL_ BLIS_ OMP_ GOMP_ KMP_
    TBB_ ORT_ OPENVINO_ OV_ ONEDNN_ DNNL_ TVM_ LLVMLITE_ RAYON_ TOKENIZERS_ CUDA_ CUPY_ CUBLAS
    CUDNN_ NVIDIA_VISIBLE_ NVIDIA_TF32_ __NV ALLOW_RELEASED_ONNX_ MLAS_ FLEXIBLAS SCIPY_ MIMALLOC_
    TCMALLOC_ PROTOCOL_BUFFERS_ NIX_LD NIX_PYTHON GUIX_PYTHONPATH GUIX_LOCPATH EBPYTHONPREFIXES
"""


class Policy(NamedTuple):
    """What confined workers may use besides their libraries."""

    allow_read: list[str]
    gpu: bool


@dataclass(frozen=True)
class WorkerFolder:
    """A confined process's own place on the store's disk."""

    path: Path

    @property
    def scratch(self) -> Path:
        """The one folder that it can write."""
        return self.path / "scratch"

    @property
    def prepared(self) -> Path:
        """Where the front lends it prepared kernels."""
        return self.path / "prepared"


def policy_for(settings: Settings, gpu: bool) -> Policy | None:
    """None if workers are not to be confined."""
    for path in settings.allow_read:
        if not os.path.exists(path):
            raise InvalidArgument(f"--allow-read names {path}, which does not exist")
    if _why_off(settings):
        return None
    return Policy([os.path.realpath(path) for path in settings.allow_read], gpu)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    prefixes = tuple(_PREFIXES.split())
    return {k: v for k, v in environment.items() if k in _VARIABLES or k.startswith(prefixes)}


def assess(settings: Settings, ready: TemplateReady, *folders: Path) -> ServerStatus.Sandbox:
    """Log how far workers are confined, or raise if that is not as far as was required.

    `folders` are the server's own, which no worker is to read.
    """
    if reason := _why_off(settings):
        log.info("workers are not confined", extra={"reason": reason})
        return ServerStatus.Sandbox(level="off", gaps=[reason])
    gaps = [*ready.sandbox_gaps, *_exposed(settings, ready, folders)]
    if not gaps:
        log.info("workers are confined")
        return ServerStatus.Sandbox(level="full")
    if settings.sandbox == "require":
        raise Unavailable(f"--sandbox require cannot be met: {'; '.join(gaps)}")
    log.warning("workers are not fully confined", extra={"gaps": gaps})
    return ServerStatus.Sandbox(level="partial" if ready.is_confining else "off", gaps=gaps)


def _why_off(settings: Settings) -> str:
    if settings.sandbox == "off":
        return "the server was started with --sandbox off"
    if settings.sandbox == "auto" and (settings.plugins or settings.allow_native):
        flag = "--plugin" if settings.plugins else "--allow-native"
        return f"with {flag}, only --sandbox require confines workers"
    return ""


def _exposed(settings: Settings, ready: TemplateReady, folders: tuple[Path, ...]) -> Iterator[str]:
    secrets = settings.token_file, settings.publish_token_file, settings.tls_key
    for private in dict.fromkeys(path.resolve() for path in (*folders, *secrets) if path):
        for readable in map(Path, ready.readable):
            if private.is_relative_to(readable):
                yield f"workers can read {private}, since it lies in {readable}"
