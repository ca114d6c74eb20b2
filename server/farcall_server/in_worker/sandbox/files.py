"""The files that a confined process may open, as Landlock rules."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from farcall_server.in_worker.sandbox import landlock
from farcall_server.workers.confinement import WorkerFolder

_READ = landlock.READ_FILE | landlock.READ_DIR
_WRITE = landlock.READ_FILE | landlock.WRITE_FILE | landlock.TRUNCATE
_DEVICE = _READ | _WRITE | landlock.IOCTL_DEV
_MAKE = landlock.MAKE_DIR | landlock.MAKE_REG | landlock.MAKE_SYM | landlock.REFER
_SCRATCH = _READ | _WRITE | _MAKE | landlock.REMOVE_DIR | landlock.REMOVE_FILE

# Libraries, and what engines read to learn of the processor, its memory and their limits.
_SYSTEM = """
    /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /nix/store /gnu/store
    /etc/ld.so.cache /etc/localtime /usr/share/zoneinfo /usr/share/locale /etc/locale.alias
    /dev/urandom /dev/random /proc/cpuinfo /proc/meminfo /proc/stat /proc/sys/vm
    /sys/devices/system /sys/fs/cgroup /sys/kernel/mm
"""
# The driver's own entries, the toolkit, and the headers that NVRTC includes.
_FOR_CUDA = """
    /proc/driver/nvidia* /proc/devices /proc/modules /proc/filesystems /proc/version
    /proc/sys/kernel /sys/bus /sys/class /sys/dev /sys/devices /sys/module /usr/local/cuda*
    /usr/local/nvidia /opt/cuda /opt/nvidia /usr/include /usr/share/nvidia /etc/nvidia
"""
_GPU_DEVICES = "/dev/nvidia* /dev/dxg /dev/nvgpu /dev/nvhost* /dev/nvmap"


def libraries(import_path: list[str]) -> list[str]:
    """The system's, Python's, and the packages imported so far, wherever they were found."""
    prefixes = (f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    modules = (module for name, module in list(sys.modules.items()) if "." not in name)
    packages = (
        path for each in modules for path in getattr(each, "__dict__", {}).get("__path__", ())
    )
    searched = *_named_by("LD_LIBRARY_PATH"), *_ld_so(), *_linked_from(import_path)
    return outermost([*_matching(_SYSTEM), *prefixes, *import_path, *packages, *searched])


def cuda_files() -> list[str]:
    return outermost([*_matching(_FOR_CUDA), *_named_by("CUDA_PATH"), *_named_by("CUDA_HOME")])


def outermost(paths: Iterable[str]) -> list[str]:
    """Those that exist, without links, and without any that lies in another."""
    found = {Path(os.path.realpath(path)) for path in paths if os.path.exists(path)}
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))


def restrict(readable: Iterable[str], folder: WorkerFolder | None, gpu: bool) -> None:
    """From now on this process can open nothing else. Raises if the kernel has no Landlock."""
    rules = dict.fromkeys(readable, _READ)
    rules |= {"/dev/null": _WRITE, "/dev/zero": _WRITE}
    own = {"/proc/self": _READ, "/proc/self/clear_refs": _WRITE}
    if gpu:
        rules |= dict.fromkeys(_matching(_GPU_DEVICES), _DEVICE)
        own["/proc/self/task"] = _WRITE  # The driver does not start if it cannot name its threads.
    if folder is not None:
        rules |= {str(folder.scratch): _SCRATCH, str(folder.prepared): _READ}
    for path in own:
        with suppress(OSError):  # Never closed: /proc would forget the inode that the rule is on.
            os.open(path, os.O_PATH)
    landlock.restrict(rules | own)


def _matching(patterns: str) -> Iterator[str]:
    return (path for pattern in patterns.split() for path in glob.glob(pattern))


def _linked_from(import_path: list[str]) -> Iterator[str]:
    """Where packages really lie that are installed as links, as uv and Spack can do it."""
    for folder in map(glob.escape, import_path):
        for path in glob.glob(f"{folder}/*/__init__.py"):
            if (real := Path(os.path.realpath(path))).parts[-2:] == Path(path).parts[-2:]:
                yield str(real.parent)
        for path in glob.glob(f"{folder}/*.dist-info/METADATA"):
            if (real := Path(os.path.realpath(path))).match("*.dist-info/METADATA"):
                yield str(real.parents[1])


def _named_by(variable: str) -> Iterator[str]:
    """An empty or relative entry stands for the working folder, which is no library."""
    return filter(os.path.isabs, os.environ.get(variable, "").split(":"))


def _ld_so() -> Iterator[str]:
    """The folders that the system's loader has been told of."""
    for name in _matching("/etc/ld.so.conf /etc/ld.so.conf.d/*.conf"):
        with suppress(OSError):
            lines = Path(name).read_text(errors="replace").splitlines()
            yield from filter(os.path.isabs, map(str.strip, lines))
