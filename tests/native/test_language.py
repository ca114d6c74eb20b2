"""Objects, dicts and `try` do not keep a loop from native code."""

import functools
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from farcall_vm.objects.nested import with_instances, with_records
from tests.support.native import Trio, compiling_everything, machine_for, names, spans_of
from tests.support.scripts import assert_same

Point = namedtuple("Point", "x y")
TURNS = 50


@dataclass
class Spring:
    k: float
    x: np.ndarray
    t: float = 0

    @property
    def stiffness(self):
        return 2 * self.k

    def __call__(self, i):
        return self.stiffness * self.x[i % 3]

    def step(self, i):
        self.x[i % 3] -= 0.1 * self(i)
        self.x = self.x * 0.5 + 1
        self.t += 0.25


@dataclass
class Nested:
    """Its methods may call themselves."""

    inner: object

    def __add__(self, other):
        return Nested(self.inner + other)

    def __len__(self):
        return len(self.inner)

    def __repr__(self):
        return f"[{self.inner!r}]"


def depth(n):
    return n and 1 + depth(n - 1)


def scaled(a, by):
    return a * by


def reciprocal(i):
    try:
        return 1 / (i - 7)
    except ZeroDivisionError:
        return 0.5


def methods_and_fields(spring, params):
    same = spring
    for i in range(TURNS):
        spring.step(i)
        same.k += spring.t / 1000
    return spring


def dict_items(spring, params):
    for i in range(TURNS):
        params["total"] += params["lr"] * i + params.get("absent", 1) * ("lr" in params)
    return params


def named_tuples(spring, params):
    p = Point(0, 1.0)
    for _ in range(TURNS):
        a, b = p
        p = Point(p.y, a + p[1] * b / 100) if isinstance(p, Point) else p
    return p


def partials(spring, params):
    total, f, g = 0.0, functools.partial(scaled, by=params["lr"]), spring.__call__
    for i in range(TURNS):
        total += f(i) + g(i) + spring(i)
    return total


def inside_try(spring, params):
    total = 0.0
    try:
        with np.errstate(divide="ignore"):
            for i in range(TURNS):
                total += spring.x[i // (TURNS - 1) * 3]
    except IndexError:
        return total, i
    finally:
        spring.t = 1


def around_try(spring, params):
    total = 0.0
    for i in range(TURNS):
        try:
            spring.t += 1
            total += reciprocal(i) + 1 // (i - 9)
        except ZeroDivisionError:
            continue
        finally:
            total += 1
    return total, spring.t


def seldom_prints(spring, params):
    for i in range(TURNS):
        spring.t += 1
        if i == 20:
            print(f"{spring.t}")
    return spring


def beside_methods_that_recurse(spring, params: dict[str, Nested]):
    total = 0.0
    for i in range(TURNS):
        total += params["lr"] + len(spring.x)
        if i == 20:
            total += depth(3)
        if total < 0:
            raise ValueError(f"{params}")
    return total


def arguments():
    return Spring(0.5, np.arange(3.0)), {"lr": 0.1, "total": 0, "other": [1]}


@pytest.mark.parametrize(
    "function",
    [
        *(methods_and_fields, dict_items, named_tuples, partials, inside_try, around_try),
        *(seldom_prints, beside_methods_that_recurse),
    ],
)
def test_the_loop_is_native(function):
    args = [with_records(each, np.copy) for each in arguments()]
    with compiling_everything():
        found, spans = spans_of(machine_for(function), *args)
    assert_same(with_instances(found, np.copy), function(*arguments()))
    assert names(spans, "native")
    assert not names(spans, "uncompiled")
    assert len(names(spans, "kernel")) < TURNS


def test_a_fault_that_is_to_raise_is_not_missed():
    def divides(x):
        done = 0
        try:
            with np.errstate(divide="raise"):
                for i in range(TURNS):
                    done += (x / (20 - i) * 2 + 1).size
        except FloatingPointError:
            return done

    Trio(divides).check(np.ones(3))
