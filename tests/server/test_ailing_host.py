"""A server whose machine is slow, or short of something."""

import os
import signal
import time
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


def test_a_large_frame_is_refused_when_no_converter_can_start(ailing):
    front = psutil.Process(ailing.process.pid)
    soft, hard = front.rlimit(psutil.RLIMIT_NOFILE)
    with grpc.insecure_channel(ailing.address) as channel, RawSession(channel) as raw:
        front.rlimit(psutil.RLIMIT_NOFILE, (1, hard))
        try:
            with pytest.raises(grpc.RpcError, match="ulimit -n") as refusal:
                raw.ask(id=1, call={"arguments": {"table": [{"text": "x" * (3 << 20)}]}})
        finally:
            front.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_workers_are_still_watched_after_a_spell_without_descriptors(ailing):
    front = psutil.Process(ailing.process.pid)
    soft, hard = front.rlimit(psutil.RLIMIT_NOFILE)
    with ailing.connect(transport="grpc") as session:
        vm = session.load(WORKBENCH)
        worker, running = psutil.Process(vm["test.pid"]()), vm["spin"].submit()
        wait_until(lambda: worker.status() == psutil.STATUS_RUNNING)
        front.rlimit(psutil.RLIMIT_NOFILE, (1, hard))
        try:
            time.sleep(0.5)
        finally:
            front.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
        worker.suspend()
        assert "stopped by a signal" in str(running.exception(10))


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
