"""Each limit refuses with its own name, and the session goes on."""

import time

import numpy as np
import pytest

import farcall
from tests.support.relay import Relay
from tests.support.served import identity
from tests.support.servers import TRANSPORTS, is_healthy, wait_until
from tests.support.workbench import WORKBENCH, holding

MIB = 1 << 20


def test_memory_of_stored_tensors(limited):
    kept = [limited.empty(100 * MIB, "uint8") for _ in range(2)]
    with pytest.raises(farcall.ResourceExhausted, match="limit"):
        limited.empty(100 * MIB, "uint8")
    del kept[0]
    assert limited.empty(100 * MIB, "uint8").nbytes == 100 * MIB


def test_memory_that_an_engine_allocates(limited):
    vm, handle = limited.load(WORKBENCH), limited.put(np.ones(2))
    with pytest.raises(farcall.ResourceExhausted, match="--max-session-memory"):
        vm["test.hoard"](4000)
    with pytest.raises(farcall.NotFound, match=r"lost.*memory"):
        vm(handle)
    assert vm(1) == 2


@pytest.mark.slow
def test_arguments_and_results_that_do_not_fit_together_cost_no_handle(limited):
    add, echo = limited.load(holding(np.ones(1, np.uint8))), limited.load(identity)
    handle, x = limited.put(np.ones(170 * MIB, np.uint8)), np.zeros(80 * MIB, np.uint8)
    for function, argument in ((add, x), (echo, handle), (echo, np.zeros(160 * MIB, bool))):
        with pytest.raises(farcall.ResourceExhausted, match="limit"):
            function(argument)
    assert handle.numpy().all()
    handle.free()
    assert add(x).all()


def test_sizes_are_refused_before_the_transfer(strict):
    huge = np.broadcast_to(np.uint8(0), 300 * MIB)
    with Relay(strict.address, rate=20 * MIB) as relay, farcall.connect(relay.address) as session:
        vm = session.load(WORKBENCH)
        for ask, flag in [
            (lambda: session.put(huge), "--max-session-memory"),
            (lambda: vm(huge), "--max-session-memory"),
            (lambda: session.load(holding(huge[: 9 * MIB])), "--max-upload-size"),
        ]:
            with pytest.raises(farcall.ResourceExhausted, match=flag):
                ask()
        assert relay.total_bytes < MIB
        # Only the server knows what other sessions have queued, so this one is cut short.
        with pytest.raises(farcall.ResourceExhausted, match="--max-queued-bytes"):
            vm(huge[: 200 * MIB])
        assert vm(1) == 2
        assert relay.total_bytes < 50 * MIB


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_session_that_fills_the_servers_queue_starves_nobody(strict, transport):
    with strict.connect(transport=transport) as greedy, strict.connect() as other:
        vm = greedy.load(WORKBENCH)
        vm["spin"].submit()
        vm.submit(np.zeros(100 * MIB - 2000, np.uint8))
        with pytest.raises(farcall.ResourceExhausted, match="--max-queued-bytes"):
            vm(np.zeros(MIB, np.uint8))
        assert other.load(WORKBENCH)(np.zeros(MIB, np.uint8)).all()


def test_queued_calls(limited):
    vm = limited.load(WORKBENCH)
    running = vm["spin"].submit()
    futures = [vm.submit(n) for n in range(25)]
    for refused in futures[19:]:
        assert "--max-queued-calls" in str(refused.exception(10))
    running.cancel()
    assert [future.result() for future in futures[:19]] == list(range(1, 20))


def test_sessions(strict):
    with strict.connect(), strict.connect():
        with strict.connect():
            with pytest.raises(farcall.ResourceExhausted, match="--max-sessions"):
                strict.connect()
            assert is_healthy(strict.address)
        strict.connect().close()


@pytest.mark.slow
def test_call_time_with_many_silent_keepalive_periods(limited):
    vm = limited.load(WORKBENCH)
    assert vm["test.sleep"](2) == 2
    with pytest.raises(farcall.Timeout, match="--max-call-time"):
        vm["spin"]()
    assert vm(1) == 2


def test_program_size_depth_and_nesting(limited):
    for body, what in (
        (" Move r0 -> r0\n" * 1000, "instructions"),
        (" Move r0 -> r100\n", "registers"),
    ):
        with pytest.raises(farcall.ResourceExhausted, match=what):
            limited.load(farcall.assemble(f"function main(x)\n{body} Ret r0"))
    vm, nested = limited.load(WORKBENCH), ()
    with pytest.raises(farcall.ResourceExhausted, match="50"):
        vm["recurse"]()
    for _ in range(19):
        nested = (nested,)
    assert vm["echo"](nested) == nested
    with pytest.raises(farcall.ResourceExhausted, match="20"):
        vm["echo"]((nested,))


def test_the_store_evicts_only_what_nothing_holds(strict):
    first, second, third = (holding(np.full(7 * MIB, n, np.uint8)) for n in (1, 2, 3))
    with strict.connect() as session:
        held, other = session.load(first), session.load(second)
        with pytest.raises(farcall.ResourceExhausted, match="--max-store-size"):
            session.load(third)
        del other
        assert session.load(third)(0).max() == 3
        assert held(0).max() == 1
    assert strict.status().store_size <= 20 * MIB


def test_values_freed_behind_a_full_queue_are_all_released(strict, limited):
    vm, handles = limited.load(WORKBENCH), [limited.put(np.ones(2)) for _ in range(50)]
    running = vm["spin"].submit()
    for handle in handles:
        handle.free()
    time.sleep(0.1)
    running.cancel()
    wait_until(lambda: strict.status_of(vm).handles == 0)


@pytest.mark.slow
def test_a_session_filled_to_its_limit_keeps_its_worker(limited):
    block = np.ones(51 * MIB, np.uint8)
    kept = [limited.put(block) for _ in range(5)]
    with pytest.raises(farcall.ResourceExhausted, match="cannot allocate"):
        limited.put(block)
    assert all(handle.numpy().all() for handle in kept)
