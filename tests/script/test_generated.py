"""Random programs, run by Python and as scripts."""

import copy
import io
import random
from contextlib import redirect_stdout

import numpy as np
import pytest

import farcall
from tests.support.scripts import assert_same, run_cell, run_plainly

# A variable's first letter gives its sort: number, vector, matrix, tuple, list or function.
# "{v}" is any expression of that sort, "{V}" a variable, and "{b}" a test.
EXPRESSIONS = {
    "n": """
        2; -3; 0; 1.5; True; ({n} + {n}); ({n} - {n}); ({n} * {n} % 7); ({n} // 2); ({n} % -3)
        ({n} / 4); abs({n}); {v}[{i}]; {m}[{i}, {i}]; {v}.sum(); {m}.max(); {v}.argmax(); len({l})
        ({n} if {b} else {n}); ({n} and {n}); ({n} or {n}); min({n}, {n}); np.float32({n})
        ({n} < {n})
        sum(k * {n} for k in range(3)); {m}.shape[0]; ({N} := {n}); rng.integers(5); halve({n})
    """,
    "v": """
        ({v} + {v}); ({v} * {n} % 9); ({n} - {v}); ({v} // 2); {v}[::-1]; {m}[{i}]; {m}[:, {i}]
        {m}.sum(axis={i} % 2); ({m} @ {v} % 5); np.where({v} > {n}, {v}, {n}); {v}[[2, 0, 0]]
        {v}.astype(np.float32); {v}.copy(); np.maximum({v}, {n}); {t}[0]; {l}[-1]; {f}({v})
        {f}({v}, k={n}); {f}(*{t}[:1]); ({v} if {b} else {v}); {m}.reshape(-1)[{i} % 3 :: 3]
        poke({v}); poke(k={n}, v={v}); linked({v}); np.asarray({v}); (W + 0); np.roll({v}, {i})
    """,
    "m": """
        {m}.T; {m}[::-1]; ({m} + {v}); ({m} * {n} % 5); np.stack([{v}, {v}, {v}]); {m}.copy()
        ({v}[:, None] - {v}); {m}.reshape(3, 3); np.sort({m}, axis=0); {m}[[1, 2, 1]]
    """,
    "t": "({v}, {v}); {t}[::-1]; ({t} + {t})[1:3]; (*{t}[1:], {v}); tuple({m})[1:]",
    "l": "[{v}]; list({t}); [*{m}]; {l}[-2:]; [r for r in {m}]; ({l} + [{v}])[-3:]",
    "f": "poke; linked; (lambda a, k={n}: a + k); (lambda a, k=0: {V}); ({f} if {b} else {f})",
    "b": """
        {n} < {n}; {n} <= {n} < {n}; (not {b}); ({b} and {b}); ({b} or {b}); ({v} > {n}).any(); {n}
        ({n} in (0, 2)); all(e > {n} for e in {v})
    """,
    "i": "0; 1; -1; 2; (len({l}) % 3); {v}.argmin()",
}
STATEMENTS = """
    {N} = {n}; {V} = {v}; {M} = {m}; {T} = {t}; {L} = {l}; {F} = {f}; {N} += {n}; {N} //= 2
    {V} += 1; {M} *= -1; {V}[{i}] = {n}; {V}[1:] = {v}[:2]; {M}[{i}] = {v}; {M}[{m} > {n}] = 0
    {M}[:, {i}] -= 1; {T}[0][{i}] = 4; {L}[0][{i}] += 1; {L}.append({v}); {L}[-1] = {v}
    {V}, {V} = {v}, {v}; {V}, {V} = {t}; {V}, *{L} = {m}; {N}, {N} = {N}, {N}; {V} = {V} = {v}
    {v}.sort(); np.negative({v}[::-1] * 0, out={v}, ); log.append({n}); log.append({v}); {f}({v})
"""
PRELUDE = """
W = np.array([1, -2, 3], np.int16)

def halve(n):
    return n if abs(n) < 2 or abs(n) > 99 or n != n else halve(n // 2) + 1

def poke(v, k=1):
    v[0] = k
    return v

@script
def linked(v, k=1):
    if k > 1:
        v[1] = 0
    return v
"""


def options(text):
    return [part.strip() for part in text.replace("\n", ";").split(";") if part.strip()]


class Writer:
    statements = STATEMENTS
    sorts = "nvmtlf"  # those that have variables
    parameters = "n0, v0, m0, t0, l0"
    start = (
        "log, fuel, rng, f0, f1 = [], [], np.random.default_rng(1), poke, linked",
        "n1, v1, m1, t1, l1 = 2, np.arange(3), np.eye(3), (v0, m0[1]), [np.ones(3)]",
    )

    def __init__(self, seed):
        self.seed = seed
        self.variables = [f"{sort}{number}" for sort in self.sorts for number in (0, 1)]
        self.result = f"return log, {', '.join(self.variables[:-2])}"
        self.random = random.Random(seed)
        self.depth = 0
        self.may_assign = True

    def choices(self, sort):
        return options(EXPRESSIONS[sort])

    def __getitem__(self, sort):
        leaf = self.depth > 2 or self.random.random() < 0.35
        if sort.isupper() or (leaf and sort in self.sorts):
            return f"{sort.lower()}{self.random.randrange(2)}"
        choices = self.choices(sort)
        return self.fill(choices[0] if leaf else self.random.choice(choices))

    def fill(self, template):
        if ":=" in template and not self.may_assign:
            return "1"
        # Python allows no := in a comprehension's source, and a default's is kept simple.
        outer, self.depth = self.may_assign, self.depth + 1
        self.may_assign = outer and " for " not in template
        text = template.format_map(self)
        self.may_assign, self.depth = outer, self.depth - 1
        return text

    def block(self, level, in_loop, count=None):
        count = count or self.random.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(level, in_loop)]

    def statement(self, level, in_loop):
        roll = self.random.random()
        if level > 2 or roll < 0.68:
            return [self.fill(self.random.choice(options(self.statements)))]
        if roll < 0.73:
            leave = self.random.choice(["break", "continue"]) if in_loop else self.result
            return [self.fill("if {b}:"), f"    {leave}"] if in_loop or level == 1 else ["pass"]
        if roll < 0.77 and level == 0:
            body = self.block(2, False)
            shared = f"    nonlocal {', '.join(self.variables)}"
            return ["def inner():", shared, *body, "inner()"]
        if roll < 0.87:
            head, inner = ["if {b}:"], in_loop
        else:
            inner = True
            head = self.random.choice(
                [
                    ["for {N} in range({i}, 3):"],
                    ["for {V} in {m}:"],
                    ["for {N}, {V} in enumerate({t}):"],
                    ["while len(fuel) < 9 and {b}:", "    fuel.append(0)"],
                ]
            )
        lines = [*map(self.fill, head), *self.block(level + 1, inner)]
        if self.random.random() < 0.4:
            lines += ["else:", *self.block(level + 1, in_loop)]
        return lines

    def program(self):
        lines = [*(f"    {line}" for line in self.start), *self.block(0, False, 8)]
        return "\n".join([f"def f({self.parameters}):", *lines, f"    {self.result}"])


def arguments(seed):
    rng = np.random.default_rng(seed)

    def tensor(*shape):
        dtype = rng.choice(["int8", "int32", "int64", "float16", "float32", "float64"])
        return rng.integers(-4, 5, shape).astype(dtype)

    return [3, -1.5][seed % 2], tensor(3), tensor(3, 3), (tensor(3), tensor(3)), [tensor(3)]


def compare(writer, args, namespace):
    """Says whether the program ran to its end."""
    text = writer.program()
    function = run_cell(text, namespace)["f"]
    try:
        compiled = farcall.script(function)
        try:
            with redirect_stdout(io.StringIO()) as said:
                expected = run_plainly(function, *args)
        except Exception:
            with pytest.raises(farcall.Error):
                compiled(*args)
            return False
        before = copy.deepcopy(args)
        with redirect_stdout(io.StringIO()) as printed:
            assert_same(compiled(*args), expected)
        assert printed.getvalue() == said.getvalue()
        assert_same(args, before, "the arguments")
    except BaseException as error:
        error.add_note(f"seed {writer.seed}:\n{text}")
        raise
    return True


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_generated_programs_agree_with_python(seeds):
    namespace = run_cell(PRELUDE)
    finished = sum(compare(Writer(seed), arguments(seed), namespace) for seed in seeds)
    assert finished > 0.7 * len(seeds)
