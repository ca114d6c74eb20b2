"""Small functions that use dicts, classes, exceptions and generators. Each is given `x` and `n`."""

import abc
import copy
import dataclasses
import functools
import heapq
import itertools
import numbers
import operator
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

FORMS = []
CONFIG = {"rate": 0.5, "sizes": [1, 2], (0, 1): "pair", "table": np.arange(3)}
STOP = frozenset({"a", "the"})
Point = namedtuple("Point", "x y", defaults=[0])


def form(function):
    FORMS.append(function)
    return function


class Params(NamedTuple):
    T: float
    size: int = 10
    mean: float = 0.0

    def scaled(self, by):
        return self._replace(T=self.T * by)


class Vector(NamedTuple):
    a: float
    b: float

    def __add__(self, other):
        return Vector(self.a + other.a, self.b + other.b)

    def __rmul__(self, k):
        return type(self)(k * self.a, k * self.b)


@dataclass(order=True, frozen=True)
class Job:
    cost: int
    name: str = field(default="", compare=False)


@dataclass
class Model:
    w: np.ndarray
    history: list = field(default_factory=list)
    scale: InitVar[float] = 1.0
    count: int = field(default=0, init=False)

    def __post_init__(self, scale):
        self.w = self.w * scale

    def update(self, step, *, rate=0.5):
        self.w -= rate * step
        self.count += 1
        self.history.append(self.w.sum())
        return self


class Layer(abc.ABC):
    gain = 2

    def __init__(self, bias=0):
        self.__bias = bias

    @abc.abstractmethod
    def forward(self, x): ...

    def __call__(self, x):
        return self.forward(x) + self.__bias

    @classmethod
    def plain(cls):
        return cls()

    @staticmethod
    def clip(x):
        return np.clip(x, -5, 5)


class Scale(Layer):
    def __init__(self, by=3, **options):
        super().__init__(**options)
        self.by = by

    def forward(self, x):
        return self.clip(x * self.by * self.gain)

    @property
    def double(self):
        return 2 * self.by

    @double.setter
    def double(self, value):
        self.by = value / 2

    @functools.cached_property
    def first(self):
        return [self.by]


class Shifted(Scale):
    gain = 1

    def forward(self, x):
        return super().forward(x) - 1


class Stack(Layer):
    def __init__(self, *layers):
        super().__init__()
        self.layers = list(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def __len__(self):
        return len(self.layers)

    def __getitem__(self, at):
        return self.layers[at]

    def __repr__(self):
        return f"Stack of {len(self)}"


class Node:
    __slots__ = ("key", "next")

    def __init__(self, key, next=None):
        self.key, self.next = key, next

    def __lt__(self, other):
        return self.key % 3 < other.key % 3

    def __eq__(self, other):
        return self.key == other.key if isinstance(other, Node) else NotImplemented

    def __iter__(self):
        node = self
        while node is not None:
            yield node.key
            node = node.next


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


NET, HALF = Stack(Scale(), Shifted(bias=1)), functools.partial(np.multiply, 0.5)


def options(a, /, b=1, *rest, c=2, **more):
    return a, b, rest, c, more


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


def traced(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return "traced", function(*args, **kwargs)

    return wrapper


@traced
def power(a, b=2):
    return a**b


@form
def dicts(x, n):
    d = {"a": x, 1: 2, (n, "b"): None, "c": n, "a2": 0}
    d["e"] = d.pop("a2") + d.get("f", 4)
    d.setdefault("g", []).append(n)
    d.update({1: 3}, h=5)
    d |= dict(zip("xy", x, strict=False), z=1)
    del d["c"]
    inverse = {v: k for k, v in d.items() if isinstance(v, int)}
    return d, inverse, list(d), [*d.values()][1], d.popitem(), "e" in d, len(d), dict.fromkeys("ab")


@form
def sets(x, n):
    s = {i % 4 for i in range(9)} | {7, 9, n}
    s.add((1, 2))
    s.discard(0)
    s -= {1}
    s.update(range(3), [20])
    t = frozenset(x.tolist())
    return s, s & {2, 3}, s.union(t, [5]), t.issubset(s), {t: 1}, set().union(*[[1], [2]]), s ^ t


@form
def collections_(x, n):
    groups, seen = defaultdict(list), defaultdict(lambda: np.zeros(2))
    for i, word in enumerate(["a", "b", "a"]):
        groups[word].append(i)
        seen[word][0] += i
    counts = Counter(w for w in "abracadabra" if w not in STOP)
    counts["z"] += 2
    counts.update("zz")
    queue, order = deque(range(n), maxlen=4), OrderedDict(a=1, b=2)
    queue.append(queue.popleft())
    queue.appendleft(9)
    queue[1] = 7
    order.move_to_end("a")
    return groups, dict(seen), counts, counts.most_common(2), counts["q"], queue, order


@form
def captured_containers(x, n):
    mine = copy.deepcopy(CONFIG)
    mine["table"][0] = n
    return CONFIG.get("rate"), CONFIG[0, n - 2], [*CONFIG], mine, "a" in STOP


@form
def keywords(x, n):
    more = {"c": 5, "z": x}
    found = [options(1), options(1, 2, 3, a=4), options(*(1, 2), **more), options(0, **more, y=1)]
    pick = options if n else power
    return found, pick(1, b=2, q=3), pick(1, **more), power(n, b=3), np.sum(x, axis=n - 3)


@form
def named_tuples(x, n):
    p, q = Point(1), Params(300.0, mean=x)
    a, b = p
    v = Vector(1, 2) + 3 * Vector(n, 0)
    fields = q.T, q.size, q.mean, q._fields, q._asdict()
    return p, p == (a, b), p[0] + p.y, q.scaled(2), fields, v, Point._make([4, 5]), f"{p}", {p: 1}


@form
def data_classes(x, n):
    model = Model(x, scale=2.0).update(x).update(1, rate=n)
    jobs = sorted([Job(2, "b"), Job(1), Job(n, name="c")])
    same = Job(1, "a") == Job(1, "b"), len({Job(1), Job(1)})
    changed = dataclasses.replace(jobs[0], name="z")
    return model, jobs, same, changed, repr(jobs[1]), dataclasses.asdict(model), Model(w=x)


@form
def plain_classes(x, n):
    net = Stack(Scale(n), Shifted.plain(), Stack(Scale(bias=x)))
    net[0].double += 1
    net[0].first.append(1)
    names = [type(layer).__name__ for layer in net]
    return net(x), len(net), names, str(net), net[0].first, net[1].gain, bool(Stack()), net[1]


@form
def captured_objects(x, n):
    return NET(x), NET.forward(x), [layer(x) for layer in NET.layers], HALF(x), list(map(HALF, x))


@form
def ordering(x, n):
    nodes, heap = [Node(k) for k in (5, 3, 8, 1, 6, 4)], []
    for node in nodes:
        heapq.heappush(heap, node)
    order = [heapq.heappop(heap).key for _ in nodes]
    order += [node.key for _, node in sorted((node.key % 2, node) for node in nodes)]
    keys = [node.key for node in (*sorted(nodes, reverse=True), min(nodes), max(nodes))]
    return (
        order,
        keys,
        nodes[0] == Node(5),
        nodes[0] != 5,
        nodes[0] is nodes[1],
        list(Node(1, Node(2))),
    )


@form
def probing(x, n):
    space, layer = SimpleNamespace(a=1, call=abs), Scale()
    space.b = space.call(-n)
    found = hasattr(x, "shape"), hasattr(n, "shape"), hasattr(layer, "forward"), callable(layer)
    return found, getattr(layer, "by", 0), getattr(layer, "nope", 7), space.b, x.dtype.kind


@form
def type_tests(x, n):
    values = [x, x[0], n, True, "s", None, (1,), Point(1), {}, Counter(), Shifted(), 1.5]
    return [
        (
            isinstance(v, int | float),
            isinstance(v, (np.ndarray, tuple)),
            isinstance(v, np.floating),
            isinstance(v, numbers.Number),
            isinstance(v, Mapping | Sequence),
            isinstance(v, Layer | Point),
            type(v) is int,
            type(v) in (dict, Scale),
        )
        for v in values
    ]


@form
def function_values(x, n):
    out, layer = [], Scale()
    add, step = out.append, functools.partial(options, 1, c=n)
    for f in (layer.forward, layer, functools.partial(layer.forward), x.dot, step):
        add(f(x))
    add(functools.partial(step, 2, z=1)(c=0))
    add(functools.partial(options, *(1, 2), **{"y": n} | {})(3, y=0))
    pairs = [(2, "b"), (1, "c")]
    keyed = (
        sorted(pairs, key=operator.itemgetter(1)),
        max({"a": 1, "b": 5}, key={"a": 1, "b": 5}.get),
    )
    jobs = min([Job(3), Job(2)], key=operator.attrgetter("cost"))
    return out, keyed, jobs, [kind(2) for kind in (Job, Point)], sorted("bA", key=str.lower)


@form
def strings(x, n):
    s = "  Ab,cd,ab ".strip().lower()
    parts = s.split(","), s.count("ab"), s.index("d"), s.partition(","), s.replace("b", "", 1)
    shown = "%5.2f %s" % (x[0], n), "{} {k:>3}".format(n, k="v"), repr(s), f"{[{1: n}]} {s!r}"  # noqa: UP031
    codes = ord(s[0]), chr(97 + n), int("ff", 16), s.encode().decode(), s.startswith(("x", "a"))
    return parts, shown, codes, "-".join(str(v) for v in x), s.title().zfill(10), format(n, "03")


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
