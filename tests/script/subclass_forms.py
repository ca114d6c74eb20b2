"""Forms in which Python chooses among classes, or a script asks what it was given."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import FrozenInstanceError, asdict, dataclass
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


def caught_and_yielded():
    try:
        raise KeyError(1)
    except KeyError as error:
        yield error.args


@form
def forgets_a_caught_error_however_its_clause_is_left(x, n):
    log = list(caught_and_yielded())
    for way in range(4):
        try:
            for _ in range(1):
                try:
                    raise ValueError(way)
                except ValueError as error:
                    if way == 0:
                        break
                    if way == 1:
                        continue
                    if way == 2:
                        raise KeyError from error
        except KeyError:
            log.append("raised")
        try:
            log.append(error.args)
        except NameError:
            log.append(None)
    return log


@Sequence.register
class Tape:
    __hash__ = None

    def __len__(self):
        return 3

    def __getitem__(self, position):
        return position * 10


class Single(NamedTuple):
    first: int


class Unhashed(Single):
    __hash__ = None


@dataclass(frozen=True)
class Fixed:
    value: int


class Noted(Fixed):
    pass


@form
def follows_what_a_class_declares(x, n):
    log = [isinstance(each, Sequence) for each in (Tape(), Fixed(1))]
    for key in (Tape(), Unhashed(1), Single(1), Noted(1)):
        try:
            log.append(len({key}))
        except TypeError:
            log.append(None)
    for each in (Fixed(1), Noted(1)):
        try:
            each.note = 2
            log.append(each.note)
            each.value = 3
        except FrozenInstanceError:
            log.append(each.value)
    return log, list(reversed(Tape()))


class Count:
    def __init__(self, n):
        self.n = n

    def __index__(self):
        return self.n

    def __bool__(self):
        return self.n > 1

    def __lt__(self, other):
        return self.n % 3 < other.n % 3

    def __str__(self):
        return f"#{self.n}"

    def __repr__(self):
        return f"Count({self.n})"


@form
def uses_an_object_as_an_index(x, n):
    one, items = Count(1), [4, 5, 6]
    items[one] = x[one]
    del items[Count(0)]
    return items, x[one:], list(range(one, Count(n))), int(one), float(one), {one: 2}[one]


@form
def asks_objects_for_their_truth_and_order(x, n):
    counts, numbers = [Count(i) for i in range(n)], list(range(7))
    truths = any(counts), all(counts), any(counts[:2]), all(counts[2:])
    numbers.sort(key=lambda i: (Count(i), -i), reverse=True)
    ends = min(numbers, key=Count), max(numbers, key=Count)
    return truths, numbers, ends, sorted(range(7), key=Count), sorted(counts, key=lambda c: -c.n)


@form
def formats_objects(x, n):
    one, both = Count(1), (Count(2), 0.5)
    texts = ["%s" % one, "%-9r|%5.2f%%" % both, "%s %a" % (x, "é"), "%s" % (both,)]  # noqa: UP031
    try:
        texts.append("%s" % (n, n))  # noqa: F507, UP031
    except TypeError as error:
        texts.append(str(error))
    return texts, "{0!s:>4}{{{k!r}{0}".format(one, k=one), "{} {:.1f}".format(one, n)  # noqa: UP032


@form
def keeps_the_classes_of_its_containers(x, n):
    queues = defaultdict(deque)
    queues[n].append(1)
    tests = type(queues) is defaultdict, type(queues[n].copy()) is deque, queues[n].maxlen
    return queues, tests, repr(queues), type(queues[n] + queues[n]).__name__


@form
def spells_numpy_in_its_other_ways(x, n):
    y, rng = np.zeros(3), np.random.Generator(np.random.PCG64(n))
    np.add(x, 1, out=(y,))
    np.negative(x, out=(x,), where=x > 0)
    return x, y, rng.random(2), np.random.default_rng(np.random.PCG64(seed=n)).integers(9)
