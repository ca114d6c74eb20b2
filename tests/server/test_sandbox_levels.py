"""`--sandbox`: when workers are confined, what is said of it, and that the engines still work."""

import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farcall
from farcall_server.in_worker.sandbox import kernel, seccomp
from farcall_server.scratch import remove_tree
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import OPENVINO, dense_layer, random_floats
from tests.support.served import identity
from tests.support.servers import CAN_CONFINE, Server, starting_with, wait_until
from tests.support.workbench import holding

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")]

WEIGHT, X = random_floats(1024, 256), random_floats(2, 1024, seed=1)
PLAIN = {"plugin": None, "sandbox": None}
FREEZING = """
import os, signal
from farcall_vm import engines

engines.follow = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
"""
IMPORTING = """
import importlib, farcall

farcall.register_func("value_of", lambda name: importlib.import_module(name).VALUE)
"""


def on_a_kernel_without(*calls):
    absent = [seccomp.Rule(call, seccomp.FAIL | errno.ENOSYS) for call in calls]
    program = seccomp.assemble((), absent, seccomp.ALLOW)
    return starting_with(lambda: seccomp.load(program))


def worker_of(server):
    (session,) = server.status().sessions
    return Path(f"/proc/{session.worker_pid}")


def filters_of(process):
    return int(re.search(r"Seccomp_filters:\s+(\d+)", (process / "status").read_text())[1])


def has_a_filter(server):
    """More than a container gives to every process."""
    with server.connect() as session:
        assert session.load(holding(1))(1) == 2
        return filters_of(worker_of(server)) > filters_of(Path(f"/proc/{server.process.pid}"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def plain(store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLOUD_SECRET", "hidden")
        server = Server(store=store, **PLAIN)
    with server:
        yield server


def test_workers_are_confined_by_default_and_get_no_secrets(plain):
    command = [sys.executable, "-m", "farcall_cli", "status", "--server", plain.address]
    assert "\nSandbox: full\n" in subprocess.check_output(command, text=True)
    with plain.connect() as session:
        session.empty(1)
        assert filters_of(worker_of(plain)) > filters_of(Path("/proc/self"))
        variables = (worker_of(plain) / "environ").read_text()
        assert "PATH=" in variables and "hidden" not in variables


def test_converters_are_confined(plain):
    with plain.connect(transport="grpc") as session:
        echo, before = session.load(identity), set(plain.descendants())
        assert echo(bytes(3 << 20)) == bytes(3 << 20)
        (converter,) = set(plain.descendants()) - before
        assert filters_of(Path(f"/proc/{converter.pid}")) > filters_of(Path("/proc/self"))


@pytest.mark.parametrize("target", ["llvm", OPENVINO])
def test_a_graph_is_prepared_once_and_mended_when_damaged(plain, store, target):
    if target == OPENVINO:
        pytest.importorskip("openvino")
    weight = WEIGHT + (target == OPENVINO)

    def load_and_list():
        with plain.connect() as session:
            vm = session.load(import_model(dense_layer(weight)), target)
            np.testing.assert_allclose(vm(X), np.maximum(X @ weight, 0), atol=2e-3)
            assert any(row.kind == "operator" for row in vm.profile("main", X).rows)
        return {p: p.read_bytes() for p in store.glob("prepared-kernels/*/*")}

    earlier = set(store.glob("prepared-kernels/*/*"))
    made = load_and_list().keys() - earlier
    times = {path: path.stat().st_mtime_ns for path in made}
    load_and_list()
    assert made and times == {path: path.stat().st_mtime_ns for path in made}
    largest = max(made, key=lambda path: path.stat().st_size)
    largest.write_bytes(zeros := bytes(largest.stat().st_size))
    assert load_and_list()[largest] != zeros


def test_a_frozen_preparer_is_killed_and_the_load_goes_on(tmp_path, capsys):
    (plugin := tmp_path / "freezing.py").write_text(FREEZING)
    flags = {"plugin": plugin, "sandbox": "require", "store": tmp_path / "store", "kill_grace": 0.1}
    with Server(**flags) as server, server.connect() as session:
        vm = session.load(import_model(dense_layer(WEIGHT)))
        np.testing.assert_allclose(vm(X), np.maximum(X @ WEIGHT, 0), atol=2e-3)
        assert len(server.descendants()) == 2  # the template and the worker
        wait_until(lambda: len(list(tmp_path.glob("store/worker-scratch/*"))) == 1)
        log = []
        wait_until(lambda: log.append(capsys.readouterr().err) or "by a signal" in "".join(log))
    assert "preparer killed" in "".join(log)
    assert not list(tmp_path.glob("store/prepared-kernels/*"))


def test_packages_that_are_installed_as_links_can_be_imported(tmp_path, monkeypatch):
    site = tmp_path / "site [1]"
    linked = ["wheel/filed-1.dist-info/METADATA", "wheel/filed.py", "checkout/whole/__init__.py"]
    for name in (*linked, "checkout/private.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("VALUE = 7")
    (site / "filed-1.dist-info").mkdir(parents=True)
    for name in ("wheel/filed-1.dist-info/METADATA", "wheel/filed.py", "checkout/whole"):
        (site / name.partition("/")[2]).symlink_to(tmp_path / name)
    (site / "private.py").symlink_to(tmp_path / "checkout/private.py")
    (plugin := tmp_path / "importing.py").write_text(IMPORTING)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    builder = farcall.Builder()
    main = builder.function("main", ["name"])
    main.ret(main.call("value_of", main.params))
    with Server(plugin=plugin, sandbox="require") as server, server.connect() as session:
        value_of = session.load(builder.build())
        assert (value_of("filed"), value_of("whole")) == (7, 7)
        with pytest.raises(farcall.Error, match="Permission denied"):
            value_of("private")


@farcall.script
def running_sum(v):
    for i in range(1, len(v)):
        v[i] += v[i - 1]
    return v


def test_a_script_runs_natively(plain):
    with plain.connect() as session:
        profile = session.load(running_sum).profile("running_sum", np.ones(50))
    assert "native" in [row.kind for row in profile.rows]
    np.testing.assert_array_equal(profile.result, np.arange(1, 51))


def test_with_a_plugin_they_are_confined_only_when_asked():
    with Server(sandbox="auto") as server:
        sandbox = server.status().sandbox
        assert (sandbox.level, has_a_filter(server)) == ("off", False)
    assert sandbox.gaps == ["with --plugin, only --sandbox require confines workers"]


def test_without_landlock_the_rest_is_done_and_the_gap_is_logged(capsys):
    with on_a_kernel_without("landlock_create_ruleset"):
        server = Server(**PLAIN)
    with server:
        sandbox = server.status().sandbox
        assert (sandbox.level, has_a_filter(server)) == ("partial", True)
    (gap,) = sandbox.gaps
    assert "Landlock is unavailable (Function not implemented)" in gap
    assert gap in capsys.readouterr().err


def test_without_either_a_server_still_serves():
    with on_a_kernel_without("landlock_create_ruleset", "seccomp"):
        server = Server(**PLAIN)
    with server:
        sandbox = server.status().sandbox
        assert (sandbox.level, len(sandbox.gaps), has_a_filter(server)) == ("off", 2, False)


def test_require_names_all_that_is_missing(tmp_path):
    (tmp_path / "token").write_text("a-long-enough-token")
    flags = {"sandbox": "require", "allow_read": tmp_path, "token_file": tmp_path / "token"}
    with on_a_kernel_without("seccomp"), pytest.raises(farcall.Unavailable) as refusal:
        Server(store=tmp_path / "store", **flags)
    for gap in ("seccomp is unavailable", f"read {tmp_path}/store,", f"read {tmp_path}/token,"):
        assert gap in str(refusal.value)


def test_a_path_to_allow_must_exist(tmp_path):
    with pytest.raises(farcall.InvalidArgument, match="absent, which does not exist"):
        Server(allow_read=tmp_path / "absent")


def test_scratch_space_is_cleared_whatever_it_holds(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch()
    (root := tmp_path / "scratch").mkdir()
    folder = os.open(root, os.O_RDONLY)
    for _ in range(1100):  # Past the longest path, and Python's limit on recursion.
        os.mkdir("deep", dir_fd=folder)
        os.symlink(kept, "link", dir_fd=folder)
        inner = os.open("deep", os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        folder = inner
    os.fchmod(folder, 0)
    os.close(folder)
    remove_tree(root)
    assert sorted(tmp_path.rglob("*")) == [kept, kept / "file"]


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_of_system_calls_are_the_kernels(machine, header):
    if not shutil.which("cpp") or os.uname().machine != "x86_64":
        pytest.skip("needs the headers of x86-64")
    wants = ("RENAMEAT", "NEW_STAT", "SET_GET_RLIMIT", "SYS_CLONE3")
    lines = [f"#define __ARCH_WANT_{each}" for each in wants] + [f"#include <{header}>"]
    lines += [f'"{name}" __NR_{name}' for name in kernel.call_numbers("x86_64")]
    text = subprocess.check_output(["cpp", "-P"], input="\n".join(lines), text=True)
    found = {name: int(number) for name, number in re.findall(r'"(\w+)" (\d+)', text)}
    ours = kernel.call_numbers(machine)
    assert found.items() <= ours.items()
    assert all(ours[name] > 440 for name in ours.keys() - found)  # newer than the headers
