import os
import signal
import socket
import uuid
from collections import Counter

import numpy as np
import pytest

import farcall
from farcall.transport import balancer
from farcall_vm.importers.onnx_model import import_model
from tests.support.fleet import PROGRAM, warm_workers, workers_reached
from tests.support.name_server import NameServer
from tests.support.onnx_models import dense_layer, random_floats
from tests.support.programs import FACTORIAL
from tests.support.relay import Relay
from tests.support.servers import wait_until


@pytest.fixture
def replicas(pair):
    with farcall.replicas([server.address for server in pair]) as opened:
        yield opened


@pytest.fixture
def vm(replicas):
    loaded = replicas.load(PROGRAM)
    wait_until(lambda: len(workers_reached(loaded, 2)) == 2)
    return loaded


def test_calls_take_turns_on_workers_that_stay(vm):
    assert list(Counter(vm["test.pid"]() for _ in range(20)).values()) == [10, 10]


@pytest.mark.parametrize("size", [0, 3, 2**18, 2**18 + 1, 5_000_000 // 4])
def test_tensors_of_any_size_come_back(vm, size):
    x = random_floats(size)
    for result in (vm(x), vm.invoke("main", x=x)):
        np.testing.assert_array_equal(result, x + 1, strict=True)
        assert result.flags.writeable


@pytest.mark.slow
def test_many_calls_at_once_each_get_their_own_answer(vm):
    x = np.zeros(20_000, "float32")
    futures = []
    for number in range(200):
        x[:] = number
        futures.append(vm.submit(x))
    assert [set(future.result()) for future in futures] == [{n + 1} for n in range(200)]


def test_each_replica_gets_the_weights_once_and_within_a_call(pair):
    weight = random_floats(1024, 600, seed=9)
    x = random_floats(2, 1024)
    with (
        Relay(pair[0].address) as first,
        Relay(pair[1].address) as second,
        farcall.replicas([first.address, second.address]) as replicas,
    ):
        vm = replicas.load(import_model(dense_layer(weight)))
        for future in [vm.submit(x) for _ in range(12)]:
            np.testing.assert_allclose(future.result(), np.maximum(x @ weight, 0), atol=1e-3)
        for relay in (first, second):
            assert weight.nbytes < relay.bytes["up"] < 1.2 * weight.nbytes


def test_two_clients_of_one_program_share_no_worker(vm, pair):
    with farcall.replicas(",".join(server.address for server in pair)) as other:
        assert not workers_reached(other.load(PROGRAM)) & workers_reached(vm)


def test_an_unloaded_program_gives_up_its_workers(replicas, vm, pair):
    pids = workers_reached(vm)
    vm.close()
    with pytest.raises(farcall.NotFound):
        vm([1])
    workers_reached(replicas.load(PROGRAM))
    assert not pids & {worker.worker_pid for server in pair for worker in warm_workers(server)}


def test_errors_are_those_of_a_session_and_are_not_repeated(replicas, vm):
    with pytest.raises(farcall.InvalidArgument, match=r"must be float32\[n\], but float64"):
        vm(np.zeros(3))
    with pytest.raises(farcall.NotFound, match="llvm"):
        replicas.load(PROGRAM, "cuda")
    with pytest.raises(farcall.InvalidExecutable, match="absent"):
        replicas.load(farcall.assemble("packed absent\nfunction main(x)\nRet r0"))
    assert vm([1]) == 2


def test_whatever_needs_a_session_is_refused(vm, remote):
    for attempt in (
        lambda: vm.options(keep=True)([1]),
        lambda: vm.stream([1]),
        lambda: vm.time_evaluator()([1]),
        lambda: vm["closure"]([1]),
        lambda: vm(remote.put(np.ones(1, "float32"))),
    ):
        with pytest.raises(farcall.InvalidArgument, match="session"):
            attempt()


def test_a_timeout_and_a_cancel_stop_the_call_on_the_server(replicas):
    factorial = replicas.load(FACTORIAL)
    with pytest.raises(farcall.Timeout):
        factorial.options(timeout=0.2)(-1)
    endless = [factorial.submit(-1) for _ in range(2)]
    with pytest.raises(TimeoutError):
        endless[0].result(0.2)
    assert all(future.cancel() for future in endless)
    assert [factorial.options(timeout=20)(4) for _ in range(4)] == [24] * 4


def test_closing_fails_the_calls_in_progress(replicas):
    endless = replicas.load(FACTORIAL).submit(-1)
    replicas.close()
    with pytest.raises(farcall.Unavailable, match="closed"):
        endless.result(20)


def test_a_call_that_kills_its_worker_is_given_up_and_others_go_on(vm):
    with pytest.raises(farcall.Unavailable, match="SIGSEGV"):
        vm["test.signal"](signal.SIGSEGV.value)
    assert [vm([1]), vm([2])] == [2, 3]


def test_a_call_whose_worker_is_killed_is_repeated(vm):
    pids = workers_reached(vm)
    futures = [vm["test.sleep"].submit(0.3) for _ in range(2)]
    with pytest.raises(TimeoutError):
        futures[0].result(0.1)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert [future.result() for future in futures] == [0.3, 0.3]


def test_a_published_model_is_called_on_each_replica(replicas, pair):
    name = uuid.uuid4().hex
    with pytest.raises(farcall.NotFound, match=name):
        replicas.model(name)([1])
    for server in pair:
        with server.connect() as session:
            session.publish(name, PROGRAM)
    model, x = replicas.model(name), random_floats(5_000_000 // 4)
    wait_until(lambda: len(workers_reached(model, 2)) == 2)
    np.testing.assert_array_equal(model(x), x + 1)


def test_a_name_stands_for_all_its_addresses_as_they_change(pair, monkeypatch):
    monkeypatch.setattr(balancer, "RENEWAL_PERIOD", 0.2)
    with NameServer(["127.0.0.2"]) as names, farcall.replicas(names.name(pair[0].port)) as replicas:
        vm = replicas.load(PROGRAM)
        assert len(workers_reached(vm)) == 1
        slow = vm["test.sleep"].submit(0.5)
        names.addresses = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
        assert slow.result() == 0.5
        wait_until(lambda: len(workers_reached(vm)) == 2)
    assert names.asked_types <= {1, 28}  # A and AAAA


def test_a_session_to_such_a_name_stays_on_one_server(pair, monkeypatch):
    look_up, hosts = socket.getaddrinfo, ["127.0.0.2", "127.0.0.3"]

    def rotating(name, *args, **kwargs):
        hosts.reverse()
        return [entry for host in hosts for entry in look_up(host, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", rotating)
    with farcall.connect(f"replicas.test:{pair[0].port}", shared_memory=False) as session:
        handle = session.put(np.ones(1, "float32"))
        for number in range(4):  # Each is uploaded by calls of its own, beside the stream.
            text = f'const c = "{uuid.uuid4()}{number}"\nfunction main(x)\nRet r0'
            assert session.load(farcall.assemble(text))(handle) == 1
        assert len(workers_reached(session.load(PROGRAM))) == 1


@pytest.mark.parametrize("addresses", [[], "", "a/b", [3], None])
def test_bad_addresses_are_refused(addresses):
    with pytest.raises(farcall.InvalidArgument):
        farcall.replicas(addresses)


def test_it_says_so_when_no_replica_can_be_reached():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(farcall.Unavailable, match=f"cannot reach {address}"):
            farcall.replicas([address, address])
