"""Random programs of loops, views and overlapping writes, run in all three ways."""

import random

import numpy as np
import pytest

from tests.support.native import Trio
from tests.support.scripts import run_cell

# The sorts: an integer, any number, a vector of n, a matrix of n by n, a test, an index, a slice.
# "{v}" is any expression of a sort, and "{V}" a variable. "{w}" and "{x}" are views to write to.
EXPRESSIONS = {
    "k": "1; 2; -1; n; ({k} + {k}); ({k} - 1); ({k} * {k}); ({k} // 2); ({k} % 3); len({v}); big",
    "s": """
        2; -0.5; {k}; {k}; ({s} + {s}); ({s} * {s}); ({s} - {s}); ({s} / 4); abs({s}); {v}[{i}]
        {m}[{i}, {i}]; {m}[{i}][{i}]; ({s} if {b} else {s}); max({s}, {s}); min({s}, 1); z; z[()]
        ({v} > {s}).sum(); {m}.astype(np.int8).max(); pick({s}, {s}); np.float32({s}); ({s} < {s})
        (({v} > 0) * 3) @ ({v} < 2); ({s} and {s}); np.argmax({v}); {v}.argmin()
        box.s; alias.double; table["s"]; table.get("none", {s}); pair.s; at_least({s}); safely({k})
    """,
    "v": """
        {w}; {w}; ({v} + {v}); ({v} * {s}); ({s} - {v}); ({v} / 2); -{v}; abs({v}); {v}[::-1]
        np.where({v} > {s}, {v}, {s}); np.maximum({v}, {v}); {v}.copy(); {v}.astype(np.float32)
        ({m} > {s}).sum(axis=0); ({m} != {v}).any(axis=-1); {m}[{i}]; twice({v}); np.zeros(n)
        ({v} // 2); ({v} ** 2); np.ones_like({v}); ({v} + {v}[:1]); (TABLE[:n] * {v})
        np.fmax({v}, {v}); np.clip({v}, -1, 2); {v}[({v} > 0) * -1]; {v}[TABLE[3 : n + 3]]
        np.full(n, {s}); np.array([{s}, {s}])[TABLE[:n] % 2]; np.flip({v}); box.swap({v})
        {m}.T.ravel()[:n]; np.repeat({v}, 2)[n:]; (({v} > 0) * 1j + (TABLE[:n] < 2)).imag
    """,
    "m": """
        {x}; {x}; ({m} + {v}); ({m} * {s}); ({m} - {m}); ({v}[:, None] - {v}); {m}.copy(); {m}.T
        np.outer({v}, {v}); np.minimum.outer({v}, {v}); twice({m}); {m}.reshape(n, -1)
        ({m} + ({m} < 1).sum(1, keepdims=True)); np.where({v} < {m}, 1, {m})
        (np.expand_dims(({m} > 0) * 1, 1) @ ({m} < 1))[:, 0]
    """,
    "w": """
        {V}; {V}[::-1]; {M}[{i}]; {M}[:, {i}]; {M}[::-1, {i}]; {V}[...]; {V}[None][0]; box.v; pair.v
    """,
    "x": "{M}; {M}[::-1]; {M}[:, ::-1]; {M}.T; {M}[..., :]; np.flip({M}, 0); {M}.swapaxes(0, -1)",
    "b": "{s} < {s}; {k} == {k}; (not {b}); ({b} and {b}); ({b} or {b}); ({v} > {s}).all(); {s}",
    "i": "0; -1; 0; -1; ({k} % n); (-1 - {k} % n)",
    "l": ":; 1:; :-1; ::2; ::-1; {k}:; :{k}; {k}:{k}; {k}::-2; {k}:{k}:-1; 2:1",
}
STATEMENTS = """
    {K} = {k} % 5; {S} = {s}; {S} = {S} + {s}; {V} = {v}; {M} = {m}; {V}, {V} = {V}, {v}; {V} += 1
    {w}[:] = {v}; {w}[{i}] = {s}; {w}[1:] = {v}[:-1]; {w}[:-1] += {w}[1:] > 0; {w}[{l}] = {s}
    {x}[:] = {m}; {x}[1:, :-1] = {m}[:-1, 1:]; {x}[{l}, {l}] *= 2; {x}[{l}] = {v}; {M} *= {m} > 0
    {M}[{i}, {i}] -= 1; {M}[:, {i}] = {v}; {V}[{v} > {s}] = 1; poke({w}, {i}); z[...] = {s}
    {w}[::2] = {w}[: (n + 1) // 2]; np.negative({W}, out={V}); t = {v}[{l}]; t = {m}[{l}, {l}]
    t = ({v}, {s}); {w}[: n // 2] = {w}[1::2]; {S} = {V}[{k}]; big = big * 3; z += 1
    t = [{s}, {V}]; box.s = {s}; alias.v = {v}; box.s += 1; table["s"] = {s}; table["v"] = {v}
    {V} = table["v"]; pair = Pair({v}, {s}); {V}, {S} = pair; box, other = other, box
    {S} = depth(2) if {b} else {s}; t = {m}[{m} > {s}]; {w}[v0 > 0] = {v}[v0 > 0]
"""
PRELUDE = """
from collections import namedtuple
from functools import partial

TABLE, Pair = np.arange(-3, 40, dtype=np.int16), namedtuple("Pair", "v s")

class Box:
    def __init__(self, v, s):
        self.v, self.s = v, s

    @property
    def double(self):
        return 2 * self.s

    def swap(self, v):
        old, self.v = self.v, v
        return old

def depth(n):
    return n and 1 + depth(n - 1)

def safely(k):
    try:
        return 6 // k
    except ZeroDivisionError:
        return 0.5

def twice(a):
    return a + a

def pick(a, b):
    if a > b:
        return a
    return b

def poke(v, i):
    for _ in range(2):
        v[i] += 1

at_least = partial(pick, b=0.5)
"""
START = [
    "k0, k1, s1, t, fuel, other, pair = 0, 1, 0, None, 6, Box(v1, 2), Pair(v0, s0)",
    "box = alias = Box(v0.copy(), s0)",
    "table = {'s': 1, 'v': v1}",
]
RESULT = (
    "return k0, k1, s0, s1, v0, v1, m0, m1, t, z, big, "
    "box.v, box.s, other.v, other.s, *pair, *table.values()"
)
LOOPS = [
    "for {K} in range(2):",
    "for {K} in range({k} % 4, -1, -1):",
    "for {K} in reversed(range(n)):",
    "for {V} in {m}[:3]:",
    "for {K}, {S} in enumerate({v}[:3]):",
    "while (fuel := fuel - 1) > 0 and {b}:",
]


def options(text):
    return [part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.depth = 0

    def __getitem__(self, sort):
        leaf = self.depth > 2 or self.random.random() < 0.3
        if sort.isupper() or (leaf and sort in "ksvm"):
            return f"{sort.lower().replace('w', 'v')}{self.random.randrange(2)}"
        choices = options(EXPRESSIONS[sort])
        return self.fill(choices[0] if self.depth > 2 else self.random.choice(choices))

    def fill(self, template):
        self.depth += 1
        text = template.format_map(self)
        self.depth -= 1
        return text

    def block(self, level, in_loop):
        count = self.random.randint(1, 3) + 2 * (level == 0)
        return [f"    {line}" for _ in range(count) for line in self.statement(level, in_loop)]

    def statement(self, level, in_loop):
        roll = self.random.random()
        if level > 1 or roll < 0.65:
            return [self.fill(self.random.choice(options(STATEMENTS)))]
        if roll < 0.7 and in_loop:
            return [
                self.fill("if {b}:"),
                "    " + self.random.choice(["break", "continue", RESULT]),
            ]
        if roll < 0.77:
            arms = self.block(level + 1, in_loop), self.block(level + 1, in_loop)
            return [self.fill("if {b}:"), *arms[0], "else:", *arms[1]]
        if roll < 0.84:
            before, after, handler, last = (self.block(2, False)[:1] for _ in range(4))
            risk = self.fill(self.random.choice(["    {S} = {V}[{k}]", "    {K} = 3 // ({k} % 2)"]))
            caught = "except (IndexError, ZeroDivisionError):"
            return ["try:", *before, risk, *after, caught, *handler, "finally:", *last]
        return [self.fill(self.random.choice(LOOPS)), *self.block(level + 1, True)]

    def program(self):
        start = "\n".join(f"    {line}" for line in START)
        body = self.block(0, False)
        if self.random.random() < 0.6:
            body = ["    for _ in range(2):", *(f"    {line}" for line in body)]
        return "\n".join(["def f(n, big, s0, v0, v1, m0, m1, z):", start, *body, f"    {RESULT}"])


def arguments(seed, n):
    rng = np.random.default_rng(seed)
    dtypes = rng.choice(["int8", "int32", "int64", "float32", "float64", "float64"], 5)

    def tensor(dtype, *shape):
        numbers = rng.integers(-4, 5, shape).astype(dtype)
        if seed % 5 == 0:
            odd = np.nan if numbers.dtype.kind == "f" else np.iinfo(dtype).min
            numbers[numbers == 3] = odd
        return numbers

    shapes = [(n,), (n,), (n, n), (n, n), ()]
    tensors = [tensor(dtype, *shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    return n, [3, 3, 2**62][seed % 3], [3, -1.5][seed % 2], *tensors


def compare(seed, namespace):
    """The number of calls that ended well in native code. Later ones meet more general code."""
    text = Writer(seed).program()
    trio, native = Trio(run_cell(text, namespace)["f"]), 0
    for n in random.Random(seed).sample([0, 1, 2, 3, 4, 5, 9, 37], 3):
        try:
            native += trio.check(*arguments(seed, n)) is not None and trio.ran_natively
        except BaseException as error:
            error.add_note(f"seed {seed}, n = {n}:\n{text}")
            raise
    return native


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.timeout(600)
def test_generated_programs_agree_with_the_translation_and_numpy(seeds):
    namespace = run_cell(PRELUDE)
    assert sum(compare(seed, namespace) for seed in seeds) > 1.2 * len(seeds)
