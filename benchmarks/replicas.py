"""What a call pays for being stateless: replicas beside a session, both over gRPC."""

import numpy as np

import farcall
from benchmarks.add_one import ADD_ONE, checked
from benchmarks.harness import Report, alternate, main

SIZES = {"16 floats": 16, "5 MB": 5_000_000 // 4}


def run() -> Report:
    report = Report("Add one through replicas")
    with (
        farcall.launch(shared_memory=False, direct=False) as session,
        farcall.launch(token=session.token) as second,
        farcall.replicas([session.address, second.address], session.token) as replicas,
    ):
        machines = {"replicas": replicas.load(ADD_ONE), "session": session.load(ADD_ONE)}
        for size, count in SIZES.items():
            named = {f"{name}, {size}": vm for name, vm in machines.items()}
            report.timings |= alternate(checked(named, np.arange(count, dtype=np.float32)))
            report.ratio(*named)
    return report


if __name__ == "__main__":
    main(run)
