"""Writes behave as in numpy, except that they never reach the caller or a constant."""

import tracemalloc

import numpy as np
import pytest

from farcall import ExecutionError, InvalidExecutable, script
from tests.support.machines import load
from tests.support.scripts import agrees, run_cell

HELPERS = """
def clear(a):
    a[0] = 0

def first(items):
    return items[0]

def same(*values):
    return values

@script
def linked_identity(a):
    return a

@script
def linked_clear(a):
    a[0] = 0
    return a

W = np.arange(6.0).reshape(2, 3)
LAYERS, LOG, PAIR = [W, W + 1], [], (W, 1)
"""


def function_of(text):
    lines = "".join(f"    {line}\n" for line in text.split(" | "))
    return run_cell(f"{HELPERS}\ndef f(x, pair):\n{lines}    return x, pair, y")["f"]


def arguments():
    return np.arange(6.0).reshape(2, 3) + 1, (np.ones(2), [np.full(2, 5.0)])


WRITES = """
x[0] = 9 | y = x[:, ::-1] | y[1, :2] += 100
y = x.T | y[2] *= -1
y = x.reshape(-1) | y[x.ravel() > 2] = 0
y = x.T.reshape(-1) | y[0] = -1
y = x[[0, 0]] | y += 1 | x[[0, 0], 1] += 1
y = x[0, 0] | y += 1
y = x | x = x + 1 | y -= 1
y = x | x[1:] = x[:-1] | x[..., None][0] = 3
y = np.asarray(x) | y.fill(2)
y = x.astype(float, copy=False) | y /= 2
y = np.array(x, copy=None) | np.add(y, 1, out=y, where=y > 2)
y = x.clip(0, 2, out=x)
y = np.random.default_rng(0).shuffle(x.T)
y = x[::-1] | y.sort(axis=0)
y = np.add(x, 1, out=x) | np.exp(y[0], y[0]) | np.maximum(y, 5, out=y)
y = x[0] | np.copyto(y, 0, where=y > 1) | np.put_along_axis(x, np.array([[2], [0]]), -1, axis=1)
for y in x: |     y += 1
for i, (y, _) in enumerate(zip(x, x)): |     y[i] = 0
for y in reversed(x): |     y *= 2
y, _ = x | y[0] = 0
_, *y = x | y[0][0] = 0
y = np.split(x, 2) | y[1] += 1
y = list(x) | y.pop()[1] = 0
y = [row for row in x] | y[0][0] = 0
y = [] | y.append(x) | y[0][0] = 0
y = [0] | z = y | z[0] = x | first(y)[0] = 0
y = [] | y += [x] | y.copy()[0] -= 1
y = [[]] | y[0].extend((x,)) | y[0][0] *= 2
y = () | y += (x,) | y[0][0] = 0
y = ((x,) * 2)[1] | y += 1
y = x if len(x) else None | y += 1
y = None or x | y += 1
y = np.zeros(3) | for _ in range(2): |     y += 1 |     y = x
y = clear(x)
y = clear(*(x[1],))
y = [clear][0](a=x)
y = first(same(x)) | y += 1
y = (lambda: x)() | y += 1
y = (lambda a=x: clear(a))()
y = (lambda *a: clear(a[1]))(1, x)
y = [np.transpose][0](x) | y += 1
y = [np.negative][0](x, x)
y = [np.negative][0](x, out=x)
y = np.negative(*(x, x))
y = np.zeros(1) | def swap(): |     nonlocal y |     y = x | swap() | y += 1
y = pair[0] | y += 1
y = pair[1] | y.append(3)
y = pair[1][0] | y[0] = 0
y, _ = pair + () | y += 1
y = linked_identity(x) | y += 1
y = linked_identity(x) | x += 1
z = x + 1 | y = linked_identity((z,)) | z += 1
y = linked_identity(W) | y += 1
y = linked_clear(x)
z = x + 1 | y = linked_clear(z), z
y = W.copy() | y += 1
y = W[np.array([1])] | y += 1
y = W[0, 0] | y += 1
y = W[1][2] | y += 1
y = W | y = y + 1 | y += 1
_, y = PAIR | y += 1
y = PAIR | y += (2,)
y = LAYERS[:1] | y.append(1)
""".strip().splitlines()


@pytest.mark.parametrize("text", WRITES)
def test_writes_act_on_a_copy_as_they_would_in_numpy(text):
    agrees(function_of(text), *arguments())


@pytest.mark.parametrize(
    "text",
    [
        "W[0] = x[0]",
        "y = W | y += x",
        "y = W.T[1:, 0] | y.fill(0)",
        "y = x | if len(x): |     y = W[0] | y *= 2",
        "for y in W: |     y -= 1",
        "for y in LAYERS: |     y -= 1",
        "LAYERS[len(pair) - 1][0] = 1",
        "np.exp(x, out=W)",
        "clear(W)",
        "LOG.append(x)",
    ],
)
def test_a_write_to_a_captured_value_is_refused(text):
    with pytest.raises(InvalidExecutable, match=r"line \d+: this changes (W|LAYERS|LOG)\b.*\.copy"):
        script(function_of(text + " | y = 0"))


def test_a_write_that_depends_on_the_run_cannot_change_a_constant():
    compiled = script(function_of("y = W[len(pair) - 1] | y += 1"))
    with pytest.raises(ExecutionError, match=r"(?s)read-only.*y \+= 1"):
        compiled(*arguments())


@pytest.mark.parametrize(
    "text",
    [
        "y = x + 1 | y[0] += 1",
        "x = x * 2 | x += 1 | y = 0",
        "y = np.zeros(3) | y += x[0] | y[0] = x[0, 0] | y[1] += pair[0][0]",
        "y = 0 | for row in x: |     y += row.sum()",
        "y = [] | y.append(x) | y += pair",
        "y = x.copy() | clear(y)",
    ],
)
def test_an_argument_that_is_only_read_is_not_copied(text):
    x, pair = arguments()
    x.setflags(write=False)
    compiled = script(function_of(f"given = x | {text} | x = given"))
    assert np.shares_memory(load(compiled).invoke("f", [x, pair])[0], x)


def peak_bytes(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_dead_values_are_freed():
    @script
    def chain(n):
        a = np.ones(n, np.uint8)
        b = a[::-1].copy()
        if b[0]:
            c = np.roll(b, 1)
        d = np.roll(c, 1)
        return np.roll(d, 1)[0]

    chain(1)
    assert peak_bytes(chain, 10**6) < 2.1 * 10**6


def test_arithmetic_reuses_the_memory_of_intermediate_results():
    def polynomial(x, row):
        return ((x * 2 + 1) * x - row) / np.float32(3)

    compiled, x = script(polynomial), np.ones((500, 500), np.float32)
    compiled(x, x[0])
    assert peak_bytes(compiled, x, x[0]) < 1.1 * x.nbytes
    for row in (x[0].astype(np.float64), x[None], 1j, np.float64(2), [1] * 500):
        agrees(polynomial, x, row)


def test_memory_that_something_else_refers_to_is_not_reused():
    def shared(x):
        a, b, c = x + 1, x + 2, x + 3
        view, held, again = a[0], (b,), c
        return a * 2, b * 2, c * 2, view, held, again, (x.T + 1) * x, (x > 0) * 1 / 2

    agrees(shared, np.ones((200, 200)))


def test_a_million_steps_take_constant_memory():
    @script
    def count(x, steps):
        total = 0
        for i in range(steps):
            total += i % 3
            if i % 1000 == 0:
                x = x + 1
        return x[0], total

    x = np.zeros(1000)
    assert count(x, 10**6) == (1000, 999_999)
    assert peak_bytes(count, x, 10**5) < 4 * x.nbytes


def test_equal_captured_arrays_stay_separate():
    empty = np.zeros(2), np.zeros(2)

    @script
    def store(cache):
        cache[0][0] = 1
        return cache

    def caller():
        return store(empty), store((empty[1], empty[1]))

    agrees(caller)

    def defaulted(cache=empty):
        cache[0][0] = 1
        return cache

    with pytest.raises(InvalidExecutable, match="this changes the default of cache"):
        script(defaulted)
