"""Kernels against plain Python loops and `math`."""

import cmath
import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument
from farcall_vm.kernels.registry import find_packed

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["bfloat16", "float16", "float32", "float64"]
REALS = INTEGERS + FLOATS
NUMBERS = [*REALS, "complex64", "complex128"]
TOLERANCE = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-5, "complex64": 1e-5}
SHAPE_PAIRS = [((2, 3), (2, 3)), ((2, 1), (3,)), ((), ()), ((), (2,)), ((2, 0), (1,))]


def sample(shape, dtype, seed=0):
    """Values of 1 to 4, exact in every dtype."""
    values = np.random.default_rng(seed).integers(1, 5, size=shape)
    return np.asarray(values * (1 + 1j) if "complex" in dtype else values).astype(dtype)


def call(name, *args):
    return find_packed(name, np).call(*args)


def check(name, args, expected, shape, dtype):
    """Both instructions give `expected`, a flat list."""
    filled = np.zeros(shape, dtype)
    find_packed(name, np).fill(*args, filled)
    for result in (np.asarray(call(name, *args)), filled):
        assert (result.shape, result.dtype) == (shape, np.dtype(dtype))
        assert result.ravel().tolist() == pytest.approx(expected, rel=TOLERANCE.get(dtype, 1e-12))


def broadcast_pairs(a, b):
    rank = max(a.ndim, b.ndim)
    padded = [(1,) * (rank - x.ndim) + x.shape for x in (a, b)]
    shape = tuple(n if m == 1 else m for m, n in zip(*padded, strict=True))

    def at(x, index):
        return x[tuple(i % n for i, n in zip(index[rank - x.ndim :], x.shape, strict=True))].item()

    return shape, [(at(a, i), at(b, i)) for i in itertools.product(*map(range, shape))]


BINARY = [
    ("add", operator.add, NUMBERS, None),
    ("multiply", operator.mul, NUMBERS, None),
    ("subtract", operator.sub, [d for d in NUMBERS if "uint" not in d], None),
    ("divide", operator.truediv, NUMBERS[8:], None),
    ("floor_divide", operator.floordiv, REALS, None),
    ("remainder", operator.mod, REALS, None),
    ("power", operator.pow, ["int16", "uint32", *FLOATS], None),
    ("maximum", max, REALS, None),
    ("minimum", min, REALS, None),
    ("hypot", math.hypot, FLOATS, None),
    ("arctan2", math.atan2, FLOATS, None),
    ("bitwise_and", operator.and_, INTEGERS, None),
    ("bitwise_or", operator.or_, INTEGERS, None),
    ("bitwise_xor", operator.xor, INTEGERS, None),
    ("left_shift", operator.lshift, INTEGERS, None),
    ("right_shift", operator.rshift, INTEGERS, None),
    ("equal", operator.eq, NUMBERS, "bool"),
    ("not_equal", operator.ne, NUMBERS, "bool"),
    ("less", operator.lt, REALS, "bool"),
    ("less_equal", operator.le, REALS, "bool"),
    ("greater", operator.gt, REALS, "bool"),
    ("greater_equal", operator.ge, REALS, "bool"),
]


@pytest.mark.parametrize(("name", "oracle", "dtypes", "result"), BINARY, ids=[b[0] for b in BINARY])
def test_binary(name, oracle, dtypes, result):
    for dtype, (left, right) in itertools.product(dtypes, SHAPE_PAIRS):
        a, b = sample(left, dtype), sample(right, dtype, seed=1)
        shape, pairs = broadcast_pairs(a, b)
        check(name, (a, b), [oracle(x, y) for x, y in pairs], shape, result or dtype)


def test_logic_and_where():
    a, b = np.array([[False], [True]]), np.array([False, True])
    check("logical_and", (a, b), [False, False, False, True], (2, 2), "bool")
    check("logical_or", (a, b), [False, True, True, True], (2, 2), "bool")
    check("logical_xor", (a, b), [False, True, True, False], (2, 2), "bool")
    check("logical_not", (b,), [True, False], (2,), "bool")
    for dtype in NUMBERS:
        check(
            "where", (a, np.array([1, 2], dtype), np.array(3, dtype)), [3, 3, 1, 2], (2, 2), dtype
        )


UNARY = {
    **{name: getattr(cmath, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")},
    "negative": operator.neg,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
}


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    for dtype, shape in itertools.product(NUMBERS[8:], [(2, 3), (), (0, 2)]):
        a = sample(shape, dtype)
        check(name, (a,), [UNARY[name](x) for x in a.ravel().tolist()], shape, dtype)


def test_division_rounds_down_and_non_finite_values_propagate():
    a, b = np.array([-7, 7, -7]), np.array([2, -2, -2])
    check("floor_divide", (a, b), [-4, -4, 3], (3,), "int64")
    check("remainder", (a, b), [1, -1, -1], (3,), "int64")
    for dtype in FLOATS:
        odd = np.array([math.nan, math.inf, 1], dtype)
        check("isnan", (odd,), [True, False, False], (3,), "bool")
        check("isfinite", (odd,), [False, False, True], (3,), "bool")


@pytest.mark.parametrize("source", REALS)
def test_casts(source):
    for target in [*NUMBERS, "bool"]:
        a = np.array([0, 1, 100], source)
        expected = [False, True, True] if target == "bool" else [0, 1, 100]
        check("astype", (a, target), expected, (3,), target)


def test_casts_truncate_to_integers_and_round_to_bfloat16():
    check("astype", (np.array([-1.9, 1.9]), "int8"), [-1, 1], (2,), "int8")
    assert call("astype", np.array([257.0, 259.0]), "bfloat16").tolist() == [256, 260]


def summed_dtype(dtype):
    return dtype if dtype not in INTEGERS else "uint64" if dtype[0] == "u" else "int64"


@pytest.mark.parametrize("dtype", REALS)
def test_reductions_and_scans(dtype):
    a = sample((3, 4), dtype)
    rows, axis, wide = a.tolist(), np.array([1]), summed_dtype(dtype)
    check("sum", (a, axis), [sum(r) for r in rows], (3,), wide)
    check("sum", (a,), [sum(map(sum, rows))], (), wide)
    check("sum", (a[:0], 0, None, True), [0] * 4, (1, 4), wide)
    check("sum", (a[0, 0, ...],), [rows[0][0]], (), wide)
    check("prod", (a, -1), [math.prod(r) for r in rows], (3,), wide)
    check("mean", (a, 1), [sum(r) / 4 for r in rows], (3,), dtype if dtype in FLOATS else "float64")
    check("max", (a, 1), [max(r) for r in rows], (3,), dtype)
    check("min", (a, np.array([0, 1])), [min(map(min, rows))], (), dtype)
    check("argmax", (a, 1), [r.index(max(r)) for r in rows], (3,), "int64")
    check("argmin", (a, 1, True), [r.index(min(r)) for r in rows], (3, 1), "int64")
    check("cumsum", (a, 1), [x for r in rows for x in itertools.accumulate(r)], (3, 4), wide)
    check("sort", (a,), [x for r in rows for x in sorted(r)], (3, 4), dtype)
    order = [i for r in rows for i in sorted(range(4), key=r.__getitem__)]
    check("argsort", (a, -1, "stable"), order, (3, 4), "int64")
    with pytest.raises(ValueError, match="zero-size"):
        call("max", a[:0])


@pytest.mark.parametrize("dtype", NUMBERS)
def test_matmul(dtype):
    for inner in (3, 0):
        a, b = sample((2, 2, inner), dtype), sample((inner, 2), dtype, seed=1)
        expected = [
            sum(x * y for x, y in zip(row, column, strict=True))
            for matrix in a.tolist()
            for row in matrix
            for column in b.T.tolist()
        ]
        check("matmul", (a, b), expected, (2, 2, 2), "float32" if dtype == "bfloat16" else dtype)


@pytest.mark.parametrize("dtype", REALS)
def test_softmax(dtype):
    a, result = sample((2, 5), dtype), dtype if dtype in FLOATS else "float64"
    expected = [math.exp(x) / sum(map(math.exp, row)) for row in a.tolist() for x in row]
    check("softmax", (a,), expected, (2, 5), result)
    check("log_softmax", (a, 1), [math.log(p) for p in expected], (2, 5), result)
    check("softmax", (a[:, :0],), [], (2, 0), result)
    check("softmax", (a[0, 0, ...], None), [1], (), result)


def test_softmax_does_not_overflow():
    a = np.array([-np.inf, 1000, 1000 + math.log(3)])
    check("softmax", (a,), [0, 0.25, 0.75], (3,), "float64")
    check("log_softmax", (a,), [-math.inf, math.log(0.25), math.log(0.75)], (3,), "float64")


@pytest.mark.parametrize("dtype", REALS)
def test_top_k(dtype):
    tied, distinct = sample((3, 7), dtype), np.array([[3, 0, 6, 1, 5, 2, 4]], dtype)
    for a, k, largest in itertools.product([tied, distinct, tied[:0]], [0, 1, 3, 7], [True, False]):
        sign = -1 if largest else 1
        best = [sorted(range(7), key=lambda i, r=r: sign * r[i])[:k] for r in a.tolist()]
        values, indices = np.zeros((len(a), k), dtype), np.zeros((len(a), k), np.int64)
        find_packed("top_k", np).fill(a, np.array([k]), np.array(1), largest, values, indices)
        assert indices.tolist() == best
        assert values.tolist() == [[a[r, i] for i in row] for r, row in enumerate(best)]
        assert call("top_k", a.T, k, 0, largest)[1].T.tolist() == best


def test_top_k_ranks_nan_highest_and_checks_k():
    assert call("top_k", np.array([1, np.nan, 3], ml_dtypes.bfloat16), 2)[1].tolist() == [1, 2]
    with pytest.raises(InvalidArgument, match="k is 4, but the axis has 3"):
        call("top_k", np.zeros(3), 4)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_layout_and_creation(dtype):
    a = np.array([[1, 2, 3], [4, 5, 6]], dtype)
    check("transpose", (a,), [1, 4, 2, 5, 3, 6], (3, 2), dtype)
    check("reshape", (a, np.array([3, -1])), [1, 2, 3, 4, 5, 6], (3, 2), dtype)
    check("take", (a, np.array([-1, 0]), 1), [3, 1, 6, 4], (2, 2), dtype)
    check("slice", (a, np.array([2]), None, -2, -1), [3, 1, 6, 4], (2, 2), dtype)
    check("slice", (a, 1, 1), [], (0, 3), dtype)
    check("concatenate", ((a, a[:0], a[:1]),), [1, 2, 3, 4, 5, 6, 1, 2, 3], (3, 3), dtype)
    check("assign_slice", (a, np.array(9, dtype), 1, None, 1, 1), [1, 9, 9, 4, 9, 9], (2, 3), dtype)
    assert a[0, 1] == 9
    check("zeros", (np.array([2, 0]), dtype), [], (2, 0), dtype)
    check("ones", ((), dtype), [1], (), dtype)
    check("full", (2, 7, dtype), [7, 7], (2,), dtype)
    check("eye", (2, None, 0, dtype), [1, 0, 0, 1], (2, 2), dtype)
    check("arange", (1, 6, 2, dtype), [1, 3, 5], (3,), dtype)


def test_sampling_follows_the_seed_and_the_distribution():
    first, second = (call("random.default_rng", seed) for seed in (7, np.array(7)))
    assert call("random.random", first, 3).tolist() == call("random.random", second, 3).tolist()
    assert call("random.random", first) != call("random.random", first)
    filled = np.zeros(3)
    find_packed("random.random", np).fill(np.array([7]), np.array([3]), filled)
    assert filled.tolist() == np.random.default_rng(7).random(3).tolist()

    draws = call("random.choice", first, 3, 20_000, True, np.array([0.2, 0.0, 0.8])).tolist()
    assert [draws.count(i) / 20_000 for i in range(3)] == pytest.approx([0.2, 0, 0.8], abs=0.02)
    normal = call("random.normal", first, 5.0, 2.0, 20_000)
    assert (normal.mean(), normal.std()) == pytest.approx((5, 2), abs=0.1)
    assert set(call("random.integers", first, 2, 5, 200).tolist()) == {2, 3, 4}


def test_fill_refuses_an_output_of_the_wrong_shape_or_kind():
    fill = find_packed("sum", np).fill
    with pytest.raises(InvalidArgument, match=r"gives shape \(\), but its output has shape \(2,\)"):
        fill(np.ones(2), np.zeros(2))
    with pytest.raises(TypeError, match="Cannot cast"):
        fill(np.ones(2), np.zeros((), np.int32))


def test_long_bfloat16_sums_do_not_stall():
    ones = np.ones((1024, 2), ml_dtypes.bfloat16)
    check("sum", (ones, 0), [1024, 1024], (2,), "bfloat16")
    check("mean", (ones,), [1], (), "bfloat16")
    check("var", (ones,), [0], (), "bfloat16")
    assert call("cumsum", ones)[-1] == 2048
    assert call("sum", ones, None, "float32").dtype == np.float32


def test_bfloat16_sorts_with_nan_last():
    values = np.array([3, np.nan, 1, 2, 0], ml_dtypes.bfloat16)
    assert call("sort", values)[:4].tolist() == [0, 1, 2, 3]
    assert call("argsort", values).tolist() == [4, 2, 3, 0, 1]
