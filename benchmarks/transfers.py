"""Large tensors: adding one to 64 MiB, and the memory that storing 1 GiB takes."""

import threading
from contextlib import ExitStack

import numpy as np
import psutil

import farcall
from benchmarks.add_one import ADD_ONE, checked
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.peers import served_by
from benchmarks.peers.echo import Echo
from benchmarks.peers.tvm_rpc import AddOne
from tests.support.servers import Server, wait_until

GIB = 1 << 30


def run() -> Report:
    report = Report("Add one to 64 MiB, and store 1 GiB")
    x = np.random.default_rng(0).random(16 << 20, np.float32)
    with Server() as server, ExitStack() as stack:
        for name, shared_memory in (("gRPC", False), ("shared memory", True)):
            with server.connect(shared_memory=shared_memory) as session:
                report.figures += _peaks_of_a_put(name, session, server)
        sessions = [stack.enter_context(server.connect(shared_memory=s)) for s in (False, True)]
        functions = {
            "gRPC": sessions[0].load(ADD_ONE),
            "shared memory": sessions[1].load(ADD_ONE),
            "TVM RPC": AddOne(stack.enter_context(served_by("benchmarks.peers.tvm_rpc")), len(x)),
            "chunked echo": Echo(stack.enter_context(served_by("benchmarks.peers.echo"))).chunked,
        }
        spare = np.empty_like(x)
        contenders = checked(functions, x) | {"one memory copy": lambda: np.copyto(spare, x)}
        report.timings |= alternate(contenders, blocks=4, block_seconds=0.6)
    report.ratio("TVM RPC", "gRPC", at_least=8)
    report.ratio("chunked echo", "gRPC")
    report.ratio("gRPC", "shared memory", at_least=3)
    report.ratio("shared memory", "one memory copy")
    return report


def _peaks_of_a_put(name: str, session: farcall.Session, server: Server) -> list[Figure]:
    """The client's figure includes the array itself. Each process counts shared pages in full."""
    session.empty(1)  # Its worker has started,
    wait_until(lambda: len(server.descendants()) == 2)  # and the last session's has ended.
    sides = {
        "client": [psutil.Process()],
        "server": [psutil.Process(server.process.pid), *server.descendants()],
    }

    def resident() -> np.ndarray:
        return np.array([sum(p.memory_info().rss for p in side) for side in sides.values()])

    samples, finished = [resident()], threading.Event()

    def sample() -> None:
        while not finished.wait(0.002):
            samples.append(resident())

    sampler = threading.Thread(target=sample)
    sampler.start()
    array = np.arange(GIB // 8)
    handle = session.put(array)
    samples.append(resident())
    finished.set()
    sampler.join()
    np.testing.assert_array_equal(handle.numpy(), array)
    peaks = (np.max(samples, axis=0) - samples[0]) / GIB
    return [
        Figure(f"GiB above idle in a 1 GiB put, {name}, {side}", float(peak), at_most=1.25)
        for side, peak in zip(sides, peaks, strict=True)
    ]


if __name__ == "__main__":
    main(run)
