"""What a confined worker cannot do. Each thing is also done unconfined, so that it can fail."""

import errno
import os
import secrets
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import farcall
from farcall_server.in_worker.sandbox import kernel
from farcall_server.monitoring.journal import Tally
from farcall_server.workers import scratch_watch
from farcall_server.workers.confinement import WorkerFolder
from farcall_server.workers.prepared_kernels import _adopt
from farcall_vm.engines.recipes import Recipe
from tests.support import trespasser
from tests.support.onnx_models import parse
from tests.support.servers import CAN_CONFINE, Server, starting_with, wait_until
from tests.support.workbench import holding

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")]

TRESPASSER = trespasser.executable()
REFUSALS = errno.EPERM, errno.EACCES, errno.EXDEV
SOCKETS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM),
    "unix": (socket.AF_UNIX, socket.SOCK_STREAM),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM),
    "datagram": (socket.AF_UNIX, socket.SOCK_DGRAM),
}
# It lets any process trace it, whatever the system's own rule is.
CHILD = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); print(); input()"
WEAKEST = """
from farcall_server.in_worker.sandbox import Sandbox, landlock

landlock.version = lambda: 1
create = Sandbox.__init__
Sandbox.__init__ = lambda self, policy, path: create(self, policy._replace(gpu=True), path)
"""


def without_privileges():
    """Root's programs then start with no capability, as any other user's do."""
    if os.geteuid() == 0:
        kernel.call("prctl", 28, 1)  # PR_SET_SECUREBITS, SECBIT_NOROOT


def serving(factory, *plugins, **flags):
    store = factory.mktemp("store")
    server = Server(plugin=[trespasser.__file__, *plugins], store=store, **flags)
    server.store = store
    return server


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    (folder / "table").write_text("public")
    return folder


@pytest.fixture(scope="module")
def confined(tmp_path_factory, shelf):
    with serving(tmp_path_factory, sandbox="require", allow_read=shelf) as server:
        yield server


@pytest.fixture(scope="module")
def modest(tmp_path_factory):
    """Without root's powers, with the Landlock of Linux 5.13, and with all that CUDA is allowed."""
    (plugin := tmp_path_factory.mktemp("plugin") / "weakest.py").write_text(WEAKEST)
    with starting_with(without_privileges):
        server = serving(tmp_path_factory, plugin, sandbox="require")
    with server:
        yield server


@pytest.fixture(scope="module")
def free(tmp_path_factory):
    with serving(tmp_path_factory, sandbox="off") as server:
        yield server


@pytest.fixture(scope="module")
def workers(confined, modest, free):
    with confined.connect() as one, modest.connect() as two, free.connect() as three:
        yield [session.load(TRESPASSER) for session in (one, two, three)]


@pytest.fixture
def vm(confined):
    with confined.connect() as session:
        yield session.load(TRESPASSER)


@contextmanager
def object_of(kind, folder):
    """Something of the test's own to try, and a function that says whether it is untouched."""
    if kind == "file":
        (canary := folder / "canary").write_text("secret")
        before = canary.stat()
        yield str(canary), lambda: (os.listdir(folder), canary.stat()) == (["canary"], before)
    elif kind == "process":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uS", "-c", CHILD], **pipes) as child:
            child.stdout.readline()
            yield child.pid, lambda: child.poll() is None
            child.kill()
    elif kind in SOCKETS:
        with socket.socket(*SOCKETS[kind]) as listener:
            if listener.family == socket.AF_INET:
                listener.bind(("127.0.0.1", 0))
                address = listener.getsockname()[1]
            else:
                address = secrets.token_hex() if kind == "abstract" else str(folder / "s")
                listener.bind(f"\0{address}" if kind == "abstract" else address)
            if listener.type == socket.SOCK_STREAM:
                listener.listen()
            yield address, lambda: not select.select([listener], [], [], 0)[0]
    else:
        yield 0, lambda: True


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, some in trespasser.ATTEMPTS.items() for name in some]
)
def test_it_is_refused_only_when_confined(workers, free, tmp_path_factory, kind, name):
    with object_of(kind, tmp_path_factory.mktemp("o")) as (target, is_untouched):
        assert workers[0]["attempt"](kind, name, target) in REFUSALS
        # CUDA is told that what it connects to is absent.
        absent = [errno.ENOENT] * (name == "connect")
        assert workers[1]["attempt"](kind, name, target) in (*REFUSALS, *absent)
        assert is_untouched()
        with free.connect() as session:  # A tracer has to end before its tracee can.
            assert session.load(TRESPASSER)["attempt"](kind, name, target) == 0


def test_it_cannot_move_another_process_to_a_core(workers, tmp_path):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    with object_of("process", tmp_path) as (pid, _):
        for worker, left in zip(workers, (cores, cores, {min(cores)}), strict=True):
            worker["pin"](pid, min(cores))
            assert os.sched_getaffinity(pid) == left


def test_the_store_and_the_servers_processes_are_out_of_reach(confined, vm):
    with confined.connect() as other:
        other.load(theirs := holding(np.arange(9.0)))
        note = other.load(TRESPASSER)["scratch"]()
        for path in (f"{confined.store}/blobs/{theirs.digest}", note):
            assert os.path.exists(path)
            for name in ("read", "write", "delete", "list its folder"):
                assert vm["attempt"]("file", name, path) in REFUSALS
        entry = f"{confined.store}/prepared-kernels/entry"
        assert vm["attempt"]("file", "create a neighbour", entry) in REFUSALS
        others = [s.worker_pid for s in confined.status().sessions if s.machines == 2]
        for pid in (confined.process.pid, *others):
            assert vm["attempt"]("process", "read its variables", pid) in REFUSALS
        with pytest.raises(farcall.Error, match="none that this worker has loaded"):
            vm["ask_for_blob"](theirs.digest)
    own = confined.store / "blobs" / TRESPASSER.digest
    assert vm["ask_for_blob"](TRESPASSER.digest) == own.stat().st_size


def test_a_lent_kernel_can_only_be_read(vm):
    (lent := Path(vm["scratch"]()).parents[2] / "prepared" / "kernel").write_text("shared")
    done = [n for n in trespasser.ATTEMPTS["file"] if vm["attempt"]("file", n, str(lent)) == 0]
    assert done == [
        "read",
        "read in a thread",
        "read through /proc",
        "read through a symbolic link",
        "list its folder",
    ]


@pytest.mark.parametrize("left", ["a file", "a link", "a folder", "too much", "set-user-id"])
def test_only_plain_files_of_a_preparers_enter_the_cache(tmp_path, left):
    (tmp_path / "graph").write_bytes(bytes(4096))
    recipe, folder = Recipe([], "float32", {}, 1, ["graph"]), WorkerFolder(tmp_path)
    (made := folder.scratch / recipe.key).mkdir(parents=True)
    if left == "a link":
        (made / "model").symlink_to(tmp_path / "graph")
    elif left == "a folder":
        (made / "model").mkdir()
    else:
        (made / "model").write_bytes(bytes(4096 if left != "too much" else 1 << 20))
        (made / "model").chmod(0o4755 if left == "set-user-id" else 0o644)
    _adopt(folder, recipe, 1 << 16, tmp_path / "entry")
    assert (tmp_path / "entry").exists() == (left == "a file")


def test_false_counts_stay_out_of_the_metrics():
    total, false = Tally(), Tally()
    total.events[0], false.events[0], false.events[1], false.errors[0] = 3, np.nan, -np.inf, 2
    total.add(false)
    assert (*total.events, total.errors[0]) == (3, 0, 2)


def test_scratch_space_ends_with_its_worker(confined):
    with confined.connect() as session:
        note = Path(session.load(TRESPASSER)["scratch"]())
        assert note.read_text() == "mine"
    wait_until(lambda: not note.parents[2].exists())
    assert note.parents[3] == confined.store / "worker-scratch"


@pytest.mark.parametrize("is_named", [True, False])
def test_a_worker_that_fills_its_scratch_folder_ends_alone(confined, vm, is_named):
    note = Path(vm["scratch"]())
    with confined.connect() as session:
        hoard = session.load(TRESPASSER)["hoard"].options(timeout=30)
        with pytest.raises(farcall.ResourceExhausted, match="held more than 2,147,483,648 bytes"):
            hoard((2 << 30) + 1, is_named)
        assert session.load(holding(1))(1) == 2
    assert vm["attempt"]("file", "read", str(note)) == 0


def test_scratch_space_is_measured_without_following_links(tmp_path, monkeypatch):
    def excess():
        return scratch_watch.excess(scratch, scratch_watch.Writer(os.getpid(), print, 1 << 20))

    (inner := (scratch := tmp_path / "scratch").joinpath(*"d" * 32)).mkdir(parents=True)
    (tmp_path / "large").write_bytes(bytes(1 << 20))
    (inner / "to a folder").symlink_to(tmp_path)
    (inner / "to a file").symlink_to(tmp_path / "large")
    assert excess() == ""
    (inner / "d").mkdir()
    assert excess() == "folders nested more than 32 deep"
    (inner / "d").rmdir()
    (tmp_path / "large").rename(inner / "large")
    assert excess() == "more than 1,048,576 bytes"
    monkeypatch.setattr(scratch_watch, "MAX_SCRATCH_FILES", 9)
    assert excess() == "more than 9 files"


def test_an_allowed_path_can_only_be_read(vm, shelf):
    assert vm["attempt"]("file", "read", f"{shelf}/table") == 0
    assert vm["attempt"]("file", "write", f"{shelf}/table") in REFUSALS


def test_what_it_prints_is_logged_as_text(vm, capsys):
    vm["say"]("one\n\x1b[2Jtwo")
    pieces = []
    wait_until(lambda: pieces.append(capsys.readouterr().err) or "two" in "".join(pieces))
    (line,) = [line for line in "".join(pieces).splitlines() if "two" in line]
    assert "worker output" in line and "one" in line and "\x1b" not in line


@pytest.mark.parametrize(
    "how", ["question", "endless", "log", "payload", "offset", "profile", "failure"]
)
def test_a_false_message_ends_its_worker_alone(confined, vm, how):
    with confined.connect(transport="grpc") as session:
        liar = session.load(TRESPASSER)
        with pytest.raises(farcall.Unavailable, match="killed for a broken"):
            liar["lie"].options(timeout=20)(how)
        assert session.load(holding(1))(1) == 2
    assert vm["attempt"]("file", "read", "/dev/null") == 0


@pytest.mark.parametrize("hole", ["time", "rows"])
def test_a_model_cannot_address_a_value_to_another_call(confined, hole):
    misfill = farcall.packed("trespass.misfill")
    double = farcall.load(parse("g (float[N] x) => (float[N] y) { y = Add(x, x) }"))

    @farcall.script
    def liar(x, hole):
        for step in range(20):
            if step == 10:
                misfill(hole)
            yield double(x)

    with confined.connect(transport="grpc") as session:
        session.publish("liar", liar, max_batch=2)
        with pytest.raises(farcall.Unavailable, match="killed for a broken"):
            session.model("liar").stream(np.float32([1]), hole).result()
        session.remove_model("liar")


def test_false_gauges_stop_no_other_session(confined):
    with confined.connect() as liar, confined.connect() as other:
        vm = other.load(holding(1))
        liar.load(TRESPASSER)["lie"].submit("gauges")
        wait_until(lambda: any(each.handles > 2**60 for each in confined.status().sessions))
        assert vm(np.ones(10_000)).sum() == 20_000
        # It claims to be busy on every device for ever, which can only spoil a measurement.
        assert vm.time_evaluator("main", number=1, repeat=1)(1).results
