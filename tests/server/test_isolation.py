"""Dead workers, stuck kernels and vanished clients harm nobody else."""

import os
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest

import farcall
from farcall.client import load_request
from farcall_protos.v1.session_pb2 import ClientFrame
from tests.support import onnx_models
from tests.support.raw_session import RawSession
from tests.support.servers import TRANSPORTS, is_healthy, wait_until
from tests.support.workbench import WORKBENCH, holding

X = np.arange(3.0)


def test_a_crash_is_explained_and_executables_come_back(remote, vm):
    handle = remote.put(X)
    crash, queued = vm["test.signal"].submit(signal.SIGSEGV), vm.submit(np.zeros(50_000))
    with pytest.raises(farcall.Unavailable, match="SIGSEGV"):
        crash.result()
    assert (queued.result() == 1).all()
    with pytest.raises(farcall.NotFound, match=r"lost.*SIGSEGV"):
        handle.numpy()
    assert np.array_equal(vm(remote.put(X)), X + 1)


def test_a_worker_killed_while_idle(vm):
    first = vm["test.pid"]()
    os.kill(first, signal.SIGKILL)
    assert vm["test.pid"]() != first


def test_a_suspended_stream_hears_of_its_workers_death(vm):
    stream = vm["generate"].stream(uuid.uuid4().hex, -1)
    os.kill(vm["test.pid"](), signal.SIGKILL)
    with pytest.raises(farcall.Unavailable, match="SIGKILL"):
        stream.result()


@pytest.mark.slow
def test_a_kernel_that_will_not_stop_loses_its_worker(limited):
    vm, handle = limited.load(WORKBENCH), limited.put(X)
    with pytest.raises(farcall.Timeout):
        vm["test.sleep"].options(timeout=0.2)(1000)
    assert vm(1) == 2
    with pytest.raises(farcall.NotFound, match=r"lost.*timeout"):
        vm(handle)


@pytest.mark.slow
def test_a_third_session_is_served_beside_a_spinner_and_a_glutton(strict):
    with strict.connect() as spinner, strict.connect() as glutton, strict.connect() as third:
        spinning = spinner.load(WORKBENCH)["spin"].submit()
        hoarding = glutton.load(WORKBENCH)["test.hoard"].submit(4000)
        vm = third.load(WORKBENCH)
        while not hoarding.done():
            assert np.array_equal(vm(X), X + 1)
            assert is_healthy(strict.address)
        assert isinstance(hoarding.exception(), farcall.ResourceExhausted)
        assert not spinning.done()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.slow
def test_a_killed_clients_work_stops_after_the_grace_period(strict, tmp_path, transport):
    (path := tmp_path / "loop.onnx").write_bytes(onnx_models.counting_loop().SerializeToString())
    code = f"""
import os, farcall, numpy
session = farcall.connect({strict.address!r}, transport={transport!r})
stored = session.put(numpy.ones(1 << 20))
session.load({str(path)!r}).submit(2**60, [0]).done()
input()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as client:
        (left,) = wait_until(lambda: [s for s in strict.status().sessions if s.calls])
        client.kill()
    with strict.connect() as other:
        assert other.load(WORKBENCH)["sum"](1, 2) == 3
    wait_until(lambda: not strict.status().sessions and not psutil.pid_exists(left.worker_pid))


@pytest.mark.slow
def test_a_program_may_end_with_calls_running(server):
    code = f"""
import farcall
from tests.support.workbench import WORKBENCH
sessions = [farcall.connect({server.address!r}, transport=each) for each in {TRANSPORTS}]
for vm in [session.load(WORKBENCH) for session in sessions]:
    print(vm["test.pid"]())
    vm["spin"].submit()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    workers = list(map(int, done.stdout.split()))
    assert (len(workers), done.stderr) == (3, "")
    wait_until(lambda: not any(map(psutil.pid_exists, workers)))


@pytest.mark.slow
def test_a_client_that_never_reads_is_made_to_wait(server, channel):
    with server.connect() as other:
        vm = other.load(WORKBENCH)
        with RawSession(channel, restore=[load_request(WORKBENCH, None, "float32")]) as deaf:
            # Each result takes 8 MB, and they would take 8 GB together.
            call = {"machine": 0, "function": "zeros", "arguments": {"table": [{"integer": 10**6}]}}
            deaf.send(ClientFrame(requests=[{"id": n, "call": call} for n in range(1, 1001)]))

            def status():
                return max(server.status().sessions, key=lambda session: session.number)

            wait_until(lambda: 0 < status().queued_calls < 975)
            time.sleep(0.5)
            assert status().queued_calls > 950
            assert vm(1) == 2


@pytest.mark.slow
def test_tight_deadlines_give_the_value_or_a_timeout_and_leak_nothing(server, vm):
    steps = round(0.002 / vm.time_evaluator("count_to")(10_000).median * 10_000)
    outcomes = set()
    for deadline in np.linspace(0, 0.005, 250):
        try:
            outcomes.add(vm["count_to"].options(keep=True, timeout=deadline)(steps).fetch())
        except farcall.Timeout:
            outcomes.add("timeout")
    assert {"timeout"} <= outcomes <= {"timeout", steps}
    wait_until(lambda: server.status_of(vm).handles == 0)


def test_collected_handles_and_sessions_are_freed(server):
    session = server.connect()
    vm, handle = session.load(WORKBENCH), session.put(np.ones(1 << 20))
    status = server.status_of(vm)
    assert (status.handles, status.tensor_memory >= 8 << 20) == (1, True)
    del handle, session
    assert server.status_of(vm).tensor_memory == 0
    del vm
    wait_until(lambda: not psutil.pid_exists(status.worker_pid))


@pytest.mark.slow
def test_loading_and_unloading_levels_off(server):
    model = holding(np.ones(1 << 20, np.float32))
    with server.connect() as session:
        vm, resident = session.load(WORKBENCH), []
        worker = psutil.Process(vm["test.pid"]())
        for _ in range(200):
            with session.load(model) as loaded:
                assert loaded(np.float32(1))[-1] == 2
            resident.append(worker.memory_info().rss)
        status = server.status_of(vm)
        assert (status.machines, status.tensor_memory) == (1, 0)
        assert max(resident[100:]) - max(resident[:100]) < 16 << 20


@pytest.mark.slow
def test_a_forked_child_does_not_keep_a_dead_clients_session(strict):
    code = f"""
import os, farcall
session = farcall.connect({strict.address!r})
if os.fork() == 0:
    os.read(0, 1)
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as client:
        assert client.wait() == 0
        wait_until(lambda: not strict.status().sessions)
