"""A process of the server's that freezes is noticed, and one that is only busy is left alone."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import farcall
from farcall.transport import channels
from farcall_server.settings import Settings
from farcall_server.workers import pulse
from tests.support.http_client import Http
from tests.support.served import identity, model_worker
from tests.support.servers import TRANSPORTS, Server, wait_until
from tests.support.workbench import WORKBENCH

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def watchful():
    with Server(kill_grace=0.1, keepalive=0.25, resume_grace=0.5, http_port=0) as running:
        yield running


def test_stopped_workers_are_replaced(watchful):
    sessions = [watchful.connect(transport=transport) for transport in 2 * TRANSPORTS]
    machines = [session.load(WORKBENCH) for session in sessions]
    sessions[0].publish("echo", identity)
    pids = [model_worker(watchful), *(vm["test.pid"]() for vm in machines[:3])]
    for pid in pids:
        psutil.Process(pid).suspend()
    idle = [vm.submit(1) for vm in machines[:3]] + [sessions[0].model("echo").submit(2)]
    busy = [vm["test.signal"].submit(int(signal.SIGSTOP)) for vm in machines[3:]]
    assert [future.result(30) for future in idle] == [2] * 4
    assert all("stopped by a signal" in str(future.exception(30)) for future in busy)
    assert not any(map(psutil.pid_exists, pids))
    for session in sessions:
        session.close()


def test_a_stopped_template_goes_on_and_a_stopped_converter_is_replaced(watchful):
    (template,) = psutil.Process(watchful.process.pid).children()
    with watchful.connect() as session:
        handle, body = session.put(7), {"x": [0.5] * 9000}
        template.suspend()
        session.publish("echo", identity)
        before = set(template.children())
        assert Http(watchful).call("echo", body).status == 200
        (converter,) = set(template.children()) - before
        converter.suspend()
        assert Http(watchful).call("echo", body).body == {"output0": body["x"]}
        wait_until(lambda: not converter.is_running())
        assert handle.fetch() == 7


def test_neither_idling_nor_holding_the_interpreters_lock_is_a_freeze(watchful):
    with watchful.connect() as idle, watchful.connect() as busy:
        handle = idle.put(7)
        assert busy.load(WORKBENCH)["test.hold_lock"](4) == 0
        assert handle.fetch() == 7


def test_a_process_that_sleeps_through_its_ping_has_frozen(monkeypatch):
    clock, pings = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(pulse.time, "monotonic", lambda: clock.now)
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        watched, verdict = pulse.Pulse(child.pid, Settings(), lambda: pings.append(clock.now)), None
        while verdict is None:
            clock.now += 1
            verdict = watched.check()
        child.communicate(b"\n")
    assert verdict is pulse.Freeze.SILENT
    assert 20 <= clock.now - pings[-1] <= 21


def test_a_frozen_front_fails_a_call_on_the_unix_socket(watchful, monkeypatch):
    monkeypatch.setattr(channels, "PING_WAIT", 0.3)
    front = psutil.Process(watchful.process.pid)
    with watchful.connect(transport="unix", keepalive=0.2, timeout=1) as session:
        running = session.load(WORKBENCH)["spin"].submit()
        front.suspend()
        try:
            assert isinstance(running.exception(30), farcall.Unavailable)
        finally:
            front.resume()
