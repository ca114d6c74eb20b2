"""Forms in which Python chooses among classes, or a script asks what it was given."""

from collections import OrderedDict
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from tests.script.forms import form


class Term:
    def __add__(self, other):
        return "Term.add"

    def __eq__(self, other):
        return NotImplemented

    def __str__(self):
        return "str"

    def __repr__(self):
        return "\N{GREEK SMALL LETTER ALPHA}"


class Factor(Term):
    def __radd__(self, other):
        return "Factor.radd"


class Anything:
    def __eq__(self, other):
        return True


class Loose(NamedTuple):
    value: int

    def __eq__(self, other):
        return True


@dataclass(order=True)
class Keyed:
    key: object


@dataclass(eq=False, repr=False)
class Tagged(Keyed):
    tag: int = 0


@form
def the_right_operand_has_its_turn(x, n):
    sums = Term() + Factor(), Term() + Term(), Factor() + Factor(), Factor() + Term()
    return sums, Term() == Anything(), Term() != Anything(), Term() == Term(), Loose(1) != Loose(n)


class Gain:
    def __rmul__(self, other):
        return [other / 3]


class Pair(NamedTuple):
    a: float
    b: float

    def __rmul__(self, other):
        return Pair(other * self.a, other * self.b)


@form
def a_numpy_scalar_on_the_left(x, n):
    return np.float32(n) * Gain(), x[0] * Gain(), n * Gain(), x[1] * Pair(1, 2), n * Pair(1, 2)


@form
def inherited_dataclass_methods(x, n):
    nested = asdict(Keyed(OrderedDict(inner=Keyed(n))))
    return Tagged(1, 2) == Tagged(1, n), Tagged(1, n) <= Tagged(1, 2), repr(Tagged(n)), nested


@form
def escaped_text(x, n):
    return ascii(Term()), f"{Term()!a:>8}"


@form
def asks_forgiveness(x, n):
    log = []
    for value in (x, x[0], [1, 2], n, Keyed(1)):
        for ask in (lambda v: v.shape, lambda v: v.T, lambda v: v.sum(), lambda v: v.real):
            try:
                log.append(ask(value))
            except AttributeError:
                log.append(None)
    return log


def halve(x):
    return x / 2


def name_of(function):
    return function == np.tanh, function in (halve, np.exp), {halve: "halve"}.get(function)


@form
def compares_functions(x, n):
    return name_of(np.tanh), name_of(halve)
