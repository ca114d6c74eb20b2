"""A pool on the cluster that it starts itself."""

import asyncio
import collections
import gc
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import counting_loop, dense_layer, random_floats
from tests.support.pools import ONE_CORE, PLUGIN, PROBES, server_of
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

pytest.importorskip("distributed", reason="needs the dask extra")


@pytest.fixture(scope="module")
def pool():
    with farcall.Pool(target=[ONE_CORE, f"{ONE_CORE} -model=second"], plugin=PLUGIN) as pool:
        yield pool


def test_a_model_is_mapped_in_order(pool):
    weight = random_floats(64, 64)
    inputs = [random_floats(rows % 4, 64, seed=rows) for rows in range(40)]
    results = list(pool.map(import_model(dense_layer(weight)), "main", inputs))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_allclose(y, np.maximum(x @ weight, 0), atol=1e-4)
        assert y.flags.writeable


def test_an_input_is_a_tuple_or_a_dict_of_arguments(pool):
    assert list(pool.map(PROBES, "main", [(1, 2), {"y": 3, "x": 4}])) == [3, 7]
    assert list(pool.map(PROBES, "main", [])) == []


def test_an_input_may_come_from_any_library_with_dlpack(pool):
    class Foreign:
        __dlpack__ = staticmethod(np.arange(3).__dlpack__)
        __dlpack_device__ = staticmethod(np.arange(3).__dlpack_device__)

    assert [y.tolist() for y in pool.map(PROBES, "main", [(Foreign(), 1)])] == [[1, 2, 3]]


def test_values_are_those_of_a_session(pool):
    pair = collections.namedtuple("Pair", "x y")  # No worker could import it.
    assert list(pool.map(PROBES, "main", [pair(1, 2)])) == [3]
    chain = farcall.ADT(1)
    for number in range(3000):
        chain = farcall.ADT(2, [number, chain])
    x = random_floats(300, 200).T
    echo = farcall.assemble("function main(x)\n Ret r0")
    link, y = pool.map(echo, "main", [chain, x])
    np.testing.assert_array_equal(y, x, strict=True)
    assert y.flags.writeable
    for number in reversed(range(3000)):
        value, link = link.fields
        assert value == number


def test_a_generator_may_reuse_its_buffer(pool):
    def fill(buffer):
        for number in range(300):
            buffer[:] = number
            yield buffer, 1

    assert [y[0] for y in pool.map(PROBES, "main", fill(np.zeros(2)))] == list(range(1, 301))


def test_both_devices_work_at_once(pool):
    runs = list(pool.map(PROBES, "nap", [(i, 0.1) for i in range(8)]))
    assert any(a[1] != b[1] and a[2] < b[2] < a[3] for a, b in itertools.permutations(runs, 2))


def test_an_endless_stream_of_large_inputs_is_read_only_a_little_ahead(pool):
    taken = itertools.count()
    results = pool.map(PROBES, "main", ((np.zeros(1 << 19), number) for number in taken))
    assert [y[0] for y in itertools.islice(results, 5)] == list(range(5))
    results.close()
    assert next(taken) <= 5 + 8


def test_results_that_turn_out_large_do_not_pile_up(pool):
    sizes = [0] * 1500 + [5 << 20] * 100
    results = pool.map(PROBES, "stamp", sizes)
    assert [len(data) for data, _ in itertools.islice(results, 1501)] == sizes[:1501]
    time.sleep(1)
    resumed = time.monotonic()
    early = list(itertools.takewhile(lambda stamp: stamp < resumed, (r[1] for r in results)))
    results.close()
    assert len(early) < 50


def test_a_fetch_cancelled_as_it_begins_does_not_break_later_ones(pool):
    from farcall.pool.mapping import _fetch

    client = pool._cluster.client

    async def cancel_one_and_fetch_another(turns, first, second):
        doomed = asyncio.ensure_future(_fetch(first))
        for _ in range(turns):
            await asyncio.sleep(0)
        doomed.cancel()
        await asyncio.sleep(0.02)
        return await asyncio.gather(_fetch(second), return_exceptions=True)

    for turns in range(1, 16):
        tasks = [client.submit(abs, -n, pure=False) for n in (1, 2)]
        assert client.gather(tasks) == [1, 2]
        assert client.sync(cancel_one_and_fetch_another, turns, *tasks) == [2]


def test_one_map_feeds_another(pool):
    first = pool.map(PROBES, "main", ((i, 1) for i in range(200)))
    assert list(pool.map(PROBES, "main", ((y, 1) for y in first))) == list(range(2, 202))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ((1,), farcall.InvalidArgument, "input 70: .*main"),
        ((np.zeros(2), np.zeros(3)), farcall.ExecutionError, "input 70: "),
        ((lambda: 0, 1), farcall.InvalidArgument, "input 70: .*function cannot be sent"),
        ({0: 1}, farcall.InvalidArgument, "input 70: .*parameter names"),
    ],
)
def test_the_results_before_a_bad_input_arrive(pool, bad, error, message):
    results = []
    with pytest.raises(error, match=message):
        for y in pool.map(PROBES, "main", [bad if i == 70 else (i, 0) for i in range(100)]):
            results.append(y)
    assert results == list(range(70))


def test_an_input_that_crashes_every_try_is_named(pool):
    results = []
    with pytest.raises(farcall.Unavailable, match="input 20: "):
        for y in pool.map(PROBES, "crash_on", [(i, 20) for i in range(30)]):
            results.append(y)
    assert results == list(range(20))


def test_a_call_has_a_timeout(pool):
    endless = [(np.int64(1 << 60), np.zeros(1, np.float32))]
    with pytest.raises(farcall.Timeout, match="input 0"):
        list(pool.map(import_model(counting_loop()), "main", endless, timeout=0.1))


def test_closing_a_map_stops_its_calls(pool):
    inputs = [(np.int64(n), np.zeros(1, np.float32)) for n in (20_000, 1 << 60, 1 << 60)]
    results = pool.map(import_model(counting_loop()), "main", inputs)
    assert next(results) == 20_000
    results.close()
    with pool.lease(timeout=20) as first, pool.lease(timeout=20) as second:
        assert first.address != second.address


def test_leases_are_exclusive_and_wait(pool):
    with pool.lease() as first, pool.lease("llvm") as second, ThreadPoolExecutor() as threads:
        assert server_of(first) != server_of(second)
        with pytest.raises(farcall.Timeout, match=r"no device came free in 0\.2 s"):
            pool.lease(timeout=0.2)
        with pytest.raises(farcall.ResourceExhausted):
            farcall.connect(first.address, first.token)
        waiting = threads.submit(pool.lease)
        time.sleep(0.2)
        assert not waiting.done()
        second.close()
        with waiting.result(20) as third:
            assert third.address == second.address


def test_a_free_device_is_had_without_waiting(pool):
    pool.lease(timeout=0).close()


@pytest.mark.parametrize("target", ["llvm:1", "llvm -model=second"])
def test_a_target_chooses_the_device(pool, target):
    with pool.lease(target) as session:
        assert session.targets[0].get_attr("model") == "second"
        server = server_of(session)
    assert {run[1] for run in pool.map(PROBES, "nap", [(0, 0.02)] * 6, target=target)} == {server}


def test_a_lease_takes_a_device_from_a_running_map(pool):
    results = pool.map(PROBES, "nap", ((i, 0.01) for i in range(150)))
    runs = list(itertools.islice(results, 10))
    with pool.lease(timeout=20) as session:
        since, leased = time.monotonic(), server_of(session)
        runs += results
    assert [run[0] for run in runs] == list(range(150))
    assert len(later := {run[1] for run in runs if run[3] > since}) == 1
    assert leased not in later


def test_a_lease_that_awaits_a_long_call_takes_another_device_that_comes_free(pool):
    inputs = [(np.int64(n), np.zeros(1, np.float32)) for n in (20_000, 1 << 60)]
    results = pool.map(import_model(counting_loop()), "main", inputs, target="llvm:1")
    with closing(results), pool.lease("llvm:0") as holder, ThreadPoolExecutor() as threads:
        next(results)
        time.sleep(0.2)
        waiting = threads.submit(pool.lease, timeout=8)
        time.sleep(0.5)
        holder.close()
        waiting.result().close()


def test_a_full_disk_fails_the_map(pool, monkeypatch):
    def open_full(path, mode="r", *args, **kwargs):
        return open("/dev/full" if mode == "ab" else path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_full)
    unseen = farcall.assemble('const c = "too much"\nfunction main(x)\n Ret r0')
    with pytest.raises(farcall.ResourceExhausted, match=r"cannot keep the executable.*No space"):
        list(pool.map(unseen, "main", [1]))


def test_a_map_waits_while_every_device_is_leased(pool):
    with pool.lease(), pool.lease() as second, ThreadPoolExecutor() as threads:
        mapped = threads.submit(list, pool.map(PROBES, "main", [(1, 2)]))
        time.sleep(0.3)
        assert not mapped.done()
        second.close()
        assert mapped.result(20) == [3]


def test_mistakes_are_named(pool):
    with pytest.raises(farcall.NotFound, match=r"no device of the pool matches 'cuda'.*llvm"):
        pool.lease("cuda")
    with pytest.raises(farcall.NotFound, match="matches 'llvm:2'"):
        list(pool.map(PROBES, "main", [(1, 2)], target="llvm:2"))
    with pytest.raises(farcall.NotFound, match=r"no function 'mian'.*main"):
        pool.map(PROBES, "mian", [])
    with pytest.raises(farcall.InvalidArgument, match="inputs is an iterable"):
        pool.map(PROBES, "main", 3)
    with pytest.raises(farcall.InvalidArgument, match="timeout"):
        pool.lease(timeout=-1)
    with pytest.raises(farcall.InvalidArgument, match="max_sessions itself"):
        farcall.Pool(max_sessions=2)
    with pytest.raises(farcall.InvalidArgument, match="no Dask cluster"):
        farcall.Pool(3)


def test_progress_is_shown_on_a_terminal(pool, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    list(pool.map(PROBES, "main", [(1, 2)] * 7, progress=False))
    assert capsys.readouterr().err == ""
    for y in pool.map(PROBES, "main", [(1, 2)] * 7):
        print(y)
    output = capsys.readouterr()
    assert "7/7" in output.err
    assert output.out == "3\n" * 7


def test_a_server_that_dies_is_replaced(pool):
    with pool.lease("llvm:0") as session:
        server = psutil.Process(server_of(session)).parent()
        server.kill()
        wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    assert list(pool.map(PROBES, "main", [(1, 2)], target="llvm:0")) == [3]


def test_servers_may_use_tls_and_a_dropped_pool_stops_them(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    tls = farcall.TLS(authority.cert_pem.bytes())
    pool = farcall.Pool(tls_cert=pem, tls_key=pem, tls=tls, plugin=PLUGIN)
    assert list(pool.map(PROBES, "main", [(1, 2)])) == [3]
    with pool.lease() as session:
        del pool
        gc.collect()
        server = psutil.Process(server_of(session)).parent()
        with pytest.raises(farcall.Unavailable):
            farcall.connect(session.address, session.token)
    gc.collect()
    wait_until(lambda: not server.is_running())


def test_a_flag_that_the_servers_refuse_is_reported():
    with pytest.raises(farcall.InvalidArgument, match="--no-such-flag"):
        farcall.Pool(no_such_flag=1)


def test_a_plain_script_stays_on_loopback_and_leaves_nothing_behind(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import sys
hosts = set()
def watch(event, arguments):
    if event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
        hosts.add(arguments[1][0])
sys.addaudithook(watch)

import farcall, psutil
pool = farcall.Pool()
print(list(pool.map(farcall.assemble("function main(x)\\n Ret r0"), "main", [1, 2])), hosts)
print(*(child.pid for child in psutil.Process().children(recursive=True)))
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    results, children = done.stdout.splitlines()
    assert (results, done.stderr) == ("[1, 2] {'127.0.0.1'}", "")
    assert children
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in children.split()))


def test_what_a_job_prints_reaches_the_caller(pool, capfd):
    @farcall.script
    def says(number):
        print("job", number)
        return number

    assert list(pool.map(says, "says", range(20))) == list(range(20))
    out, err = capfd.readouterr()
    assert (sorted(out.splitlines()), err) == (sorted(f"job {n}" for n in range(20)), "")
