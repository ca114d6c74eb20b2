"""Relax executables, whose functions return their results."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

import farcall
from tests.support.machines import tensor
from tests.support.tvm_libraries import MODEL, export, import_tvm, library, parse

WEIGHTS = np.float32([[1, 2, 3], [4, 5, 6]])


def rows(count):
    return np.arange(2 * count, dtype="float32").reshape(count, 2)


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_nested_results_with_a_symbolic_batch(model, batch):
    y, (shape, three) = model(rows(batch))
    np.testing.assert_array_equal(y, rows(batch) @ WEIGHTS, strict=True)
    assert (type(shape), shape, three) == (farcall.ShapeTuple, (batch, 3), 3)
    assert y.flags.writeable


def test_strided_and_python_data(model):
    np.testing.assert_array_equal(model(x=rows(4)[::2])[0], rows(4)[::2] @ WEIGHTS)
    assert model([[1, 0]])[0].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("shape", [farcall.ShapeTuple((3, 2)), (3, 2), np.int64([3, 2])])
def test_a_shape_is_passed(model, shape):
    np.testing.assert_array_equal(model["ones"](shape), np.ones((3, 2), "int32"), strict=True)


def test_a_tuple_of_arrays_and_handles_is_passed(session, model):
    assert model["pair_sum"]((np.float32([1]), session.put(np.float32([2])))).tolist() == [3]


def test_bfloat16(model):
    x = np.array([1, -0.5, np.inf], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(model["twice"](x), x + x, strict=True)


@pytest.mark.parametrize("dtype", [bool, "int8", "uint64", "float16", "float8_e4m3fn", ">f4"])
def test_dtypes_cross_and_come_back(model, dtype):
    for x in (np.array([[1, 0, 3]], dtype), np.array(1, dtype)):
        y = model["same"](x)
        assert (y.dtype.name, y.tolist()) == (x.dtype.name, x.tolist())


@pytest.mark.parametrize("x", [np.array(["text"]), np.array([1], ml_dtypes.int4)])
def test_dtypes_that_tvm_lays_out_differently_are_refused(model, x):
    with pytest.raises(farcall.InvalidArgument, match=r"cannot take (string|int4)"):
        model["same"](x)


def test_results_stay_on_the_device_and_outlive_later_calls(model):
    add = model["pair_sum"].options(keep=True)
    first = add((np.float32([1]), np.float32([1])))
    second = add((first, first))
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([2], [4])


@pytest.mark.slow
def test_a_result_outlives_its_library():
    executable = farcall.load(library(MODEL))
    y, _ = executable(rows(3))
    del executable
    gc.collect()
    np.testing.assert_array_equal(y, rows(3) @ WEIGHTS)


def test_a_result_shares_nothing_with_arguments_or_constants(session, model):
    fill = session.load(
        farcall.assemble(
            "packed add\nfunction main(x, out)\n InvokePacked add, 1, [r0, r0, r1]\n Ret r0"
        )
    )
    x = session.put(np.float32([1, 2]))
    kept = model["same"].options(keep=True)(x)
    fill(x, x)
    assert (x.numpy().tolist(), kept.numpy().tolist()) == ([2, 4], [1, 2])
    with pytest.raises(farcall.ExecutionError, match="read-only"):
        fill(x, model["weights"].options(keep=True)())
    assert model["weights"]().tolist() == [1, 2]


def test_bad_arguments_leave_the_function_usable(model):
    with pytest.raises(farcall.InvalidArgument, match=r"'x' must be float32\[n, 2\]"):
        model(np.zeros((2, 3), "float32"))
    with pytest.raises(farcall.InvalidArgument, match="param=pair"):
        model["pair_sum"]((np.float32([1]), np.float32([1, 2])))
    assert model["pair_sum"]((np.float32([1]), np.float32([1]))).tolist() == [2]


def test_time_evaluator(model):
    assert len(model.time_evaluator("main", number=2, repeat=3)(rows(4)).results) == 3
    assert model.time_evaluator("pair_sum")((np.float32([1]),) * 2).min > 0
    assert model.profile("ones", (3, 2)).compute > 0


def test_a_script_calls_a_library(session):
    dense = farcall.load(library(MODEL))

    @farcall.script
    def main(x):
        y, _ = dense(x)
        return y.sum(axis=1)

    np.testing.assert_array_equal(session.load(main)(rows(3)), (rows(3) @ WEIGHTS).sum(axis=1))


def test_invoke_packed_takes_a_result_of_the_right_shape(session):
    def filling(shape):
        builder = farcall.Builder()
        builder.link(farcall.load(library(MODEL)))
        f = builder.function("start")
        out = tensor(f, shape, dtype=np.dtype("float32"))
        # Linking renames nothing here, so the library's second function is `weights`.
        f.fill(farcall.load(library(MODEL)).function_indexes["weights"], [], [out])
        f.ret(out)
        return session.load(builder.build("start"))

    assert filling((2,))().tolist() == [1, 2]
    with pytest.raises(farcall.InvalidArgument, match=r"float32\[2\], which cannot fill.*\[3\]"):
        filling((3,))()


@pytest.mark.slow
def test_compiled_control_flow_runs():
    path = export(import_tvm().relax.build(parse(MODEL), "llvm", exec_mode="compiled"))
    np.testing.assert_array_equal(farcall.load(path)(rows(2))[0], rows(2) @ WEIGHTS)


@pytest.mark.slow
def test_threads_share_a_library():
    executable = farcall.load(library(MODEL))

    def is_right(count):
        return all((executable(rows(count))[0] == rows(count) @ WEIGHTS).all() for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(1000, 1004)))


@pytest.mark.slow
def test_ever_new_shapes_do_not_pile_up_memory():
    with farcall.local() as session:
        ones = session.load(library(MODEL))["ones"].options(keep=True)
        before = psutil.Process().memory_info().rss
        for step in range(200):  # 1 GB in all
            ones((500_000 + 1000 * step, 2)).free()
        assert psutil.Process().memory_info().rss - before < 300e6


@pytest.mark.slow
def test_a_library_is_unloaded_with_its_machine():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("tvm-library")

    before = mappings()
    with farcall.local() as session:
        vm = session.load(library(MODEL.replace("[1, 2]", "[2, 1]")))
        assert vm["weights"]().tolist() == [2, 1]
        assert mappings() > before
    del vm, session
    assert mappings() == before


def test_a_shape_may_hold_numpys_integers(model):
    assert model["ones"]((np.int64(3), np.array(2))).shape == (3, 2)
    with pytest.raises(farcall.InvalidArgument, match="expect a Shape"):
        model["ones"]((3.5, 2))
