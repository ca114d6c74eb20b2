"""One way through a region while it is compiled: its registers, its checks and its memory.

Native code never raises a script's error. When a check fails it hands back the registers as they
were at the last checkpoint, and Python takes the steps from there. So nothing between a checkpoint
and a check may be seen from outside, and every write is followed by a new checkpoint.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from farcall_vm.native.ir import GREATEST, Code, Module, Word
from farcall_vm.native.runtime import FAILED, MAX_BUFFERS, Field, Request, routine_address
from farcall_vm.native.values import (
    SIZES,
    Array,
    Known,
    Part,
    Unsupported,
    Value,
    members,
    nodes,
    split,
)

FAILED_CHECK = "a check keeps failing, as on integers past 64 bits or on transposed tensors"
FAILURE = "failure"  # the label at which a Python exception leaves
_MAX_OWNERS = MAX_BUFFERS - 16  # leaving room for the buffers that are kept for later
# In lines of IR, of which LLVM takes some 30,000 a second. A loop of its own costs it much more.
_MAX_LINES, _LINES_FOR_A_NEST = 22_000, 350


@dataclass(eq=False)
class Checkpoint:
    position: int
    registers: dict[int, Value]


class Exit(NamedTuple):
    checkpoint: Checkpoint
    reason: str  # empty where the region simply ends
    blamed: int | None  # the step that native code cannot take


@dataclass
class Unit:
    """What all the paths of one compilation share."""

    code: Code = field(default_factory=lambda: Code(Module()))
    exits: dict[Exit, str] = field(default_factory=dict)  # their labels
    new_owners: set[Word] = field(default_factory=set)  # each of which no other live array has
    gain: int = 0  # nanoseconds saved if every step were taken once
    sources: dict[Value, int] = field(default_factory=dict)  # the objects that came in, by value
    effort: int = 0  # in lines: what the exits will need, and the work of following paths
    # The registers, all negative, of the fields that are set: by object's place and name.
    fields: dict[tuple[int | None, str], int] = field(default_factory=dict)
    _known: dict[int, Known] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.saved = self.code.stack("i64")

    @property
    def is_full(self) -> bool:
        module = self.code.module
        nests = module.lines + _LINES_FOR_A_NEST * len(module.functions)
        return len(self.code.lines) + self.effort + nests > _MAX_LINES

    def known(self, value: object) -> Known:
        return self._known.setdefault(id(value), Known(value))

    def field(self, name: int) -> str:
        return self.code.offset("%frame", 8 * name)

    def routine(self, name: str, *arguments: tuple[str, Word]) -> str:
        """Call one that takes the frame, and leave if it raises."""
        result = self.code.call("i64", routine_address(name), ("ptr", "%frame"), *arguments)
        self.code.leave_unless(self.code.compare("ne", result, FAILED), FAILURE)
        return result

    def exit_label(self, exit: Exit) -> str:
        if exit not in self.exits:
            self.exits[exit] = self.code.label()
            parts: list[Part] = []
            for value in exit.checkpoint.registers.values():
                split(value, parts, self.sources)
            self.effort += 2 * len(parts)
        return self.exits[exit]


class Path:
    def __init__(self, unit: Unit, position: int, registers: dict[int, Value]) -> None:
        self.unit = unit
        self.code = unit.code
        self.position = position
        self.registers = registers
        self.checkpoint = Checkpoint(position, dict(registers))
        self.lasting: list[Value] = []  # the values that are read after the present step
        self.temporaries: list[Array] = []  # which the present step has allocated
        self.wrote = False
        self._unbooked = 0

    def fork(self) -> "Path":
        other = Path(self.unit, self.position, dict(self.registers))
        other.checkpoint = self.checkpoint
        return other

    def mark(self) -> None:
        """Make the present the checkpoint. No register may be lazy."""
        self.checkpoint = Checkpoint(self.position, dict(self.registers))

    def require(
        self, *tests: Word, otherwise: str = "it is sure to fail one of its checks"
    ) -> None:
        test = self.code.all(*tests)
        if test == 0:
            raise Unsupported(otherwise)
        if test != 1 and (proven := f"proven {test}") not in self.code.computed:
            exit = Exit(self.checkpoint, FAILED_CHECK, None)
            self.code.leave_unless(test, self.unit.exit_label(exit))
            self.code.computed[proven] = ""

    def exact(self, name: str, a: Word, b: Word) -> Word:
        result, fits = self.code.checked(name, a, b)
        self.require(fits)
        return result

    def poll(self) -> None:
        """Leave if the call has been stopped."""
        code, unit = self.code, self.unit
        saved = code.load(unit.saved)
        limit = code.value(f"load atomic i64, ptr {unit.field(Field.LIMIT)} monotonic, align 8")
        due = code.compare("sge", saved, limit)
        with code.when(code.call("i1", "llvm.expect.i1", ("i1", due), ("i1", 0))):
            code.store(unit.field(Field.SAVED), saved)
            code.store(unit.field(Field.POSITION), self.position)
            unit.routine("serve", ("i64", Request.POLL), ("i64", 0), ("i64", 0))

    def credit(self, nanoseconds: Word) -> None:
        """Count time that the translation would have spent."""
        if isinstance(nanoseconds, int):
            self._unbooked += nanoseconds
            self.unit.gain += nanoseconds
        else:
            self.unit.gain += GREATEST  # It depends on sizes, which may be large.
            self._book(nanoseconds)

    def elapse(self, nanoseconds: Word) -> None:
        """Count time that is spent either way, in code that does not look for a stop."""
        if self.code.bound(nanoseconds) > 1000:
            self._book(nanoseconds)
            self.poll()

    def book(self) -> None:
        if self._unbooked:
            self._book(min(self._unbooked, 2**40))
        self._unbooked = 0

    def _book(self, nanoseconds: Word) -> None:
        self.code.store(
            self.unit.saved, self.code.add(self.code.load(self.unit.saved), nanoseconds)
        )

    def size(self, shape: Sequence[Word]) -> Word:
        """The number of elements. Even in bytes, and with no axis empty, it fits a word."""
        code, bound = self.code, 1
        for extent in shape:
            bound *= max(code.bound(extent), 1)
        if bound > 2**56:
            filled = [code.greatest(extent, 1) for extent in shape]
            most = reduce(lambda a, b: self.exact("mul", a, b), filled)
            self.require(code.compare("sle", most, 2**56))
        size = reduce(code.mul, (1, *shape))
        if isinstance(size, str):
            code.bounds[size] = min(code.bound(size), bound)
        return size

    def buffer(self, size: Word) -> tuple[Word, Word]:
        """The address and the owner of memory that no live array is in. It makes no check."""
        code, unit = self.code, self.unit
        held: Iterable[Value] = (*self.registers.values(), *self.checkpoint.registers.values())
        arrays = [*nodes(members(held)), *self.temporaries]
        owners = dict.fromkeys(a.owner for a in arrays if isinstance(a, Array))
        bits = [o if o in unit.new_owners else code.greatest(o, 0) for o in owners]
        bits = [bit for bit in bits if bit != 0]
        if len(bits) > _MAX_OWNERS:
            raise Unsupported("too many tensors are alive at once")
        busy = reduce(lambda a, b: code.pure(f"or i64 {a}, {b}"), bits) if bits else 0
        code.store(unit.field(Field.POSITION), self.position)
        number = unit.routine("take", ("i64", size), ("i64", busy))
        address = code.load(code.offset(unit.field(Field.BUFFERS), code.mul(number, 16)))
        unit.new_owners.add(owner := code.value(f"shl i64 1, {number}"))
        return address, owner

    def allocate(self, kind: type, shape: tuple[Word, ...]) -> Array:
        """A row-major array, which the caller must fill."""
        address, owner = self.buffer(self.code.mul(self.size(shape), SIZES[kind]))
        array = Array(kind, address, owner, 1, shape, dense_strides(self.code, kind, shape))
        self.temporaries.append(array)
        return array

    def keep(self, live: Iterable[int]) -> Mapping[int, Value]:
        self.registers = {register: self.registers[register] for register in sorted(live)}
        return self.registers


def dense_strides(code: Code, kind: type, shape: Sequence[Word]) -> tuple[Word, ...]:
    strides: list[Word] = [SIZES[kind]]
    for extent in reversed(shape[1:]):
        strides.append(code.mul(strides[-1], extent))
    return tuple(reversed(strides)) if shape else ()


def is_dense(code: Code, array: Array) -> Word:
    axes = zip(
        array.shape, array.strides, dense_strides(code, array.kind, array.shape), strict=True
    )
    return code.all(
        *(code.any(code.compare("eq", n, 1), code.compare("eq", a, b)) for n, a, b in axes)
    )
