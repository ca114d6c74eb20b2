"""Where CuPy differs from numpy, a script on a GPU gives numpy's result or error."""

import numpy as np
import pytest

import farcall
from tests.support.gpus import emulated_only, real_only
from tests.support.scripts import assert_same, run_cell, run_plainly

pytestmark = pytest.mark.gpu

ARGUMENTS = {
    "m": np.float32([[3, -1, 2], [0, 7, -4]]),
    "v": np.float32([2, -0.5, 8]),
    "k": np.array([2, 0, 2]),
    "z": np.array(1),
    "n": 2,
}

# One program a line, with its statements between bars.
RESULTS = """
old = v[0] | v[0] = 0 | return old, v
v[0], v[1] = v[1], v[0] | m[0, 0], m[1, z] = m[1, z], m[0, 0] | return v, m
best = v[0] | best += v[2] | return best, v
total = v.sum() | other = total | total += 1 | return total, other
a, b, *c = v | items = list(v) | v[:] = 0 | return a, b, c, items
pairs = list(zip(v, k)) | top, ordered = max(v), sorted(v) | v.fill(0) | return pairs, top, ordered
seen, row = [], [1, 2, 3] | row += v | seen.extend(v) | v.fill(0) | return seen, row
seen = [] | for y in v: |     v[2] = y |     seen.append(y) | return seen, list(reversed(v))
view = v[0, ...] | v[0] = 5 | alias = z | z += 1 | return view, alias
return m.astype(np.float64, casting="safe"), k.astype(np.float32, casting="same_kind")
return np.insert(k, 1, n), np.insert(m, k[:1], 9, axis=1), np.delete(v, k)
return m + [1, 2, 3], [1, 2, 3] * k, np.concatenate((k, [n])), np.isin(k, [2]), np.isin(z, k)
return np.where([True, False, True], m, [1, 2, 3]), np.stack([v, [1, 2, 3]]), np.dot(m, (1, 2, 3))
return m.sum(where=m > 0), m.max(axis=0, initial=2.5), np.take(v, k + 3, mode="wrap")
np.add(v, 1, out=v, where=k > 0) | np.copyto(m, v, where=m < 0) | return v, m
return k.item(1), m.item((1, 2)), round(v.sum()), round(v[1], z), f"{v[0]:.1f} {v}"
return np.split(k, k[:1]), np.split(v, k[0] + 1), np.pad(v, z), np.pad(v, k[:2]), np.roll(v, z)
return np.partition(v, z)[z], np.repeat(v, k), np.array([v[0], v.max()]), np.kron(300, v)
return sum([v, np.asarray([1, 2, 3])]), sum(row for row in m), np.asarray([1, 2, 3]) * v
return np.allclose(v, v), np.array_equal(v, k), np.digitize(v, [9, 3, 0]), k ** k
return np.percentile(np.where(k, v, np.nan), 0), np.quantile(v, k / 2), np.var(m, dtype=int)
v[k] = [1, 2, 3] | np.put_along_axis(m, k[None], v[None], 1) | return v, m
v[k[:2]] = v[1:] | np.copyto(k[1:], k[:2]) | m[:, 1:] += m[:, :2] | return v, k, m
b = m.astype("bfloat16") | return np.where(m > 0, b, b[0]), np.tril(b), b @ b.T, b.cumsum()
alias = m | m @= np.eye(3, dtype="f4")[::-1] | return alias
return v[(k - 3).astype(np.uint64)], v[k - 3], m[..., k], m[[1], k], m[m[:, 0] > 0, k]
"""
ERRORS = """
return v[k + 1]
return m[:, -k - 2]
return m[k]
return m[..., [3]]
return m[None, m[:, 0] > 0, k + 1]
return v[z + 2, ...]
return v[np.uint8([3])]
v[k + 1] = 0
m[0, k + 1] += 1
return np.take(v, k + 1)
return v.take([3])
return np.take_along_axis(m, k[None] + 1, 1)
np.put_along_axis(m, k[None] + 1, 0, 1)
return np.delete(v, k + 1)
return m.astype(int, casting="safe")
return k ** -z
return np.power(k, -k)
k[0] = np.nan
return np.nanargmax(v * np.nan)
return np.quantile(v, v)
return np.digitize(v, v)
return m @ None
return m + k[:2]
k @= np.eye(3)
"""
# No tensor of these visits the host.
ON_THE_GPU = """
return m + [1, 2, 3], np.concatenate((k, [n])), np.isin(k, [2]), np.where(k > 0, m, [1, 2, 3])
return softmax(m), log_softmax(m), m.astype("f8", casting="safe")
v[k[:2]] = v[1:] | m[m > 0] = 0 | m[0] = n | return m[:, k], np.take(v, k), m @ m.T, m / m.sum()
return np.split(m, k[0] + 1, 1), np.pad(m, z), np.partition(m, z), m.argsort(), m**2, k**2
"""


def function_of(program):
    names = {"np": np, **{name: farcall.packed(name) for name in ("softmax", "log_softmax")}}
    body = "".join(f"    {line}\n" for line in program.split(" | "))
    return run_cell(f"def f({', '.join(ARGUMENTS)}):\n{body}", names)["f"]


def run(session, program, target="cuda"):
    return session.load(farcall.script(function_of(program)), target)(*ARGUMENTS.values())


@pytest.mark.parametrize("program", RESULTS.strip().splitlines())
def test_the_result_is_numpys(gpu_session, program):
    assert_same(run(gpu_session, program), run_plainly(function_of(program), *ARGUMENTS.values()))


def assert_same_error(session, program):
    messages = []
    for target in ("cuda", "llvm"):
        with pytest.raises(farcall.ExecutionError) as caught:
            run(session, program, target)
        messages.append(str(caught.value).splitlines()[0])
    assert messages[0] == messages[1]


@pytest.mark.parametrize("program", ERRORS.strip().splitlines())
def test_the_error_is_numpys(gpu_session, program):
    assert_same_error(gpu_session, program)


@real_only
@pytest.mark.parametrize("name", ["inv", "cholesky"])
def test_a_singular_matrix_is_refused(gpu_session, name):
    assert_same_error(gpu_session, f"return np.linalg.{name}(np.outer(k, k * 0.0))")


@pytest.mark.parametrize("view", ["np.broadcast_to(v, (2, 3))", "m.diagonal()", "v.ravel('K')"])
def test_a_write_through_a_view_is_never_lost(gpu_session, view):
    program = f"view = {view} | view[0] = 5 | return m, v"
    try:
        found = run(gpu_session, program)
    except farcall.ExecutionError as error:
        assert "read-only" in str(error)
    else:
        assert_same(found, run_plainly(function_of(program), *ARGUMENTS.values()))


@emulated_only
@pytest.mark.parametrize("program", ON_THE_GPU.strip().splitlines())
def test_only_single_numbers_come_to_the_host(gpu_session, program):
    from emulated_cuda.runtime import downloads

    vm = gpu_session.load(farcall.script(function_of(program)), "cuda").options(keep=True)
    downloads.clear()
    vm(*ARGUMENTS.values())
    assert max(downloads, default=0) <= 8
