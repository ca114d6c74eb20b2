"""Values that stay on the device."""

import gc
import pickle

import numpy as np
import pytest

import farcall
from farcall.client import PIECE_SIZE
from tests.support.same_value import assert_same
from tests.support.workbench import WORKBENCH

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("size", [6, 100_000, PIECE_SIZE + 3])
@pytest.mark.slow
def test_put_takes_a_snapshot(session, vm, size):
    array = np.arange(size, dtype=np.int32)[::-1]
    expected = array.copy()
    handle = session.put(array)
    array[:] = 0
    assert (handle.shape, handle.dtype) == ((size,), np.int32)
    assert np.array_equal(handle.numpy(), expected)
    assert np.array_equal(vm.options(keep=True)(handle), expected + 1)


def test_empty(session):
    assert_same(session.empty((2, 0), "int8").numpy(), np.zeros((2, 0), np.int8))
    assert_same(session.empty(3).numpy(), np.zeros(3, np.float32))
    for shape, dtype in (((-1,), "int8"), ((1.5,), "int8"), ((1,), "int7"), ((2**62, 4), "int8")):
        with pytest.raises(farcall.InvalidArgument):
            session.empty(shape, dtype)


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("name", ["main", "echo"])
def test_a_kept_result_is_not_overwritten(vm, name, size):
    keeping = vm[name].options(keep=True)
    first = keeping(np.full(size, 1.0))
    keeping(np.full(size, 5.0))
    assert (first.numpy() == (2 if name == "main" else 1)).all()


def test_keep_with_a_flag_for_each_result(vm):
    kept, (shape, three) = vm["with_shape"].options(keep=[True, False])(X)
    assert_same((kept.numpy(), shape, three), (X + 1, np.array([2, 3]), 3))
    with pytest.raises(farcall.InvalidArgument, match="3 flags, but there are 2"):
        vm["with_shape"].options(keep=[True] * 3)(X)


def test_tuples_are_indexable(session, vm):
    pair = vm["with_shape"].options(keep=True)(X)
    assert isinstance(pair, farcall.RemoteTuple)
    first, rest = pair
    assert (len(pair), rest[-1].fetch()) == (2, 3)
    pair.free()
    assert_same(vm(first), X + 2)
    with pytest.raises(IndexError):
        rest[2]
    assert_same(vm["echo"](session.put((X, [X, 1]))), (X, [X, 1]))


def test_closures_outlive_their_argument_and_machine(session, vm):
    big = np.full(100_000, 3.0)
    add = vm["adder"](big)
    assert isinstance(add, farcall.RemoteClosure)
    vm(big * 7)
    assert (vm["apply"](add, 1) == 4).all()
    vm.close()
    assert (add(2) == 5).all()
    assert (add.options(keep=True)(2).numpy() == 5).all()


def test_two_handles_of_one_value_are_freed_apart(session, vm):
    handle = session.put(X)
    twin = vm["echo"].options(keep=True)(handle)
    handle.free()
    handle.free()
    gc.collect()
    assert_same(twin.numpy(), X)
    with pytest.raises(farcall.NotFound, match="freed"):
        vm(handle)


def test_a_handle_stays_in_its_session(session):
    with farcall.local() as other, pytest.raises(farcall.InvalidArgument, match="another session"):
        session.load(WORKBENCH)(other.put(X))
    with pytest.raises(farcall.InvalidArgument, match="pickled"):
        pickle.dumps(session.put(X))
