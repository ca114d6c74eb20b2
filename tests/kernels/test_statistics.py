"""The kernels that take a faster way than numpy's own, against numpy's."""

import random

import numpy as np
import pytest

from farcall_vm.kernels.registry import find_packed

DTYPES = ["float64"] * 4 + ["float32"] * 3 + ["uint8", "int16", "int64", "uint64", "float16"]


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return function(*args)
    except Exception as error:
        return type(error), str(error)


@pytest.fixture
def by_numpy(monkeypatch):
    """Gives numpy's function, and a list that grows whenever the kernel leaves its work to that."""

    def watch(name):
        original, calls = getattr(np, name), []
        monkeypatch.setattr(np, name, lambda *a, **k: calls.append(1) or original(*a, **k))
        return original, calls

    return watch


def histogram_arguments(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    size, bins = pick([0, 100, *[4096, 5000] * 6, 70_000]), pick([0, 1, 2, 7, 10, 100, 256, 999])
    dtype = np.dtype(pick(DTYPES))
    centres = [0, 0, 0, 0, 0.1, -3, 100, 1e6, 1e15, 2.0**60]
    first, span = pick(centres), pick([1, 1, 0.3, 100, 100, 255, 1e-9, 1e-40, 1e-310, 1e300, 0])
    with np.errstate(all="ignore"):
        edges = np.linspace(first, first + span, bins + 1).astype(dtype)
        a = (first + span * rng.uniform(*pick([(0, 1), (-0.2, 1.2)]), size)).astype(dtype)
        near = (
            edges
            if dtype.kind != "f"
            else [np.nextafter(edges, np.array(to, dtype)) for to in (-np.inf, np.inf)]
        )
    a[::2] = rng.choice(np.append(edges, near), len(a[::2]))
    if dtype.kind == "f" and size:
        a[-1] = pick([*[a[0]] * 9, np.nan, np.inf, -np.inf])
    a = pick([a, a[::-1], a.reshape(2, size // 2).T])
    weights = pick([None, None, rng.normal(0, 9, a.shape).astype(pick(["f8", "f4", "i4"]))])
    bounds = pick([*[None, (first, first + span)] * 5, (0, 256), (1, 0), (0, np.inf), (1,), [0, 1]])
    return a, bins, bounds, pick([None, None, False, True]), weights


def test_a_histogram_is_numpy_s_to_the_bit(by_numpy):
    (reference, calls), kernel, ours = by_numpy("histogram"), find_packed("histogram", np), 0
    for seed in range(600):
        args, before = histogram_arguments(seed), len(calls)
        found, expected = outcome(kernel, *args), outcome(reference, *args)
        ours += len(calls) == before and isinstance(found[0], np.ndarray)
        for pair in zip(found, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True, err_msg=f"seed {seed}")
    assert ours > 100


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_covariance_is_numpy_s(by_numpy):
    (reference, calls), kernel = by_numpy("cov"), find_packed("cov", np)
    shapes = [
        (0, 9),
        (9, 0),
        (1, 5000),
        (5000,),
        (4, 4, 300),
        *[(70, 65), (397, 20), (2, 2100)] * 3,
    ]
    for seed in range(80):
        pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
        m = rng.normal(100, 9, pick(shapes)).astype(pick([*DTYPES, "complex128"]))
        if m.dtype.kind == "f" and m.size:
            m.flat[7] = pick([1, 1, np.nan, np.inf])
        m, rowvar = pick([m, m[::-1], np.asfortranarray(m)]), pick([True, False])
        args = m if rowvar else m.T, None, rowvar, pick([False, False, False, True])
        found, expected = outcome(kernel, *args), outcome(reference, *args)
        if isinstance(expected, tuple):
            assert found == expected
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-11, strict=True)
            assert found.flags.c_contiguous
            assert m.dtype.kind == "c" or np.array_equal(found, found.T, equal_nan=True)
    assert len(calls) < 60
