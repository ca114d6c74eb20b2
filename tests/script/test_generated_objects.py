"""Random programs that also have dicts, sets, objects, generators, `try` and `print`."""

import numpy as np
import pytest

from tests.script import test_generated as plain
from tests.support.scripts import run_cell

# The new sorts: a dict, an object, a namedtuple (p) and a set. "{k}" is a key, "{g}" gives vectors
# lazily, and "{e}" may raise.
EXPRESSIONS = {
    "n": """
        {o}.size; {o}.gain; {p}.T; len({d}); sum({s}); len(f"{{{N}}}".split(".")); safely({n})
    """,
    "v": """
        {d}["a"]; {d}.get({k}, {v}); {d}.setdefault({k}, {v}); {o}.v; {o}.view; {o}.step({v})
        {p}.v; {p}[0]; next({g}); {f}({v}, **dict(k={n})); first(**{d}); ({o} + 1).v
    """,
    "d": """
        {{"a": {v}}}; dict({d}, b={v}); {{**{d}, {k}: {v}}}; ({d} | {d}); {d}.copy(); {o}.table
        {{k: e[::-1] for k, e in {d}.items()}}; dict(zip("ab", {g})); copy.deepcopy({d})
    """,
    "o": """
        Box({v}); Crate({v}, size={n}); Box({v}, table={d}); ({o} + {n}); {o}.me(); copy.copy({o})
        ({o} if {b} else {o}); [{o}, {o}][{i} % 2]; replace({o}, v={v}); min({o}, {o})
    """,
    "p": "Pair({v}, {n}); Pair(*{p}); {p}._replace(v={v}); Pair(**{p}._asdict())",
    "s": "{{1, {i}}}; ({s} | {s}); ({s} - {{{i}}}); {{k % 3 for k in {s}}}; set(range({i}))",
    "g": """
        iter({t}); rows({m}); iter({o}); map({f}, {t}); (e for e in {l}); iter({d}.values())
        chain({g}, {l}[:2]); both({g}, {v})
    """,
    "f": "{o}; {o}.step; partial(poke, k={n}); partial({f})",
    "b": """
        ({k} in {d}); ({i} in {s}); isinstance({o}, Crate); isinstance({n}, int | np.floating)
        ({O} is {O})
    """,
    "k": "'a'; 'b'; 'c'; 'AB'[{i} % 2].lower()",
    "e": "1 // bool({b}); {v}[{i} + 2]; {d}[{k}]; check({b}, {v}); list(rows({m}, {i})); {v} / 0",
}
STATEMENTS = """
    {D} = {d}; {D}[{k}] = {v}; {D}["a"] *= -1; {d}["a"][{i}] = 5; {D}.update({d}); {D}.pop("b", 0)
    {O} = {o}; {O}.v = {v}; {O}.v[{i}] = 6; {O}.size += 1; {o}.v *= -1; {O}.gain = {n}; {P} = {p}
    {V}, {N} = {p}; {p}.v[{i}] = 7; {S} = {s}; {S}.add({i}); {S} -= {s}; print({n}, {v}, {k})
    {L} = list({g})[:3]; {o}.step({v}); {O}.table = {d}; {L} = [e for e, _ in zip({g}, "ab")]
"""
PRELUDE = """
import copy
from collections import namedtuple
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

Pair = namedtuple("Pair", "v T")

@dataclass
class Box:
    v: np.ndarray
    size: float = 1
    table: dict = field(default_factory=lambda: {"a": np.ones(3)})

    def step(self, v, k=1):
        self.size, old, self.v = k, self.v, v
        return old

    def me(self):
        return self

    @property
    def view(self):
        return self.v[::-1]

    @property
    def gain(self):
        return 2 * self.size

    @gain.setter
    def gain(self, value):
        self.size = value / 2

    def __call__(self, v, k=0):
        return self.step(v) + k

    def __add__(self, n):
        return type(self)(self.v + n)

    def __lt__(self, other):
        return self.size < other.size

    def __iter__(self):
        yield self.v
        yield self.view

class Crate(Box):
    def step(self, v, k=2):
        v[2] = 8
        return super().step(v, k)

class Failed(ValueError):
    pass

def check(is_fine, v):
    if not is_fine:
        raise Failed(v)

def safely(n):
    try:
        return 6 // int(n != 0)
    except ZeroDivisionError:
        return -1

def first(a, **others):
    return a

def rows(m, failing=None):
    for at, row in enumerate(m):
        check(at != failing, row)
        yield row

def both(items, last):
    yield from items
    yield last
"""


class Writer(plain.Writer):
    statements = plain.STATEMENTS + STATEMENTS
    sorts = "nvmtldopsf"
    parameters = plain.Writer.parameters + ", d0, o0: Box, p0, s0"
    start = (*plain.Writer.start, "d1, o1, p1, s1 = {'a': m0[0]}, Crate(v1), Pair(v0, 1), {2}")

    def choices(self, sort):
        return plain.options(f"{plain.EXPRESSIONS.get(sort, '')}; {EXPRESSIONS.get(sort, '')}")

    def statement(self, level, in_loop):
        if level < 2 and self.random.random() < 0.12:
            return self.guarded(level + 2, in_loop)
        return super().statement(level, in_loop)

    def guarded(self, level, in_loop):
        lines = ["try:", *self.block(level, in_loop, 1), self.fill("    {e}")]
        if self.random.random() < 0.3:
            lines[-1:] = ["    with np.errstate(divide='raise'):", f"    {lines[-1]}"]
        lines += self.block(level, in_loop, 1)
        if self.random.random() < 0.5:
            lines += ["except Failed as error:", "    error.args[0][1] = 9"]
        lines += ["except (LookupError, ArithmeticError, Failed) as error:"]
        lines += ["    log.append(type(error).__name__)", *self.block(level, in_loop, 1)]
        for clause in ("else:", "finally:"):
            if self.random.random() < 0.4:
                lines += [clause, *self.block(level, in_loop and clause == "else:", 1)]
        return lines


def compare(seed, namespace):
    box, pair = namespace["Box"](np.arange(3.0)), namespace["Pair"](np.ones(3, "f4"), 2)
    args = *plain.arguments(seed), {"a": np.array([2, 0, 1])}, box, pair, {0, 1}
    return plain.compare(Writer(seed), args, namespace)


@pytest.mark.slow
def test_generated_programs_agree_with_python():
    namespace = run_cell(plain.PRELUDE + PRELUDE)
    assert sum(compare(seed, namespace) for seed in range(30)) > 20
