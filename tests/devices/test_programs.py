"""What holds on every kind of Target."""

import ml_dtypes
import numpy as np
import pytest

import farcall
from tests.support.programs import PROGRAMS, calls
from tests.support.same_value import assert_same

X = np.arange(6, dtype="float32").reshape(2, 3)
ADD_INTO = "packed add\nfunction main(x, out)\n InvokePacked add, 1, [r0, r0, r1]\n Ret r1"


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_sample_program_gives_its_listed_results(device_session, path):
    vm = device_session.load(path)
    for args, verb, outcome in calls(path):
        if verb == "gives":
            assert_same(vm(*args), outcome)
        else:
            with pytest.raises(farcall.ExecutionError, match=outcome):
                vm(*args)


@pytest.mark.parametrize(
    "x",
    [X, X.T, X[:0], X.astype(">f8"), X.astype(ml_dtypes.bfloat16), np.array(True)],
    ids=["dense", "transposed", "empty", "big-endian", "bfloat16", "0-d"],
)
def test_a_tensor_goes_to_the_device_and_back(device_session, x):
    found = device_session.put(x).numpy()
    assert (found.dtype.name, found.shape, found.tolist()) == (x.dtype.name, x.shape, x.tolist())


@pytest.mark.slow
def test_a_large_tensor_travels_in_pieces(device_session):
    x = np.arange(20_000_000, dtype="int32")
    np.testing.assert_array_equal(device_session.put(x).numpy(), x)


def test_a_loop_with_a_branch_on_resident_tensors(device_session):
    @farcall.script
    def grow(x, w):
        steps = 0
        while x.max() < 1000:
            x = np.maximum(x @ w, 0) + np.ones(x.shape, np.float32)
            steps += 1
        return np.concatenate([x, x * 2]), steps

    w = np.float32([[1, 0, 1], [0, 2, 0], [-1, 0, 1]])
    function = device_session.load(grow).options(keep=[True, False])
    handle, steps = function(device_session.put(X), device_session.put(w))
    assert_same((handle.numpy(), steps), grow.__wrapped__(X, w))


def test_a_script_leaves_its_handle_alone(device_session):
    @farcall.script
    def bump(x):
        x += 1
        x[0] = 0
        return x

    handle = device_session.put(X)
    assert device_session.load(bump)(handle).tolist() == [[0, 0, 0], [4, 5, 6]]
    np.testing.assert_array_equal(handle.numpy(), X)


def test_a_remote_output_is_filled_and_a_numpy_one_refused(device_session):
    vm, out = device_session.load(farcall.assemble(ADD_INTO)), device_session.empty((2, 3))
    kept = vm.options(keep=True)(X, out)
    vm(2 * X, out)
    assert_same((kept.numpy(), out.numpy()), (2 * X, 4 * X))
    with pytest.raises(farcall.ExecutionError, match="read-only"):
        vm(X, np.zeros_like(X))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        ("Invoke add, [r0, r0, r2] -> r3", "read-only"),
        ("Invoke op.iadd, [r2, r0] -> r3", "read-only"),
        ("Invoke op.sort, [r2] -> r3", "read-only"),
        ("InvokePacked add, 1, [r0, r0, r2]", "read-only"),
        ("InvokePacked add, 1, [r0, r0]", "takes 2 inputs"),
    ],
)
def test_no_view_of_an_argument_can_be_written(device_session, write, message):
    packed = "".join(f"packed {name}\n" for name in ("add", "op.iadd", "op.sort", "flip"))
    program = f"{packed}function main(x)\n Invoke flip, [r0] -> r2\n {write}\n Ret r0"
    handle = device_session.put(X)
    with pytest.raises(farcall.ExecutionError, match=message):
        device_session.load(farcall.assemble(program))(handle)
    np.testing.assert_array_equal(handle.numpy(), X)


def test_matmul_fills_its_output(device_session):
    vm = device_session.load(farcall.assemble(ADD_INTO.replace("add", "matmul")))
    out = device_session.empty((2, 2))
    assert vm(np.float32([[1, 2], [3, 4]]), out).tolist() == [[7, 10], [15, 22]]


def test_a_stream_yields_snapshots(device_session):
    @farcall.script
    def count(x):
        for _ in range(3):
            x += 1
            yield x

    assert [x[0, 0] for x in list(device_session.load(count).stream(X))] == [1, 2, 3]


def test_timing_and_profiling(device_session):
    vm, out = device_session.load(farcall.assemble(ADD_INTO)), device_session.empty((2, 3))
    assert vm.time_evaluator("main", number=2, repeat=2)(X, out).min > 0
    assert vm.profile("main", X, out).compute > 0
    np.testing.assert_array_equal(out.numpy(), 2 * X)


def test_a_computed_number_serves_as_a_count_an_index_and_a_size(device_session):
    @farcall.script
    def main(x):
        n = x[0].argmax()
        names = [10, 20, 30]
        total = np.zeros((n, 3), np.float32)
        for i in range(n):
            total[i] = x[i] * names[n]
        return total[:n].sum(axis=n - 1)

    assert_same(device_session.load(main)(X), main.__wrapped__(X))
