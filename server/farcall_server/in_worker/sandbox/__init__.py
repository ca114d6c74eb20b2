"""How a process that the template has forked confines itself."""

import ctypes
import os
import tempfile
from collections.abc import Callable

from farcall_server.in_worker.sandbox import files, kernel, system_calls
from farcall_server.workers.confinement import Policy, WorkerFolder

_NO_LANDLOCK = "workers can read and write the user's files, since Landlock is unavailable"
_NO_SECCOMP = (
    "workers can make connections, start and signal processes and change files' modes, "
    "since seccomp is unavailable"
)
_CAPABILITY_VERSION = 0x20080522
# CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH, for root to read libraries that another user installed.
_KEPT_CAPABILITIES = 0b110
# Where libraries keep temporary files and compiled kernels.
_SCRATCH_VARIABLES = ("TMPDIR", "HOME", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


class Sandbox:
    """The rules for the template's children. `gaps` says what this system cannot enforce."""

    def __init__(self, policy: Policy, import_path: list[str]) -> None:
        self._has_gpu = policy.gpu
        self._for_cpu = files.outermost([*files.libraries(import_path), *policy.allow_read])
        self.readable = files.outermost(self._for_cpu + files.cuda_files() * policy.gpu)
        no_landlock = _failure(lambda: files.restrict(self.readable, None, policy.gpu))
        no_seccomp = _failure(lambda: system_calls.restrict(policy.gpu))
        self._has_landlock, self._has_seccomp = not no_landlock, not no_seccomp
        failures = {_NO_LANDLOCK: no_landlock, _NO_SECCOMP: no_seccomp}
        self.gaps = [f"{gap} ({reason})" for gap, reason in failures.items() if reason]
        self.is_confining = self._has_landlock or self._has_seccomp
        if self._has_seccomp:
            for gpu in {False, policy.gpu}:
                system_calls.general_filter(gpu)

    def enter(self, folder: WorkerFolder | None, *, runs_calls: bool) -> None:
        """Confine this process for good, or raise. Only one that runs calls gets the GPUs."""
        gpu = runs_calls and self._has_gpu
        if folder is not None:
            tempfile.tempdir = str(folder.scratch)
            os.environ.update(dict.fromkeys(_SCRATCH_VARIABLES, tempfile.tempdir))
        if self._has_landlock:
            files.restrict(self.readable if gpu else self._for_cpu, folder, gpu)
        _drop_capabilities()
        if self._has_seccomp:
            system_calls.restrict(gpu)


def _drop_capabilities() -> None:
    """Those of a server that runs as root. Drivers grant more to a process that has them."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    kernel.call("capget", header, sets)
    if any(sets):
        kept = sets[0] & _KEPT_CAPABILITIES
        kernel.call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))


def _failure(attempt: Callable[[], None]) -> str:
    """Why something fails in a forked process, or nothing. Only trying shows what is allowed."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            attempt()
            os._exit(0)
        except Exception as error:
            os.write(writer, str(getattr(error, "strerror", None) or error).encode()[:500])
        finally:
            os._exit(1)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with open(reader, errors="replace") as pipe:
        return pipe.read() or (f"a trial ended with status {status}" if status else "")
