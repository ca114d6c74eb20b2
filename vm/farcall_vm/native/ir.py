"""Writes LLVM IR as text, folding what is known. Only numbers and this package's words reach it."""

import itertools
import operator
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TypeAlias

# An operand: an integer that is known now, or else the name of a value or a float's bits.
Word: TypeAlias = int | str

LEAST, GREATEST = -(2**63), 2**63 - 1
_COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}
_SUFFIXES = {"float": "f32", "double": "f64", "<2 x float>": "v2f32", "<2 x double>": "v2f64"}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def double(value: float) -> str:
    return "0x" + struct.pack(">d", value).hex()


def _alignment(kind: str) -> str:
    """LLVM would take a vector to lie at a multiple of its whole size."""
    return ", align 1" if kind[0] == "<" else ""


class Module:
    """The functions that are compiled together."""

    def __init__(self) -> None:
        self.functions: dict[str, str] = {}  # their names, by all that follows the name
        self.lines = 0
        self._declared: dict[str, str] = {}

    def declare(self, result: str, name: str, parameters: Iterable[str]) -> None:
        # Otherwise LLVM puts its own idea of a libm function in the call's place.
        attributes = "" if name.startswith("llvm.") else "nobuiltin"
        self._declared[name] = f"declare {result} @{name}({', '.join(parameters)}) {attributes}"

    def define(self, code: "Code", parameters: str, attributes: str = "") -> str:
        """The name of a private function that gives nothing. Equal ones are kept once."""
        text = f"({parameters}) {attributes} {code.body()}"
        if text not in self.functions:
            self.functions[text] = f"@k{len(self.functions)}"
            self.lines += len(code.lines)
        return self.functions[text]

    def text(self) -> str:
        private = [f"define internal void {name}{text}" for text, name in self.functions.items()]
        return "\n".join([*self._declared.values(), *private, _METADATA])


# Loads marked INPUT never read what stores marked OUTPUT write, except to give it its new value.
INPUT, OUTPUT = ", !noalias !2", ", !alias.scope !2"
# That holds for one pass. This keeps LLVM from applying it to two turns of a loop around the pass.
BARRIER = 'fence syncscope("singlethread") seq_cst'
_METADATA = """
!0 = distinct !{!0}
!1 = distinct !{!1, !0}
!2 = !{!1}
"""


class Code:
    """The body of one function. Integers are i64 and tests are i1, unless a type is given."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.computed: dict[str, str] = {}  # the pure instructions that dominate the next one
        self.bounds: dict[Word, int] = {}  # upper limits of sizes
        self.sums: dict[Word, tuple[Word, int]] = {}  # the values that are another plus a constant
        self._stack: list[str] = []
        self._numbers = itertools.count()

    def body(self) -> str:
        return "\n".join(["{", *self._stack, *self.lines, "}"])

    def emit(self, text: str) -> None:
        self.lines.append(text)

    def value(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        if text not in self.computed:
            self.computed[text] = self.value(text)
        return self.computed[text]

    def call(self, result: str, callee: Word, *arguments: tuple[str, Word]) -> str:
        """Call a function by its address, by its name in this module, or by its outside name."""
        if isinstance(callee, int):
            callee = f"inttoptr (i64 {callee} to ptr)"
        elif callee[0] not in "@%":
            self.module.declare(result, callee, [kind for kind, _ in arguments])
            callee = f"@{callee}"
        text = f"call {result} {callee}({', '.join(f'{kind} {word}' for kind, word in arguments)})"
        if result == "void":
            self.emit(text)
            return ""
        return self.pure(text) if callee.startswith("@llvm.") else self.value(text)

    def intrinsic(self, name: str, kind: str, *words: Word) -> str:
        suffix = _SUFFIXES.get(kind, kind)
        return self.call(kind, f"llvm.{name}.{suffix}", *((kind, word) for word in words))

    def arithmetic(self, name: str, a: Word, b: Word) -> Word:
        """add, sub or mul, which wrap around."""
        if isinstance(a, int) and isinstance(b, int):
            return int(_ARITHMETIC[name](a, b) - LEAST) % 2**64 + LEAST
        if name != "sub" and isinstance(a, int):
            a, b = b, a
        if b == (1 if name == "mul" else 0):
            return a
        if (name == "mul" and b == 0) or (name == "sub" and a == b):
            return 0
        return self.pure(f"{name} i64 {a}, {b}")

    def add(self, a: Word, b: Word) -> Word:
        return self.arithmetic("add", a, b)

    def sub(self, a: Word, b: Word) -> Word:
        return self.arithmetic("sub", a, b)

    def mul(self, a: Word, b: Word) -> Word:
        return self.arithmetic("mul", a, b)

    def checked(self, name: str, a: Word, b: Word) -> tuple[Word, Word]:
        """The result of add, sub or mul, and whether it fits."""
        if isinstance(a, int) and isinstance(b, int):
            exact = _ARITHMETIC[name](a, b)
            return self.arithmetic(name, a, b), int(LEAST <= exact <= GREATEST)
        if (1 if name == "mul" else 0) in ((b,) if name == "sub" else (a, b)):
            return self.arithmetic(name, a, b), 1
        pair = self.call("{i64, i1}", f"llvm.s{name}.with.overflow.i64", ("i64", a), ("i64", b))
        result, overflowed = (self.pure(f"extractvalue {{i64, i1}} {pair}, {i}") for i in (0, 1))
        for term, other in ((a, b), (b, a)):
            if name == "add" and isinstance(other, int):
                self.sums[result] = term, other
        return result, self.negate(overflowed)

    def quotient(self, a: Word, b: Word) -> Word:
        """Of a number that is not negative by one that is positive, as for `remainder`."""
        if isinstance(a, int) and isinstance(b, int) and b:
            return a // b
        return a if b == 1 else self.pure(f"udiv i64 {a}, {b}")

    def remainder(self, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int) and b:
            return a % b
        return 0 if a == b or b == 1 else self.pure(f"urem i64 {a}, {b}")

    def compare(self, test: str, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int):
            return int(a % 2**64 < b % 2**64 if test == "ult" else _COMPARISONS[test](a, b))
        if a == b:
            return int(test in ("eq", "sle", "sge"))
        return self.pure(f"icmp {test} i64 {a}, {b}")

    def select(self, test: Word, a: Word, b: Word, kind: str = "i64") -> Word:
        if isinstance(test, int) or a == b:
            return a if test else b
        return self.pure(f"select i1 {test}, {kind} {a}, {kind} {b}")

    def least(self, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.intrinsic("smin", "i64", a, b)

    def greatest(self, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.intrinsic("smax", "i64", a, b)

    def magnitude(self, a: Word) -> Word:
        return self.greatest(a, self.sub(0, a))

    def negate(self, test: Word) -> Word:
        return 1 - test if isinstance(test, int) else self.pure(f"xor i1 {test}, 1")

    def all(self, *tests: Word) -> Word:
        return 0 if 0 in tests else self._joined("and", tests, 1)

    def any(self, *tests: Word) -> Word:
        return 1 if 1 in tests else self._joined("or", tests, 0)

    def _joined(self, name: str, tests: Iterable[Word], neutral: int) -> Word:
        unknown = [test for test in dict.fromkeys(tests) if isinstance(test, str)]
        return (
            reduce(lambda a, b: self.pure(f"{name} i1 {a}, {b}"), unknown) if unknown else neutral
        )

    def bound(self, size: Word) -> int:
        return size if isinstance(size, int) else self.bounds.get(size, GREATEST)

    def stack(self, kind: str, count: int = 1) -> str:
        """Memory that lasts as long as the function."""
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {kind}, i64 {count}, align {32 if count > 64 else 8}")
        return name

    def slot(self) -> str:
        """Stack memory for one number, which may be complex."""
        return self.stack("i64", 2)

    def pointer(self, address: Word) -> str:
        return self.pure(f"inttoptr i64 {address} to ptr")

    def address(self, pointer: str) -> str:
        return self.pure(f"ptrtoint ptr {pointer} to i64")

    def offset(self, pointer: str, size: Word) -> str:
        return pointer if size == 0 else self.pure(f"getelementptr i8, ptr {pointer}, i64 {size}")

    def load(self, pointer: str, kind: str = "i64", marks: str = "") -> str:
        return self.value(f"load {kind}, ptr {pointer}{_alignment(kind)}{marks}")

    def store(self, pointer: str, word: Word, kind: str = "i64", marks: str = "") -> None:
        self.emit(f"store {kind} {word}, ptr {pointer}{_alignment(kind)}{marks}")

    def table(self, words: Iterable[tuple[str, Word]], spacing: int = 8) -> str:
        """Stack memory that holds the typed words, that many bytes apart."""
        entries = list(words)
        memory = self.stack("i64", max(len(entries), 1) * spacing // 8)
        for position, (kind, word) in enumerate(entries):
            self.store(self.offset(memory, spacing * position), word, kind)
        return memory

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        self.emit(f"{label}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, test: Word, true: str, false: str) -> None:
        self.emit(f"br i1 {test}, label %{true}, label %{false}")

    def leave_unless(self, test: Word, label: str) -> None:
        self.branch(test, onward := self.label(), label)
        self.place(onward)

    @contextmanager
    def when(self, test: Word) -> Iterator[None]:
        outer = dict(self.computed)
        self.leave_unless(test, end := self.label())
        try:
            yield
        finally:
            self.jump(end)
            self.place(end)
            self.computed = outer

    @contextmanager
    def loop(self, start: Word, stop: Word, step: int = 1) -> Iterator[str]:
        outer, counter, again = dict(self.computed), self.stack("i64"), self.label()
        self.store(counter, start)
        self.jump(again)
        self.place(again)
        index = self.load(counter)
        self.leave_unless(self.compare("slt", index, stop), end := self.label())
        yield index
        self.store(counter, self.value(f"add nsw i64 {index}, {step}"))
        self.jump(again)
        self.place(end)
        self.computed = outer
