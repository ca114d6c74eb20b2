"""numpy's own spelling, one expression at a time, against numpy."""

import inspect
import math
import operator

import numpy as np
import pytest

from farcall import InvalidArgument, script
from farcall_vm.kernels.library import LIBRARY, elementwise
from farcall_vm.script.spellings import GATHERED, METHODS, NOT_NUMPYS, kernel_of
from tests.support.scripts import agrees, run_cell

_rng = np.random.default_rng(0)
ARGUMENTS = {
    "m": _rng.normal(size=(3, 4)).astype(np.float32),
    "t": _rng.normal(size=(2, 3, 4)),
    "v": np.array([0.5, -2.0, 3.25, 0.5]),
    "k": np.array([2, 0, 3, 2], np.int32),
    "e": np.zeros((0, 3), np.float16),
    "z": np.array(3, np.uint8),
    "n": 2,
}

# Separated by semicolons and line ends.
EXPRESSIONS = """
m[1]; m[-1, -2]; m[1:]; m[::-1, 1::2]; m[:, None]; t[..., 0]; t[n - 1, :n]; m[:, k]; m[m > 0]
t[:, [0, 2], [1, 3]]; m[k[1]]; z[()]; m[0, z]; m[5:]; m[np.newaxis]; t[slice(1), slice(0, 3, 2)]
m.shape; m.shape[-1]; len(m); t.ndim; t.size; m.T; t.mT; (m * 1j).imag; m.real; e.T; z.shape
m.dtype == np.float32; m.dtype != v.dtype; k.dtype == "int32"; v.dtype == float; m.dtype.type(2)
m.astype(int); m.astype("float16"); m.astype(k.dtype); m.astype(np.dtype("i2")); k.astype(bool)
m.astype(dtype=np.float64, copy=False); np.astype(k, np.int8); np.float32(n); np.int8(k)
np.bool_(n)
m.reshape(2, -1); m.reshape((n, 6)); m.reshape(-1); m.reshape(*t.shape[1:]); m.reshape(n, *(3, 2))
m.reshape(4, 3, order="F"); m.reshape([4, 3]); np.reshape(t, (-1, 4)); m.reshape(m.shape[::-1])
t.transpose(); t.transpose(1, 0, 2); t.transpose((2, 0, 1)); np.transpose(t, axes=[0, 2, 1])
m.sum(); m.sum(0); t.sum(axis=(0, 2), keepdims=True); k.sum(dtype=np.int8); e.sum(axis=0); z.sum()
m.mean(axis=-1); m.std(ddof=1); m.var(0); k.mean(); m.max(1); m.min(); k.prod(); np.amax(m, axis=0)
m.argmax(); m.argmin(axis=1, keepdims=True); (m > 0).any(0); np.all(k); m.cumsum(1); k.cumprod()
m.argsort(); k.argsort(kind="stable"); np.sort(m, axis=None); np.argpartition(v, -n); k.nonzero()
m.clip(0); m.clip(max=0.5); np.clip(m, -1, 1); np.clip(k, a_min=1, a_max=2); m.round(1); v.conj()
m.flatten(); m.T.ravel(); m[:1].squeeze(); t.swapaxes(0, 1); m.take(k, axis=1); k.repeat(2)
m.copy()
m.dot(v); m.diagonal(); m.trace(); np.sort(v).searchsorted(1); m.tolist(); z.item(); k.item(1)
m @ v; t @ m.T; np.dot(m, k); np.outer(v, k); np.einsum("bij,j->bi", t, v); np.tensordot(t, m, 2)
np.einsum("ij,j", *(m, v), optimize=True); np.linalg.norm(m, axis=1, keepdims=True); np.inner(v, v)
np.linalg.solve(m @ m.T, v[:3]); np.linalg.inv(m @ m.T); np.linalg.det(m[:, :3]); np.kron(k, v)
np.where(m > 0, m, 0); np.where(k); np.where(k > 1, 1.0, n); np.maximum(m, 0); np.abs(k - 2)
np.zeros(n); np.zeros((n, 3), dtype=m.dtype); np.ones(m.shape, bool); np.full((2,), n); np.eye(n)
np.zeros_like(m); np.ones_like(k, dtype=float); np.full_like(m, 7); np.empty((0, n))
np.zeros(k[:1])
np.arange(n); np.arange(1, 9, n); np.arange(0, 1, 0.25); np.arange(z); np.arange(4, dtype="f4")
np.linspace(0, 1, 5, endpoint=False); np.tri(3, k=-1); np.identity(n, int); np.triu(m, 1)
np.diag(v)
np.array([[n, 1]]); np.array([m[0, 0], 1.0]); np.array(m, dtype=np.int64); np.asarray(n)
np.array([])
np.concatenate([m, m], axis=1); np.concatenate((k, [n])); np.stack([v, k], -1); np.vstack((m, v))
np.concatenate([m, v], axis=None); np.hstack([k, v]); np.append(k, n); np.delete(m, 1, 0)
np.split(v, 2); np.array_split(m, [1, 3], axis=1); np.tile(k, (2, 1)); np.roll(m, -1, axis=0)
np.expand_dims(m, (0, -1)); np.moveaxis(t, 0, -1); np.flip(m); np.broadcast_to(v, (n, 4))
np.pad(m, ((1, 0), (0, n))); np.pad(k, 1, constant_values=9); np.pad(v, 2, mode="reflect")
np.take_along_axis(m, m.argsort(1), axis=1); np.unique(k, return_counts=True); np.bincount(k)
np.argwhere(m > 0); np.flatnonzero(k); np.unravel_index(m.argmax(), m.shape); np.count_nonzero(k)
np.median(m, axis=0); np.percentile(v, [25, 50]); np.average(v, weights=k); np.diff(m); np.nanmax(v)
np.isclose(v, 0.5); np.allclose(m, m + 1e-9); np.array_equal(k, k); np.isin(k, [2]); np.shape(n)
np.nan_to_num(v / (k - 2), posinf=9); np.interp(v, [0, 1], [5, 7]); np.convolve(v, k, "same")
np.finfo(np.float32).min; np.finfo(m.dtype).eps; np.iinfo(k.dtype).max; np.around(v); np.mod(k, -3)
k // -2; k % -3; k / 0; k // 0; z + 255; z * 1.5; -z; ~k; k ** 2; 2 ** k; m[0, 0] * 2; k[0] + 0.5
np.exp(k, dtype=np.float32); np.divide(v, k, out=np.zeros(4), where=k != 0); np.clip(v, 0, 1, out=v)
m.sum(where=m > 0); e.max(axis=0, initial=-1); np.mean(v, where=k > 0); np.array(k, copy=True)
np.ptp(m, axis=0); np.nanargmax(v); np.cov(m); np.corrcoef(v, k); np.digitize(v, [0, 1])
np.fliplr(m); np.flipud(m); np.dstack((m, m)); np.insert(k, 1, n); np.take(v, k + 3, mode="wrap")
np.meshgrid(v, k, indexing="ij"); np.cross(m.T, v[:3]); np.linalg.svd(m, full_matrices=False)
np.linalg.qr(m); np.linalg.eigh(m @ m.T)[0]; np.linalg.pinv(m); np.fft.irfft(np.fft.rfft(m), 4)
float(m[0, 0]); int(z); bool(k[1]); abs(v); round(v[2]); min(k); max(m[0, 0], n); pow(n, 5); sum(m)
(k % 2).choose(v, -v), v; (k % 2).choose([v, k]); (k % 2).choose(*(v, -v), mode="clip"), v
m.sort(0, "stable") or m; v.sort(kind="mergesort") or v; m.sort(stable=True) or m; m.item(1, n)
m.copy(order="F").ravel("K"); m.T.copy("K").ravel("K"); m[0, 0].copy("C"); m.item(*(1, 2))
np.atleast_1d(n, m); np.arange(stop=n); np.arange(stop=7, step=n); np.linalg.pinv(m, rtol=0.5)
np.meshgrid(v, k, copy=True); np.meshgrid(v, k, copy=False, sparse=True)[0].fill(1) or v
np.nan_to_num(*(g := v / 0, False)), g; np.asarray(m.flat).fill(7) or m
math.sqrt(m.shape[1]); math.floor(v[1]); math.log(8, n); math.prod(t.shape); (1, 5, 9)[k[1]]
"""

DRAWS = """
random(); random(3); random((n, 2), dtype=np.float32); integers(10); integers(-3, 3, size=4)
integers(1, 6, (2,), np.uint8, endpoint=True); normal(); normal(v, 2.0)
normal(scale=3, size=m.shape)
standard_normal(n); uniform(-1, 1, 3); gumbel(size=2); exponential(); permutation(5); permutation(m)
shuffle(m) or m; shuffle(t, axis=1) or t; shuffle(items := [1, 2, 3, 4]) or items
integers(5, dtype=int); integers(0, 2, None, bool); integers(k + 1, dtype=int)
choice(5); choice(v, 3); choice(4, p=k / k.sum()); choice(k, size=2, replace=False, p=[0.25] * 4)
"""


def split(text):
    return [part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]


def check(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    cell = run_cell(f"def f({', '.join(ARGUMENTS)}):\n{body}", {"np": np, "math": math})
    agrees(cell["f"], *ARGUMENTS.values())


@pytest.mark.parametrize("expression", split(EXPRESSIONS))
def test_expression(expression):
    check(f"return {expression}")


@pytest.mark.parametrize("draw", split(DRAWS))
def test_draws_are_numpys_own(draw):
    check("rng = np.random.default_rng(n)", f"return (rng.{draw}), (rng.{draw}), rng.random()")


@pytest.mark.parametrize(
    "call", ["np.take(*(v, k, 0, v))", "[np.nan_to_num][0](v, False)", "np.sum(v, **dict(no=1))"]
)
def test_arguments_that_only_the_run_can_match_are_never_taken_for_others(call):
    text = f"def f(v, k):\n    try:\n        return {call}\n    except TypeError:\n        pass"
    with pytest.raises(InvalidArgument, match="or a variable, a script calls"):
        script(run_cell(text, {"np": np})["f"])(ARGUMENTS["v"], ARGUMENTS["k"])


def test_every_ufunc():
    check("return " + ", ".join(f"np.{name}(k)" for name in elementwise.UNARY.split()))
    check("return " + ", ".join(f"np.{name}(k, k[::-1])" for name in elementwise.BINARY.split()))


def positional(signature):
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, p in signature.parameters.items() if p.kind in kinds]


def numpy_signatures():
    functions = {
        name: operator.attrgetter(name)(np)
        for name in LIBRARY.keys() - {*NOT_NUMPYS, *GATHERED}
        if callable(vars(np).get(name)) or name.startswith(("linalg.", "fft."))
    }
    draws = vars(np.random.RandomState) | vars(np.random.Generator)
    functions |= {k: draws[m] for m, k in METHODS.items() if "random." in k and k not in GATHERED}
    for name, function in functions.items():
        assert "random." in name or kernel_of(function) in (name, f"numpy.{name}")
        if not isinstance(function, np.ufunc | type):
            try:
                yield name, inspect.signature(function)
            except ValueError:
                continue


def test_a_position_means_what_it_means_to_numpy():
    """Otherwise np.sum(x, 0, None, out) would take `out` for `keepdims`."""
    spelled_otherwise = {
        "clip",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "pad",
        "arange",
        "astype",
    }
    compared = 0
    for name, theirs in numpy_signatures():
        ours = LIBRARY[name].signature
        if name not in spelled_otherwise:
            assert positional(ours)[1:] == positional(theirs)[1 : len(positional(ours))], name
            assert set(list(ours.parameters)[1:]) <= set(theirs.parameters), name
            compared += 1
    assert compared > 250
