"""A server whose machine is slow, or short of something."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

import farcall
from tests.support.raw_session import RawSession
from tests.support.servers import PLUGIN, Server, wait_until
from tests.support.workbench import WORKBENCH

pytestmark = pytest.mark.slow

AILMENTS = """
import errno, os, pathlib, time
from farcall import Executable

ailment, from_blobs = pathlib.Path(__file__).with_name, Executable.from_blobs
Executable.from_blobs = lambda *args: time.sleep(ailment("slow").exists()) or from_blobs(*args)

def fork(real_fork=os.fork):
    if ailment("full").exists():
        raise OSError(errno.EAGAIN, "")
    return real_fork()

os.fork = fork
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ailments")


@pytest.fixture(scope="module")
def ailing(folder):
    (folder / "ailments.py").write_text(AILMENTS)
    with Server(plugin=[PLUGIN, folder / "ailments.py"], kill_grace=0.3) as running:
        yield running


@pytest.fixture
def afflict(folder):
    yield lambda name: (folder / name).touch()
    for name in ("slow", "full"):
        (folder / name).unlink(missing_ok=True)


def test_calls_with_short_timeouts_let_a_slow_executable_come_back(ailing, afflict):
    with ailing.connect() as session:
        vm = session.load(WORKBENCH)
        afflict("slow")
        with pytest.raises(farcall.Unavailable):
            vm["test.signal"](signal.SIGKILL)
        handle = session.put(1)
        wait_until(lambda: not vm.options(timeout=0.2).submit(1).exception())
        assert vm(handle) == 2


def test_a_full_process_table_harms_only_the_newcomer(ailing, afflict):
    with ailing.connect() as first:
        handle = first.put(1)
        afflict("full")
        with ailing.connect() as second, pytest.raises(farcall.ResourceExhausted, match="start"):
            second.put(2)
        assert handle.fetch() == 1


def test_sessions_fit_a_small_address_space_and_leak_nothing(ailing):
    front = psutil.Process(ailing.process.pid)
    soft, hard = front.rlimit(psutil.RLIMIT_AS)
    front.rlimit(psutil.RLIMIT_AS, (64 << 30, hard))
    try:
        with ailing.connect(shared_memory=False) as first, ailing.connect() as second:
            for session in (first, second):
                assert session.put(np.arange(1 << 20)).numpy()[-1] == (1 << 20) - 1
    finally:
        front.rlimit(psutil.RLIMIT_AS, (soft, hard))
    descriptors = Path(f"/proc/{front.pid}/fd")
    wait_until(lambda: not any("requests" in os.path.realpath(d) for d in descriptors.iterdir()))


@contextmanager
def without_descriptors(server):
    front = psutil.Process(server.process.pid)
    soft, hard = front.rlimit(psutil.RLIMIT_NOFILE)
    front.rlimit(psutil.RLIMIT_NOFILE, (1, hard))
    try:
        yield
    finally:
        front.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))


def test_a_large_frame_is_refused_when_no_converter_can_start(ailing):
    with (
        grpc.insecure_channel(ailing.address) as channel,
        RawSession(channel) as raw,
        without_descriptors(ailing),
        pytest.raises(grpc.RpcError, match="ulimit -n") as refusal,
    ):
        raw.ask(id=1, call={"arguments": {"table": [{"text": "x" * (3 << 20)}]}})
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_workers_are_still_watched_after_a_spell_without_descriptors(ailing):
    with ailing.connect(transport="grpc") as session:
        vm = session.load(WORKBENCH)
        worker, running = psutil.Process(vm["test.pid"]()), vm["spin"].submit()
        wait_until(lambda: worker.status() == psutil.STATUS_RUNNING)
        with without_descriptors(ailing):
            time.sleep(0.5)
        worker.suspend()
        assert "stopped by a signal" in str(running.exception(10))


@pytest.mark.parametrize("is_published", [False, True])
def test_queued_calls_fail_when_a_dead_worker_cannot_be_replaced(ailing, is_published):
    wait_until(lambda: not ailing.status().sessions)
    with ailing.connect(transport="grpc") as session, ExitStack() as after:
        if is_published:
            session.publish("orphan", WORKBENCH)
            vm = session.model("orphan")
            after.callback(session.remove_model, "orphan")
        else:
            vm = session.load(WORKBENCH)
        assert vm(1) == 2

        def status():
            return (ailing.status().models if is_published else ailing.status().sessions)[0]

        (worker := psutil.Process(status().worker_pid)).suspend()
        calls = [vm.submit(number) for number in range(3)]
        wait_until(lambda: status().queued_calls == 3)
        with without_descriptors(ailing):
            worker.kill()
            errors = [call.exception(10) for call in calls]
        assert all(type(e) is farcall.ResourceExhausted and "ulimit -n" in str(e) for e in errors)
        assert vm(5) == 6


def test_a_dead_workers_pages_go_back_though_it_cannot_be_replaced(ailing):
    wait_until(lambda: not ailing.status().sessions)
    with ailing.connect(transport="unix") as session:
        vm, large = session.load(WORKBENCH), np.arange(20e6)
        assert np.array_equal(vm(large), large + 1)
        status = ailing.status_of(vm)
        with without_descriptors(ailing):
            os.kill(status.worker_pid, signal.SIGKILL)
            wait_until(lambda: not psutil.pid_exists(status.worker_pid))
            with pytest.raises(farcall.ResourceExhausted, match="ulimit -n"):
                vm(1)
        wait_until(lambda: ailing.status().sessions[0].memory < 1.1 * large.nbytes, 5)


def test_running_out_of_descriptors_at_any_step_is_a_refusal_and_leaks_none(ailing):
    front = psutil.Process(ailing.process.pid)
    soft, hard = front.rlimit(psutil.RLIMIT_NOFILE)
    wait_until(lambda: not ailing.status().sessions)
    with grpc.insecure_channel(ailing.address) as channel:
        grpc.channel_ready_future(channel).result(20)
        before, codes = front.num_fds(), set()
        try:
            for spare in range(30):
                front.rlimit(psutil.RLIMIT_NOFILE, (before + spare, hard))
                try:
                    with RawSession(channel):
                        codes.add(grpc.StatusCode.OK)
                except grpc.RpcError as refusal:
                    assert "ulimit -n" in refusal.details()
                    codes.add(refusal.code())
                wait_until(lambda: front.num_fds() <= before)
        finally:
            front.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    assert codes == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
