"""Small functions that use containers, classes and strings. Each is given `x` and `n`."""

import abc
import copy
import dataclasses
import functools
import heapq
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


NET, HALF = Stack(Scale(), Shifted(bias=1)), functools.partial(np.multiply, 0.5)


def options(a, /, b=1, *rest, c=2, **more):
    return a, b, rest, c, more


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
