"""Masks, copies that rearrange, thin products and solving, in native code."""

import math
import random

import numpy as np
import pytest

from tests.support.native import Trio, assert_native, compiling_everything, looped, machine_for

RNG = np.random.default_rng(0)
MASKED = ["r = a[b]", "a[b] = a[b][::-1] + a[b]", "a[~b] = a[~b].astype(np.int8)[::-1]"]


@pytest.mark.parametrize("body", MASKED)
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("float32", marks=pytest.mark.slow)])
def test_masks_of_every_length_and_density(body, dtype):
    trio = Trio(looped(body))
    for size in (0, 1, 63, 64, 65, 128, 1000):
        for share in (0, 0.1, 0.9, 1):
            a, mask = RNG.integers(0, 99, size).astype(dtype), RNG.random(size) < share
            assert trio.check(a, mask) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "is_native"),
    [
        ("r = a[::-2][b[:6]]\na[::-2][b[:6]] = r + 1", True),
        ("m, k = a.reshape(3, 4), b.reshape(3, 4)\nm[k] = -m[k]", True),
        ("b[b] = a[b] > 4", True),
        ("r = a.reshape(3, 4).T[b.reshape(4, 3)]", False),
        ("r = a.reshape(3, 4)[b.reshape(4, 3).T]", False),
        ("r = a.reshape(3, 4)[b[:3]]", False),
        ("r = a[b[::-1]]", False),
        ("a[b] = a[:8]", False),
        ("a[b] = a[:1] * 2", False),
        ("a[b] = a[:7] * 2", None),
        ("a[b] = a[b][None]", None),
        ("r = a[b[1:]]", None),
    ],
)
def test_masks_on_views_overlaps_and_wrong_sizes(body, is_native):
    # A bool may be any byte but 0.
    mask = np.array([1, 0, 2, 128, 0, 1] * 2, np.uint8).view(bool)
    left = Trio(looped(body)).check(np.arange(12.0), mask)
    assert (None if left is None else left == []) is is_native


def factors(size, count, rng):
    if count == 1:
        return (size,)
    first = rng.choice([n for n in range(1, size + 1) if size % n == 0] or [0, 2])
    return first, *factors(size // (first or 1), count - 1, rng)


def rearranged(seed):
    """Each program writes through its result, which shows whether that is a view."""
    rng = random.Random(seed)
    order, rank = tuple(rng.sample(range(3), 3)), rng.randint(1, 3)
    source = rng.choice(["a", "a[::-1]", "a[:, ::2]", "a[..., :2]", "a[:, ::-1, ::-1]"])
    view = f"{source}.transpose({order})" if rng.random() < 0.7 else source
    axis = rng.choice([None, 0, 1, -1])
    call = rng.choice([*["v.reshape(b)"] * 3, "v.ravel()", f"np.repeat(v, b[0] % 3, {axis})"])
    trio, native = Trio(looped(f"v = {view}\nr = {call}\nr += 1")), 0
    for _ in range(12):
        shape = rng.choices([0, *[1, 2, 3, 4] * 5], k=3)
        a = np.arange(math.prod(shape)).reshape(shape)
        wanted = factors(eval(view).size, rank, rng)
        native += trio.check(a, wanted) == []
    return native


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 9), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_reshaping_copies_just_where_numpy_does(seeds):
    assert sum(map(rearranged, seeds)) > 4 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "r = np.zeros((3, 4), np.int8)\nr[:] = a * 9\nb[:] = r.reshape(-1)",
        "r = np.zeros((3, 4))\nr[...] = a\na += 1\nr = r.reshape(2, 6)\nr += 1",
        "d = np.zeros((3, 4))\nd[:] = a[0]\nr = d.reshape(-1) * b",
        "d = np.zeros((3, 4))\nd[:] = a\nr = d.reshape(-1)\nr[0] = 7\nr = r, d",
        "d = np.ones((3, 4))\ne = d + 1\nd[:] = a\nr = d, e",
        "d = np.ones((3, 4))\nd[:] = d + a\ne = (d,)\nd[:] = d\nr = e",
        "d = a * 2\ne = (d,)\nd[:] = 1\nr = e",
        "r = np.zeros(2, np.uint8)\nr[:] = 256 * i",
        "r = np.zeros(2)\nr[:] = b",
    ],
)
def test_a_new_tensor_that_is_overwritten_whole(body):
    Trio(looped(body)).check(np.arange(12.0).reshape(3, 4), np.arange(12.0))


@pytest.mark.slow
@pytest.mark.parametrize("body", ["r = a @ b", "r = b.T @ a.T + 1", "b[1:] = a @ b[::-1]"])
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_thin_product_is_numpy_s_where_nothing_rounds(body, dtype):
    trio, unit = Trio(looped(body)), 1j if "complex" in dtype else 1
    for length in (257, 100_001, 0):
        a, b = (
            (RNG.integers(1, 9, (*shape, 2)) @ [1, unit]).astype(dtype)
            for shape in ((3, 4), (4, length))
        )
        b[:1, :1] = np.nan
        assert trio.check(a, b) == []


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_thin_product_is_as_accurate_as_numpy_s(dtype):
    a, b = (RNG.normal(size=(n, 8)).astype("f").view(dtype)[:, :4] for n in (3, 5000))
    with compiling_everything():
        found = machine_for(looped("r = a @ b.T")).invoke("", [a, b])[0]
    ours, theirs = (abs(each - a.astype(complex) @ b.T).mean() for each in (found, a @ b.T))
    assert ours < 1.1 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("call", ["solve(a, b)", "solve(a.T, b[::-1, 0])", "inv(a[::-1])"])
def test_solving_gives_numpy_s_bits_and_errors(call):
    trio = Trio(looped(f"r = np.linalg.{call}"))
    a, b = RNG.normal(size=(9, 9)), RNG.normal(size=(9, 4))
    assert trio.check(a, b) == trio.check(a + 1j, b) == trio.check(a[:1, :1].copy(), b[:1]) == []
    assert trio.check(a * 0, b) is trio.check(a[:5], b) is None
    for odd in (a * np.nan, a.astype(np.float32), a[:0, :0]):
        assert trio.check(odd, b[: len(odd)])


def test_an_integer_s_exponent_may_vary():
    trio = Trio(looped("r = a ** (b + i)"))
    assert_native(trio.function, -3, 38)
    for base, exponent in [(3, 39), (0, 0), (1, 64), (-1, 2**62), (5, -1), (0, -1), (-2, 62)]:
        trio.check(base, exponent)
