"""Forms with generators, exceptions and callbacks into classes. Each is given `x` and `n`."""

import bisect
import dataclasses
import functools
import heapq
import itertools
import operator
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from tests.script.forms import Job, form


@functools.total_ordering
class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return isinstance(other, Money) and self.cents == other.cents

    def __lt__(self, other):
        return self.cents < other.cents

    def __add__(self, other):
        return Money(self.cents + getattr(other, "cents", other))

    __radd__ = __add__

    def __repr__(self):
        return f"${self.cents / 100}"


@dataclass
class Grid:
    side: int
    cells: int = field(init=False)

    def __post_init__(self):
        self.cells = self.side**2


@dataclass
class Tally:
    name: str
    count: int = field(default=0, init=False)


class Countdown:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return self

    def __next__(self):
        if not self.n:
            raise StopIteration
        self.n -= 1
        return self.n


class Diverged(ArithmeticError):
    def __init__(self, step):
        super().__init__(f"at step {step}")
        self.step = step


def upto(n, start=0):
    total = 0
    for i in range(start, n):
        total += i
        yield i
    return total


def walk(tree):
    if isinstance(tree, list):
        for branch in tree:
            yield from walk(branch)
    else:
        yield tree


def sink(n):
    try:
        return 1 // n if n <= 0 else sink(n - 1)
    except KeyError:
        return -1


@np.errstate(divide="raise")
def strict_inverse(x):
    return 1 / x


@form
def searching_with_eq(x, n):
    purse = [Money(1), Money(n), Money(5), Money(n)]
    found = Money(5) in purse, Money(2) in deque(purse), purse.index(Money(n)), n in {n: purse}
    purse.remove(Money(n))
    return found, purse, purse.count(Money(n)), "banana".count("a"), [1, 2].index(2)


@form
def derived_comparisons(x, n):
    a = Money(n)
    return [(a <= b, a > b, a >= b) for b in (Money(1), Money(n), Money(9))]


@form
def summing_objects(x, n):
    return sum(Money(k) for k in range(n)), sum(k if k % 2 else Money(k) for k in range(1, 6))


@form
def showing_containers(x, n):
    a = Money(n)
    return str([a, "b", (a,), (), {"k": [a, 1.5], 2: x}]), f"{(a, a)!r:>20} {[n]} {a} {n:03}"


@form
def replacing_runs_the_constructor(x, n):
    tally = Tally("a")
    tally.count += 1
    grids = dataclasses.replace(Grid(2), side=n), dataclasses.replace(Grid(2), **{"side": n} | {})
    return grids, dataclasses.replace(tally, name="b")


@form
def a_generator_cannot_stop_its_loop_by_mistake(x, n):
    def pairs(items):
        while True:
            yield next(items), next(items)

    try:
        return list(pairs(iter(x)))
    except StopIteration:
        return "stopped"
    except RuntimeError as error:
        return str(error)


@form
def decorators(x, n):
    def plus(k):
        return lambda function: lambda v: function(v) + k

    @plus(n)
    @plus(1)
    def double(v):
        return 2 * v

    try:
        return strict_inverse(x - 1)
    except FloatingPointError:
        return double(x), strict_inverse(x), x / 0


@form
def built_ins_in_a_table(x, n):
    return [function(n, 2) for function in (max, min, pow)], [f(x) for f in (max, sum, sorted)]


@form
def small_tools(x, n):
    items = [1, 3, 3, 7]
    bisect.insort(items, 4)
    places = bisect.bisect_left(items, n), bisect.bisect(items, n), bisect.bisect(items, n, 4)
    keyed = bisect.bisect_left(items, 7, key=lambda v: 2 * v)
    text = "a,b!".translate(str.maketrans("a", "c", ",!"))
    numbers = n.bit_length(), n.bit_count(), x[0].is_integer(), (n / 2).is_integer()
    return items, places, keyed, text, numbers, sorted(Counter("aba").elements())


@form
def items_are_used_before_the_next_is_made(x, n):
    def refilled():
        for x[0] in range(n):
            yield x

    def sizes(container):
        for _ in range(n):
            yield len(container)

    rng, d, s, queue, items, v = np.random.default_rng(0), {}, set(), deque(), [0], 2
    d.update((key, len(d)) for key in "abc")
    s.update(sizes(s))
    queue.extend(sizes(queue))
    items += (len(items) for _ in range(n))
    best = max((rng.random() * v for v in range(9)), key=lambda draw: draw * v + 9 * rng.random())
    least = min(sizes(items), key=lambda size: items.append(0) or -size)
    return sum(refilled()), d, s, queue, items, best, least, max(x, key=abs if n < 0 else None)


class Outer:
    @dataclass
    class Inner:
        a: int


@form
def nested_classes(x, n):
    return repr(Outer.Inner(n)), type(Outer.Inner(n)).__name__


@form
def generators(x, n):
    def pairs():
        for i in upto(n - 1):
            yield i, x[i]

    def both():
        total = yield from upto(n)
        yield total

    ahead, squares = upto(9), (v * n for v in x)
    n += 1
    first = next(ahead), next(ahead), next((v for v in x if v > 9), None)
    a, b = upto(2)
    flat = list(walk([1, [2, [3]], 4]))
    lazy = any(upto(10**12)), 3 in upto(10**12), list(zip(ahead, "ab", strict=False)), list(ahead)
    return dict(pairs()), list(both()), first, a, b, flat, lazy, sum(squares), list(Countdown(3))


@form
def lazy_built_ins(x, n):
    odd = filter(lambda v: v % 2, itertools.count())
    zipped = zip(upto(3), x, strict=True)
    return (
        list(itertools.islice(odd, 1, 6, 2)),
        next(odd),
        [*map(float, range(2)), *map(max, x, upto(9))],
        list(zipped),
        [a + b for a, b in zip(*[upto(2), upto(3)], strict=False)],
        list(itertools.chain(x, upto(2), itertools.chain.from_iterable([[1], [2]]))),
        list(itertools.product(range(2), "ab")) + list(itertools.combinations(upto(3), 2)),
        list(itertools.accumulate(x)) + list(itertools.pairwise(upto(n))),
        list(itertools.zip_longest(x, "a")),
        functools.reduce(operator.mul, upto(5, 1)),
        heapq.nsmallest(2, x, key=abs),
        max([], default=n),
    )


@form
def catching(x, n):
    log = []
    for attempt in range(8):
        kept = "before"
        try:
            kept = [
                x[9 * (attempt == 0)],
                1 // (attempt - 1),
                {2: 0, 4: 0, 5: 0, 6: 0, 7: 0}[attempt],
            ]
            assert attempt != 4
            if attempt == 5:
                raise Diverged(attempt)
            np.linalg.inv(np.eye(2) * (attempt - 6))
        except (IndexError, ZeroDivisionError) as error:
            log.append((type(error).__name__, str(error), kept))
        except LookupError as error:
            log.append((error.args, f"{error} {error!r}"))
        except ArithmeticError as error:
            log.append((error.step, str(error), kept))
        except np.linalg.LinAlgError as error:
            log.append(error)
        except Exception as error:
            log.append(repr(error))
        else:
            log.append("fine")
    return log


@form
def cleaning_up(x, n):
    log = []

    def leave(how):
        for i in range(2):
            try:
                try:
                    if how == 0:
                        return log[-1:]
                    if how == 1:
                        break
                    if how == 2:
                        continue
                    raise ValueError(how)
                finally:
                    log.append(("inner", how, i))
            except ValueError:
                if how == 3:
                    raise
            finally:
                log.append("outer")
        return "end"

    for how in range(5):
        try:
            log.append(leave(how))
        except ValueError as error:
            log.append(error.args)
    return log


@form
def catching_through_calls(x, n):
    def fails():
        yield 1
        raise KeyError(n)

    log, numbers = [], fails()
    for action in (lambda: sink(40), lambda: list(numbers), lambda: next(numbers), lambda: n.pop()):
        try:
            log.append(action())
        except Exception as error:
            log.append(type(error).__name__)
    try:
        Job(1).cost = 2
    except AttributeError:
        log.append("frozen")
    return log


@form
def floating_point_faults(x, n):
    log = []
    with np.errstate(all="raise", under="ignore"):
        with np.errstate(divide="ignore"):
            log.append(x[1:] / 0)
        try:
            log.append(x[1:] / 0)
        except FloatingPointError as error:
            log.append(str(error))
    return log, x[1:] / 0


@form
def other_results(x, n):
    from math import tau

    return x.dtype, range(n), slice(1, n), tau, Diverged(2), {None: {1.5}}
