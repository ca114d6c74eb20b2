"""Follows values to the places that change them.

Arguments are read-only, so a script copies, on entry, each one that it may write to. That side
errs towards copying. A sure write to a captured value is refused. One that only may be is refused
when it runs: by numpy for an array, and by a check that is put before it for a container.
A list is the exception: such a write changes the call's own copy, and the compiler warns of it.
"""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.library.control import CHANGES_CAPTURED
from farcall_vm.script.captures import factory_of, is_changeable, is_data, members_of, sorts_of
from farcall_vm.script.flow import Block
from farcall_vm.script.ir import Function, Op
from farcall_vm.script.source import Refusal

# A set of bits, two for each "own" or "captured" operation: for its value, and for the members.
Origins = int
# A captured value's name, its sort, and the sorts of what indexing it again and again gives.
Captured = tuple[str, tuple[str, ...]]

# These may give a container of their operands' members, if all, any or the first is one.
_JOINS: dict[str, Callable[[Iterator[bool]], bool]] = {
    "op.add": all,
    "op.iadd": next,
    "op.mul": any,
    "op.imul": any,
    "op.copy": any,
    **{f"op.{name}": all for name in ("sub", "or", "and", "xor")},
    **{f"op.i{name}": next for name in ("sub", "or", "and", "xor")},
}
_NEW_CONTAINERS = {
    *("array_split", "finfo", "iinfo", "nonzero", "op.divmod", "shape", "split", "top_k"),
    *("linalg.eigh", "linalg.qr", "linalg.svd", "histogram", "meshgrid", "unique", "unravel_index"),
}
# These put their last argument, or its members, into their first.
_STORES = {
    *(f"op.{name}" for name in ("add_term", "setitem", "append", "extend", "insert", "set_add")),
    *(f"op.{name}" for name in ("appendleft", "extendleft", "setdefault", "update")),
    *(f"heapq.{name}" for name in ("heappush", "heappushpop", "heapreplace")),
    "op.merge_keywords",
}
_READS_ITEMS = {f"op.{name}" for name in ("getitem", "get", "iter", "items", "list", "unpack")}
_LIST_WRITES = {
    *(f"op.{name}" for name in ("append", "clear", "delitem", "extend", "insert", "pop", "remove")),
    *(f"op.{name}" for name in ("reverse", "setitem", "sort")),
}
_SURE_VIEWS = ("transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "reshape", "ravel")


class Value(NamedTuple):
    """What a register may hold."""

    itself: Origins = 0  # it may be one of these, or a view of one
    members: Origins = 0  # it may contain these, at any depth
    captured: frozenset[Captured] = frozenset()
    container: bool = False  # whether it may be more than a tensor or a number

    @property
    def origins(self) -> Origins:
        return self.itself | self.members


_NOTHING, _CONTAINER = Value(), Value(container=True)


def _join(values: Iterable[Value]) -> Value:
    return functools.reduce(_either, values, _NOTHING)


def _either(a: Value, b: Value) -> Value:
    if a is _NOTHING or a == b:
        return b
    captured = a.captured | b.captured if b.captured else a.captured
    return Value(a.itself | b.itself, a.members | b.members, captured, a.container or b.container)


def _holder(values: Iterable[Value]) -> Value:
    return Value(members=_join(values).origins, container=True)


def plan_copies(functions: Mapping[Function, list[Block]]) -> set[Op]:
    """Fill in the detail of every "own" operation, and refuse each sure write to a constant.

    Gives the operations that need a check when they run.
    """
    return _Analysis(functions).run()


class _Analysis:
    def __init__(self, functions: Mapping[Function, list[Block]]) -> None:
        self._functions = functions
        ops = [op for blocks in functions.values() for block in blocks for op in block.ops]
        sources = [op for op in ops if op.kind == "own" or _is_changeable_capture(op)]
        self._bits = {op: 1 << 2 * n for n, op in enumerate(sources)}
        self._constants = sum(bit for op, bit in self._bits.items() if op.kind == "captured")
        self._lists = sum(
            3 * bit
            for op, bit in self._bits.items()
            if op.kind == "captured" and isinstance(op.detail.value, list | tuple)
        )
        self._checked: set[Op] = set()
        self._doubted: dict[Op, Origins] = {}  # the captured lists that each may change
        values = {op.detail for op in ops if op.kind == "closure"}
        self._closures = values & functions.keys()
        self._a_value_writes = any(LIBRARY[k].writes is not None for k in values & LIBRARY.keys())
        self._entries: defaultdict[Block, dict[int, Value]] = defaultdict(dict)  # by register
        # By place: a result, a cell's Variable, a field, or "stored".
        self._facts: dict[object, Value] = {}
        self._readers: defaultdict[object, set[Block]] = defaultdict(set)
        self._stale = {block for blocks in functions.values() for block in blocks}
        self._block = Block()  # the one that is being visited
        self._written: Origins = 0
        self._objects: dict[str, object] = {}  # the captured values, by name
        # What is followed out of each function. A list or an array may be only one of its results.
        self._captures = {
            function: {
                op.detail.name
                for block in blocks
                for op in block.ops
                if op.kind == "captured" and not is_data(op.detail.value)
            }
            - {f"the default of {name}" for name in function.parameters.parameters}
            for function, blocks in functions.items()
        }
        self._refused: dict[Op, str] = {}

    def run(self) -> set[Op]:
        while self._stale:
            for function, blocks in self._functions.items():
                for block in filter(self._stale.__contains__, blocks):
                    self._stale.remove(block)
                    self._visit(function, block)
        for op, bit in self._bits.items():
            if op.kind == "own":
                op.detail = bool(self._written & bit), bool(self._written & 2 * bit)
        self._share_changed()
        self._warn()
        for function, blocks in self._functions.items() if self._refused else ():
            for op in (op for block in blocks for op in block.ops if op in self._refused):
                reason = CHANGES_CAPTURED.format(self._refused[op])
                function.refusals.append(Refusal(op.source, reason))
        return self._checked

    def _share_changed(self) -> None:
        """Each function makes its own captured values, so a call must keep those that change."""
        captures = {op: op.detail.value for op in self._bits if op.kind == "captured"}
        self._checked |= {op for op in captures if self._written & 3 * self._bits[op]}
        pending = [v for op, v in captures.items() if op in self._checked or factory_of(v)]
        changed, makers = set[int](), Counter(map(id, captures.values()))
        while pending:
            if id(value := pending.pop()) not in changed:
                changed.add(id(value))
                pending += filter(is_changeable, members_of(value))
        self._checked |= {
            op for op, v in captures.items() if id(v) in changed and makers[id(v)] > 1
        }
        self._checked |= {op for op, value in captures.items() if factory_of(value)}

    def _warn(self) -> None:
        stored = self._fact("stored").origins  # Any container might hold these, which says little.
        for op, bits in self._doubted.items() if not self._refused else ():
            if not (
                found := [each for each, bit in self._bits.items() if bits & 3 * bit & ~stored]
            ):
                continue
            name = found[-1].detail.name
            text = f"this may change {name}, but each call of a script starts from it as captured"
            warnings.warn_explicit(text, UserWarning, op.source.file, op.source.line)

    def _fact(self, place: object) -> Value:
        self._readers[place].add(self._block)
        return self._facts.get(place, _NOTHING)

    def _add(self, place: object, value: Value) -> None:
        before = self._facts.get(place, _NOTHING)
        if (joined := _either(before, value)) != before:
            self._facts[place] = joined
            self._stale |= self._readers[place]

    def _enter(self, block: Block, values: Iterable[tuple[int, Value]]) -> None:
        entry = self._entries[block]
        for register, value in values:
            before = entry.get(register, _NOTHING)
            if value is not before and (joined := _either(before, value)) != before:
                entry[register] = joined
                self._stale.add(block)

    def _visit(self, function: Function, block: Block) -> None:
        self._block, state = block, dict.fromkeys(block.live_in, _NOTHING) | self._entries[block]
        for op in block.ops:
            args = [state[register] for register in op.args]
            if op.kind == "return" and function.resumer:
                self._add(("field", "result"), args[0]._replace(captured=frozenset()))
            elif op.kind in ("return", "yield"):
                # One that it was passed may have come from another of its callers.
                own = (each for each in args[0].captured if each[0] in self._captures[function])
                self._add(function, args[0]._replace(captured=frozenset(own)))
            elif op.dst is not None:
                state[op.dst] = self._result(op, args)
        for successor in block.successors:
            self._enter(successor, [(each, state[each]) for each in successor.live_in])

    def _result(self, op: Op, args: list[Value]) -> Value:
        match op.kind:
            case "own":
                return Value(self._bits[op], 2 * self._bits[op], container=True)
            case "captured":
                sorts, self._objects[op.detail.name] = sorts_of(op.detail.value), op.detail.value
                captured = frozenset([(op.detail.name, sorts)] if sorts else [])
                if not (bit := self._bits.get(op, 0)):
                    return args[0]._replace(captured=captured)
                is_nested = any(map(is_changeable, members_of(op.detail.value)))
                return Value(bit, 2 * bit * is_nested, captured, container=True)
            case "move" if op.about == "caught":
                return self._part(self._fact("thrown"))
            case "move":
                return args[0]
            case "resume":
                return self._fact(op.detail)
            case "tuple":
                return self._record(op.about, args) if op.about else _holder(args)
            case "field":
                return self._part(args[0])
            case "linked" | "constant":
                return _NOTHING if op.about == "tensor" else _CONTAINER
            case "closure" if op.detail in self._functions:
                self._pass(op.detail, enumerate(args))
            case "call":
                return self._pass(op.detail, enumerate(args))
            case "apply" if op.detail and args[1:]:
                return self._pass(op.detail, enumerate(args[1:], op.detail.leading))
            case "apply":
                return self._apply_to_any(op.detail, args)
            case "kernel":
                return self._kernel(op, args)
        return _NOTHING

    def _pass(self, callee: Function, args: Iterable[tuple[int, Value]]) -> Value:
        if callee in self._functions:
            self._enter(self._functions[callee][0], args)
        return _CONTAINER if callee.resumer else self._fact(callee)

    def _apply_to_any(self, callee: Function | None, args: list[Value]) -> Value:
        """A call whose arguments may go to any parameter. An unknown callee may be a kernel."""
        anything = self._part(_holder(args))
        results = [] if callee else [anything]
        if not callee and self._a_value_writes:
            self._written |= anything.itself
        for function in [callee] if callee else self._closures:
            registers = range(function.leading, len(function.signature.inputs))
            results.append(self._pass(function, ((r, anything) for r in registers)))
        return _join(results)

    def _part(self, whole: Value) -> Value:
        """A member or a view of the value."""
        stored = self._fact("stored").origins if whole.container else 0
        return Value(whole.origins | stored, whole.members | stored, container=whole.container)

    def _kernel(self, op: Op, args: list[Value]) -> Value:
        name, kernel = op.detail, LIBRARY.get(op.detail)
        if name in ("op.cell", "op.cell_set"):
            self._add(op.about, args[-1])
            return _NOTHING
        if name == "op.cell_get":
            return self._fact(op.about)
        if name in ("op.attribute", "op.set_attribute"):
            return self._field(op, args)
        if name in _READS_ITEMS and args:  # No item of a captured container is the whole.
            args = [args[0]._replace(itself=args[0].itself & ~self._constants), *args[1:]]
        if name in ("op.throw", "op.raise"):
            self._add("thrown", _holder(args))
        if name in ("op.fields", "op.asdict"):
            args = [*args, self._fact("fields")]
        if kernel is None:  # a plugin, which may return what it was given
            return self._part(_holder(args))

        result = (
            _CONTAINER if name in _NEW_CONTAINERS or kernel.outputs not in (None, 1) else _NOTHING
        )
        if name in _JOINS:
            if _JOINS[name](value.container for value in args):
                result = Value(members=_join(args).members, container=True)
        elif kernel.shares == "holder":
            result = _holder(args)
        elif kernel.shares == "view" or (name in ("array", "astype") and args[3:]):  # with copy=
            result = args[0]
        elif kernel.shares == "any":
            result = self._part(args[0] if name == "op.getitem" else _join([result, *args]))
        result = result._replace(captured=_still_captured(op, args[0] if args else _NOTHING))

        if kernel.writes is not None and kernel.writes < len(args):
            target = args[kernel.writes]
            self._write(op, target)
            if target.container and name in _STORES:
                self._add("stored", _holder(args[-1:]))
            elif target.container and name in ("op.iadd", "op.ior"):
                self._add("stored", Value(members=args[1].members))
            is_part = kernel.shares == "any" and kernel.is_operator
            return result if is_part else _join([result, target._replace(captured=frozenset())])
        return result

    def _record(self, names: Iterable[str], values: list[Value]) -> Value:
        """A captured value is followed by its field's name, so that the others need no check."""
        mask = 3 * self._constants
        for name, value in zip(names, values, strict=True):
            if value.origins & mask:
                self._add(("field", name), Value(value.itself & mask, value.members & mask))
                self._add("fields", Value(members=value.origins & mask))
        return Value(members=_join(values).origins & ~mask, container=True)

    def _field(self, op: Op, args: list[Value]) -> Value:
        """A field holds what its record was made with, and what is stored under its name."""
        record, place = args[0], ("field", op.about)
        if op.detail == "op.set_attribute":
            self._write(op, record)
            self._add(place, args[2]._replace(captured=frozenset()))
            self._add("fields", _holder(args[2:3]))
            return _NOTHING
        captured = set()
        for name, _ in record.captured:
            value = getattr(self._objects.get(name), "__dict__", {}).get(op.about)
            if sorts := sorts_of(value):
                self._objects[f"{name}.{op.about}"] = value
                captured.add((f"{name}.{op.about}", sorts))
        # It may also be a tensor's own view, or a method that is bound to the value.
        origins = record.origins if op.about in ("T", "mT", "real", "imag") else record.members
        if len(args) > 2:
            self._add(("field", "0"), record._replace(captured=frozenset()))
        made = Value(origins, record.members, frozenset(captured), container=True)
        return _join([made, self._fact(place)])

    def _write(self, op: Op, target: Value) -> None:
        self._written |= target.itself
        is_cache = op.detail == "op.set_attribute" and len(op.args) > 3
        if target.itself & 3 * self._constants and not is_cache:
            self._checked.add(op)
        if target.itself & self._lists and op.detail in _LIST_WRITES:
            self._doubted[op] = target.itself & self._lists
        for name, sorts in sorted(target.captured):
            if sorts[0] != "tuple":
                self._refused.setdefault(op, name)


def _is_changeable_capture(op: Op) -> bool:
    return op.kind == "captured" and is_changeable(op.detail.value)


def _still_captured(op: Op, source: Value) -> frozenset[Captured]:
    """The captured values that a kernel's result is sure to be, or to be a view of."""
    kept = set()
    for name, sorts in source.captured:
        is_array = sorts[0] == "array"
        if op.detail in _SURE_VIEWS or op.about == "slice":
            rest = sorts[:1] if is_array else ()
        elif op.detail == "op.iter":
            rest = ("tuple", *sorts[1:])
        elif op.detail == "op.next" or op.about == "row":
            rest = sorts[1:]
        else:
            rest = sorts[1:] if op.detail == "op.getitem" and not is_array else ()
        if rest:
            kept.add((name, rest))
    return frozenset(kept)
