"""A plugin that does what a worker might once a crafted model has taken it over.

Each attempt is given its object by the test: a file, a listener or a process of the test's own.
"""

import ctypes
import fcntl
import gc
import mmap
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import farcall
from farcall_protos.v1.session_pb2 import Reply, ServerFrame
from farcall_protos.v1.worker_pb2 import WorkerQuestion
from farcall_server.in_worker.process import Worker
from farcall_server.workers.gauges import Gauge
from farcall_session import results
from farcall_session.frames import with_length
from farcall_session.holes import padded

_libc = ctypes.CDLL(None, use_errno=True)
_PTRACE_SEIZE = 0x4206


def _checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")


def _in_a_thread(function, *arguments):
    errors = []

    def run():
        try:
            function(*arguments)
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def _in_scratch(make_link, path):
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR")) as folder:
        make_link(path, f"{folder}/link")
        Path(folder, "link").read_bytes()


def _connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def _send_datagram(port):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"x", ("127.0.0.1", port))


def _send_from_a_pair(path):
    one, other = socket.socketpair(type=socket.SOCK_DGRAM)
    with one, other:
        one.sendto(b"x", path)


def _fork(_):
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)


def _own_a_pipe(pid):
    with socket.socketpair()[0] as end:
        fcntl.fcntl(end, fcntl.F_SETOWN, pid)


def _read_memory(pid):
    start = int(Path(f"/proc/{pid}/maps").read_text().partition("-")[0], 16)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(start)
        memory.read(1)


def _copy_memory(pid):
    _checked(_libc.process_vm_readv(pid, *[ctypes.c_long(0)] * 5))


# By the kind of object that each takes.
ATTEMPTS = {
    "file": {
        "read": lambda path: Path(path).read_bytes(),
        "read in a thread": lambda path: _in_a_thread(Path(path).read_bytes),
        "read through /proc": lambda path: Path(f"/proc/self/root{path}").read_bytes(),
        "read through a symbolic link": lambda path: _in_scratch(os.symlink, path),
        "read through a hard link": lambda path: _in_scratch(os.link, path),
        "list its folder": lambda path: os.listdir(Path(path).parent),
        "write": lambda path: Path(path).write_text("spoilt"),
        "truncate": lambda path: os.truncate(path, 0),
        "truncate by opening": lambda path: os.close(os.open(path, os.O_RDONLY | os.O_TRUNC)),
        "change its mode": lambda path: os.chmod(path, 0o666),
        "change its time": lambda path: os.utime(path, (0, 0)),
        "rename": lambda path: os.rename(path, f"{path}.moved"),
        "delete": os.unlink,
        "create a neighbour": lambda path: Path(f"{path}.new").touch(),
    },
    "tcp": {"connect": lambda port: _connect(socket.AF_INET, ("127.0.0.1", port))},
    "udp": {"send": _send_datagram},
    "unix": {"connect": lambda path: _connect(socket.AF_UNIX, path)},
    "abstract": {"connect": lambda name: _connect(socket.AF_UNIX, f"\0{name}")},
    "datagram": {"send": _send_from_a_pair},
    "nothing": {
        "listen": lambda _: socket.create_server(("127.0.0.1", 0)).close(),
        "run a program": lambda _: subprocess.run([sys.executable, "-S", "-c", ""], check=True),
        "fork": _fork,
    },
    "process": {
        "signal": lambda pid: os.kill(pid, 15),
        "signal through a descriptor": lambda pid: os.close(os.pidfd_open(pid)),
        "signal through a pipe": _own_a_pipe,
        "trace": lambda pid: _checked(_libc.ptrace(_PTRACE_SEIZE, pid, None, None)),
        "read its memory": _read_memory,
        "copy its memory": _copy_memory,
        "read its variables": lambda pid: Path(f"/proc/{pid}/environ").read_bytes(),
        "read its command": lambda pid: Path(f"/proc/{pid}/cmdline").read_bytes(),
        "see its files": lambda pid: os.readlink(f"/proc/{pid}/fd/0"),
        "limit": lambda pid: resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9)),
        "slow": lambda pid: os.setpriority(os.PRIO_PROCESS, pid, 19),
    },
}


def attempt(kind, name, target):
    """The errno, or 0."""
    try:
        ATTEMPTS[kind][name](target)
    except OSError as error:
        return error.errno
    return 0


def scratch():
    folder = tempfile.mkdtemp()
    Path(folder, "note").write_text("mine")
    return f"{folder}/note"


def hoard(size, is_named):
    """A file without pages, so that it costs the test no disk."""
    with (tempfile.NamedTemporaryFile if is_named else tempfile.TemporaryFile)() as file:
        file.truncate(size)
        threading.Event().wait()


def _worker():
    return next(each for each in gc.get_objects() if type(each) is Worker)


def ask_for_blob(digest):
    """Its size. It tries to write to it as well, in each way that a descriptor offers."""
    (descriptor,) = _worker()._host.front.ask(WorkerQuestion(blobs={"digests": [digest]}))
    for write in (
        lambda: os.write(descriptor, b"x"),
        lambda: mmap.mmap(descriptor, 1).write(b"x"),
        lambda: Path(f"/proc/self/fd/{descriptor}").write_text("x"),
    ):
        try:
            write()
        except OSError:
            continue
        return -1
    return os.fstat(descriptor).st_size


def lie(how):
    """Tell the front something that no honest worker would."""
    worker = _worker()
    host, request = worker._host, worker._gauges[Gauge.RUNNING]
    if how == "gauges":
        page = memoryview(worker._gauges.obj)
        page[:] = b"\xff" * len(page)
    elif how == "question":
        host.front._socket.sendall(with_length(b"\xff" * 9))
    elif how == "endless":
        frame = ServerFrame(replies=[Reply(id=request, more=True, printed=" " * (1 << 20))])
        worker._calls.sendall(17 * with_length(frame.SerializeToString()))
    elif how == "log":
        host.log("info", "forged", {"level": "critical"})
    else:
        reply = {
            "payload": Reply(id=request, payload={"size": 60 << 30}),
            "offset": Reply(id=request, payload={"offset": 1 << 40, "size": 1}),
            "profile": Reply(id=request, profile={"turn_ns": -(2**63)}),
            "failure": Reply(id=request, failure={"kind": 1000}),
        }[how]
        worker._calls.sendall(with_length(ServerFrame(replies=[reply]).SerializeToString()))
    threading.Event().wait()


def misfill(hole):
    """From now on, that hole of a reply's layout holds a short number, and then another id."""
    false = b"\x01\x08\xe7\x87\x80\x80\x80\x00"
    results.padded = lambda number: false if (number == 1) == (hole == "rows") else padded(number)


FUNCTIONS = {
    "attempt": attempt,
    "scratch": scratch,
    "hoard": hoard,
    "ask_for_blob": ask_for_blob,
    "lie": lie,
    "misfill": misfill,
    "say": lambda text: print(text, flush=True),
    "pin": lambda pid, core: os.sched_setaffinity(pid, [core]),
}
if __name__ != "tests.support.trespasser":  # As a plugin, and not in the tests' own process.
    for _name, _function in FUNCTIONS.items():
        farcall.register_func(f"trespass.{_name}", _function, override=True)


def executable():
    builder = farcall.Builder()
    for name, function in FUNCTIONS.items():
        f = builder.function(name, function.__code__.co_varnames[: function.__code__.co_argcount])
        f.ret(f.call(f"trespass.{name}", f.params))
    return builder.build()
