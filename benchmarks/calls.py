"""The fixed cost of a call: adding one to 16 floats, arrays in and out."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

import farcall
from benchmarks.add_one import ADD_ONE, checked
from benchmarks.harness import Figure, Report, alternate, main
from benchmarks.peers import served_by
from benchmarks.peers.echo import Echo
from benchmarks.peers.tvm_rpc import AddOne

X = np.arange(16, dtype=np.float32)
ROUND_TRIP = 0.010
PIPELINED = 1000


def run() -> Report:
    report = Report("Add one to 16 floats")
    with ExitStack() as stack:
        near = stack.enter_context(farcall.launch())
        over_grpc = stack.enter_context(
            farcall.connect(near.address, near.token, shared_memory=False)
        )
        ours = {"gRPC": over_grpc.load(ADD_ONE), "shared memory": near.load(ADD_ONE)}
        tvm_address = stack.enter_context(served_by("benchmarks.peers.tvm_rpc"))
        echo = Echo(stack.enter_context(served_by("benchmarks.peers.echo")))

        functions = {**ours, "TVM RPC": AddOne(tvm_address, len(X)), "unary echo": echo.unary}
        contenders = checked(functions, X)
        for name, vm in ours.items():
            np.testing.assert_array_equal(_pipelined(vm), [X + 1] * PIPELINED)
            contenders[f"{name}, pipelined"] = lambda vm=vm: _pipelined(vm)
        report.timings |= alternate(contenders, blocks=20, block_seconds=0.1, pause=0.05)
        for name in ours:
            batch = report.timings[pipelined := f"{name}, pipelined"]
            report.timings[pipelined] = replace(
                batch,
                median=batch.median / PIPELINED,
                p99=batch.p99 / PIPELINED,
                calls=batch.calls * PIPELINED,
            )
            report.ratio(name, "TVM RPC", at_most=0.7)
            report.ratio(name, "unary echo", at_most=1)
            report.ratio(name, pipelined, at_least=3)

        # TVM's server takes one client at a time.
        tvm_address = stack.enter_context(served_by("benchmarks.peers.tvm_rpc"))
        ours_relay, tvm_relay = (
            stack.enter_context(served_by("benchmarks.peers.distance", address, str(ROUND_TRIP)))
            for address in (near.address, tvm_address)
        )
        far = stack.enter_context(farcall.connect(ours_relay, near.token))
        functions = {
            "gRPC, far": far.load(ADD_ONE),
            "TVM RPC, far": AddOne(tvm_relay, len(X)),
        }
        report.timings |= alternate(checked(functions, X), blocks=3)
    report.ratio("TVM RPC, far", "gRPC, far", at_least=4)
    round_trips = int(report.timings["gRPC, far"].median / ROUND_TRIP)
    report.figures.append(
        Figure("whole round trips of 10 ms in a far call", round_trips, at_most=1)
    )
    return report


def _pipelined(vm: farcall.Machine) -> list[np.ndarray]:
    return [future.result() for future in [vm.submit(X) for _ in range(PIPELINED)]]


if __name__ == "__main__":
    main(run)
