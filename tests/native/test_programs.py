"""Kinds of program that run natively from end to end, and what they must keep of numpy's rule."""

import math
from functools import partial

import numpy as np
import pytest

from farcall_vm.errors import ExecutionError
from tests.support.native import (
    Trio,
    assert_identical,
    assert_native,
    compiling_everything,
    looped,
    machine_for,
)

RNG = np.random.default_rng(0)
assert_close = partial(np.testing.assert_allclose, rtol=1e-12, strict=True)


def assert_each_close(found, expected):
    for pair in zip(found, expected, strict=True):
        assert type(pair[0]) is type(pair[1])
        assert_close(*pair)


EXACT = [
    "r = a * b + a",  # A fused multiply-add would round these otherwise.
    "r = (a + 1e9) - 1e9 + b / 3",
    "r = np.where(a > b, a.astype(np.float32), -1) * b[0]",
    "r = (a * 200).astype(np.uint8) + 100",
    "a[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])",
    "a[::-1, ::-1] += a",
    "a[:, 0] = a[:, 1] * a[0, 0]",
    "a[:] = np.minimum(a, np.add.outer(a[:, i], a[i]))",
    "a[a > b] = 0",
    "r = (a - b).max(axis=0), (a * b).min(), (a > b).sum(axis=1), (a > 2).any()",
    "r = a[0][(b[0] * 7).astype(np.int32) - 3]",
    "r = a[:0] * 2 + b[0], a[:, :0].sum(axis=1)",
]
ROUNDED = [
    "r = np.exp(a - a.max(axis=-1, keepdims=True)) / np.tanh(b + 1).sum()",
    "r = (a * b).sum(axis=0) + a.mean(axis=0) + b.std(axis=0) + a.var()",
    "r = a[i, :5] @ b[:5, i] + np.dot(a[i], b[i]) + np.linalg.norm(a - b)",
    "r = (2 * a) @ b[0] + np.linalg.norm(a, axis=1)",
    "r = a.reshape(-1, 1, a.shape[1]) @ b.T",
]


@pytest.mark.parametrize("body", EXACT + ROUNDED)
@pytest.mark.parametrize("shape", [(7, 9), (601, 403)], ids=["on one thread", "on several threads"])
def test_tensor_code_is_native_and_gives_what_numpy_gives(body, shape):
    same = assert_identical if body in EXACT else assert_each_close
    assert_native(looped(body), *RNG.random((2, *shape)), same=same, target="llvm -num-cores=3")


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("shape", [(3, 200_000), (200_000, 3), (900, 700)])
def test_a_sum_is_as_accurate_as_numpy_s(shape, axis):
    a, function = RNG.random(shape, np.float32), looped(f"r = (a * b).sum(axis={axis})")
    with compiling_everything():
        found = machine_for(function).invoke("", [a, a])[0]
    exact = (a * a).sum(axis, np.float64)
    ours, theirs = (np.abs(total / exact - 1).max() for total in (found, (a * a).sum(axis)))
    assert ours <= max(theirs, np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    "body",
    [
        "a[::2] = a[:6]",
        "a[1:7] = a[::2]",
        "a[::-2] = a[:5:-1]",
        "m = a.reshape(3, 4)\nm[:, 1] = m[0, :3]",
        "b[b[::-1]] = False",
    ],
)
def test_overlaps_that_numpy_does_not_copy_give_its_answer(body):
    Trio(looped(body)).check(np.arange(12.0), np.array([1, 0, 1, 1, 0, 1], bool))


def test_a_long_row_is_shifted_whole():
    assert_native(looped("a[1:] = a[:-1]"), np.arange(5_000_000.0), 0)


def test_many_zeros_are_left_to_the_system_which_need_not_write_them():
    trio = Trio(looped("r = np.zeros(a)\nr[i] = b\nr = r[1]"))
    assert trio.check(1000, 1) == []
    assert "zeros" in trio.check(5_000_000, 1)


@pytest.mark.parametrize("name", ["any", "all", "max"])
def test_a_long_mask_is_left_to_numpy_which_stops_early(name):
    trio = Trio(looped(f"r = a.{name}()"))
    assert trio.check(np.ones(1000, bool), 0) == []
    assert trio.check(np.ones(1_000_000, bool), 0)


def factorial(n):
    product = 1
    for i in range(n):
        product *= i + 1
    return product


def test_python_s_integers_grow_past_64_bits():
    trio = Trio(factorial)
    assert trio.check(20) == []
    assert "op.imul" in trio.check(30) and trio.ran_natively
    assert trio.native.invoke("", [30]) == math.factorial(30)


def write_at(v, i):
    v[i] = 1


def fill(v, n):
    for i in range(n):
        write_at(v, i)
    return v


def test_a_bad_index_names_the_line_and_its_callers():
    trio = Trio(fill)
    assert trio.check(np.zeros(5), 5) == []
    with pytest.raises(ExecutionError, match="IndexError: index 5 is out of bounds") as raised:
        trio.native.invoke("", [np.zeros(5), 6])
    assert str(raised.value).index("v[i] = 1") < str(raised.value).rindex("write_at(v, i)")


@pytest.mark.parametrize("index", [9, -10, 2**62, -(2**63)])
def test_every_index_in_a_vector_is_checked(index):
    trio = Trio(looped("r = a[b]"))
    assert trio.check(np.arange(9.0), np.array([0, -9, 8])) == []
    assert trio.check(np.arange(9.0), np.array([0, index, 8])) is None


def test_views_that_leave_native_code_still_share_memory():
    def f(a):
        for _ in range(2):
            b = a * 2
            row, pair = b[0], [1, 2]
            same = pair
        row += 1
        same.append(3)
        return b, pair

    Trio(f).check(np.ones((3, 3)))
