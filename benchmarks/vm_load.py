"""Loading, from stored bytes to a callable machine, must grow in line with the program."""

import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Figure, Report, Timing, main
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.devices import open_device
from farcall_vm.loading import load
from farcall_vm.machine import VirtualMachine
from farcall_vm.target.target import Target

SMALL, LARGE = 10_000, 100_000
MAX_GROWTH = 1.3 * LARGE / SMALL


def straight(size: int) -> Executable:
    """One block that allocates, fills and frees tensors."""
    builder = Builder()
    f = builder.function("main", ["x"])
    total, zero = f.move(0), f.integer(0)
    for _ in range(size // 5):
        storage, out = f.register(), f.register()
        f.emit(Instruction.AllocStorage(None, 64, "float64", 0, (4,), storage))
        f.emit(Instruction.AllocTensor(storage, zero, (4,), "float64", out))
        f.fill("add", [total, 0], [out])
        f.kill(storage, total)
        total = out
    f.ret(total)
    return builder.build()


def branching(size: int) -> Executable:
    """One function of many two-armed branches, with a register of its own for each."""
    builder = Builder()
    f = builder.function("main", ["x"])
    total, one = 0, f.integer(1)
    for _ in range(size // 4):
        otherwise, end = f.label(), f.label()
        f.branch(total, one, None, otherwise)
        result = f.call("add", [total, 0])
        f.goto(end)
        f.place(otherwise)
        total = f.call("subtract", [total, 0], dst=result)
        f.place(end)
    f.ret(total)
    return builder.build()


def many_functions(size: int) -> Executable:
    """Each has a constant, and calls the next."""
    builder, count = Builder(), size // 4
    for index in range(count):
        f = builder.function(f"f{index}", ["x"])
        total = f.call("add", [0, f.constant(index)])
        f.ret(f.invoke(f"f{index + 1}", [total]) if index + 1 < count else total)
    return builder.build()


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _load_once(path: Path) -> tuple[float, int]:
    """CPU seconds, and the rise to the peak of resident memory."""
    device = open_device(Target("llvm"))
    gc.collect()
    before, start = _status_bytes("VmRSS"), time.process_time()
    machine = VirtualMachine(load(path), [device])
    seconds, peak = time.process_time() - start, _status_bytes("VmHWM")
    assert machine.invoke("", [np.ones(4)]).shape == (4,)
    return seconds, peak - before


def _measure(make: Callable[[int], Executable], size: int) -> tuple[Timing, int]:
    """Each load has a new process, so that it finds no memory freed by another."""
    spawn = multiprocessing.get_context("spawn")
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        make(size).save(path := Path(folder, "program.fcx"))
        loads = [path] * (3 if size == SMALL else 1)
        seconds, memory = zip(*pool.map(_load_once, loads), strict=True)
    return Timing.of(list(seconds)), min(memory)


def run() -> Report:
    report = Report(f"Loading {SMALL:,} and {LARGE:,} instructions")
    for make in straight, branching, many_functions:
        name, memory = make.__name__.replace("_", " "), {}
        for size in SMALL, LARGE:
            report.timings[f"{name}, {size:,}"], memory[size] = _measure(make, size)
        report.ratio(f"{name}, {LARGE:,}", f"{name}, {SMALL:,}", at_most=MAX_GROWTH)
        report.figures += [
            Figure(f"{name}: growth of memory", memory[LARGE] / memory[SMALL], at_most=MAX_GROWTH),
            Figure(f"{name}: MiB at {LARGE:,}", memory[LARGE] / 2**20),
        ]
    return report


if __name__ == "__main__":
    main(run)
