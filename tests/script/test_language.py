"""Each function below is run by Python and as a script, on each set of arguments."""

import math
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.scripts import agrees

V = np.array([3.0, -1.5, 0.0, 2.0], np.float32)
M = np.arange(12).reshape(3, 4) - 4
CASES = []


def case(*calls):
    """Each call is a tuple of arguments, or a single argument."""

    def register(function):
        for number, call in enumerate(calls or [()]):
            args = call if isinstance(call, tuple) else (call,)
            CASES.append(pytest.param(function, args, id=f"{function.__name__}-{number}"))
        return function

    return register


@case((7, 2), (-7, 2), (7.5, -2), (V, 2), (M, -3), (np.int8([100, -7]), 3), (2, V))
def operators(a, b):
    return a + b, a - b, a * b, a / b, a // b, a % b, a**2, -a, +a, abs(a), divmod(a, b), a < b


@case(V)
def generator_expressions_are_read_item_by_item(x):
    def step():
        x[0] += 1
        return x

    offsets = [0]
    offsets.extend(offsets[-1] + size for size in (1, 2, 3))
    sum(([row] for row in x[None]), [])[0][1] = 7  # noqa: RUF017
    mixed = sum((term for term in (1, True, 0.1, 1e16, -1e16, x[0], 2)), start=3)
    return offsets, sum(step() for _ in range(3)), mixed, sum(k for k in ()), sum(k for k in M)


@case(np.ones(600, "bfloat16"))
def bfloat16_rounds_as_in_numpy(x):
    return x.sum(), np.mean(x), x.cumsum(), np.sum(x, dtype=np.float32)


@case(V, V * 1j, V > 0, 2, 1j)
def the_conjugate_method_may_give_its_receiver(x):
    y = x.conj() if np.ndim(x) else x.conjugate()
    y *= False
    return x, y


@case(V)
def ranking_by_key(scores):
    beams = [(score // 2, np.array([token, 0])) for token, score in enumerate(scores)]
    best = sorted(beams, key=lambda beam: abs(beam[0]), reverse=True)[:3]
    beams.sort(key=lambda beam: -beam[0], reverse=True)
    max(scores[None], key=len)[0] = min(scores, key=int)
    first = min(reversed(range(4)), key=lambda token: scores[token] ** 2 > 1)
    return best, beams, first, max(-3, 2, 3, key=abs), sorted((s for s in scores), key=None)


@case((12, 10), (M, 3), (np.uint8([200, 3]), 1), (True, False))
def bits(a, b):
    return a & b, a | b, a ^ b, a << b, a >> b, a == b, a != b, a <= b, a >= b, a > b


@case(V, V.astype(np.float16), V.astype("bfloat16"), np.int8([1, 2]), np.array([True, False]))
def python_numbers_are_weak(x):
    n = len(x) * 2 + 1
    return x * 2.5, x + n, x / n, x + np.float64(1), x * np.int64(2), x * math.sqrt(n), x * 1j


@case(70)
def integers_do_not_overflow(n):
    return 2**n, 2**n // 3**20, 2**-2, 1 / 3, 10 // -3, round(2.5), round(2.675, 2), int(-1.9)


@case((1, 2), (V, M))
def assignment(a, b):
    a, b = b, a
    c = d = a
    (e, f), [g] = (c, d), [b]
    h: int = 3
    first, *middle, last = a, b, c, h
    *none, only = (h,)
    a, b = pair = b, a
    return a, b, e, f, g, first, middle, last, none, only, pair


@case(5)
def assignment_order(n):
    items, i = [0, 0, 0], 0
    i, items[i] = 2, n
    total = n + (n := n * 2) + n
    return items, total, [(y := k * n) + y for k in range(3)], y


@case(6, V, np.array(3), M)
def augmented(x):
    y = x
    y += 2
    y *= 3
    y -= 1
    y //= 2
    y **= 2
    y %= 7
    return x, y


@case(-3, 0, 4, 40, np.array([40]))
def branches(n):
    if n < 0:
        kind = "negative"
    elif n == 0:
        return None
    elif not n > 10 and n % 2 == 0:
        kind = "small"
    else:
        kind = "large"
    return kind, 1 if n > 5 else (2.0 if n else V)


@case((0, 5), (3, 0), (0.0, ()), (np.array([2]), np.array([0])), (None, "x"))
def logic_gives_operands(a, b):
    return a and b, a or b, not a, a and b or 7, a is None, b is not None  # noqa: RUF021


@case(0, 2, 9)
def short_circuits(n):
    seen = []

    def note(value):
        seen.append(value)
        return value

    checks = 0 < note(n) < note(5) <= note(6), n == 0 or note(10 // n) > 1
    found = any(note(k) > n for k in range(5)), all(note(k) < n for k in range(5))
    return checks, found, seen, n in (2, 3), n not in [0], n in M


@case(0, 1, 27)
def while_loops(n):
    steps = 0
    while n > 1:
        steps += 1
        if steps > 50:
            break
        if n % 2:
            n = 3 * n + 1
            continue
        n //= 2
    else:
        steps = -steps
    while True:
        n += 1
        if n % 5 == 0:
            break
    return n, steps


@case(M, M[:0], V)
def for_loops(x):
    out = []
    for row in x:
        for k in range(3, -1, -2):
            if k == 1 and row.sum() > 0:
                break
            out.append(row * k)
        else:
            out.append(None)
    for name, (a, *b) in (("p", (1, 2)), ("q", (3,))):
        out.append((name, a, b))
    for i, (row, k) in enumerate(zip(x, reversed(range(2)), strict=False), start=1):
        out.append(row + i * k)
    return out, i if len(x) else -1


@case(3)
def loop_variables(n):
    items = [1]
    for i in range(n):
        i += 10
        n = 0
    for item in items:
        if item < 4:
            items.append(item + 1)
    return i, n, items


@case(((1, 2.0, V, "a"),))
def tuples(t):
    joined = (*t[1:], 5, *t[:1]) + t[::-2] + (0,) * 2
    return joined, t[-1], len(t), (), (t,), t[:2] == (1, 2), t[:2].index(2.0), tuple(M)


@case([4, 1], [])
def lists(items):
    alias = items
    items.append(7)
    items += [2, 9]
    items.extend(k for k in (5, 6))
    items.insert(0, items.pop())
    items[1], items[2:4] = 3, [8]
    del items[0]
    copy = items.copy()
    copy.sort()
    copy.reverse()
    return alias, copy, sorted(items, reverse=True), min(items), max(*items, 1), sum(items, 1)


@case(M)
def comprehensions(x):
    k = 100
    grid = [[v * k for v in row if v % 2] for row in x]
    flat = [k + j for k in range(3) if k for j in range(k)]
    a, b = (row.max() for row in x[:2])
    pairs = list(zip(x, range(3), strict=True))
    return grid, flat, k, a, b, sum(v * v for v in x), list(zip(*pairs, strict=True)), [*x[0]]


def affine(x, scale=2, /, shift=0.5, *, weights=V):
    return x * scale + shift * weights


def gather(first, *rest, last=-1):
    return first, rest, last


@case(V)
def calls(x):
    args = (x, 3)
    return (
        (affine(x), affine(x, 3, 1), affine(x, shift=2), affine(x, weights=x, shift=1)),
        (affine(*args), affine(*args, weights=1), affine(*args[:1], *args[1:], 4)),
        (gather(1), gather(1, 2, 3, last=4), gather(*args), gather(*args[:1], last=x)),
    )


@case(V, (V, 4), (V, 4, None))
def entry_defaults(x, n=2, bias=V, *, dtype=np.float16, act=np.tanh, axes=(0,)):
    return act(x * n).astype(dtype).sum(axes), bias


def is_even(n):
    return n == 0 or is_odd(n - 1)


def is_odd(n):
    return n != 0 and is_even(n - 1)


@case(0, 9)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2) + is_even(n)


@case(V)
def closures(x):
    count = 0

    def bump(by=1):
        nonlocal count
        count += by
        return count

    def make(k):
        def inner(y, z=k * 2):
            return y * k + z + x + bump()

        return inner

    triple, late = make(3), [lambda: i for i in range(3)]  # noqa: B023
    early = [lambda i=i: i for i in range(3)]
    x = x + 1
    return triple(x), make(2)(1, z=0), bump(by=10), [f() for f in late + early], count


def twice(function, x, *options):
    return function(function(x, *options), *options)


@case((V, True), (V, False))
def functions_are_values(x, flag):
    def power(y, n):
        return 1 if n == 0 else y * power(y, n - 1)

    chosen = np.tanh if flag else affine
    total = np.sum if flag else np.max
    return twice(chosen, x), twice(power, x, 2), twice(lambda y: -y, x), total(x, keepdims=True)


Layer = namedtuple("Layer", "weight activation")
LAYERS = [Layer(M.T * 0.1, np.tanh), Layer(M * 0.2, lambda y: np.maximum(y, 0))]
CONFIG = SimpleNamespace(
    sizes={"hidden": 4, "out": 2}, debug=False, hook=None, scale=np.float32(0.5)
)
TABLE, WINDOW, STEPS = [5, 6, 7], slice(1, None), range(1, 4)


@case((V, "out"))
def captures(x, key):
    if CONFIG.debug:
        print(x)
    if CONFIG.hook is not None:
        CONFIG.hook(x)
    for weight, activation in LAYERS:
        x = activation(x @ weight)
    total = CONFIG.scale
    for step in STEPS:
        total += TABLE[step - 1]
    part = TABLE[WINDOW]
    part.append(CONFIG.sizes["hidden"] + CONFIG.sizes[key])
    return x, total, part, LAYERS[0].weight.shape, np.pi, -np.inf, math.e


@case(V)
def local_names_for_modules(x):
    import numpy

    linalg, single = numpy.linalg, np.float32
    limits = np.finfo(single)
    return linalg.norm(x), single(3), limits.eps


@case(3, 2.5, V)
def strings(x):
    return f"{x} {x!r} {len('ab'):03d} {{}}" + str(x), "a" < "b", "abc"[1:]


@case(True)
def bound_on_some_paths(flag):
    if flag:
        value = 1
    spare = V
    del spare
    return value


@case(V)
def mean(x):
    """It has the name of a kernel that it calls."""
    return x.mean()


@pytest.mark.parametrize(("function", "args"), CASES)
def test_a_script_gives_what_python_gives(function, args):
    agrees(function, *args)


def test_keywords_reach_the_entry():
    agrees(entry_defaults, x=V, axes=None, bias=1)
