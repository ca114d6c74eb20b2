"""Follows a region's steps for the forms of its arguments, and writes the code for each path.

Paths that meet with the same forms are merged. A loop gets one version for each set of forms that
reaches its head, as when a sum starts as the integer 0 and goes on as a float.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from farcall_vm.kernels.declaring import LibraryKernel
from farcall_vm.native import elements, fusion
from farcall_vm.native.crossing import Arguments, word_format
from farcall_vm.native.flat import Flat, Step
from farcall_vm.native.ir import Word
from farcall_vm.native.lifting import Lifter
from farcall_vm.native.path import FAILURE, Exit, Path, Unit
from farcall_vm.native.rules import RULES, numbers
from farcall_vm.native.rules.table import Choice, refusal
from farcall_vm.native.runtime import FAILED, Field, python_function
from farcall_vm.native.values import (
    LLVM_TYPES,
    MAX_MEMBERS,
    SIZES,
    SORTS,
    Cursor,
    Form,
    Group,
    Part,
    Scalar,
    Unsupported,
    Value,
    join,
    may_be_shared,
    settled,
    split,
)

ENTRY = "region"
_SAVED_BY_A_CALL = 45  # nanoseconds


class Ending(NamedTuple):
    """One way out of native code, and how to make the registers from what it leaves."""

    position: int
    forms: Mapping[int, Form]  # by register
    word_format: str
    reason: str
    blamed: int | None


class _Arrival(NamedTuple):
    label: str
    path: Path
    computed: dict[str, str]


class _LoopVersion(NamedTuple):
    label: str
    words: list[Word]
    variables: dict[int, str]  # by place, for the words that change from one turn to the next
    held: list[Value]  # whose ids are in its key


class Specialiser:
    def __init__(
        self, flat: Flat, position: int, arguments: Arguments, steady: Mapping[int, Any]
    ) -> None:
        self.flat, self.unit = flat, Unit()
        self.code = self.unit.code
        self.constants: list[Any] = []  # objects that are numbered after the arguments'
        self.endings: list[Ending] = []
        self._first_constant = len(arguments.objects)
        self._pending: defaultdict[int, list[_Arrival]] = defaultdict(list)
        self._versions: defaultdict[object, list[_LoopVersion]] = defaultdict(list)
        self._closes: dict[int, bool] = {}  # by loop: whether native code gets round it

        code, lifter = self.code, Lifter(self.unit, arguments, steady)
        thread = code.call("ptr", python_function("PyEval_SaveThread"))
        code.store(self.unit.field(Field.THREAD), thread, "ptr")
        code.store(self.unit.saved, 0)
        changing = flat.written(position, len(flat.steps))
        lifter.stored_names = flat.stored_names
        registers = {r: lifter.lift(r in changing) for r in flat.inputs(position)} | lifter.fields
        self.fixed, self.word_format = lifter.fixed, word_format(lifter.kinds)
        self.unit.sources.update(lifter.sources)
        # An iterator that came in is brought up to date on leaving, as others may hold it.
        self._pinned = {r for r, value in registers.items() if r < 0 or isinstance(value, Cursor)}
        self._arrive(Path(self.unit, position, registers), position)
        while self._pending:
            self._resume(min(self._pending))
        self._finish(thread)

    def text(self) -> str:
        return f"define i64 @{ENTRY}(ptr %frame) {self.code.body()}\n{self.code.module.text()}"

    def obstacle(self) -> Ending | None:
        """The way out that stops a loop from ever getting round, if there is one."""
        for head in (head for head, closes in self._closes.items() if not closes):
            for ending in self.endings:
                if ending.blamed is not None and head <= ending.blamed <= self.flat.loops[head]:
                    return ending
        return None

    def _arrive(self, path: Path, position: int) -> None:
        path.book()
        if position in self._closes and position <= path.position:
            self._closes[position] = True
        path.position = position
        path.keep(self.flat.live[position] | self._pinned)
        self.unit.effort += len(path.registers)
        self.code.jump(label := self.code.label())
        self._pending[position].append(_Arrival(label, path, self.code.computed))

    def _resume(self, position: int) -> None:
        arrivals, groups = self._pending.pop(position), defaultdict(list)
        for arrival in arrivals:
            registers = arrival.path.registers.values() if arrivals[1:] else ()
            groups[tuple(split(value, []) for value in registers)].append(arrival)
        for group in groups.values():
            path = self._merge(group)
            if position not in self.flat.loops or self._enter_loop(path):
                self._walk(path)

    def _merge(self, arrivals: Sequence[_Arrival]) -> Path:
        code, (first, *others) = self.code, arrivals
        path = first.path
        if not others:
            code.place(first.label)
            code.computed = first.computed
            return path
        differing = [
            register
            for register, value in path.registers.items()
            if any(other.path.registers[register] is not value for other in others)
        ]
        forms, parts = _split_all(path, differing)
        rows = [_split_all(arrival.path, differing)[1] for arrival in arrivals]
        variables = {
            place: code.slot()
            for place, part in enumerate(parts)
            if any(row[place].word != part.word for row in rows)
        }
        merged = code.label()
        for arrival, row in zip(arrivals, rows, strict=True):
            code.place(arrival.label)
            self._jump_with(merged, row, variables)
        code.computed = {
            text: name
            for text, name in first.computed.items()
            if all(other.computed.get(text) == name for other in others)
        }
        self._start_with(merged, path, forms, parts, variables)
        return path

    def _jump_with(self, label: str, parts: Sequence[Part], variables: Mapping[int, str]) -> None:
        for place, variable in variables.items():
            self.code.store(variable, parts[place].word, LLVM_TYPES[parts[place].kind])
        self.code.jump(label)

    def _start_with(
        self,
        label: str,
        path: Path,
        forms: Mapping[int, Form],
        parts: Sequence[Part],
        variables: Mapping[int, str],
    ) -> None:
        self.code.place(label)
        words = [
            self.code.load(variables[place], LLVM_TYPES[part.kind])
            if place in variables
            else part.word
            for place, part in enumerate(parts)
        ]
        remaining = iter(words)
        path.registers.update({r: join(form, remaining) for r, form in forms.items()})
        path.mark()

    def _enter_loop(self, path: Path) -> bool:
        """Jump to a version of the loop. Says whether it is new, and so still to be written."""
        code, head = self.code, path.position
        self._closes.setdefault(head, False)
        written = self.flat.written(head, self.flat.loops[head]) | {*self.unit.fields.values()}
        forms, parts = _split_all(path, [r for r in path.registers if r in written])
        held = [settled(value) for r, value in path.registers.items() if r not in written]
        versions = self._versions[head, *forms.values(), *map(id, held)]
        changing = {place for place, part in enumerate(parts) if not part.steady}
        for version in versions:
            differing = {n for n, word in enumerate(version.words) if word != parts[n].word}
            if differing <= version.variables.keys():
                self._jump_with(version.label, parts, version.variables)
                return False
            changing |= differing
        variables = {place: code.slot() for place in sorted(changing)}
        versions.append(_LoopVersion(code.label(), [p.word for p in parts], variables, held))
        self._jump_with(versions[-1].label, parts, variables)
        code.computed = {}
        self._start_with(versions[-1].label, path, forms, parts, variables)
        path.poll()
        path.credit(_SAVED_BY_A_CALL)
        return True

    def _walk(self, path: Path) -> None:
        """Write the path's steps until it forks, meets others, or leaves."""
        while True:
            try:
                onward = self._take(path, self.flat.steps[path.position])
                if onward is None:
                    return
                if onward in self.flat.joins:
                    self._settle(path)
                    return self._arrive(path, onward)
            except Unsupported as why:
                return self._give_up(path, str(why))
            path.position = onward
            path.keep(self.flat.live[onward] | self._pinned)

    def _settle(self, path: Path) -> None:
        fusion.force_all(path, path.lasting)

    def _give_up(self, path: Path, reason: str) -> None:
        step = self.flat.steps[path.position]
        if not self.flat.loops:  # What has been done so far is worth keeping.
            try:
                path.lasting = list(path.registers.values())
                self._settle(path)
                path.mark()
            except Unsupported:
                pass
        if step.kind == "call":
            name = self.flat.host.verified.executable.functions[step.detail].name
            reason = f"{name} is not compiled" + (f" when {reason}" if reason else "")
        self._leave(path, Exit(path.checkpoint, reason, path.position))

    def _leave(self, path: Path, exit: Exit) -> None:
        path.book()
        self.code.jump(self.unit.exit_label(exit))

    def _take(self, path: Path, step: Step) -> int | None:
        """Gives the position to go on at, unless the path has ended or forked."""
        position = path.position
        if step.kind != "leave" and self.unit.is_full:
            raise Unsupported("the code around it is too long")
        after = self._pinned.union(*(self.flat.live[at] for at in self.flat.successors(position)))
        path.lasting = [
            value for r, value in path.registers.items() if r in after and r != step.dst
        ]
        path.temporaries = []
        args = [settled(path.registers[register]) for register in step.args]
        match step.kind:
            case "jump":
                return step.targets[0]
            case "if":
                return self._branch(path, step, args)
            case "leave":
                path.lasting = args + [value for r, value in path.registers.items() if r < 0]
                self._settle(path)
                path.mark()
                self._leave(path, Exit(path.checkpoint, "", None))
                return None
        if step.dst in self._pinned:
            raise Unsupported("it replaces a loop's iterator")
        result = self._result(path, step, args) or self.unit.known(None)
        assert step.dst is not None
        if isinstance(result, Choice):
            if isinstance(result.test, str):
                self._settle(path)
                for arm, make in self._fork(path, result.test, result.true, result.false):
                    value = make(arm)
                    arm.registers[step.dst] = value
                    self._arrive(arm, position + 1)
                return None
            result = (result.true if result.test else result.false)(path)
        if path.wrote or position + 1 in self.flat.joins:
            fusion.force_all(path, [*path.lasting, *([result] if step.dst in after else [])])
        path.registers[step.dst] = result
        if path.wrote:
            path.wrote, path.position = False, position + 1
            path.keep(after)
            path.mark()
            path.position = position
        return position + 1

    def _fork(self, path: Path, test: Word, *arms: Any) -> Any:
        """Gives each arm with a path of its own, whose code is the next to be written."""
        code, labels = self.code, [self.code.label() for _ in arms]
        path.book()
        code.branch(test, *labels)
        computed = code.computed
        for label, arm in zip(labels, arms, strict=True):
            code.place(label)
            code.computed = dict(computed)
            yield path.fork(), arm

    def _branch(self, path: Path, step: Step, args: Sequence[Value]) -> int | None:
        scalars = [value for value in args if isinstance(value, Scalar)]
        if len(scalars) < 2 or any(SORTS[value.kind] == "f" for value in scalars):
            raise refusal(*args)
        test, target = scalars
        equal = test.word
        if not (test.kind is target.kind is bool and target.word == 1):
            words = [numbers.convert(path, value, int).word for value in scalars]
            equal = self.code.compare("eq", *words)
        if isinstance(equal, int):
            return step.targets[0 if equal else 1]
        self._settle(path)
        for arm, position in self._fork(path, equal, *step.targets):
            self._arrive(arm, position)
        return None

    def _result(self, path: Path, step: Step, args: list[Value]) -> Value | Choice | None:
        if step.kind == "call":
            kernel = self.flat.kernel(step)
            if not (kernel and kernel.name in RULES):
                raise Unsupported("")
            if not _takes(kernel, len(args)):
                raise Unsupported("it has such options")
            path.credit(_SAVED_BY_A_CALL)
            return self._folded(kernel, args) or RULES[kernel.name](path, *args)
        if not all(map(may_be_shared, args)):
            raise Unsupported("it keeps an iterator or a new list in a variable")
        match step.kind, args:
            case "move", [value]:
                return value
            case "constant", _:
                return self._constant(step.detail)
            case "adt", _ if step.detail == 0 and _weight(args) <= MAX_MEMBERS:
                return Group(tuple, tuple(args))
            case "field", [Group() as group] if group.kind is tuple and group.items[step.detail :]:
                return group.items[int(step.detail)]
        raise Unsupported("it makes or reads a value that is no short tuple")

    def _constant(self, index: int) -> Value:
        value, needs_copy = self.flat.host.constants[index]
        if needs_copy:
            raise Unsupported("it uses a constant list or dict")
        if isinstance(value, str) or (type(value) is tuple and {*map(type, value)} == {str}):
            return self.unit.known(value)
        return self._built_in(value)

    def _folded(self, kernel: LibraryKernel, args: Sequence[Value]) -> Value | None:
        """Python's own result for constants such as `2j * np.pi`, which no rule computes."""
        places = [self.unit.sources.get(arg, -1) - self._first_constant for arg in args]
        if kernel.is_operator and kernel.elementwise and min(places) >= 0:
            values = [self.constants[place] for place in places]
            if complex in (kinds := set(map(type, values))) and kinds <= {int, float, complex}:
                with suppress(ArithmeticError, TypeError):
                    return self._built_in(kernel.build(np)[0](*values))
        return None

    def _built_in(self, value: object) -> Value:
        arguments = Arguments([value])
        lifter = Lifter(self.unit, arguments, None, self._first_constant + len(self.constants))
        lifted = lifter.lift()
        self.constants += arguments.objects
        self.unit.sources.update(lifter.sources)
        return lifted

    def _finish(self, thread: str) -> None:
        code, taken, end = self.code, self.code.stack("i64"), self.code.label()
        for (checkpoint, reason, blamed), label in self.unit.exits.items():
            code.place(label)
            code.computed = {}
            parts: list[Part] = []
            forms = {r: split(v, parts, self.unit.sources) for r, v in checkpoint.registers.items()}
            place = Field.EXCHANGE
            for kind, word, _ in parts:
                wide = {"f": float, "c": complex, "u": np.uint64}.get(SORTS[kind], int)
                wide_word = elements.cast(code, kind, word, wide)
                elements.write(code, self.unit.field(place), wide, wide_word)
                place += SIZES[wide] // 8
            code.store(taken, len(self.endings))
            code.jump(end)
            layout = word_format(part.kind for part in parts)
            self.endings.append(Ending(checkpoint.position, forms, layout, reason, blamed))
        code.place(FAILURE)
        code.store(taken, FAILED)
        code.jump(end)
        code.place(end)
        code.computed = {}
        code.store(self.unit.field(Field.SAVED), code.load(self.unit.saved))
        code.call("void", python_function("PyEval_RestoreThread"), ("ptr", thread))
        code.emit(f"ret i64 {code.load(taken)}")


def _split_all(path: Path, registers: Sequence[int]) -> tuple[dict[int, Form], list[Part]]:
    parts: list[Part] = []
    return {register: split(path.registers[register], parts) for register in registers}, parts


def _weight(values: Sequence[Value]) -> int:
    return sum(1 + _weight(value.items) if isinstance(value, Group) else 1 for value in values)


def _takes(kernel: LibraryKernel, count: int) -> bool:
    parameters = kernel.signature.parameters.values()
    if not sum(p.default is p.empty for p in parameters) <= count <= len(parameters):
        return False
    try:
        inspect.signature(RULES[kernel.name]).bind(*range(1 + count))
    except TypeError:
        return False
    return True
