"""What this machine's processor is, and how much of it this process may use."""

import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from farcall_vm.errors import InvalidArgument
from farcall_vm.target.kinds import CPU
from farcall_vm.target.matching import architecture, cpu_features
from farcall_vm.target.processors import (
    IMPLIED_FEATURES,
    LINUX_FEATURES,
    PROCESSORS,
    X86_LEVELS,
    architecture_of,
)
from farcall_vm.target.target import Target

_SYSTEMS = {"linux": "linux-gnu", "darwin": "apple-darwin", "win32": "pc-windows-msvc"}


def complete_target(target: Target) -> Target:
    """Fill in this machine's triple, CPU model, features and cores where they are not given."""
    if target.device_type == CPU:
        _refuse_another_cpu(target)
    if target.kind != "llvm":
        return target
    config = target.export()
    if config.get("mcpu") == "native":
        del config["mcpu"]
    return Target({**this_cpu(), "num-cores": usable_cores(), **config})


def _refuse_another_cpu(target: Target) -> None:
    """Code for what a server offers and lacks would crash. What cannot be detected is believed."""
    here = Target({"kind": "llvm", **this_cpu()})
    detectable = {*LINUX_FEATURES.values(), *IMPLIED_FEATURES.values()}
    missing = (cpu_features(target) & detectable) - cpu_features(here)
    if architecture(target) not in (None, architecture(here)):
        problem = f"is for {architecture(target)}, but this machine is {architecture(here)}"
    elif missing and here.get_attr("mattr"):
        problem = f"has features that this machine's CPU lacks: {', '.join(sorted(missing))}"
    else:
        return
    raise InvalidArgument(f"the Target {str(target)!r:.200} {problem}")


@functools.cache
def this_cpu() -> dict[str, Any]:
    system = _SYSTEMS.get(sys.platform, sys.platform)
    return describe_cpu(platform.machine(), system, _read(Path("/proc/cpuinfo")))


def describe_cpu(machine: str, system: str, cpuinfo: str) -> dict[str, Any]:
    """An llvm Target's attributes for a processor, given Linux's description of it, if any."""
    fields = (line.partition(":") for line in cpuinfo.partition("\n\n")[0].splitlines())
    info = {name.strip(): value.strip() for name, _, value in fields}
    flags = info.get("flags", info.get("Features", "")).split()
    features = {LINUX_FEATURES[flag] for flag in flags if flag in LINUX_FEATURES}
    features |= {IMPLIED_FEATURES[feature] for feature in features & IMPLIED_FEATURES.keys()}
    levels = (level for level in X86_LEVELS if PROCESSORS[level].features <= features)
    attrs = {
        "mtriple": f"{architecture_of(machine)}-{system}",
        "mcpu": next(levels, "generic"),
        "model": info.get("model name"),
        "mattr": [f"+{feature}" for feature in sorted(features)],
    }
    return {name: value for name, value in attrs.items() if value}


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of this process's CPU affinity and its control groups' quotas, rounded up."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_quotas(root)])


def usable_memory(installed: int, root: Path = Path("/")) -> int:
    """The smaller of the installed memory and this process's control groups' limits, in bytes."""
    limits = _group_settings(root, "memory", ["memory.limit_in_bytes"], "memory.max")
    return min([installed, *(int(limit) for limit, *_ in limits)])


def _quotas(root: Path) -> Iterator[int]:
    settings = _group_settings(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    return (math.ceil(int(quota) / int(period)) for quota, period in settings)


def _group_settings(
    root: Path, controller: str, v1_files: list[str], v2_file: str
) -> Iterator[list[str]]:
    """The words in those files, for each control group that sets a limit in them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files = v1_files if controllers else [v2_file]
        # A parent's limit binds too, and a container sees its own group at the mount's top.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            words = " ".join(_read(folder / name) for name in files).split()
            if words and words[0].isdigit():
                yield words


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
