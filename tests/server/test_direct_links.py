"""Which link a session gets, and what happens when the way to the direct port is bad."""

import json
import os
import random
import resource
import signal
import socket
import threading
import time
import uuid

import numpy as np
import pytest

import farcall
from tests.support.commands import succeeds
from tests.support.ctrl_c import ended_by_ctrl_c
from tests.support.relay import Relay
from tests.support.servers import Server, own_lane, wait_until
from tests.support.workbench import WORKBENCH

MIB = 1 << 20
X = np.arange(3.0)
# Another loopback address, where the server's ports can be forwarded or left out one by one.
ELSEWHERE = "127.0.0.2"


@pytest.fixture(scope="module")
def distant():
    """A server that looks as if it were on another host."""
    with (
        Server(shared_memory=False, resume_grace=2) as server,
        Relay(server.address, listen=(ELSEWHERE, server.port)) as relay,
    ):
        server.address = relay.address
        yield server


def direct_relay(server, **options):
    port = server.describe().direct_port
    return Relay(f"127.0.0.1:{port}", listen=(ELSEWHERE, port), **options)


def test_the_fastest_link_is_the_default(server, distant):
    with server.connect() as near, direct_relay(distant) as relay, distant.connect() as far:
        assert (near.transport, far.transport) == ("unix", "tcp")
        assert np.array_equal(far.load(WORKBENCH)(np.zeros(MIB)), np.ones(MIB))
        assert min(relay.bytes.values()) > 8 * MIB
    with server.connect(shared_memory=False) as session, farcall.local() as local:
        assert (session.transport, local.transport) == ("grpc", "local")


def test_status_names_the_link(server, remote, vm):
    status = server.status_of(vm)
    assert (status.link, status.calls) == (remote.transport, 1)
    lines = succeeds("status", "--server", server.address).splitlines()
    (row,) = (cells for cells in map(str.split, lines) if cells[:1] == [str(status.number)])
    assert remote.transport in row
    listed = json.loads(succeeds("status", "--server", server.address, "--json"))["sessions"]
    assert remote.transport in [session["link"] for session in listed]


@pytest.mark.parametrize("remote", ["unix", "tcp"], indirect=True)
def test_calls_do_not_pass_through_the_front(server, vm):
    server.process.send_signal(signal.SIGSTOP)
    try:
        for size in (3, 3, 3, 3, MIB):
            assert np.array_equal(vm.options(timeout=10)(np.zeros(size)), np.ones(size))
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_link_that_is_not_to_be_had_is_refused_by_name(server, distant):
    with pytest.raises(farcall.InvalidArgument, match="transport"):
        server.connect(transport="udp")
    with pytest.raises(farcall.Unavailable, match="no unix link"):
        distant.connect(transport="unix")
    with pytest.raises(farcall.Unavailable, match=r"direct port, \d+: Connection refused"):
        distant.connect(transport="tcp")
    with Server(direct=False, shared_memory=False) as closed:
        with pytest.raises(farcall.Unavailable, match="--no-direct"):
            closed.connect(transport="tcp")
        with closed.connect() as session:
            assert (session.transport, session.load(WORKBENCH)(1)) == ("grpc", 2)
        wait_until(lambda: not closed.status().sessions, seconds=10)


def test_a_tunnel_is_not_gone_round(server):
    with Relay(server.address) as tunnel, farcall.connect(tunnel.address) as session:
        assert (session.transport, session.load(WORKBENCH)(1)) == ("grpc", 2)


def test_a_closed_port_leaves_the_session_on_grpc(distant):
    with distant.connect() as session:
        assert (session.load(WORKBENCH)(1), session.transport) == (2, "grpc")


@pytest.mark.slow
def test_nothing_waits_for_a_silent_port(distant):
    with (
        socket.create_server((ELSEWHERE, distant.describe().direct_port)),
        distant.connect() as session,
    ):
        assert session.load(WORKBENCH)(1) == 2
        assert not own_lane(session).settled.is_set()
        assert session.transport == "grpc"


def test_an_impostor_at_the_port_gets_a_ticket_that_is_no_use(distant):
    heard = []

    def pose():
        with listener.accept()[0] as connection:
            heard.append(connection.recv(100))
            connection.sendall(bytes(32))
            heard.append(connection.recv(100))

    with socket.create_server((ELSEWHERE, distant.describe().direct_port)) as listener:
        (impostor := threading.Thread(target=pose)).start()
        with distant.connect() as session:
            impostor.join()
            assert (session.load(WORKBENCH)(1), session.transport) == (2, "grpc")
    assert list(map(len, heard)) == [32, 0]


def test_order_is_kept_while_the_link_comes_up(distant):
    with direct_relay(distant, round_trip=0.1), distant.connect() as session:
        count, key, futures = session.load(WORKBENCH)["test.count"], uuid.uuid4().hex, []
        while not own_lane(session).received:
            futures += [count.submit(key) for _ in range(5)]
            futures[-3].result()
            time.sleep(random.random() / 100)
        assert [future.result() for future in futures] == list(range(1, len(futures) + 1))


def test_cut_links_lose_nothing_and_repeat_nothing(distant):
    with direct_relay(distant) as relay, distant.connect(transport="tcp") as session:
        vm, key, chance = session.load(WORKBENCH), uuid.uuid4().hex, random.Random(0)
        stream, counts, echoes = vm["generate"].stream(key + "'", 1000), [], []
        large = np.arange(MIB // 2)
        for number in range(10):
            counts += [vm["test.count"].submit(key) for _ in range(20)]
            echoes.append(vm["echo"].submit(large + number))
            time.sleep(chance.random() / 50)
            relay.cut()
            assert next(stream)
            assert np.array_equal(vm(X * number), X * number + 1)
        assert [future.result() for future in counts] == list(range(1, 201))
        assert all(np.array_equal(f.result(), large + n) for n, f in enumerate(echoes))
        assert list(stream) == list(range(11, 1001))


def test_a_port_that_closes_between_calls_costs_no_value(distant):
    with direct_relay(distant) as relay, distant.connect() as session:
        assert session.transport == "tcp"
        vm, handle = session.load(WORKBENCH), session.put(X)
        relay.close()
        own_lane(session).close_link()
        wait_until(lambda: own_lane(session).link is None)
        assert np.array_equal(vm(handle), X + 1)
        assert session.transport == distant.status_of(vm).link == "grpc"


@pytest.mark.slow
def test_a_port_that_closes_during_a_call_fails_only_that(distant):
    with direct_relay(distant) as relay, distant.connect() as session:
        assert session.transport == "tcp"
        vm, handle = session.load(WORKBENCH), session.put(X)
        running = vm["spin"].submit()
        relay.close()
        assert isinstance(running.exception(30), farcall.Unavailable)
        assert np.array_equal(vm(handle), X + 1)
        assert session.transport == "grpc"


def test_a_cancel_overtakes_a_transfer_and_ends_it(distant):
    with direct_relay(distant, rate=MIB) as relay, distant.connect(transport="tcp") as session:
        vm = session.load(WORKBENCH)
        number = distant.status_of(vm).number
        running, upload = vm["spin"].submit(), vm.submit(np.zeros(64 * MIB, np.uint8))

        def queued():
            return next(s.queued_calls for s in distant.status().sessions if s.number == number)

        wait_until(lambda: queued() == 2)
        running.cancel()
        wait_until(lambda: queued() == 1)
        assert upload.cancel()
        assert vm(1) == 2
        assert relay.bytes["up"] < 32 * MIB


def test_replies_that_a_dead_worker_had_sent_arrive_whole(remote, vm):
    large = np.arange(MIB // 8)
    futures = [vm.submit(large + n) for n in range(8)]
    crash, after = vm["test.signal"].submit(signal.SIGKILL), vm.submit(large)
    assert isinstance(crash.exception(), farcall.Unavailable)
    assert np.array_equal(after.result(), large + 1)
    for number, future in enumerate(futures):
        # The end of a TCP stream can be lost with its sender.
        if remote.transport != "tcp" or not isinstance(future.exception(), farcall.Unavailable):
            assert np.array_equal(future.result(), large + number + 1)


def test_an_alarm_ends_a_call_with_its_own_error(vm):
    class Alarm(TimeoutError):
        pass

    for delay in (0.005, 0.1):
        with ended_by_ctrl_c(delay, raised=Alarm):
            vm["spin"]()
        assert vm(1) == 2


@pytest.mark.parametrize("remote", ["unix", "tcp"], indirect=True)
@pytest.mark.parametrize("call", [lambda vm: vm(1), lambda vm: vm.submit(1).result(20)])
def test_a_signal_handler_may_call_while_its_thread_reads(remote, vm, call):
    def signal_soon():
        threading.Timer(0.005, os.kill, [os.getpid(), signal.SIGUSR1]).start()

    def handle(*_):
        is_sending = remote._client.connection.lock.locked()
        signal_soon() if is_sending else answers.append(call(vm))

    answers, count_to = [], vm["count_to"]
    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        for count in range(1, 4):  # The third is a repeat.
            signal_soon()
            assert count_to(np.array(20_000)) == 20_000
            wait_until(lambda count=count: answers == [2] * count)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("remote", ["unix"], indirect=True)
def test_a_result_is_refused_if_a_handlers_call_may_have_overwritten_it(remote, vm, monkeypatch):
    def interrupted(*reply):
        monkeypatch.undo()
        vm["echo"](np.ones(MIB // 8))
        return remote._client.value(*reply)

    monkeypatch.setattr("farcall.transport.lane.OWN_READ_WAIT", 20)
    wait_until(lambda: own_lane(remote).reader is None)
    monkeypatch.setattr(remote._client, "value", interrupted)
    with pytest.raises(farcall.Unavailable, match="signal handler"):
        vm["echo"](np.zeros(MIB // 8))
    assert vm(1) == 2


@pytest.mark.parametrize("remote", ["unix"], indirect=True)
def test_writing_to_a_dead_worker_raises_no_sigpipe(server, vm):
    signals, pid = [], vm["test.pid"]()
    previous = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    try:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: pid not in [session.worker_pid for session in server.status().sessions])
        assert (vm(1), signals) == (2, [])
    finally:
        signal.signal(signal.SIGPIPE, previous)


@pytest.mark.parametrize("remote", ["unix", "tcp"], indirect=True)
def test_a_link_is_dialled_again_once_there_is_a_descriptor(remote, vm):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        own_lane(remote).close_link()
        answer = vm.submit(1)
        time.sleep(0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert answer.result(20) == 2


def test_a_named_link_that_is_lost_while_the_front_is_away_ends_its_session(distant):
    with direct_relay(distant), distant.connect(transport="tcp") as session:
        vm, lane = session.load(WORKBENCH), own_lane(session)
        lane.finish(drain=True)  # as when it gives up, and its goodbye to the front is lost
        session._client.connection._front.close_link()
        assert vm.submit(1).result(20) == 2


@pytest.mark.slow
def test_a_drained_result_may_arrive_after_the_servers_goodbye():
    with (
        Server(shared_memory=False, drain_time=20) as server,
        Relay(server.address, listen=(ELSEWHERE, server.port)) as relay,
        direct_relay(server, round_trip=0.3),
        farcall.connect(relay.address, transport="tcp") as session,
    ):
        answer = session.load(WORKBENCH)["test.sleep"].submit(0.2)
        wait_until(lambda: server.status().sessions[0].calls)
        server.process.terminate()
        assert answer.result() == 0.2


@pytest.mark.slow
def test_draining_waits_for_results_that_lie_in_the_socket():
    with Server(drain_time=20) as server, server.connect(transport="tcp") as session:
        vm = session.load(WORKBENCH)
        vm["test.sleep"].submit(1).add_done_callback(lambda _: time.sleep(1))  # a slow reader
        futures = [vm.submit(np.zeros(20_000, np.uint8)) for _ in range(150)]
        wait_until(lambda: server.status().sessions[0].calls == 151)
        server.process.terminate()
        assert all(future.result().all() for future in futures)
        assert server.process.wait(10) == 0


@pytest.mark.slow
@pytest.mark.parametrize("use", ["port", "metrics_port", "health_port"])
def test_a_direct_port_that_the_server_has_another_use_for_gives_way(use):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Server(direct_port=port, **{use: port}) as server:
        assert server.describe().direct_port not in (0, port)
        with server.connect(transport="tcp") as session:
            assert session.load(WORKBENCH)(1) == 2


@pytest.mark.slow
def test_releases_that_ride_with_calls_count_once_however_the_link_breaks(distant):
    rng = random.Random(0)
    with direct_relay(distant, round_trip=0.002) as relay, distant.connect() as session:
        assert session.transport == "tcp"
        vm = session.load(WORKBENCH)
        echo, kept = vm["echo"].options(keep=True), session.put(X)
        for turn in range(150):
            cut = threading.Timer(rng.uniform(0, 0.003), relay.cut if turn % 5 == 4 else int)
            cut.start()
            echo(kept)
            cut.join()
        assert np.array_equal(kept.numpy(), X)
        del kept
        assert distant.status_of(vm).handles == 0
