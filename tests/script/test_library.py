"""The whole of numpy's library, and scipy.special, against the plain function."""

import inspect
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import farcall
from farcall_vm.kernels import registry
from farcall_vm.kernels.library import LIBRARY, special
from farcall_vm.script.left_out import LEFT_OUT, why_left_out
from farcall_vm.script.spellings import METHODS, called_kernel
from tests.support.scripts import agrees, run_cell, run_plainly

# The release whose functions were gone through. A later one may have more, which are refused.
REVIEWED = (2, 4)

_rng = np.random.default_rng(0)
ARGUMENTS = {
    "m": _rng.normal(size=(3, 4)).astype(np.float32),
    "s": _rng.normal(size=(3, 3)) + 3 * np.eye(3),
    "t": _rng.normal(size=(2, 3, 4)),
    "v": np.array([0.5, -2.0, 3.25, 0.5]),
    "g": np.array([[1.0, np.nan, 3.0], [-4.0, 5.0, np.inf]]),
    "k": np.array([2, 0, 3, 2], np.int32),
    "n": 2,
}

# A function for each line, which returns these expressions and then its arguments.
EXPRESSIONS = """
np.add.reduce(m); np.add.reduce(t, (0, 2)); np.maximum.reduce(m, axis=1, keepdims=True)
np.logical_or.reduce(m > 1); np.multiply.reduce(k, None); np.add.reduce([v, k]); np.add.reduce(n)
np.logaddexp.reduce(m, 1); np.subtract.reduce(k, 0, np.int8); np.fmax.reduce(g, initial=2)
np.maximum.accumulate(m, axis=1); np.add.accumulate(v, out=v); np.add.reduceat(m, [0, 2], 1)
np.add.at(v, k, 1); np.maximum.at(m, ([0, 0], k[:2]), v[:2] + 9); np.negative.at(k, [1, 2, 2, 2])
np.multiply.outer(v, k, out=np.zeros((4, 4))); np.ldexp.outer(v, k); np.add.outer(k, k, dtype="f4")
np.add(k, 0.5, out=k, casting="unsafe"); np.exp(k, v, where=k > 0); np.spacing(k, dtype=np.float32)
np.bitwise_count(k); np.ldexp(v, k); np.logaddexp2(m, v); np.nextafter(m, 0); np.fix(v); np.modf(v)
np.frexp(m); np.divmod(k, 3); np.vecdot(m, m, axis=0); np.matvec(m, v); np.vecmat(v, m.T); np.i0(v)
np.isposinf(g); np.isneginf(g); np.iscomplex(v * 1j); np.isreal(v); np.sinc(m); np.angle(v + 1j, 1)
np.real_if_close(v + 0j); np.unwrap(v * 3); np.unwrap(k, period=4); np.array_equiv(v, [v, v])
np.select([v < 0, v > 1], [v, k], 7); np.packbits(m > 0, 1); np.unpackbits(k.astype("u1"), count=9)
np.nan_to_num(g, True).sum(); np.nan_to_num(g, copy=False, nan=-1, posinf=9)
np.sum(m, 0, None, v); np.mean(t, axis=0, out=m); np.argmax(m, 0, np.zeros(4, int)); m.max(0, v)
np.sum(m, 1, None, None, True); m.std(0, None, None, 1); np.var(m, correction=1, where=m > -1)
np.all(m > 0, where=m > -0.1); np.any(m > 0, 0, where=m < 0); np.nanmax(g, initial=7, where=g < 4)
np.cumsum(k, out=v); np.dot(s, s.T, out=np.zeros((3, 3))); np.outer(v[:3], k, m); np.round(t, 1, t)
np.take(m, k, 1, m); np.concatenate([k[:2], k[:2]], out=v); np.stack([v, v, k], out=m, axis=0)
np.einsum("ij->j", s, out=v[:3]); np.einsum("i,i", k, k, dtype=float); np.trace(t, out=v)
np.diff(v, prepend=0); np.diff(m, 1, 0, m[:1], m[1:]); np.diff(k, append=[n]); np.ediff1d(v, 1, 2)
np.gradient(m); np.gradient(v, 0.5); np.gradient(m, 2, v.cumsum(), edge_order=2); np.trapezoid(m, v)
np.nanprod(g); np.nanstd(g[:, :2], 0); np.nanvar(g[0], ddof=1); np.nanmedian(g, 1); np.nancumsum(g)
np.nancumprod(g, 1); np.cumulative_sum(k, include_initial=True); np.cumulative_prod(m, axis=1)
np.quantile(v, 0.3, method="lower"); np.nanquantile(g[0], [0.5]); np.nanpercentile(g[:, :2], 50, 0)
np.percentile(v, 40, weights=k, method="inverted_cdf"); np.average(m, 1, k, True)
np.median(m, 0, v); np.pad(k, 1, "median"); np.vander(v, 3); np.fft.hfft(v); np.linalg.eigh(s, "U")
np.cov(m, bias=True); np.cov(m, ddof=0, fweights=k); np.corrcoef(m, dtype=np.float32)
np.histogram(m); np.histogram(v, [-2, 0, 4], weights=k); np.histogram(t, "auto", density=True)
np.histogram2d(v, k, 3); np.histogramdd(m.T, (2, 1, 2)); np.histogram_bin_edges(v, n, (0, 1))
np.lexsort((v, k)); np.sort_complex(v); np.searchsorted(v, 1, sorter=v.argsort()); np.union1d(k, v)
np.sort(np.unique_values(k)); np.unique_all(k); np.unique_counts(k); np.unique_inverse(k)
np.setdiff1d(k, [0]); np.setxor1d(k, [1, 2]); np.intersect1d(k, [3, 2], return_indices=True)
np.unique(g, equal_nan=False); np.isin(k, [2], assume_unique=False, invert=True); v.partition(n)
np.fill_diagonal(m, 7); np.put(v, [0, 9], [8, 9], mode="clip"); np.putmask(k, k > 0, [5, 6])
np.place(s, s < 1, [0, -1]); v.put(1, 4); np.fill_diagonal(t[0].T, v[:3], wrap=True)
np.choose(k % 2, [v, k]); (k % 2).choose([5, 6]); np.compress(k > 0, m, 1); m.compress(k > 0, 1)
np.extract(m > 0, m); np.resize(k, (3, n)); np.block([[s, m], [k[:3], v]]); np.diagflat(k, 1)
np.rot90(m); np.rot90(t, -1, (1, 2)); np.rollaxis(t, 2); np.atleast_3d(m); np.matrix_transpose(t)
np.hsplit(m, n); np.vsplit(m, [1]); np.dsplit(t, 2); np.unstack(m, axis=1); np.unstack(k)
np.broadcast_arrays(m, v, n); np.broadcast_shapes(m.shape, (n, 1, 1)); np.trim_zeros(k[1:], "f")
windows(v, n); windows(m.T, (2, 2)); windows(t[::-1, 1:, ::2], 2, axis=0); np.flip(m=m, axis=0)
np.pad(v, 2, "mean", stat_length=n); np.pad(k, 2, "linear_ramp", end_values=9)
np.pad(v, 2, "reflect", reflect_type="odd"); np.hstack([k, k], dtype="f4"); np.row_stack([v, v])
np.zeros((2, 3), order="F").ravel("K"); np.array(m, order="F").ravel("K"); np.asarray(k, copy=True)
np.asfortranarray(m).ravel("K"); np.asanyarray([n]); np.asarray_chkfinite(v); np.ndarray((0, n))
np.linspace(0, 1, 3, True, True); np.linspace(v, k, 3, axis=1); np.geomspace(1, 8, 4)
np.logspace(0, n, 3, base=2); np.hanning(5); np.hamming(n); np.bartlett(4); np.blackman(3)
np.kaiser(4, 2.5); np.fromiter((x * x for x in k), float); np.fromiter(range(9), int, count=n)
np.mgrid[:n, 0:1:3j]; np.ogrid[:n, 1:4]; np.ogrid[:3]; np.indices((n, 3)); np.indices([2], sparse=1)
m[np.ix_([0, 2], k)]; np.ix_(*[k, k > 0]); np.r_[v, 0, 1:4, [n]]; np.r_["0,2", v, k]; np.r_[0:1:3j]
np.c_[v, k]; np.c_[m, s]; m[np.s_[1:, ::n]]; t[np.index_exp[0]]; np.meshgrid(v, k, sparse=True)
np.diag_indices(n); np.diag_indices_from(s); np.tril_indices(3, -1); np.triu_indices(2, m=4)
np.tril_indices_from(m); np.triu_indices_from(s, 1); np.unravel_index(k, (2, 2), order="F")
np.ravel_multi_index((k, k), (3, 3), mode=("clip", "wrap")); list(np.ndenumerate(m.T))
list(np.ndindex(n, 3)); list(np.ndindex(m.shape)); list(np.ndindex(n)); list(np.ndindex())
list(np.ndindex(*t.shape)); m.flat[5]; m.T.flat[1::n]; t.flat[k]; list(m.T.flat); len(t.flat)
np.array(m.T.flat); k.flat == 2; sum(k.flat); m.nbytes; k.itemsize; v.dtype.itemsize; v[0].nbytes
np.issubdtype(m.dtype, np.floating); np.issubdtype(k.dtype, np.inexact); np.issubdtype("f4", float)
np.zeros(1, np.result_type(m, k, 1.0)); np.zeros(1, np.result_type(np.int8, n)); np.isscalar(v[0])
np.zeros(1, np.promote_types(k.dtype, "f2")); np.zeros(1, np.min_scalar_type(300)); np.isscalar(v)
np.can_cast(k.dtype, np.int8); np.can_cast(v, "f4", "same_kind"); np.isdtype(k.dtype, "integral")
np.iterable(n); np.iterable(v); np.iscomplexobj(v * 1j); np.isrealobj(v)
np.interp(v, k, v, period=5); math.ulp(n)
np.correlate(v, k, "full"); np.cross(s, s.T, axis=0); np.polyfit(k, v, 1); np.polyval(v, m)
np.polyfit(k, m.T, 1, full=True); np.polyfit(k, v, 1, w=k + 1, cov=True); np.poly(v); np.roots(v)
np.polyadd(v, k[1:]); np.polysub(v, k); np.polymul(v, k); np.polydiv(v, k[2:]); np.polyder(v, n)
np.polyint(v, 2, k[:2]); np.linalg.eig(s); np.linalg.eigvals(s); np.linalg.eigvalsh(s, "U")
np.linalg.slogdet(s); np.linalg.svdvals(m); np.linalg.cond(s, 1); np.linalg.lstsq(m.T, v, None)
np.linalg.matrix_power(s, -n); np.linalg.matrix_rank(m); np.linalg.matrix_norm(t, ord=1)
np.linalg.vector_norm(t, axis=(0, 1)); np.linalg.multi_dot([s, m, v]); np.linalg.outer(v, k)
np.linalg.cross(s, s.T); np.linalg.vecdot(m, v); np.linalg.trace(t); np.linalg.diagonal(t, offset=1)
np.linalg.tensorinv(s, 1); np.linalg.tensorsolve(s, v[:3]); np.linalg.tensordot(t, m, axes=2)
np.linalg.matmul(m, v); np.linalg.matrix_transpose(t); np.linalg.cholesky(s @ s.T, upper=True)
np.linalg.pinv(m, 0.5); np.linalg.qr(m, "r"); np.linalg.svd(s, hermitian=True)
np.fft.fft2(m); np.fft.ifft2(t, (2, 2)); np.fft.rfft2(m, norm="ortho"); np.fft.irfft2(m)
np.fft.fftn(t); np.fft.ifftn(t, axes=[0]); np.fft.rfftn(t); np.fft.irfftn(t); np.fft.ihfft(v, 6)
np.fft.fftfreq(4, 0.1); np.fft.rfftfreq(n); np.fft.fftshift(m, 1); np.fft.ifftshift(t)
np.fft.fft(v, out=np.zeros(4, complex)); np.fft.irfft(v, 4, out=v)
math.acosh(n); math.asinh(n); math.atanh(0.5); math.cbrt(n); math.degrees(n); math.radians(n)
math.erfc(v[0]); math.exp2(n); math.frexp(9.0); math.fsum(x for x in v); math.gamma(v[0])
math.isqrt(99); math.lgamma(9); math.modf(v[2]); math.dist(v, k); math.lcm(4, 6); math.ldexp(3, n)
math.nextafter(n, 0); math.remainder(7, n); math.isclose(n, 2.1, rel_tol=0.1); math.factorial(30)
math.perm(5); math.perm(5, n); math.perm(n, 10**9); math.comb(10**9, 10**9 - n); math.comb(n, 5)
np.eye(2, 3, order="F").ravel("K"); m.astype(float, order="F").ravel("K"); np.repeat(n, k[0])
np.trim_zeros(m * (k > 0)[::-1], "f", axis=0); np.vecdot(m, m, keepdims=True); m.repeat(k, 1)
np.einsum("ij,j->ij", m, v, dtype="f4", casting="unsafe", order="F").ravel("K"); np.repeat([1], 2)
np.fft.ihfft(v, out=np.zeros(3, complex)); special.zeta(k + 2, 1, v); np.repeat(v[:0], [])
np.histogram(m.flat); np.r_[m.flat, 1]; np.fill_diagonal(s, v.flat); np.nanstd(m.T.flat)
k.flat > 2; k.flat >= 2; k.flat < 2; k.flat <= 2; np.float32("1.5")
special.softmax(m); special.softmax(m, axis=1); special.log_softmax(t, -1); special.expit(m, out=m)
special.logsumexp(m); special.logsumexp(m, 1, v, True, True); special.psi(v); special.jn(n, v)
special.sinc(v); special.softplus(m); special.zeta(n); special.zeta(3, k); special.polygamma(k, 1.5)
special.multigammaln(k + 3, n); special.lambertw(v, k); special.factorial(k); special.perm(5, k)
special.comb(k[:1], 2); special.comb(4, k, repetition=True)
"""

DRAWS = """
beta(1, k + 1); binomial(k[:1], 0.5); binomial(k.reshape(2, 2), 0.5); bytes(3); chisquare(n, 2)
dirichlet(k + 1, n); f(2, 3); gamma(abs(m), 2); geometric(0.3, 2); hypergeometric(5, 4, k)
laplace(v); logistic(size=n); lognormal(sigma=n); logseries(0.5); multinomial(k, [0.2, 0.8])
multivariate_hypergeometric(k, 3, method="count"); multivariate_normal(v[:3], s @ s.T, size=n)
negative_binomial(3, 0.5); noncentral_chisquare(2, 3); noncentral_f(2, 3, 4); pareto(n); power(n)
permuted(m, axis=1); permuted(v, out=v); poisson(k); rayleigh(size=1); spawn(n)[1].random()
standard_cauchy(2); standard_exponential(n, np.float32, "inv"); standard_gamma(k + 1); zipf(n)
standard_t(3, (n, 1)); triangular(-3, v, 4); vonmises(0, 1); wald(1, 2); weibull(n)
shuffle(t, -1); shuffle(t[:, :0]); shuffle(m.T)
random(out=v); standard_normal(dtype=np.float32, out=m); standard_gamma(2, out=t)
"""
LEGACY_DRAWS = """
rand(); rand(n, 3); randn(*m.shape); randint(5); randint(1, 9, size=n); random_sample(n); shuffle(m)
shuffle(t[:, :0]); shuffle(k); shuffle(t.T)
normal(1, 2, n); uniform(size=2); choice(v, 2, replace=False); permutation(4); poisson(3); random(2)
"""

# Statements, between bars.
WRITES = """
m.flat[::5] = 0 | s.T.flat[1] += n | k.flat[[0, 1]] = v[:2] * 2 | t[0].flat[:] = [1, 2]
s.flat[:4] = v.flat
np.rot90(m)[0] = 1 | np.hsplit(s, 3)[1][:] = 2 | np.unstack(t)[1][0] = 3 | np.atleast_3d(v)[0] = 4
np.matrix_transpose(m)[0] = 1 | np.trim_zeros(k)[0] = 7 | np.rollaxis(t, 1)[0] = 2
np.linalg.matrix_power(s, 1)[0] = 1 | np.polyder(v, 0)[0] = 2 | np.real_if_close(m)[0] = 3
w = windows(v, n) | v[1] = 9 | m[0, :3] = w.sum(1)
a, b = np.broadcast_arrays(v, m) | v[0] = 9 | t[0] = a
d = np.linalg.diagonal(s) | s += 1 | v[1:] = d
for at, x in np.ndenumerate(k): |     k[-1] += x + at[0]
"""


def function_of(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    names = {"np": np, "math": math, "special": scipy.special}
    names["windows"] = np.lib.stride_tricks.sliding_window_view
    return run_cell(f"def f({', '.join(ARGUMENTS)}):\n{body}", names)["f"]


def check(*lines, result="None"):
    agrees(function_of(*lines, f"return ({result}), m, s, t, v, g, k"), *ARGUMENTS.values())


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines())
def test_expressions(line):
    parts = [p for p in line.split("; ") if "row_stack" not in p or hasattr(np, "row_stack")]
    check(result=", ".join(parts))


@pytest.mark.parametrize(
    ("maker", "line"),
    [("default_rng", line) for line in DRAWS.strip().splitlines()]
    + [("RandomState", line) for line in LEGACY_DRAWS.strip().splitlines()],
)
def test_draws(maker, line):
    draws = ", ".join(f"rng.{draw}" for draw in line.split("; "))
    check(f"rng = np.random.{maker}(n)", result=f"{draws}, rng.random()")


@pytest.mark.parametrize("maker", ["default_rng", "RandomState"])
def test_seeds(maker):
    seeds = "n", "k[0]", "k[:1]", "k", "[n]", "(n, 1)"
    check(result=", ".join(f"np.random.{maker}({seed}).random()" for seed in seeds))


@pytest.mark.parametrize("program", WRITES.strip().splitlines())
def test_writes_through_views(program):
    check(*program.split(" | "))


@pytest.mark.parametrize(("inputs", "outputs"), special.UFUNCS)
def test_scipys_ufuncs(inputs, outputs):
    operands = ", ".join(["n", "n + 1", "v[0]", "v[2] / 9", "v[0] / 4"][:inputs])
    names = [name for name in special.UFUNCS[inputs, outputs].split() if name in dir(scipy.special)]
    check(result=", ".join(f"special.{name}({operands})" for name in names))


def test_a_process_without_scipy_refuses_at_load(monkeypatch):
    script = farcall.script(function_of("return special.erf(v) if n else v"))
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    registry._built_in.cache_clear()
    reason = r"scipy\.special\.erf needs scipy .* farcall\[scipy\]"
    with farcall.local() as session, pytest.raises(farcall.NotFound, match=reason):
        session.load(script)


def public_functions():
    for module in (np, np.linalg, np.fft):
        for name in module.__all__:
            if callable(function := getattr(module, name)) and not isinstance(function, type):
                yield f"{module.__name__}.{name}", function


def assert_none_missed(missed, module, reviewed):
    if missed and tuple(map(int, module.__version__.split(".")[:2])) > reviewed:
        pytest.skip(f"{module.__name__} {module.__version__} has added {missed}")
    assert missed == []


def test_each_of_numpys_functions_is_supported_or_left_out_for_a_reason():
    found = {name: (called_kernel(f), why_left_out(f)) for name, f in public_functions()}
    assert len(found) > 400
    assert [name for name, answers in found.items() if all(answers)] == []
    missed = [name for name, answers in found.items() if not any(answers)]
    draws = inspect.getmembers(np.random.Generator, callable)
    missed += [name for name, _ in draws if name[0] != "_" and name not in METHODS]
    assert_none_missed(missed, np, REVIEWED)


def test_each_of_scipys_ufuncs_is_supported():
    ufuncs = inspect.getmembers(scipy.special, lambda value: isinstance(value, np.ufunc))
    missed = [name for name, ufunc in ufuncs if name[0] != "_" and not called_kernel(ufunc)]
    if scipy.__version__.startswith("1.17."):  # Earlier releases have some that have since gone.
        assert missed == []
    assert len(ufuncs) - len(missed) > 220


def test_each_kernel_that_a_gpu_leaves_to_numpy_has_an_example():
    words = set(re.findall(r"\w+", EXPRESSIONS + DRAWS + LEGACY_DRAWS))
    words |= {*" ".join(special.UFUNCS.values()).split(), "partition_over", "meshgrid_views"}
    on_host = [name for name, kernel in LIBRARY.items() if kernel.on_gpu == 0]
    assert [name for name in on_host if name.rpartition(".")[2] not in words] == []


def test_the_manual_lists_what_is_left_out():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/kernels.md").read_text()))
    assert set(" ".join(LEFT_OUT.values()).split()) - words == set()


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("np.load('weights.npy')", "cannot reach files; pass the data in"),
        ("np.random.randn(3)", "global generator"),
        ("np.random.seed(0)", "global generator"),
        ("np.ndarray(3, float, v)", "np.ndarray takes"),
        ("np.median(v, None, None, True)", "overwrite_input"),
        ("np.sqrt.reduce(v)", "function of two arguments"),
        ("np.divmod(v, 2, where=k > 0)", "where"),
        ("special.erf(v, where=k > 0)", "where"),
        ("special.factorial(n, exact=True)", "exact"),
        ("[np.load][n](k)", "cannot call np.load"),
    ],
)
def test_refusals(expression, reason):
    with pytest.raises(farcall.InvalidExecutable, match=reason):
        farcall.script(function_of(f"return {expression}"))


@pytest.mark.parametrize(
    "expression",
    [
        "np.add.at(v, k + 2, 1)",
        "np.fill_diagonal(v, 0)",
        "np.linalg.eig(m)",
        "np.sum(m, 0, out=v[1:])",
        "list(np.ndindex(-n))",
        "np.matrix_transpose(v)",
        "np.asarray_chkfinite(g)",
        "m.flat[12]",
    ],
)
def test_the_error_is_numpys(expression):
    function = function_of(f"return {expression}")
    with pytest.raises((ValueError, IndexError)) as expected:
        run_plainly(function, *ARGUMENTS.values())
    with pytest.raises(farcall.ExecutionError, match=re.escape(str(expected.value))):
        farcall.script(function)(*ARGUMENTS.values())


def test_windows_on_an_argument_do_not_outlive_it():
    script = farcall.script(function_of("return windows(v, n)"))
    arguments = ARGUMENTS | {"v": np.arange(3.0)}
    with farcall.local() as session:
        kept = session.load(script).options(keep=True)(**arguments)
        arguments["v"][:] = 9
        assert kept.numpy().tolist() == [[0, 1], [1, 2]]
