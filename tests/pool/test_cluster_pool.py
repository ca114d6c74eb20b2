"""Pools on a Dask scheduler with worker processes."""

import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import farcall
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import dense_layer, random_floats
from tests.support.pools import ONE_CORE, PLUGIN, PROBES, server_of
from tests.support.servers import wait_until

distributed = pytest.importorskip("distributed", reason="needs the dask extra")
pytestmark = pytest.mark.slow


class Fleet:
    """Workers are started as on a real cluster, by `dask worker`, and nothing restarts them."""

    def __init__(self, scratch, stack):
        self.scratch, self.stack, self.workers = scratch, stack, []
        self.cluster = stack.enter_context(
            distributed.LocalCluster(
                host="127.0.0.1",
                protocol="tcp",
                n_workers=0,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            )
        )
        self.address = self.cluster.scheduler_address
        self.client = stack.enter_context(distributed.Client(self.address, set_as_default=False))

    def add(self, count=1, **environment):
        wanted = len(self.client.nthreads()) + count
        command = [sys.executable, "-m", "dask", "worker", self.address, "--no-nanny"]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        command += ["--nthreads=2", f"--local-directory={self.scratch}"]
        for _ in range(count):
            worker = subprocess.Popen(command, env=os.environ | environment)
            self.stack.callback(worker.wait)
            self.stack.callback(worker.kill)
            self.workers.append(worker)
        self.client.wait_for_workers(wanted, 90)

    def pool(self):
        return self.stack.enter_context(farcall.Pool(self.address, target=ONE_CORE, plugin=PLUGIN))

    def servers(self):
        alive = (psutil.Process(worker.pid) for worker in self.workers if worker.poll() is None)
        return [server for worker in alive for server in worker.children(recursive=True)]


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        yield Fleet(tmp_path, stack)


def test_every_result_arrives_once_when_a_worker_is_killed(fleet):
    fleet.add(3)
    pool = fleet.pool()
    orphans = psutil.Process(fleet.workers[0].pid).children(recursive=True)
    runs = []
    for run in pool.map(PROBES, "nap", ((i, 0.02) for i in range(400))):
        runs.append(run)
        if len(runs) == 100:
            fleet.workers[0].kill()
    assert [run[0] for run in runs] == list(range(400))
    assert len({run[1] for run in runs[:100]}) == 3
    assert len({run[1] for run in runs[-40:]}) == 2
    assert len(pool.targets) == 2
    assert psutil.wait_procs(orphans, 30)[1] == []


def test_a_map_outlives_the_only_worker(fleet):
    fleet.add()
    results = fleet.pool().map(PROBES, "nap", ((i, 0.05) for i in range(40)))
    first = next(results)
    fleet.workers[0].kill()
    wait_until(lambda: not fleet.client.nthreads())
    fleet.add()
    runs = [first, *results]
    assert [run[0] for run in runs] == list(range(40))
    assert runs[0][1] != runs[-1][1]


def test_weights_reach_a_host_once(fleet, monkeypatch):
    from farcall.pool.cluster import Cluster

    fleet.add(2)
    pool = fleet.pool()
    sent, tell = [], Cluster.tell

    def counting(self, workers, method, *arguments):
        sent.append(len(workers) * len(arguments[-1]))
        return tell(self, workers, method, *arguments)

    monkeypatch.setattr(Cluster, "tell", counting)
    weight, x = random_floats(2500, 2500), random_floats(1, 2500)
    exe = import_model(dense_layer(weight))
    for _ in range(2):
        results = list(pool.map(exe, "main", [x] * 20))
        np.testing.assert_allclose(results, [np.maximum(x @ weight, 0)] * 20, atol=1e-2)
    assert weight.nbytes <= sum(sent) < 1.01 * weight.nbytes
    stores = Path(fleet.scratch).glob(f"**/farcall-store-0/blobs/{exe.digest}")
    assert len(list(stores)) == 2


def test_a_device_returns_when_its_holder_dies(fleet):
    fleet.add()
    pool = fleet.pool()
    code = "import farcall, sys; s = farcall.Pool(sys.argv[1]).lease(); print(s.address); input()"
    command = [sys.executable, "-uc", code, fleet.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        address = holder.stdout.readline().decode().strip()
        with pytest.raises(farcall.Timeout):
            pool.lease(timeout=0.5)
        holder.kill()
    with pool.lease(timeout=30) as session:
        assert session.address == address


def test_pools_share_servers_until_the_last_one_closes(fleet):
    fleet.add()
    first, second = fleet.pool(), farcall.Pool(fleet.client)
    with pytest.raises(farcall.InvalidArgument, match="other targets or flags"):
        farcall.Pool(fleet.cluster, target="llvm")

    def hold(pool):
        with pool.lease(timeout=60) as session:
            return session.load(PROBES)["nap"](0, 0.05)[2:]

    with ThreadPoolExecutor(6) as threads:
        spans = sorted(threads.map(hold, [first, second] * 6))
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
    first.close()
    assert list(second.map(PROBES, "main", [(1, 2)])) == [3]
    second.close()
    assert fleet.servers() == []
    assert fleet.client.status == "running"
    with pytest.raises(farcall.Unavailable, match="closed"):
        second.lease()


def test_a_worker_that_joins_later_brings_its_own_devices(fleet):
    pool = fleet.pool()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.lease, "llvm -model=board", timeout=90)
        fleet.add(DASK_FARCALL__TARGET="llvm -model=board")
        with waiting.result() as session:
            assert session.targets[0].get_attr("model") == "board"


def test_a_silent_worker_does_not_hold_up_leases(fleet, monkeypatch):
    fleet.add(2)
    pool = fleet.pool()
    monkeypatch.setattr("farcall.pool.cluster._PATIENCE", 1.0)
    fleet.workers[0].send_signal(signal.SIGSTOP)
    try:
        with pool.lease(timeout=30) as session:
            assert fleet.workers[1].pid in [
                p.pid for p in psutil.Process(server_of(session)).parents()
            ]
    finally:
        fleet.workers[0].send_signal(signal.SIGCONT)


def test_a_map_fails_when_the_scheduler_goes(fleet):
    fleet.add()
    results = fleet.pool().map(PROBES, "nap", ((i, 0.05) for i in range(10_000)))
    next(results)
    fleet.cluster.close()
    with pytest.raises(farcall.Unavailable, match="lost its Dask scheduler"):
        list(results)


@pytest.mark.parametrize("ending", ["scheduler", "pool", "pool on the user's client"])
def test_a_queued_lease_fails_when_its_pool_ends(fleet, ending):
    ahead = fleet.pool()
    pool = farcall.Pool(fleet.client if "client" in ending else fleet.address)
    with ThreadPoolExecutor() as threads, ahead, pool, ahead._cluster.turn("lease of None"):
        waiting = threads.submit(pool.lease, timeout=15)
        time.sleep(0.5)
        (fleet.cluster if ending == "scheduler" else pool).close()
        with pytest.raises(farcall.Unavailable, match="the pool"):
            waiting.result(10)


def test_a_lease_that_left_the_queue_holds_nobody_up(fleet):
    ahead, leaving = fleet.pool(), farcall.Pool(fleet.client)
    with ThreadPoolExecutor() as threads, ahead._cluster.turn("lease of None"), leaving:
        threads.submit(leaving.lease, timeout=15)
        time.sleep(0.5)
    with ahead._cluster.turn("lease of None", 10) as came:
        assert came
