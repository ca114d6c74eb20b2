"""Plain kernel libraries, whose functions write to their arguments."""

import numpy as np
import pytest

import farcall
from farcall_vm.bytecode import instructions as op
from farcall_vm.devices import open_device
from farcall_vm.engines.base import EngineOptions
from farcall_vm.machine import VirtualMachine
from tests.support.machines import emit, storage, tensor
from tests.support.tvm_libraries import ADD_ONE, KERNELS, library

FLOAT32 = np.dtype("float32")
X = np.arange(64, dtype=FLOAT32)


def machine(executable):
    device = open_device(farcall.Target("llvm"))
    return VirtualMachine(executable, [device], options=EngineOptions(allow_native=True))


@pytest.mark.parametrize("size", [0, 1, 5, 100_000])
def test_a_remote_tensor_is_filled(session, kernels, size):
    x, out = np.arange(size, dtype=FLOAT32), session.empty(size)
    assert kernels["add"](x, session.put(2 * x), out) is None
    np.testing.assert_array_equal(out.numpy(), 3 * x, strict=True)


def test_arguments_by_name_and_as_lists(session, kernels):
    out = session.empty(2)
    kernels["add"](C=out, B=[1, 2], A=[10, 20])
    assert out.numpy().tolist() == [11, 22]


def test_several_outputs(session, kernels):
    odd, total = session.empty(3, bool), session.empty((), "int32")
    kernels["split"](np.int32([1, 2, 5]), odd, total)
    assert (odd.numpy().tolist(), total.numpy().tolist()) == ([True, False, True], 8)


@pytest.mark.parametrize("factor", [3, 3.0, np.float32(3), np.array([3.0])])
def test_numbers_are_passed(session, kernels, factor):
    x = session.put(np.float32([1, 2]))
    kernels["scale_in_place"](x, factor)
    assert x.numpy().tolist() == [3, 6]


def test_a_number_is_returned(kernels):
    assert kernels["successor"](41) == 42


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1, np.int64(2**40), 10**30])
def test_an_integer_that_does_not_fit_is_refused(kernels, number):
    with pytest.raises(farcall.InvalidArgument, match="from -2147483648 to 2147483647"):
        kernels["successor"](number)
    assert kernels["successor"](-(2**31)) == 1 - 2**31


def test_a_numpy_output_is_refused_and_left_alone(kernels):
    out = np.zeros_like(X)
    for call in (kernels["add"], kernels.time_evaluator("add")):
        with pytest.raises(farcall.InvalidArgument, match=r"writes to its argument 'C'.*empty"):
            call(X, X, out)
    with pytest.raises(farcall.InvalidArgument, match="writes to its argument 'A'"):
        kernels["scale_in_place"](X, 2)
    assert not out.any()
    assert X.tolist() == list(range(64))


def test_a_list_or_a_number_is_refused_as_an_output(session, kernels):
    with pytest.raises(farcall.InvalidArgument, match="writes to its argument 'C'"):
        kernels["add"]([1], [2], C=[0])
    with pytest.raises(farcall.InvalidArgument, match="writes to its argument 'total'"):
        kernels["split"]([1], session.empty(1, bool), 0)


def test_a_nan_input_is_not_taken_for_an_output(session, kernels):
    out = session.empty(1)
    kernels["add"](np.float32([np.nan]), np.float32([1]), out)
    assert np.isnan(out.numpy()).all()


def test_bad_arguments_are_named(session, kernels):
    out = session.empty(64)
    with pytest.raises(farcall.InvalidArgument, match=r"'B' must be float32\[n\].*float64"):
        kernels["add"](X, X.astype(float), out)
    with pytest.raises(farcall.InvalidArgument, match=r"B\.shape\[0\].*A\.shape\[0\]"):
        kernels["add"](X, X[:3], out)
    with pytest.raises(farcall.InvalidArgument, match="takes 3 arguments"):
        kernels["add"](X, X)
    with pytest.raises(farcall.InvalidArgument, match="expected int"):
        kernels["successor"]("one")


def test_time_evaluator_runs_the_kernel(session, kernels):
    x, out = np.ones(1000, FLOAT32), session.empty(1000)
    timings = kernels.time_evaluator("add", number=3, repeat=2)(x, x, out)
    assert len(timings.results) == 2
    assert timings.min > 0
    assert (out.numpy() == 2).all()
    kernels.time_evaluator("scale_in_place", number=3, repeat=2)(out, 2)
    assert (out.numpy() == 2 * 2**7).all()  # a warm-up, and six timed runs


def test_a_tensor_on_the_device_crosses_without_a_copy():
    vm = machine(farcall.load(library(KERNELS)))
    x = vm.device.empty((8,), FLOAT32)
    assert vm.invoke("address", [x]) == x.ctypes.data


@pytest.mark.parametrize("view", [slice(1, 65), slice(0, 128, 2), slice(63, None, -1)])
def test_misaligned_and_strided_tensors_are_read_and_filled(view):
    vm = machine(farcall.load(library(KERNELS)))
    x, out = vm.device.copy_in(np.arange(128, dtype=FLOAT32)), vm.device.empty((128,), FLOAT32)
    vm.invoke("double_wide", [x[view], out[view]])
    expected = np.zeros(128)
    expected[view] = 2 * np.arange(128)[view]
    np.testing.assert_array_equal(out, expected)


def add_one_twice(offset):
    builder = farcall.Builder()
    add_one = builder.link(farcall.load(library(ADD_ONE)))
    f = builder.function("main", ["x", "out"])
    middle = tensor(f, (64,), storage(f, 512), offset, FLOAT32)
    f.fill(add_one, [0], [middle])
    f.fill(add_one, [middle], [1])
    f.ret(emit(f, op.Move, middle))
    return builder.build()


@pytest.mark.parametrize("offset", [0, 4])
def test_invoke_packed_fills_storage_and_remote_tensors(session, offset):
    vm, out = session.load(add_one_twice(offset)), session.empty(64)
    np.testing.assert_array_equal(vm(X, out), X + 1)
    np.testing.assert_array_equal(out.numpy(), X + 2)
    with pytest.raises(farcall.ExecutionError, match="read-only"):
        vm(X, np.zeros_like(X))


def test_the_only_kernel_is_the_default_entry(session):
    vm, out = session.load(library(ADD_ONE)), session.empty(64)
    vm(X, out)
    np.testing.assert_array_equal(out.numpy(), X + 1)


def test_a_library_from_the_c_target_runs(session):
    out = session.empty(64)
    session.load(library(ADD_ONE, "c"))["add_one"](X, out)
    np.testing.assert_array_equal(out.numpy(), X + 1)


def test_the_only_kernel_from_the_c_target_is_the_entry_and_has_its_signature():
    executable = farcall.load(library(ADD_ONE, "c"))
    assert str(executable.signatures[executable.entry]) == "(A: float32[64], B: float32[64])"


def test_libraries_with_one_function_name_stay_apart(session):
    machines = [
        session.load(library(ADD_ONE)),
        session.load(library(ADD_ONE.replace("float32(1)", "float32(7)"))),
    ]
    out = session.empty(64)
    for vm, step in zip(machines, (1, 7), strict=True):
        vm(X, out)
        np.testing.assert_array_equal(out.numpy(), X + step)


COPY_POSITIVE = """
@I.ir_module
class Kernels:
    @T.prim_func(s_tir=True)
    def copy_positive(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
        for i in range(64):
            if A[i] > 0:
                B[i] = A[i]
"""


def test_a_published_kernel_that_leaves_gaps_shows_no_earlier_call(session):
    builder = farcall.Builder()
    copy_positive = builder.link(farcall.load(library(COPY_POSITIVE)))
    f = builder.function("main", ["x"])
    temporary, out = (tensor(f, (64,), dtype=FLOAT32) for _ in range(2))
    f.fill(copy_positive, [0], [temporary])
    f.fill("positive", [temporary], [out])
    f.ret(out)
    session.publish("gaps", builder.build())
    np.testing.assert_array_equal(session.model("gaps")(X), X)
    assert not session.model("gaps")(-X).any()


def test_a_kernel_cannot_fill_storage_that_an_earlier_call_left_in_a_closure(session):
    builder = farcall.Builder()
    add_one = builder.link(farcall.load(library(ADD_ONE)))
    f = builder.function("main")
    memory = storage(f, 256)
    f.ret(f.adt([tensor(f, (64,), memory, 0, FLOAT32), f.closure("overwrite", [memory])]))
    f = builder.function("overwrite", ["memory", "x"])
    f.fill(add_one, [1], [tensor(f, (64,), 0, 0, FLOAT32)])
    f.ret(1)
    earlier, overwrite = session.load(builder.build())["main"].options(keep=[True, True])()
    with pytest.raises(farcall.ExecutionError, match="read-only"):
        overwrite(session.put(X))
    assert not earlier.numpy().any()
