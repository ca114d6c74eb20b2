"""What goes in and comes out, in every kind of session."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

import farcall
from tests.support.same_value import assert_same

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
MIB = 1 << 20


@pytest.mark.parametrize("shape", [(0,), (2, 0)])
def test_empty_tensors_keep_their_shape(vm, shape):
    assert_same(vm(np.zeros(shape, np.float32)), np.zeros(shape, np.float32))


def test_zero_dimensional_tensors(vm):
    for value in (np.array(True), np.array(1.5, np.float32)):
        assert_same(vm["echo"](value), value)
    assert vm["choose"](np.array(True), "yes", "no") == "yes"
    assert vm["choose"](np.array(False), "yes", "no") == "no"


@pytest.mark.parametrize("rows", [3, 30_000])
def test_any_layout_gives_equal_values(vm, rows):
    grid = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
    frozen = np.frombuffer(grid.tobytes(), np.float32)
    for array in (
        grid.T,
        grid[::-1],
        np.broadcast_to(grid[0], grid.shape),
        frozen,
        grid.astype(">f4"),
    ):
        echoed = vm["echo"](array)
        assert echoed.dtype == np.float32
        np.testing.assert_array_equal(echoed, array, strict=array.dtype.isnative)


def test_bfloat16_keeps_its_bits(vm):
    array = np.array([1, -0.0, np.inf, np.nan], ml_dtypes.bfloat16)
    echoed = vm["echo"](array)
    assert echoed.dtype == array.dtype
    assert echoed.tobytes() == array.tobytes()


def test_nested_and_python_values(vm):
    strings = np.array(["", "é\0"], object)
    value = (GRID, [1, 2.5, True, None, 2**80, 1j], {"a": b"\xff"}, "text", strings, ())
    assert_same(vm["echo"](value), value)
    tagged = vm["echo"](farcall.ADT(3, [GRID]))
    assert tagged.tag == 3
    assert_same(tagged.fields, (GRID,))
    assert vm["echo"](farcall.ADT(0, [1])) == (1,)


def test_nesting_far_past_protobufs_limit(vm):
    value = ()
    for _ in range(5000):
        value = (value,)
    echoed, depth = vm["echo"](value), 0
    while echoed:
        (echoed,), depth = echoed, depth + 1
    assert depth == 5000


@pytest.mark.parametrize("batch", [1, 5])
def test_symbolic_batch_and_nested_result(vm, batch):
    x = np.ones((batch, 3), np.float32)
    assert_same(vm["with_shape"](x), (x + 1, (np.array([batch, 3]), 3)))


def test_sizes_around_grpcs_message_limit(vm):
    data = np.random.default_rng(0).integers(0, 256, 4 * MIB + 1, np.uint8)
    for size in (MIB - 1, MIB, MIB + 1, 4 * MIB - 1, 4 * MIB, 4 * MIB + 1):
        assert np.array_equal(vm["echo"](data[:size]), data[:size])


def test_a_large_result_from_a_tiny_input(vm):
    result = vm["zeros"](34_000_000 // 8)
    assert result.nbytes == 34_000_000
    assert not result.any()


def test_many_tensors_in_one_call(vm):
    tensors = tuple(np.full(n % 7 * 1500 + 1, n, np.int32) for n in range(300))
    assert_same(vm["echo"](tensors), tensors)


@pytest.mark.parametrize("size", [1, 100_000])
def test_results_are_the_callers_own(vm, size):
    argument = np.full(size, 1.0)
    first, echoed = vm(argument), vm["echo"](argument)
    vm(np.full(size, 2.0))
    echoed += 5
    assert (first == 2).all()
    assert (argument == 1).all()


def test_arguments_by_name_default_and_conversion(vm):
    x = np.ones((1, 2), np.float32)
    assert_same(vm["typed"](x), x * 2)
    assert_same(vm.invoke("typed", scale=3, x=[[1, 1]]), x * 3)
    assert str(vm["typed"].signature.inputs[0]) == "x: float32[n, 2]"


def test_anything_with_dlpack(vm):
    class Foreign:
        __dlpack__, __dlpack_device__ = GRID.__dlpack__, GRID.__dlpack_device__

    assert_same(vm["echo"]((Foreign(),)), (GRID,))


@pytest.mark.slow
def test_a_tensor_past_two_gibibytes(remote):
    data = np.resize(np.arange(251, dtype=np.uint8), 2**31 + 1)
    digest = hashlib.sha256(data).digest()
    handle = remote.put(data)
    del data
    assert hashlib.sha256(handle.numpy()).digest() == digest
