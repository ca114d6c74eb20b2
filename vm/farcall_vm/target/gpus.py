"""This machine's GPUs as Targets.

CUDA does not survive a fork and holds memory on every GPU it touches, so a process that only
lists GPUs asks another to look: `python -m farcall_vm.target.gpus` prints them as JSON.
"""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from farcall_vm.errors import Error, InvalidArgument, NotFound, Unavailable
from farcall_vm.target.detect import complete_target
from farcall_vm.target.matching import explain_mismatch
from farcall_vm.target.target import Target, TargetLike

_PROBE_SECONDS = 120
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NO_CUPY = "the cuda Target needs CuPy, from farcall's extra 'cuda'"
_PROPERTIES = {
    "max_threads_per_block": "maxThreadsPerBlock",
    "thread_warp_size": "warpSize",
    "max_shared_memory_per_block": "sharedMemPerBlock",
    "registers_per_block": "regsPerBlock",
    "l2_cache_size_bytes": "l2CacheSize",
}


def offered_targets(requests: Iterable[TargetLike] | None = None) -> list[Target]:
    """The devices of a server or a local session. `cuda` stands for every GPU, in CUDA's order.

    By default they are the CPU and then whatever GPUs can be used.
    """
    if requests is None:
        with suppress(Error):
            return offered_targets(["llvm", "cuda"])
        return offered_targets(["llvm"])
    wanted = list(map(_parse, requests))
    if sum(target.kind == "cuda" for target in wanted) > 1:
        raise InvalidArgument(_one_for_all("give it once"))
    return [
        device
        for target in wanted
        for device in (_as_gpus(target) if target.kind == "cuda" else [complete_target(target)])
    ]


def one_by_one(requests: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """For each device, the Target and environment variables of a server that offers only it."""
    for request in requests:
        if _parse(request).kind != "cuda":
            yield request, {}
            continue
        names = os.environ.get(_VISIBLE, "").split(",")
        for index in range(len(list_gpus())):
            yield request, {_VISIBLE: names[index] if names[0] else str(index)}


def _parse(request: TargetLike) -> Target:
    if isinstance(request, str) and request.lstrip().startswith("cuda:"):
        raise InvalidArgument(_one_for_all(f"it takes no index here, as in {request!r:.40}"))
    return Target(request)


def _one_for_all(problem: str) -> str:
    return f"'cuda' offers every GPU, so {problem}; choose GPUs with {_VISIBLE}"


def _as_gpus(wanted: Target) -> list[Target]:
    gpus = list_gpus()
    for index, gpu in enumerate(gpus):
        if problem := explain_mismatch(wanted, gpu):
            raise NotFound(f"the Target {wanted} does not suit cuda:{index}: it {problem}")
    return [Target({**wanted.export(), **gpu.attrs}) for gpu in gpus]


def list_gpus() -> list[Target]:
    """One Target for each GPU, or an error that says why there is none."""
    if importlib.util.find_spec("cupy") is None:
        raise Unavailable(_NO_CUPY)
    command = [sys.executable, "-P", "-m", __name__]
    try:
        probe = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"CUDA did not list the GPUs within {_PROBE_SECONDS} s") from None
    if probe.returncode:
        lines = probe.stderr.decode(errors="replace").strip().splitlines()
        raise Unavailable(lines[-1] if lines else "CUDA crashed while listing the GPUs")
    return list(map(Target, json.loads(probe.stdout.splitlines()[-1])))


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise Unavailable(f"{_NO_CUPY}: {' '.join(str(error).split())}") from None


def count_gpus() -> int:
    """At least one. This starts CUDA in this process."""
    try:
        count: int = import_cupy().cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise Unavailable(f"no CUDA GPU can be used: {error}") from None
    if not count:
        raise Unavailable("no CUDA GPU can be used: the driver lists none")
    return count


def _describe(index: int) -> dict[str, Any]:
    found = import_cupy().cuda.runtime.getDeviceProperties(index)
    return {
        "kind": "cuda",
        "arch": f"sm_{found['major']}{found['minor']}",
        "model": found["name"].decode(errors="replace"),
        **{name: int(found[key]) for name, key in _PROPERTIES.items()},
    }


if __name__ == "__main__":
    try:
        print(json.dumps([_describe(index) for index in range(count_gpus())]))
    except Error as error:
        sys.exit(str(error))
