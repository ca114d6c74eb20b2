"""What is compiled and when, and how native code is stopped and bounded."""

import gc
import re
import threading
import time
import weakref

import numpy as np
import pytest

from farcall_vm.context import CallContext
from farcall_vm.errors import Cancelled, ResourceExhausted
from farcall_vm.machine.hot import regions
from farcall_vm.native import llvm, versions
from farcall_vm.native.ir import BARRIER
from tests.support.native import compiling_everything, machine_for, names, spans_of
from tests.support.scripts import run_cell
from tests.support.servers import wait_until


@pytest.fixture
def compiled(monkeypatch):
    """The IR of each compilation, with a weak reference to its code."""
    made = []

    def compile_noting(text, entry):
        code = llvm.MachineCode(text, entry)
        made.append((text, weakref.ref(code)))
        return code

    monkeypatch.setattr(versions, "MachineCode", compile_noting)
    return made


def invoke_hot(machine, *args):
    context = CallContext()
    context.compiles = "all"
    return machine.invoke("", args, context=context)


def count(n):
    total = 0
    for i in range(n):
        total += i % 3
    return total


def scale(a):
    for _ in range(200):
        a = a * 1 + 0
    return a


def test_cold_code_is_not_compiled_and_hot_code_is(compiled):
    machine = machine_for(count)
    assert (machine.invoke("", [30]), compiled) == (30, [])
    assert machine.invoke("", [30_000_000]) == 30_000_000
    assert len(compiled) == 1


def test_without_llvmlite_the_translation_runs(compiled, monkeypatch):
    monkeypatch.setattr(llvm, "is_available", lambda: False)
    assert (invoke_hot(machine_for(count), 30), compiled) == (30, [])


def test_changing_shapes_end_in_code_that_suits_them_all(compiled):
    machine = machine_for(scale)
    for n in range(2, 40):
        assert invoke_hot(machine, np.ones((n, n + 1))).shape == (n, n + 1)
    assert len(compiled) <= 3
    assert names(spans_of(machine, np.ones((50, 7)))[1], "native")


def test_changing_dtypes_and_ranks_are_not_compiled_without_end(compiled):
    machine = machine_for(scale)
    for rank in range(1, 5):
        for dtype in ("int8", "int32", "float32", "float64"):
            assert invoke_hot(machine, np.ones([2] * rank, dtype)).dtype == dtype
    assert len(compiled) == 6


def many_loops(count):
    loops = [f"    for _ in range(9):\n        a = a * {n} % 7\n" for n in range(1, count + 1)]
    return run_cell(f"def f(a):\n{''.join(loops)}    return a")["f"]


def test_a_call_stops_compiling_once_its_time_for_that_is_spent(compiled, monkeypatch):
    monkeypatch.setattr(regions, "_COMPILING_IN_A_CALL", 1e-9)
    invoke_hot(machine_for(many_loops(5)), 3)
    assert len(compiled) == 1


@pytest.mark.slow
def test_a_call_does_not_wait_long_for_llvm_and_a_later_one_gets_the_code(monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(regions, "_WAITING_IN_A_CALL", 0.05)
    monkeypatch.setattr(versions, "MachineCode", lambda *a: go_on.wait(60) and llvm.MachineCode(*a))
    machine = machine_for(count)
    result, spans = spans_of(machine, 30_000)
    go_on.set()
    assert (result, names(spans, "native")) == (30_000, [])
    wait_until(lambda: names(spans_of(machine, 300)[1], "native"))


def test_a_failure_to_compile_leaves_the_translation_and_is_shown(monkeypatch):
    monkeypatch.setattr(versions, "MachineCode", lambda text, entry: llvm.MachineCode("no IR"))
    machine = machine_for(count)
    assert invoke_hot(machine, 30) == 30
    assert "compiling it failed" in names(spans_of(machine, 3)[1], "uncompiled")[0]


def test_a_machine_keeps_only_so_much_code_and_frees_it(compiled, monkeypatch):
    monkeypatch.setattr(regions, "MAX_VERSIONS", 3)
    machine = machine_for(function := many_loops(5))
    with compiling_everything():
        assert machine.invoke("", [3]) == function(3)
    assert len(compiled) == 3
    del machine
    gc.collect()
    assert not any(code() for _, code in compiled)


def test_machines_share_no_code(compiled):
    machines = [machine_for(count) for _ in range(2)]
    for machine in machines:
        invoke_hot(machine, 30)
    assert len({code() for _, code in compiled}) == 2


def test_no_text_of_a_script_reaches_llvm(compiled):
    def zebra_function(zebra_argument):
        for _ in range(2):
            zebra_variable = "zebra"
            zebra_argument = (zebra_argument + 1).astype("float32")
        return zebra_argument, zebra_variable

    assert invoke_hot(machine_for(zebra_function), np.ones(2))[1] == "zebra"
    ((text, _),) = compiled
    assert not re.search('zebra|float32|test_limits|"', text.replace(BARRIER, ""))


def grow(n):
    for size in range(n, 4 * n, n):
        a = np.ones(size) * 2
        a[0] = 1
    return a[-1]


def test_native_memory_counts_against_the_limit():
    machine = machine_for(grow, memory=10 << 20)
    with compiling_everything():
        assert machine.invoke("", [100_000]) == 2
        assert 2_400_000 <= machine.device.budget.peak <= 4_000_000
        with pytest.raises(ResourceExhausted, match=r"(?s)memory limit is 10,485,760.*a.0. = 1"):
            machine.invoke("", [1_000_000])
    gc.collect()
    assert machine.device.budget.used == 0


ENDLESS = {
    "numbers": "while n:\n  n = n % 7 + 1",
    "tensors": "while n:\n  a = np.sin(a) + 1",
    "products": "while n:\n  a = a @ a * 0",
    "masks": "while n:\n  a[a > 0] = a[a > 0] * 1",
    # Minutes of work in one pass, which needs no memory.
    "one pass": "for _ in range(n):\n  n = np.sin(a[:, :, None, None] * a).sum()",
}


@pytest.mark.parametrize("loop", ENDLESS.values(), ids=ENDLESS)
def test_native_code_stops_when_told(loop):
    machine, stopped = machine_for(run_cell(f"def f(n, a):\n {loop}\n return n")["f"]), []

    def stop():
        stopped.append(time.perf_counter())
        context.stop(Cancelled("enough"))

    context = CallContext(lambda span: None)
    context.announce = lambda kind, _: kind == "native" and threading.Timer(0.05, stop).start()
    with compiling_everything(), pytest.raises(Cancelled, match="enough"):
        machine.invoke("", [1, np.ones((400, 400))], context=context)
    # A busy machine takes longer than the few milliseconds that this needs.
    assert time.perf_counter() - stopped[0] < 2


def test_threads_share_a_machine_s_code():
    machine, results = machine_for(scale), {}

    def work(n):
        results[n] = [invoke_hot(machine, np.full(20_000, n)).sum() for _ in range(5)]

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [20_000 * n] * 5 for n in range(4)}
