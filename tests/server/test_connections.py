"""What crosses the wire, and what happens when the wire or the server goes away."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest

import farcall
from tests.support.relay import Relay
from tests.support.servers import TRANSPORTS, Server, own_lane, wait_until
from tests.support.workbench import WORKBENCH, holding

MIB = 1 << 20
X = np.arange(3.0)


@pytest.fixture
def relay(server):
    with Relay(server.address) as running:
        yield running


@pytest.fixture
def relayed(relay):
    with farcall.connect(relay.address) as session:
        yield session


def test_resident_tensors_do_not_travel(relay, relayed):
    assert not relayed.shares_memory
    add_one = relayed.load(WORKBENCH).options(keep=True)
    handle = relayed.put(np.zeros(MIB))
    for _ in range(100):
        handle = add_one(handle)
    assert (handle.numpy() == 100).all()
    assert 16 * MIB < relay.total_bytes < 17 * MIB


def test_weights_travel_once(relay, relayed):
    model = holding(np.random.default_rng().random(MIB // 2))
    relayed.load(model)
    sent = relay.total_bytes
    with farcall.connect(relay.address) as second:
        second.load(model)
    assert sent > 4 * MIB
    assert relay.total_bytes - sent < 20_000


def test_cut_connections_lose_nothing_and_repeat_nothing(relay, relayed):
    vm, handle, key = relayed.load(WORKBENCH), relayed.put(X), uuid.uuid4().hex
    large, chance = np.arange(MIB // 2), random.Random(0)
    stream, counts, echoes = vm["generate"].stream(key + "'", 1000), [], []
    for _ in range(10):
        counts += [vm["test.count"].submit(key) for _ in range(20)]
        echoes.append(vm["echo"].submit(large))
        time.sleep(chance.random() / 20)
        relay.cut()
        assert next(stream)
    assert [future.result() for future in counts] == list(range(1, 201))
    assert all(np.array_equal(future.result(), large) for future in echoes)
    assert list(stream) == list(range(11, 1001))
    assert np.array_equal(vm(handle), X + 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_broken_link_resumes(server, transport):
    with server.connect(transport=transport) as session:
        vm, handle, large = session.load(WORKBENCH), session.put(X), np.arange(MIB)
        futures = [vm.submit(large + n) for n in range(6)]
        own_lane(session).close_link()
        assert all(np.array_equal(f.result(), large + n + 1) for n, f in enumerate(futures))
        assert np.array_equal(vm(handle), X + 1)
        assert session.transport == transport


@pytest.mark.slow
def test_an_outage_longer_than_the_grace_period(strict):
    with Relay(strict.address) as relay, farcall.connect(relay.address) as session:
        vm, handle = session.load(WORKBENCH), session.put(X)
        running = vm["spin"].submit()
        relay.refusing = True
        relay.cut()
        assert isinstance(running.exception(20), farcall.Unavailable)
        wait_until(lambda: not strict.status().sessions)
        relay.refusing = False
        assert vm(1) == 2
        with pytest.raises(farcall.NotFound, match="lost"):
            vm(handle)


@pytest.mark.slow
def test_a_cancel_overtakes_a_transfer(server):
    with Relay(server.address, rate=MIB) as relay, farcall.connect(relay.address) as session:
        vm = session.load(WORKBENCH)
        number = server.status_of(vm).number
        running, upload = vm["spin"].submit(), vm.submit(np.zeros(64 * MIB, np.uint8))

        def queued():
            return next(s.queued_calls for s in server.status().sessions if s.number == number)

        wait_until(lambda: queued() == 2)
        running.cancel()
        wait_until(lambda: queued() == 1)
        assert not upload.done()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.slow
def test_a_restarted_server_gets_its_executables_back(transport):
    with Server() as first, first.connect(transport=transport) as session:
        vm, handle = session.load(WORKBENCH), session.put(X)
        running, descendants = vm["spin"].submit(), first.descendants()
        first.process.kill()
        assert len(descendants) == 2
        wait_until(lambda: all(map(has_ended, descendants)))
        with Server(port=first.port):
            assert isinstance(running.exception(30), farcall.Unavailable)
            assert np.array_equal(vm(np.zeros(MIB)), np.ones(MIB))
            with pytest.raises(farcall.NotFound, match="lost"):
                vm(handle)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.slow
def test_sigterm_drains_calls_up_to_the_deadline(transport):
    with (
        Server(drain_time=2) as server,
        server.connect(transport=transport) as a,
        server.connect(transport=transport) as b,
    ):
        short, endless = (
            a.load(WORKBENCH)["test.sleep"].submit(0.5),
            b.load(WORKBENCH)["spin"].submit(),
        )
        wait_until(lambda: all(session.calls for session in server.status().sessions))
        server.process.send_signal(signal.SIGTERM)
        assert short.result() == 0.5
        with pytest.raises(farcall.Unavailable, match="shutting down"):
            server.connect()
        with pytest.raises(farcall.Unavailable, match="shutting down"):
            a.put(1)
        with pytest.raises(farcall.Unavailable, match="shut down"):
            endless.result()
        assert server.process.wait(20) == 0


def test_shared_memory_has_no_name_to_leak_or_fill(server):
    with server.connect() as session:
        vm, array = session.load(WORKBENCH), np.arange(100_000_000 // 8)
        assert np.array_equal(vm["echo"](array), array)
        paths = [m.path for m in psutil.Process(vm["test.pid"]()).memory_maps()]
    assert any(path.startswith("/memfd:farcall") for path in paths)
    assert not any(path.startswith("/dev/shm") for path in paths)


def test_unreachable_servers(monkeypatch, server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(farcall.Unavailable, match=r"did not answer in 0\.2 s"):
            farcall.connect(address, timeout=0.2)
    with pytest.raises(farcall.Unavailable, match=f"cannot reach {address}.*refused"):
        farcall.connect(address)
    for malformed in ("", "localhost:port", "http://localhost:1", "localhost:99999", 9090):
        with pytest.raises(farcall.InvalidArgument, match="HOST:PORT"):
            farcall.connect(malformed)
    monkeypatch.setenv("http_proxy", f"http://{address}")
    farcall.connect(f" localhost:{server.port}\n").close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_connecting_from_a_forked_child_is_refused(server, vm):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        try:
            server.connect()
        except farcall.Unavailable as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert vm(1) == 2


@pytest.mark.slow
def test_a_callback_cannot_wait_when_the_session_is_lost(strict):
    with Relay(strict.address) as relay, farcall.connect(relay.address) as session:
        vm, refusals = session.load(WORKBENCH), []

        def try_again(_):
            with pytest.raises(farcall.InvalidArgument, match="callback") as refusal:
                vm(1)
            refusals.append(refusal)

        vm["spin"].submit().add_done_callback(try_again)
        relay.refusing = True
        relay.cut()
        wait_until(lambda: refusals and not strict.status().sessions)
        relay.refusing = False
        assert vm(1) == 2


@pytest.mark.slow
def test_a_client_with_little_address_space_shares_memory(strict):
    code = f"""
import resource, farcall
resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
for _ in range(10):
    with farcall.connect({strict.address!r}) as session:
        assert session.put(1).fetch() == 1 and session.shares_memory
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
