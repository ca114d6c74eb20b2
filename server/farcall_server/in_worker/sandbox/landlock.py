"""Linux's Landlock: a process gives up every file but those that it names."""

import os
import stat
import struct
from collections.abc import Mapping

from farcall_server.in_worker.sandbox import kernel

WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(1, 6))
MAKE_DIR, MAKE_REG, MAKE_SYM, REFER, TRUNCATE, IOCTL_DEV = (
    1 << bit for bit in (7, 8, 12, 13, 14, 15)
)
_OF_A_FILE = READ_FILE | WRITE_FILE | TRUNCATE | IOCTL_DEV
# How many rights each version of Landlock knows.
_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}
_MOST_RIGHTS = 16
# The versions that can also refuse TCP, refuse signals and abstract sockets, and reach all threads.
_TCP_VERSION, _SCOPE_VERSION, _THREADS_VERSION = 4, 6, 8
_GET_VERSION, _PATH_BENEATH, _ALL_THREADS = 1, 1, 8


def version() -> int:
    """Raises if the kernel has no Landlock."""
    return kernel.call("landlock_create_ruleset", 0, 0, _GET_VERSION)


def restrict(rights_by_path: Mapping[str, int]) -> None:
    """For good. Paths that the process cannot reach are left out."""
    known = version()
    # A fork has one thread, unless a plugin's hook has started another.
    if known < _THREADS_VERSION and len(os.listdir("/proc/self/task")) > 1:
        raise OSError("this kernel cannot confine a thread that was started at the fork")
    handled = (1 << _RIGHTS.get(known, _MOST_RIGHTS)) - 1
    tcp, scopes = 0b11 * (known >= _TCP_VERSION), 0b11 * (known >= _SCOPE_VERSION)
    attributes = struct.pack("QQQ", handled, tcp, scopes)
    ruleset = kernel.call("landlock_create_ruleset", attributes, len(attributes), 0)
    try:
        for path, rights in rights_by_path.items():
            _allow(ruleset, path, rights & handled)
        kernel.forgo_privileges()
        kernel.call("landlock_restrict_self", ruleset, _ALL_THREADS * (known >= _THREADS_VERSION))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        place = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(place).st_mode):
            rights &= _OF_A_FILE
        rule = struct.pack("=Qi", rights, place)
        kernel.call("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(place)
