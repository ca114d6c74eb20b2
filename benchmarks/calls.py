"""The fixed cost of a call: an ONNX model that adds one to 16 floats."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

import farcall
from benchmarks.add_one import ADD_ONE, checked
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.peers import start
from benchmarks.peers.bare_socket import BareSocket
from benchmarks.peers.echo import Echo
from benchmarks.peers.tvm_rpc import AddOne

X = np.arange(16, dtype=np.float32)
ROUND_TRIP = 0.010
PIPELINED = 1000
TRANSPORTS = ("unix", "tcp", "grpc")


def run() -> Report:
    report = Report("Add one to 16 floats")
    with farcall.launch() as server:
        _compare_near(report, server)
        _compare_far(report, server)
    return report


def _compare_near(report: Report, server: farcall.Session) -> None:
    with ExitStack() as stack:
        sessions = {
            name: stack.enter_context(farcall.connect(server.address, server.token, transport=name))
            for name in TRANSPORTS
        } | {"local": stack.enter_context(farcall.local())}
        ours = {name: session.load(ADD_ONE) for name, session in sessions.items()}
        tvm = AddOne(start(stack, "tvm_rpc"), len(X))
        peers = {
            "TVM RPC": tvm,
            "TVM RPC, tuned": AddOne(start(stack, "tvm_rpc", "tuned"), len(X)).tuned,
            "bare socket": BareSocket(start(stack, "bare_socket", len(X))),
            "unary echo": Echo(start(stack, "echo")).unary,
        }
        contenders = checked(ours | peers, X)
        contenders["TVM RPC, no copies"] = tvm.without_copies
        for name in ("unix", "tcp"):
            # Like TVM's, the result stays on the server. Unlike it, it is a new value each time.
            on_handles = partial(ours[name].options(keep=True), sessions[name].put(X))
            np.testing.assert_array_equal(on_handles().numpy(), X + 1)
            contenders[f"{name}, handles"] = on_handles
        for name in TRANSPORTS:
            np.testing.assert_array_equal(_pipelined(ours[name]), [X + 1] * PIPELINED)
            contenders[f"{name}, pipelined"] = partial(_pipelined, ours[name])
        report.timings |= alternate(contenders, blocks=20, block_seconds=0.1, pause=0.05)
    for name in TRANSPORTS:
        batch = report.timings[pipelined := f"{name}, pipelined"]
        report.timings[pipelined] = replace(
            batch,
            median=batch.median / PIPELINED,
            p99=batch.p99 / PIPELINED,
            calls=batch.calls * PIPELINED,
        )
    for peer in ("TVM RPC", "TVM RPC, tuned"):
        report.ratio("unix", peer, at_most=0.35)
        report.ratio("tcp", peer, at_most=0.45)
        report.ratio("grpc", peer)
    report.ratio("grpc", "unary echo", at_most=1.1)
    report.ratio("local", "unix", at_most=1)
    for name in ("unix", "tcp"):
        report.ratio(f"{name}, handles", "TVM RPC, no copies")


def _compare_far(report: Report, server: farcall.Session) -> None:
    """A relay is a tunnel, so this session stays on gRPC."""
    with ExitStack() as stack:
        ours_relay, tvm_relay = (
            start(stack, "distance", address, ROUND_TRIP)
            for address in (server.address, start(stack, "tvm_rpc", "tuned"))
        )
        far = stack.enter_context(farcall.connect(ours_relay, server.token))
        tvm = AddOne(tvm_relay, len(X))
        functions = {"grpc, far": far.load(ADD_ONE), "TVM RPC, far": tvm.tuned}
        report.timings |= alternate(checked(functions, X), blocks=3)
    report.ratio("grpc, far", "TVM RPC, far")
    for name, most in (("grpc, far", 1), ("TVM RPC, far", None)):
        trips = int(report.timings[name].median / ROUND_TRIP)
        report.figures.append(Figure(f"{name}: whole round trips of 10 ms", trips, at_most=most))


def _pipelined(vm: farcall.Machine) -> list[np.ndarray]:
    return [future.result() for future in [vm.submit(X) for _ in range(PIPELINED)]]


if __name__ == "__main__":
    main(run)
