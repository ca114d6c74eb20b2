"""Recursion, streaming, stopping, and what a failure says."""

import threading
import weakref

import numpy as np
import pytest

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import SourceLine
from farcall_vm.context import CallContext
from farcall_vm.errors import (
    Cancelled,
    ExecutionError,
    InvalidArgument,
    InvalidExecutable,
    ResourceExhausted,
    Timeout,
)
from farcall_vm.kernels.registry import register_func
from farcall_vm.limits import Limits
from tests.support.machines import countdown, load, machine_of, plus, run, storage, tensor


def test_recursion_goes_100_000_deep():
    assert load(countdown()).invoke("", [100_000]) == 100_000


def test_the_depth_limit_is_exact_and_the_next_call_works():
    machine = load(countdown(), Limits(max_call_depth=1000))
    with pytest.raises(ResourceExhausted, match=r"(?s)passed 1,000 frames.*984 more frames"):
        machine.invoke("", [1000])
    assert machine.invoke("", [999]) == 999


@pytest.mark.slow
def test_endless_recursion_meets_the_default_limit():
    with pytest.raises(ResourceExhausted, match="passed 1,000,000 frames"):
        run(lambda f: f.invoke("main", []))


def test_wide_frames_count_against_the_memory_limit():
    def body(f):
        f.adt([f.adt([]) for _ in range(1000)])
        return f.invoke("main", [])

    with pytest.raises(ResourceExhausted, match="registers each would fill 1,000,000 bytes"):
        machine_of(body, limits=Limits(max_memory=1_000_000)).invoke()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, value: f.adt([value]),
        lambda f, value: f.adt([value], tag=1),
        lambda f, value: f.closure("same", [value]),
    ],
)
@pytest.mark.slow
def test_deeply_nested_values_pass_through_and_are_freed(wrap):
    builder = Builder()
    builder.function("same", ["x"]).ret(0)
    f = builder.function("main", ["n"])
    value, top, end = tensor(f), f.label(), f.label()
    f.place(top)
    f.branch(0, f.constant(0), end, None)
    f.move(wrap(f, value), dst=value)
    f.call("op.sub", [0, f.constant(1)], dst=0)
    f.goto(top)
    f.place(end)
    f.ret(value)
    machine = load(builder)
    nested = machine.invoke("same", [machine.invoke("main", [100_000])])
    assert machine.device.budget.used == 32
    del nested
    assert machine.device.budget.used == 0


def test_slices_cannot_be_nested_since_python_frees_them_by_recursion():
    with pytest.raises(InvalidArgument, match="bounds cannot be slices"):
        run(lambda f, x: f.call("op.slice", [f.call("op.slice", [x, x]), x]), 1)


def counter():
    """Yields one tensor as it counts up, from an inner call, and then returns "done"."""
    builder = Builder()
    give = builder.function("give", ["value"])
    give.ret(give.call("vm.yield", [0]))
    f = builder.function("main", ["n"])
    count, top, end = tensor(f, (1,)), f.label(), f.label()
    f.place(top)
    f.branch(count, 0, end, None)
    f.fill("add", [count, f.integer(1)], [count])
    f.invoke("give", [count])
    f.goto(top)
    f.place(end)
    f.ret(f.constant("done"))
    return load(builder)


def test_streams_are_suspended_between_values():
    machine = counter()
    endless, short = machine.start("", [-1]), machine.start("", [2])
    values = [next(stream) for stream in (endless, short, endless, short, endless)]
    assert [value.item() for value in values] == [1, 1, 2, 2, 3]
    assert machine.invoke("", [0]) == "done"
    with pytest.raises(StopIteration, match="done"):
        next(short)


def test_closing_a_stream_frees_its_frames():
    machine = counter()
    stream = machine.start("", [-1])
    next(stream)
    assert machine.device.budget.used == 8
    stream.close()
    assert machine.device.budget.used == 0


def test_a_stream_continues_on_another_thread():
    def body(f, x):
        for _ in range(2):
            f.call("vm.yield", [plus(f, plus(f, x, x), x)])
        return x

    stream, values = machine_of(body, 1).start("", [np.arange(4)]), []
    values.append(next(stream))
    thread = threading.Thread(target=lambda: values.extend(stream))
    thread.start()
    thread.join()
    assert np.array_equal(values, [[0, 3, 6, 9]] * 2)


def test_yield_can_be_a_closure():
    def body(f, x):
        return f.invoke_closure(f.closure(f.builder.packed("vm.yield")), [x])

    assert list(machine_of(body, 1).start("", [4])) == [4]


def test_misused_yields_are_refused():
    with pytest.raises(InvalidArgument, match="main yields values, so call it with stream"):
        counter().invoke("", [1])
    with pytest.raises(InvalidArgument, match="takes 1 argument, but 0 came"):
        counter().invoke("vm.yield")
    with pytest.raises(InvalidExecutable, match="with one argument"):
        run(lambda f: f.call("vm.yield", []))


def spin(f):
    f.emit(op.Goto(0))


def spin_on_a_branch(f):
    f.place(top := f.label())
    f.branch(f.integer(1), f.integer(1), top, None)


def recurse_twice(f):
    below = f.builder.function("below", ["n"])
    below.branch(0, below.constant(0), end := below.label(), None)
    for _ in range(2):
        below.invoke("below", [below.call("op.sub", [0, below.constant(1)])])
    below.place(end)
    below.ret(0)
    f.invoke("below", [f.constant(100)])


def fan_out(f):
    """No jump and no recursion, yet 20**12 calls."""
    for level in range(13):
        callee = f.builder.function(f"level{level}")
        for _ in range(20 if level < 12 else 0):
            callee.invoke(f"level{level + 1}", [])
        callee.ret(callee.constant(None))
    f.invoke("level0", [])


@pytest.mark.parametrize("endless", [spin, spin_on_a_branch, recurse_twice, fan_out])
def test_another_thread_stops_any_endless_program(endless):
    def body(f):
        held = storage(f, 1 << 20)
        endless(f)
        return held

    machine, context = machine_of(body), CallContext()
    threading.Timer(0.05, context.stop, [Timeout("too late")]).start()
    with pytest.raises(Timeout, match="too late"):
        machine.invoke(context=context)
    assert machine.device.budget.used == 0


def test_no_kernel_starts_after_a_stop():
    def stop():
        calls.append(context.stop(Cancelled("enough")))

    context, calls = CallContext(), []
    register_func("test.stop", stop, override=True)
    machine = machine_of(lambda f: [f.call("test.stop", []) for _ in range(3)][-1])
    for _ in range(2):
        with pytest.raises(Cancelled):
            machine.invoke(context=context)
    assert len(calls) == 1


def test_a_stopped_deep_recursion_lets_go_of_its_values():
    class Marker:
        pass

    context, freed = CallContext(), threading.Event()
    builder = countdown(lambda f: f.call("test.stop", []))
    outer = builder.function("outer", ["n"])
    marker = outer.call("test.marker", [])
    outer.ret(outer.adt([outer.invoke("main", [0]), marker]))

    def make_marker():
        weakref.finalize(marker := Marker(), freed.set)
        return marker

    register_func("test.marker", make_marker, override=True)
    register_func("test.stop", lambda: context.stop(Cancelled("enough")), override=True)
    with pytest.raises(Cancelled):
        load(builder).invoke("outer", [60_000], {}, context)
    assert freed.wait(30)


def test_an_error_gives_the_call_stack_with_source_lines():
    builder = countdown(lambda f: f.invoke("leaf", [0]))
    leaf = builder.function("leaf", ["x"])
    leaf.move(0)
    leaf.source = SourceLine("model.py", 12, "    return 1 // x")
    leaf.ret(leaf.call("op.floordiv", [leaf.constant(1), 0]))
    with pytest.raises(ExecutionError) as caught:
        load(builder).invoke("main", [3])
    with pytest.raises(ZeroDivisionError) as pythons:  # Its words vary with the version.
        _ = 1 // 0
    assert str(caught.value).split("\n") == [
        f"leaf, instruction 2 (Invoke op.floordiv): ZeroDivisionError: {pythons.value}",
        "VM call stack, innermost first:",
        "  leaf, instruction 2 (Invoke op.floordiv)",
        '    File "model.py", line 12',
        "      return 1 // x",
        "  main, instruction 8 (Invoke leaf)",
        "  main, instruction 4 (Invoke main), 3 times",
    ]


@pytest.mark.parametrize(
    ("raised", "kind", "text"),
    [
        (KeyError("k"), ExecutionError, "KeyError: 'k'"),
        (StopIteration(), ExecutionError, "StopIteration"),
        (SystemExit(3), ExecutionError, "SystemExit: 3"),
        (MemoryError(), ResourceExhausted, "out of memory"),
        (InvalidArgument("x" * 10**6), InvalidArgument, r"x{1000}\.\.\."),
    ],
)
def test_a_plugins_exception_becomes_a_farcall_error(raised, kind, text):
    def fail():
        raise raised

    register_func("test.fail", fail, override=True)
    with pytest.raises(kind, match=rf"^main, instruction 8 \(Invoke test.fail\): {text}\n"):
        load(countdown(lambda f: f.call("test.fail", []))).invoke("", [1])


def test_fatal_names_its_place():
    with pytest.raises(ExecutionError, match=r"^main, instruction 0 \(Fatal\): reached a Fatal"):
        run(lambda f: f.emit(op.Fatal()) or f.integer(0))
