"""The process that workers fork from. It has one thread, and never imports grpc or calls CUDA.

Run as `python -m farcall_server.in_worker.template DESCRIPTOR CORES NATIVE POLICY [PLUGIN ...]`.
"""

import ctypes
import gc
import importlib
import json
import os
import platform
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
import threadpoolctl

from farcall_protos.v1.worker_pb2 import TemplateReady
from farcall_server.in_worker.converter import serve_conversions
from farcall_server.in_worker.preparer import prepare_entry
from farcall_server.in_worker.process import Descriptors, Worker
from farcall_server.in_worker.sandbox import Sandbox
from farcall_server.workers.confinement import Policy, WorkerFolder
from farcall_server.workers.memory import private_memory
from farcall_server.workers.template_messages import LONGEST_PATH, MESSAGE, Command, Report
from farcall_vm import engines, native
from farcall_vm.kernels.registry import packed_names

_PR_SET_PDEATHSIG = 1


def main() -> None:
    _silence_c_output()
    front = socket.socket(fileno=int(sys.argv[1]))
    engines.preload()
    native.preload()
    path = list(sys.path)  # before a plugin adds the working folder, or any other
    ready = TemplateReady(error=_import_plugins(sys.argv[5:]))
    if int(sys.argv[3]):
        engines.preload_native()
    # OpenBLAS ends its threads before a fork, and a worker starts its own when it needs them.
    threadpoolctl.threadpool_limits(int(sys.argv[2]))
    sandbox = (
        None if (policy := json.loads(sys.argv[4])) is None else Sandbox(Policy(*policy), path)
    )
    if sandbox is not None:
        ready.is_confining = sandbox.is_confining
        ready.sandbox_gaps.extend(sandbox.gaps)
        ready.readable.extend(
            os.fsencode(each).decode(errors="replace") for each in sandbox.readable
        )
    # Collections in a worker would otherwise write to, and so copy, the pages that it inherits.
    gc.freeze()
    ready.kernels.extend(packed_names())
    ready.base_memory = private_memory(psutil.Process())
    sys.stdout.buffer.write(ready.SerializeToString())
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _serve(front, sandbox if ready.is_confining else None)


def _import_plugins(plugins: list[str]) -> str:
    # Standard output is the pipe to the front, so what a plugin prints goes to standard error.
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Last, so that no file in the working folder stands in for an installed package.
    sys.path.extend([os.getcwd()] if plugins else [])
    try:
        for plugin in plugins:
            try:
                runpy.run_path(plugin) if plugin.endswith(".py") else importlib.import_module(
                    plugin
                )
            except Exception as error:
                return f"cannot import the plugin {plugin}: {type(error).__name__}: {error}"
        return ""
    finally:
        sys.stdout.flush()
        os.dup2(pipe, sys.stdout.fileno())
        os.close(pipe)


def _serve(front: socket.socket, sandbox: Sandbox | None) -> None:
    wake_reader, wake_writer = socket.socketpair()
    wake_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake_writer.fileno(), warn_on_full_buffer=False)
    workers: dict[int, int] = {}  # process ids by worker number
    while True:
        readable, _, _ = select.select([front, wake_reader], [], [])
        if wake_reader in readable:
            wake_reader.recv(4096)
            _reap(workers, front)
        if front not in readable:
            continue
        message, descriptors, _, _ = socket.recv_fds(
            front, MESSAGE.size + LONGEST_PATH, len(Descriptors._fields) + 1
        )
        if not message:
            signal.set_wakeup_fd(-1)  # Its socket is about to close.
            return
        command, number, _ = MESSAGE.unpack_from(message)
        if command != Command.KILL:
            try:
                parent, pid = os.getpid(), os.fork()
            except OSError as error:  # Were this process to end, every worker would go with it.
                front.send(MESSAGE.pack(Report.REFUSED, number, error.errno or 0))
                for descriptor in descriptors:
                    os.close(descriptor)
                continue
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (front, wake_reader, wake_writer):
                    inherited.close()
                path = os.fsdecode(message[MESSAGE.size :])
                folder = WorkerFolder(Path(path)) if path else None
                _become_worker(parent, command, descriptors, sandbox, folder)
            workers[number] = pid
            front.send(MESSAGE.pack(Report.STARTED, number, pid))
            for descriptor in descriptors:
                os.close(descriptor)
        elif number in workers:  # Not yet reaped, so the id cannot be another process's.
            os.kill(workers[number], signal.SIGKILL)


def _reap(workers: dict[int, int], front: socket.socket) -> None:
    for number, pid in list(workers.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del workers[number]
            front.send(MESSAGE.pack(Report.ENDED, number, os.waitstatus_to_exitcode(status)))


def _become_worker(
    parent: int,
    command: int,
    descriptors: list[int],
    sandbox: Sandbox | None,
    folder: WorkerFolder | None,
) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            with suppress(OSError):  # When the machine runs out, a worker goes before the front.
                Path("/proc/self/oom_score_adj").write_text("1000")
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            threading.excepthook = _end_worker
            if sandbox is not None:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(descriptors[-1], stream.fileno())
                os.close(descriptors.pop())
                sandbox.enter(folder, runs_calls=command == Command.START)
            if command == Command.START_CONVERTER:
                serve_conversions(*descriptors)
            elif command == Command.START_PREPARER:
                assert folder is not None
                prepare_entry(descriptors[0], folder.scratch)
            else:
                Worker(Descriptors(*descriptors), folder).run()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_worker(failure: threading.ExceptHookArgs) -> None:
    """Without one of its own threads, a worker would hang where it should be replaced."""
    traceback.print_exception(failure.exc_value)
    if failure.thread is not None and failure.thread.name in ("control", "standby"):
        os._exit(1)


def _silence_c_output() -> None:
    """LAPACK prints when it is given a NaN, with which a client could fill the log."""
    if platform.libc_ver()[0] == "glibc":  # where `stdout` is a variable
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        if nowhere := libc.fopen(os.devnull.encode(), b"we"):
            ctypes.c_void_p.in_dll(libc, "stdout").value = nowhere


if __name__ == "__main__":
    with suppress(ConnectionError):  # The front has gone, and the workers go with this process.
        main()
