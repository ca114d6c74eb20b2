"""What the machine adds to each kernel: 500 adds on 16 floats, beside TVM's Relax VM.

The Relax VM calls an add that TVM compiled. farcall runs the chain with such a kernel, and with
numpy's. Bare calls of numpy's add show how much of that chain's time is the kernel's own.
As a script, the chain becomes native code. That is timed by `time_evaluator`, as the Relax VM then
is, in the faster of its two modes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tvm
from tvm import relax, te

import farcall
from benchmarks.harness import Report, Timing, alternate, main
from benchmarks.script_cases import script_from
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.executable import Executable
from farcall_vm.bytecode.instructions import Instruction
from farcall_vm.devices import open_device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.loading import load
from farcall_vm.machine import VirtualMachine
from farcall_vm.target.target import Target

ADDS, FLOATS = 500, 16


def compiled_add() -> Executable:
    a, b = (te.placeholder((FLOATS,), "float32", name) for name in "ab")
    add = te.create_prim_func([a, b, te.compute((FLOATS,), lambda i: a[i] + b[i], "out")])
    with TemporaryDirectory() as folder:
        path = Path(folder, "add.so")
        tvm.compile(add.with_attr("global_symbol", "vector_add"), "llvm").export_library(str(path))
        return load(path)


def filling_chain(adds: int, library: Executable | None = None) -> Executable:
    """Each add allocates its storage and its tensor, as TVM's Relay compiler has it."""
    builder = Builder()
    add = builder.link(library) if library else builder.packed("add")
    f = builder.function("main", ["x"])
    total = x = f.params[0]
    for _ in range(adds):
        size, offset = f.constant(np.array(FLOATS * 4)), f.constant(np.array(0))
        storage, out = f.register(), f.register()
        f.emit(Instruction.AllocStorage(size, 64, "float32", 0, (), storage))
        f.emit(Instruction.AllocTensor(storage, offset, (FLOATS,), "float32", out))
        f.fill(add, [total, x], [out])
        f.kill(storage, *([] if total == x else [total]))
        total = out
    f.ret(total)
    return builder.build()


def returning_chain(adds: int) -> Executable:
    """Each add returns a new tensor, as in a script that is not compiled to native code."""
    builder = Builder()
    f = builder.function("main", ["x"])
    x = f.params[0]
    total = f.move(x)
    for _ in range(adds):
        f.call("op.add", [total, x], dst=total)
    f.ret(total)
    return builder.build()


def on_farcall(executable: Executable, x: np.ndarray) -> Callable[[], np.ndarray]:
    device = open_device(Target("llvm"))
    as_on_a_server = EngineOptions(allow_native=True, in_worker=True)
    machine = VirtualMachine(executable, [device], options=as_on_a_server, jit=False)
    args = [device.copy_in(x)]
    return lambda: machine.invoke("main", args)


def bare_numpy(adds: int, x: np.ndarray) -> Callable[[], np.ndarray]:
    def chain() -> np.ndarray:
        add, total = np.add, x.copy()
        for _ in range(adds):
            add(total, x, total)
        return total

    return chain


def written_out(adds: int) -> Executable:
    lines = ["def main(x):", "    total = x", *["    total = total + x"] * adds, "    return total"]
    return script_from("\n".join(lines), "<chain>")


@farcall.script
def in_a_loop(x):
    total = x
    for _ in range(ADDS):
        total = total + x
    return total


def relax_machines(adds: int) -> dict[str, relax.VirtualMachine]:
    builder = relax.BlockBuilder()
    total = parameter = relax.Var("x", relax.TensorType((FLOATS,), "float32"))
    with builder.function("main", [parameter]):
        with builder.dataflow():
            for _ in range(adds):
                total = builder.emit(relax.op.add(total, parameter))
            result = builder.emit_output(total)
        builder.emit_func_output(result)
    libraries = {
        mode: relax.build(builder.get(), "llvm", relax_pipeline="default", exec_mode=mode)
        for mode in ("bytecode", "compiled")
    }
    listing = libraries["bytecode"].as_text().split("\n")
    kernel_calls = sum(line.split()[:2] == ["call", "add"] for line in listing)
    assert kernel_calls == adds, f"TVM makes {kernel_calls} kernel calls, so the work differs"
    return {mode: relax.VirtualMachine(each, tvm.cpu()) for mode, each in libraries.items()}


def compare_scripts(report: Report, peers: dict[str, relax.VirtualMachine], x: np.ndarray) -> None:
    scripts = {"a script, written out": written_out(ADDS), "a script, as a loop": in_a_loop}
    plan, tensor = {"repeat": 3, "min_repeat_ms": 20}, tvm.runtime.tensor(x)
    with farcall.launch() as session:
        machines = {name: session.load(script) for name, script in scripts.items()}
        timers = {
            name: partial(vm.time_evaluator(scripts[name].entry, **plan), x)
            for name, vm in machines.items()
        }
        for mode, vm in peers.items():
            timers[f"Relax VM, {mode}"] = partial(
                vm.time_evaluator("main", tvm.cpu(), **plan), tensor
            )
        samples = {name: [] for name in timers}
        for _ in range(10):
            for name, timer in timers.items():
                samples[name] += timer().results
        for vm in machines.values():
            np.testing.assert_array_equal(vm(x), x * (ADDS + 1))
    report.timings |= {name: Timing.of(seconds) for name, seconds in samples.items()}
    best = min((f"Relax VM, {mode}" for mode in peers), key=lambda n: report.timings[n].median)
    report.ratio("a script, written out", best, at_most=0.3)  # as the Relax VM's program is
    report.ratio("a script, as a loop", best)


def run() -> Report:
    x = np.arange(FLOATS, dtype=np.float32)
    peers = relax_machines(ADDS)
    for vm in peers.values():
        np.testing.assert_array_equal(vm["main"](tvm.runtime.tensor(x)).numpy(), x * (ADDS + 1))
    contenders = {
        "farcall, TVM's add": on_farcall(filling_chain(ADDS, compiled_add()), x),
        "farcall, numpy's add": on_farcall(filling_chain(ADDS), x),
        "farcall, numpy's add by Invoke": on_farcall(returning_chain(ADDS), x),
        "numpy's add alone": bare_numpy(ADDS, x),
        "Relax VM": partial(peers["bytecode"]["main"], tvm.runtime.tensor(x)),
    }
    for call in contenders.values():
        np.testing.assert_array_equal(np.from_dlpack(call()), x * (ADDS + 1))
    report = Report(f"{ADDS} adds on {FLOATS} floats")
    report.timings = alternate(contenders, blocks=10, block_seconds=0.1, pause=0.02)
    report.ratio("farcall, TVM's add", "Relax VM", at_most=1.25)
    report.ratio("farcall, numpy's add", "Relax VM", at_most=1.25)
    report.ratio("numpy's add alone", "Relax VM")
    report.ratio("farcall, numpy's add", "numpy's add alone")
    compare_scripts(report, peers, x)
    return report


if __name__ == "__main__":
    main(run)
