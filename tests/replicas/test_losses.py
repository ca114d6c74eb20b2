import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import trustme

import farcall
from tests.support.fleet import PROGRAM, warm_workers, workers_reached
from tests.support.onnx_models import random_floats
from tests.support.relay import Relay
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_losing_one_of_three_under_load_loses_no_call(pair, ending):
    stop, answered = threading.Event(), []

    def keep_calling(vm, size):
        x = random_floats(size, seed=size)
        while not stop.is_set():
            assert np.array_equal(vm(x), x + 1)
            answered.append(size)

    with (
        Server(host="127.0.0.4", drain_time=5) as third,
        farcall.replicas([server.address for server in (*pair, third)]) as replicas,
        ThreadPoolExecutor(6) as pool,
    ):
        vm = replicas.load(PROGRAM)
        callers = [pool.submit(keep_calling, vm, size) for size in [16, 5_000_000 // 4] * 3]
        try:
            wait_until(lambda: sum(worker.calls for worker in warm_workers(third)) > 10)
            # These are sure to be in progress, some of them on the server that goes.
            sleepers = [vm["test.sleep"].submit(0.1) for _ in range(12)]
            wait_until(lambda: any(worker.queued_calls > 1 for worker in warm_workers(third)))
            third.process.send_signal(ending)
            third.process.wait()
            answered.clear()
            wait_until(
                lambda: answered.count(5_000_000 // 4) > 10 or any(c.done() for c in callers)
            )
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 6
        assert [sleeper.result() for sleeper in sleepers] == [0.1] * 12


def test_a_draining_replica_finishes_its_call_and_gets_no_more(pair):
    with (
        Server(drain_time=60) as leaving,
        Relay(leaving.address) as relay,
        farcall.replicas([relay.address, pair[0].address]) as replicas,
    ):
        vm = replicas.load(PROGRAM)
        wait_until(lambda: len(workers_reached(vm)) == 2)
        other = replicas.load(PROGRAM)
        sleepers = [vm["test.sleep"].submit(3) for _ in range(2)]
        wait_until(lambda: any(worker.queued_calls for worker in warm_workers(leaving)))
        leaving.process.terminate()

        def is_passed_over():
            sent = relay.bytes["up"]
            for _ in range(4):
                other(np.zeros(1000, "float32"))
            return relay.bytes["up"] - sent < 4000

        wait_until(is_passed_over)
        assert not any(sleeper.done() for sleeper in sleepers)
        assert [sleeper.result() for sleeper in sleepers] == [3, 3]


def test_a_call_cut_in_mid_transfer_is_sent_again(pair):
    x = random_floats(5_000_000 // 4)
    with Relay(pair[0].address, rate=20e6) as relay, farcall.replicas(relay.address) as replicas:
        future = replicas.load(PROGRAM).submit(x)
        wait_until(lambda: relay.bytes["up"] > 1_000_000)
        relay.cut()
        np.testing.assert_array_equal(future.result(), x + 1)
        assert relay.bytes["up"] > 6_000_000


def test_with_every_replica_gone_a_call_fails_and_later_ones_recover(pair):
    with Relay(pair[0].address) as relay, farcall.replicas(relay.address, timeout=1) as replicas:
        vm = replicas.load(PROGRAM)
        relay.refusing = True
        relay.cut()
        with pytest.raises(farcall.Unavailable, match="cannot reach"):
            vm([1])
        with pytest.raises(farcall.Timeout):
            vm.options(timeout=0.1)([1])
        relay.refusing = False
        assert vm([1]) == 2


def test_idle_workers_end_or_make_room_and_limits_hold():
    with (
        Server(max_sessions=1, keep_warm=1, max_queued_bytes=1_000_000) as server,
        farcall.replicas(server.address) as replicas,
    ):
        first, second = replicas.load(PROGRAM), replicas.load(PROGRAM)
        assert [first([1]), second([2]), first([3])] == [2, 3, 4]
        with pytest.raises(farcall.ResourceExhausted, match="max-queued-bytes"):
            first(np.zeros(2_000_000, "float32"))
        for _ in range(3):  # A leak in the count of bytes would refuse the second.
            assert first(np.zeros(200_000, "float32")).all()
        with server.connect(), pytest.raises(farcall.ResourceExhausted, match="max-sessions"):
            first([1])
        wait_until(lambda: not server.status().sessions)
        before = workers_reached(first)
        wait_until(lambda: not warm_workers(server))
        assert len(before | workers_reached(first)) == 2


def test_stateless_calls_are_in_the_metrics():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(metrics_port=port) as server, farcall.replicas(server.address) as replicas:
        vm = replicas.load(PROGRAM)
        workers_reached(vm, 3)
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines)
    assert float(samples['farcall_calls_total{model=""}']) == 3
    assert float(samples['farcall_memory_bytes{model=""}']) > 0


def test_a_token_and_tls(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("replicas.test")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    tls = farcall.TLS(authority.cert_pem.bytes())
    with Server("secret", tls_cert=tmp_path / "cert", tls_key=tmp_path / "key") as server:
        addresses = [server.address, f"127.0.0.2:{server.port}"]
        with farcall.replicas(addresses, "secret", tls, server_name="replicas.test") as replicas:
            assert replicas.load(PROGRAM)([1]) == 2
        with pytest.raises(farcall.PermissionDenied):
            farcall.replicas(addresses, "wrong", tls, server_name="replicas.test")
        with pytest.raises(farcall.Unavailable):
            farcall.replicas(addresses, "secret", tls)
