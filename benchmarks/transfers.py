"""Large tensors: adding one to 64 MiB, and the memory that storing 1 GiB takes."""

import threading
from contextlib import ExitStack

import numpy as np
import psutil

import farcall
from benchmarks.add_one import ADD_ONE, checked
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.peers import start
from benchmarks.peers.bare_socket import BareSocket
from benchmarks.peers.echo import Echo
from tests.support.servers import TRANSPORTS, Server, wait_until

GIB = 1 << 30


def run() -> Report:
    report = Report("Add one to 64 MiB, and store 1 GiB")
    x = np.random.default_rng(0).random(16 << 20, np.float32)
    with Server() as server, ExitStack() as stack:
        for name in TRANSPORTS:
            with server.connect(transport=name) as session:
                report.figures += _peaks_of_a_put(name, session, server)
        functions = {
            name: stack.enter_context(server.connect(transport=name)).load(ADD_ONE)
            for name in TRANSPORTS
        }
        functions["bare socket"] = BareSocket(start(stack, "bare_socket", len(x)))
        functions["chunked echo"] = Echo(start(stack, "echo")).chunked
        spare = np.empty_like(x)
        contenders = checked(functions, x) | {"one memory copy": lambda: np.copyto(spare, x)}
        report.timings |= alternate(contenders, blocks=10, block_seconds=0.3, pause=0.05)
    report.ratio("tcp", "bare socket", at_most=1.15)
    report.ratio("unix", "bare socket", at_most=1)
    report.ratio("grpc", "bare socket")
    report.ratio("grpc", "chunked echo")
    report.ratio("unix", "one memory copy")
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
