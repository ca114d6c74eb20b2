"""Which classes, generators and functions may reach each register, whatever the order of steps.

Methods are called directly, behind a test of the receiver's class. This says which tests a place
needs, so that code which only meets tensors has none. Whatever it misses fails when it runs.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.script.ir import Function, Op

# A token is a class, a closure's Function, a `callables.Partial`, or one of those below.
OUTSIDE = "outside"  # whatever a caller may pass
FACTORY = "factory"  # a defaultdict whose factory is a function
KERNEL = "kernel"  # the closure of a kernel
Token: TypeAlias = Any
# "hold" puts a value into a container, and "take" gets one out.
Mode: TypeAlias = Literal["same", "hold", "take"]


class Running(NamedTuple):
    """A generator that the function has made."""

    function: Function


class Inside(NamedTuple):
    """Something that a container holds, at any depth."""

    token: Token
    is_inside: bool = True  # keeps it from equalling a `Running`


class Only(NamedTuple):
    """Marks an operation whose result is known to be this."""

    token: Token
    is_tuple: bool = False


class Passed(NamedTuple):
    """An instance that came from outside, so that its fields may hold anything."""

    cls: type
    is_passed: str = "passed"


_PASSING = ("op.copy", "op.clone", "op.replace", "op.iter", "op.bind", "op.ior", "op.or", "op.iadd")


class Reach:
    def __init__(self) -> None:
        self._tokens: defaultdict[object, dict[Token, None]] = defaultdict(dict)
        self._edges: defaultdict[object, list[tuple[object, Mode]]] = defaultdict(list)
        self._watchers: defaultdict[object, list[Callable[[Any], None]]] = defaultdict(list)
        self._pending: deque[tuple[Callable[[Any], None], Token]] = deque()
        self.has_closures = False

    def at(self, function: Function, register: int) -> Iterable[Token]:
        return self._tokens.get((function, register), ())

    def watch(self, place: object, watcher: Callable[[Any], None]) -> None:
        """Have `settle` give it each token of the place, once."""
        self._watchers[place].append(watcher)
        self._pending.extend((watcher, token) for token in self._tokens.get(place, ()))

    def settle(self) -> bool:
        """Says whether there was anything to do."""
        had_work = bool(self._pending)
        while self._pending:
            watcher, token = self._pending.popleft()
            watcher(token)
        return had_work

    def _put(self, place: object, *tokens: Token) -> None:
        pending = [(place, token) for token in tokens]
        while pending:
            place, token = pending.pop()
            if token not in self._tokens[place]:
                self._tokens[place][token] = None
                self._pending.extend((each, token) for each in self._watchers.get(place, ()))
                for target, mode in self._edges.get(place, ()):
                    pending += [(target, moved) for moved in _moved(token, mode)]

    def _link(self, sources: Iterable[object], target: object, mode: Mode = "same") -> None:
        for source in sources:
            self._edges[source].append((target, mode))
            for token in list(self._tokens.get(source, ())):
                self._put(target, *_moved(token, mode))

    def add(self, function: Function, op: Op) -> None:
        args, dst = [(function, register) for register in op.args], (function, op.dst)
        match op.kind:
            case "move" if isinstance(op.about, Only):
                self._put(dst, op.about.token)
                self._link(args, (dst, "items"), "take")  # of a namedtuple
                self._link([(dst, "items")], dst, "hold")
            case "move":
                self._link(["thrown"] if op.about == "caught" else args, dst)
            case "tuple":
                self._link(args, dst, "hold")
            case "field":
                self._link([*args, "stored"], dst, "take")
            case "own" | "linked":
                self._put(dst, OUTSIDE, Inside(OUTSIDE))
                self.has_closures |= op.kind == "linked"
            case "return":
                self._link(args, ("field", "result") if function.resumer else (function, "result"))
            case "yield":
                self._link(args, (function, "yields"))
            case "resume":
                self._link([(op.detail, "yields")], dst)
            case "closure":
                self._closure(op.detail, args, dst)
            case "call":
                self._call(op.detail, enumerate(args), dst)
            case "apply" if op.detail and not op.detail.is_link:
                self._call(op.detail, enumerate(args[1:], op.detail.leading), dst)
            case "apply":
                self._link(args, dst, "take")
                self.watch(args[0], lambda token: self._apply(token, args[0], dst))
            case "kernel":
                self._kernel(op, args, dst)

    def _closure(self, callee: Function | str, args: list[Any], dst: object) -> None:
        self.has_closures = True
        self._put(dst, KERNEL if isinstance(callee, str) else callee)
        if isinstance(callee, Function):
            for register, place in enumerate(args):
                self._link([place], (callee, register))
            for register in range(len(args), len(callee.signature.inputs)):
                self._put((callee, register), OUTSIDE, Inside(OUTSIDE))  # It may be returned.

    def _call(self, callee: Function, args: Iterable[tuple[int, object]], dst: object) -> None:
        for register, place in args:
            self._link([place], (callee, register))
        if callee.resumer:
            self._put(dst, Running(callee))
        else:
            self._link([(callee, "result")], dst)

    def _apply(self, callee: Token, bound: object, dst: object) -> None:
        """The arguments are inside the closure, and may go to any parameter."""
        if isinstance(callee, Function):
            for register in range(callee.leading, len(callee.signature.inputs)):
                self._link([bound], (callee, register), "take")
            self._call(callee, (), dst)
        elif callee == OUTSIDE:
            self._put(dst, OUTSIDE, Inside(OUTSIDE))

    def _kernel(self, op: Op, args: list[Any], dst: object) -> None:
        name, kernel = op.detail, LIBRARY.get(op.detail)
        if isinstance(op.about, Only):
            self._put(dst, op.about.token)
        if name in ("op.cell", "op.cell_set"):
            self._link(args[-1:], op.about)
        elif name == "op.cell_get":
            self._link([op.about], dst)
        elif name == "op.throw":
            self._link(args, "thrown")
        elif name == "op.attribute":
            self._link([("field", op.about)], dst)
            self.watch(args[0], lambda token: self._outside_field(token, dst))
        elif name == "op.set_attribute":
            self._link([args[2]], ("field", op.about))
            self._link([args[2]], "fields")
        elif name == "op.new" and not op.about.is_tuple:
            pass  # Its fields are stored by name.
        elif name == "op.fields":
            self._link(["fields", *args], dst, "hold")
        elif kernel is None or kernel.shares == "any":
            self._link([*args[: 1 if name == "op.getitem" else None], "stored"], dst, "take")
            if name not in ("op.getitem", "op.next"):
                self._link(args[1:] if name in ("op.get", "op.pop", "op.setdefault") else args, dst)
        elif kernel.shares == "holder":
            self._link(args[1:] if name in _PASSING else args, dst, "hold")
            self._link(args[:1] if name in _PASSING else (), dst)
        elif kernel.shares == "view":
            self._link(args[:1], dst)
        is_field = name.startswith("op.cell") or "attribute" in name
        if (
            kernel
            and kernel.writes == 0
            and not is_field
            and (name == "op.iadd" or not kernel.elementwise)
        ):
            self._link(args[1:], "stored", "hold")

    def store(self, function: Function, register: int, field: str) -> None:
        self._link([(function, register)], ("field", field))
        self._link([(function, register)], "fields")

    def mark(self, function: Function, register: int, token: Token) -> None:
        self._put((function, register), token)

    def _outside_field(self, token: Token, dst: object) -> None:
        if token == OUTSIDE or isinstance(token, Passed):
            self._put(dst, OUTSIDE, Inside(OUTSIDE))


def _moved(token: Token, mode: Mode) -> tuple[Token, ...]:
    if mode == "same":
        return (token,)
    if isinstance(token, Inside):
        return (token,) if mode == "hold" else (token, token.token)
    return (Inside(token),) if mode == "hold" else ()
