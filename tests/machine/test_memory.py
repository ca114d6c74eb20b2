"""Storage is counted and returned, and no call can change what another one sees."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from farcall_vm import engines
from farcall_vm.building.builder import Builder
from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.executable import VirtualDevice
from farcall_vm.errors import ExecutionError, InvalidArgument, InvalidExecutable, ResourceExhausted
from farcall_vm.kernels.registry import register_func
from farcall_vm.limits import Limits
from tests.support.machines import (
    DirectAdd,
    across_devices,
    countdown,
    declare_direct_add,
    emit,
    load,
    machine_of,
    plus,
    storage,
    tensor,
)

MIB = 1 << 20


@pytest.fixture(autouse=True)
def without_the_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def test_kill_register_returns_storage_once_its_last_view_is_gone():
    def body(f):
        memory = storage(f, MIB)
        view = tensor(f, within=memory)
        f.call("test.note", [])
        f.kill(memory)
        f.call("test.note", [view])
        f.kill(view, view)
        return f.call("test.note", [])

    used = []
    register_func("test.note", lambda *_: used.append(machine.device.budget.used), override=True)
    machine = machine_of(body)
    machine.invoke()
    assert used == [MIB, MIB, 0]


def test_an_engines_form_of_a_tensor_dies_with_its_register(monkeypatch):
    monkeypatch.setattr(engines, "prepare", DirectAdd)
    builder = Builder()
    add, f = declare_direct_add(builder), builder.function("main", ["x"])
    for _ in range(3):
        memory = storage(f, MIB)
        f.fill(add, [0, 0], [out := tensor(f, (MIB // 8,), within=memory)])
        f.kill(memory, out)
    f.ret(0)
    machine = load(builder)
    machine.invoke("", [read_only(machine.device.empty((), int))])
    assert machine.device.budget.peak == MIB + 8


def test_the_memory_limit_refuses_a_call_and_the_next_one_works():
    def body(f, size):
        held = storage(f, MIB // 2)
        return f.adt([held, emit(f, op.AllocStorage, size, 64, np.dtype("int8"), 0, ())])

    machine = machine_of(body, 1, limits=Limits(max_memory=MIB))
    with pytest.raises(ResourceExhausted, match="the memory limit is 1,048,576") as caught:
        machine.invoke("", [MIB // 2 + 1])
    assert caught.value.__cause__ and machine.device.budget.used == 0
    assert machine.invoke("", [MIB // 2])[1].data.size == MIB // 2


def test_a_failed_recursion_frees_every_frame():
    def fail_with_memory(f):
        return f.field(storage(f, MIB), 0)

    machine = load(countdown(fail_with_memory))
    with pytest.raises(ExecutionError) as caught:
        machine.invoke("", [50])
    assert caught.value.__cause__ and machine.device.budget.used == 0


def test_dropping_a_machine_frees_it_at_once_and_results_stay():
    machine = machine_of(lambda f, x: plus(f, plus(f, x, f.constant(np.arange(4))), x), 1)
    result, budget = machine.invoke("", [np.ones(4, int)]), machine.device.budget
    weights = weakref.ref(machine.executable.constants[0].value)
    assert budget.used > result.nbytes
    gc.collect()  # the builder
    del machine
    assert (weights(), budget.used, result.tolist()) == (None, result.nbytes, [2, 3, 4, 5])


def counting_loop():
    """Adds one to a tensor n times, in new storage each time."""
    builder = Builder()
    f = builder.function("main", ["n"])
    total, top, end = tensor(f), f.label(), f.label()
    f.place(top)
    f.branch(0, f.constant(0), end, None)
    f.move(plus(f, total, f.constant(np.array(1))), dst=total)
    f.call("op.sub", [0, f.constant(1)], dst=0)
    f.goto(top)
    f.place(end)
    f.ret(total)
    return load(builder)


def test_a_loop_keeps_no_python_objects():
    machine = counting_loop()
    tracemalloc.start()
    try:
        assert machine.invoke("", [10_000])[0] == 10_000
        assert tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_million_steps_run_in_constant_memory():
    machine = counting_loop()
    assert machine.invoke("", [1_000_000])[0] == 1_000_000
    assert machine.device.budget.peak + machine.device.pool.idle_bytes < 1000


@pytest.mark.parametrize("elements", [4, 100_000])
def test_unwritten_memory_is_zero_after_reuse(elements):
    def body(f, x):
        shape = (elements,)
        private = plus(f, tensor(f, shape), x, shape=shape)
        return f.adt([plus(f, private, x, shape=shape), tensor(f, shape)])

    machine = machine_of(body, 1)
    for value in 7, 0, 0:
        total, unwritten = machine.invoke("", [np.array(value)])
        assert (total == 2 * value).all() and not unwritten.any()
        unwritten[...] = 99


BUFFER = np.zeros(4, int)
register_func("test.reuses_buffer", lambda x: np.add(x, x, out=BUFFER), override=True)


@pytest.mark.parametrize(
    "body", [lambda f, x: plus(f, x, x), lambda f, x: f.call("test.reuses_buffer", [x])]
)
def test_a_later_call_leaves_a_result_alone(body):
    machine = machine_of(body, 1)
    results = [machine.invoke("", [np.full(4, n)]) for n in range(3)]
    assert [result[0] for result in results] == [0, 2, 4]


def test_changing_a_result_leaves_later_calls_alone():
    machine = machine_of(lambda f: f.adt([f.integer(5), f.constant([1]), f.constant(np.ones(1))]))
    immediate, items, constant = machine.invoke()
    immediate[0] = items[0] = 0
    assert not constant.flags.writeable
    assert machine.invoke() == ([5], [1], [1])


def read_only(array):
    array.setflags(write=False)
    return array


def fill_into(kernel, target):
    def body(f, x):
        f.fill(kernel, [f.integer(1), f.integer(1)], [target(f, x)])
        return f.constant(None)

    return body


@pytest.mark.parametrize("kernel", ["add", "maximum", "test.plugin_add"])
@pytest.mark.parametrize(
    "target",
    [
        lambda f, x: x,
        lambda f, x: f.constant(np.zeros(1, int)),
        lambda f, x: f.field(f.constant((np.zeros(1, int),)), 0),
        lambda f, x: emit(f, op.ReshapeTensor, f.constant(np.zeros(1, int)), f.integer(1)),
    ],
)
def test_constants_and_arguments_cannot_be_outputs(kernel, target):
    with pytest.raises(ExecutionError, match=r"output 0 of .* is read-only"):
        machine_of(fill_into(kernel, target), 1).invoke("", [read_only(np.zeros(1, int))])


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: [x], lambda x: {0: x}])
def test_a_writable_argument_is_read_only_to_invoke(wrap):
    def body(f, x):
        return f.call("op.iadd", [f.call("op.getitem", [x, f.constant(0)]), f.constant(1)])

    x = np.zeros(2)
    with pytest.raises(ExecutionError, match="constants and arguments cannot be written"):
        machine_of(body, 1).invoke("", [wrap(x)])
    assert not x.any() and x.flags.writeable


def test_a_plugin_cannot_write_its_inputs():
    def body(f):
        f.fill("test.plugin_add", [f.integer(1), f.integer(1), tensor(f)], [])
        return f.constant(None)

    with pytest.raises(ExecutionError, match="read-only"):
        machine_of(body).invoke()


@pytest.mark.parametrize("function", ["main", "op.append"])
def test_a_list_argument_is_not_changed(function):
    machine, items = machine_of(lambda f, x, item: f.call("op.append", [x, item]), 2), [1]
    machine.invoke(function, [items, 2])
    assert items == [1]


def test_a_writable_argument_may_be_an_output_and_earlier_results_stay():
    def body(f, x):
        f.fill("add", [x, f.integer(1)], [x])
        return f.adt([emit(f, op.ReshapeTensor, x, f.integer(1))], tag=1)

    machine, x = machine_of(body, 1), np.zeros(2, int)
    results = [machine.invoke("", [x]).fields[0] for _ in range(3)]
    assert (x.tolist(), results) == ([3, 3], [1, 2, 3])


def test_threads_share_a_machine():
    def body(f, x):
        total = x
        for _ in range(20):
            total = plus(f, total, x, shape=(2000,))  # large enough for numpy to let threads switch
        return total

    machine = machine_of(body, 1)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: machine.invoke("", [np.full(2000, n)]), range(200))
        assert all((result == 21 * n).all() for n, result in enumerate(results))


def test_device_copy_moves_data_to_another_devices_pool():
    machine = load(across_devices(), devices=2)
    first, second = machine.devices
    original, copy = machine.invoke("", [second.copy_in(np.arange(4))])
    assert copy.tolist() == [0, 2, 4, 6] and not np.shares_memory(original, copy)
    assert [device.holds(original) for device in (first, second)] == [True, False]
    assert [device.holds(copy) for device in (first, second)] == [False, True]


def test_device_copy_checks_where_its_source_is():
    with pytest.raises(ExecutionError, match="the source must be on llvm:1"):
        load(across_devices(source=1), devices=2).invoke("", [np.arange(4)])
    _, copy = load(across_devices(source=1), devices=1).invoke("", [np.arange(4)])
    assert copy.tolist() == [0, 2, 4, 6]


def test_virtual_devices_must_match_the_real_ones():
    with pytest.raises(InvalidArgument, match="2 virtual devices, but 3 Targets came"):
        load(across_devices(), devices=3)
    builder = Builder([VirtualDevice(2)])
    builder.function("main", ["x"]).ret(0)
    with pytest.raises(InvalidExecutable, match="cannot run on llvm:0: it needs a CUDA GPU"):
        load(builder)
