"""Numpy programs as scripts on a server, beside numpy and numba in this process.

It takes a folder of NPBench's programs: each a folder with kernel.py, kernel_numba.py, case.json
and perhaps inputs.py. Without one it runs a few of our own.

A script's arguments and results stay on the device. Its time includes the call, and the copies that
it makes of the arguments that it writes. The peers get fresh arguments outside their time.
"on device" is the same without the way there and back, by `time_evaluator`.
"""

import argparse
import copy
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from rich.console import Console
from rich.table import Table

import farcall
from benchmarks import script_cases
from benchmarks.harness import Figure, Report, Timing

PEERS = ("numpy", "numba", "farcall")
ON_DEVICE = "on device"
# The machine's drift would decide a close race in a few rounds, so it gets more.
ROUNDS, CLOSE_ROUNDS, CLOSE = 3, 15, 0.85


class Case(NamedTuple):
    name: str
    numpy: Callable
    numba: Callable
    args: list
    written: list[int]


def module_at(path: Path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def npbench_case(folder: Path, size: str) -> Case:
    case = json.loads((folder / "case.json").read_text())
    values = dict(case["parameters"][size])
    if init := case.get("init"):
        make = getattr(module_at(folder / "inputs.py"), init["func_name"])
        made = make(*(values[name] for name in init["input_args"]))
        names = init["output_args"]
        values.update(zip(names, made if len(names) > 1 else [made], strict=True))
    plain, compiled = (
        getattr(module_at(folder / file), case["func_name"])
        for file in ("kernel.py", "kernel_numba.py")
    )
    names = case["input_args"]
    written = [names.index(name) for name in case["output_args"]]
    return Case(folder.name, plain, compiled, [values[name] for name in names], written)


def own_cases() -> Iterator[Case]:
    for function, args in script_cases.cases().items():
        written = [0] if function is script_cases.heat else []
        yield Case(function.__name__, function, numba.njit(function), list(args), written)


def as_script(case: Case) -> farcall.Executable:
    """A script changes copies of its arguments, so this one returns them."""
    names = [f"a{position}" for position in range(len(case.args))]
    results = ", ".join([f"kernel({', '.join(names)})", *(names[at] for at in case.written)])
    text = f"def main({', '.join(names)}):\n    return ({results},)\n"
    return script_cases.script_from(text, f"<{case.name}>", kernel=case.numpy)


def in_process(function: Callable, case: Case) -> Callable[[], float]:
    # Some programs write to arguments that they do not list.
    pristine, args = case.args, copy.deepcopy(case.args)
    changed = range(len(args))

    def timed() -> float:
        nonlocal changed
        start = time.perf_counter()
        timed.result = function(*args)
        elapsed = time.perf_counter() - start
        if isinstance(changed, range):
            timed.first = copy.deepcopy((timed.result, *(args[at] for at in case.written)))
            arrays = [at for at in changed if isinstance(args[at], np.ndarray)]
            changed = [at for at in arrays if not np.array_equal(args[at], pristine[at])]
        for at in changed:
            args[at][...] = pristine[at]
        timed.result = None
        return elapsed

    return timed


def assert_close(found, expected) -> None:
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif expected is not None:
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        precision = np.sqrt(np.finfo(found.dtype).eps) if found.dtype.kind in "fc" else 0
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=precision * scale)


def measure(case: Case, session, peers: list[str], seconds: float) -> tuple[dict, dict]:
    """The times of the first calls, and those of each round after warming up."""
    machine = session.load(as_script(case))
    args = [session.put(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
    call = machine.options(keep=True)

    def remote() -> float:
        start = time.perf_counter()
        result = call(*args)
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    contenders = {
        "numpy": in_process(case.numpy, case),
        "numba": in_process(case.numba, case),
        "farcall": remote,
    }
    first = {}
    for name in peers:
        try:
            first[name] = contenders[name]()
        except numba.core.errors.NumbaError:
            continue
        end = time.perf_counter() + 2 * seconds * (name == "farcall")
        while time.perf_counter() < end:
            contenders[name]()
    assert_close(machine(*args), contenders["numpy"].first)
    evaluate = machine.time_evaluator("main", number=1, repeat=5)
    samples = {name: [] for name in [*first, ON_DEVICE]}
    for turn in range(CLOSE_ROUNDS):
        if turn == ROUNDS and CLOSE * speed_of(samples["farcall"], samples["numpy"]) > 1:
            break
        for name in first:
            samples[name].append(times := [])
            time.sleep(0.15)  # Another's BLAS threads spin for a tenth of a second.
            contenders[name]()
            end = time.perf_counter() + seconds / ROUNDS
            times.append(contenders[name]())
            while time.perf_counter() < end:
                times.append(contenders[name]())
        samples[ON_DEVICE].append(evaluate(*args).results)
    return first, samples


def speed_of(rounds: list, numpys: list) -> float:
    """Compared within each round, since the machine's speed drifts."""
    median = statistics.median
    return median(median(b) / median(a) for a, b in zip(rounds, numpys, strict=True))


def run(cases: Iterator[Case], peers: list[str], seconds: float, has_targets: bool) -> Report:
    report = Report("numpy programs as scripts")
    timed = [*peers, ON_DEVICE]
    table = Table("program", *(f"{name} ms" for name in timed), *(f"first {n}" for n in peers))
    firsts: dict[str, list[float]] = {name: [] for name in peers}
    speeds: dict[str, dict[str, float]] = {name: {} for name in timed}
    with farcall.launch() as server:
        for case in cases:
            with farcall.connect(server.address, server.token) as session:
                first, samples = measure(case, session, peers, seconds)
            timings = {name: Timing.of([*chain(*rounds)]) for name, rounds in samples.items()}
            for name, timing in timings.items():
                report.timings[f"{case.name}, {name}"] = timing
                speeds[name][case.name] = speed_of(samples[name], samples["numpy"])
            for name, elapsed in first.items():
                report.timings[f"{case.name}, {name}, first call"] = Timing.of([elapsed])
                firsts[name].append(elapsed)
            medians = {name: timing.median for name, timing in timings.items()}
            row = [*map(medians.get, timed), *map(first.get, peers)]
            table.add_row(case.name, *(f"{each * 1e3:.3f}" if each else "-" for each in row))
    Console(width=120).print(table)

    def figure(name: str, value: float, **target: float) -> None:
        report.figures.append(Figure(name, value, **(target if has_targets else {})))

    ours, mean = speeds["farcall"], statistics.geometric_mean
    figure("farcall's speed / numpy's, geometric mean", mean(ours.values()), at_least=3)
    slowest = min(ours, key=ours.get)
    figure(f"farcall's time / numpy's, at worst ({slowest})", 1 / ours[slowest], at_most=1.15)
    figure("the same on the device, geometric mean", mean(speeds[ON_DEVICE].values()))
    figure("the same on the device, at worst", 1 / min(speeds[ON_DEVICE].values()))
    if theirs := speeds.get("numba"):
        figure(f"numba's speed / numpy's, on the {len(theirs)} it compiles", mean(theirs.values()))
        ratio = mean(ours[name] / speed for name, speed in theirs.items())
        figure("farcall's speed / numba's, on those", ratio, at_least=1)
    for name, times in firsts.items():
        figure(f"{name}'s first call, median seconds", statistics.median(times))
        figure(f"{name}'s first call, longest", max(times))
    return report


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.npbench", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--size", default="S")
    parser.add_argument("--only", nargs="+", help="the names of some programs")
    parser.add_argument("--no-numba", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each contender for")
    parser.add_argument("--json", type=Path, help="also write the report to this file")
    options = parser.parse_args()
    # As in a worker: once malloc has seen a large block freed, temporaries cost no page faults.
    np.empty(31 << 20, np.uint8)
    cases = own_cases()
    if options.folder:
        folders = sorted(path.parent for path in options.folder.glob("*/case.json"))
        chosen = [f for f in folders if not options.only or f.name in options.only]
        cases = (npbench_case(folder, options.size) for folder in chosen)
    peers = [name for name in PEERS if name != "numba" or not options.no_numba]
    report = run(cases, peers, options.seconds, bool(options.folder) and options.size == "S")
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=2))
    report.timings = {}
    report.show()


if __name__ == "__main__":
    main()
