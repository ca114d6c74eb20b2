"""numpy's operations and casts on one element. Whatever is not here calls numpy's own loop."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from farcall_vm.native.ir import Code, Word, double
from farcall_vm.native.numpy_loops import call_loop
from farcall_vm.native.values import HALVES, LLVM_TYPES, SIZES, SORTS, Scalar, Unsupported

# Takes the code, the operands' kind and the operands.
Emitter: TypeAlias = Callable[..., Word]


def _instruction(template: str) -> Emitter:
    return lambda code, kind, *words: code.pure(template.format(*words, t=LLVM_TYPES[kind]))


def _binary(name: str) -> Emitter:
    return _instruction(name + " {t} {0}, {1}")


def _intrinsic(name: str) -> Emitter:
    return lambda code, kind, *words: code.intrinsic(name, LLVM_TYPES[kind], *words)


def _same(code: Code, kind: type, a: Word) -> Word:
    return a


def _extreme(test: str) -> Emitter:
    def emit(code: Code, kind: type, a: Word, b: Word) -> Word:
        t = LLVM_TYPES[kind]
        other = code.select(code.pure(f"fcmp {test} {t} {a}, {b}"), a, b, t)
        return code.select(code.pure(f"fcmp uno {t} {a}, {a}"), a, other, t)

    return emit


def _gives_second_zero(ufunc: np.ufunc) -> bool:
    """Which of two zeros numpy takes for the greater or the less depends on the processor."""
    pairs = [np.array([[0.0, -0.0] * 19, [-0.0, 0.0] * 19], kind) for kind in "fd"]
    return all(ufunc(a, b).tobytes() == b.tobytes() for a, b in pairs)


def _logical(name: str) -> Emitter:
    def emit(code: Code, kind: type, a: Word, b: Word) -> Word:
        return code.pure(f"{name} i1 {truth(code, kind, a)}, {truth(code, kind, b)}")

    return emit


def _magnitude_is(test: str) -> Emitter:
    def emit(code: Code, kind: type, a: Word) -> Word:
        t = LLVM_TYPES[kind]
        return code.pure(f"fcmp {test} {t} {code.intrinsic('fabs', t, a)}, {double(np.inf)}")

    return emit


def floor_division(code: Code, kind: type, a: Word, b: Word) -> tuple[Word, Word]:
    """numpy's quotient and remainder of integers. Both are 0 for a divisor of 0."""
    t = LLVM_TYPES[kind]
    by_zero = code.pure(f"icmp eq {t} {b}, 0")
    if SORTS[kind] == "u":
        divisor = code.select(by_zero, 1, b, t)
        whole, rest = (code.pure(f"{name} {t} {a}, {divisor}") for name in ("udiv", "urem"))
        return code.select(by_zero, 0, whole, t), rest
    negates = code.pure(f"icmp eq {t} {b}, -1")  # which traps for the least integer
    divisor = code.select(code.any(by_zero, negates), 1, b, t)
    whole, rest = (code.pure(f"{name} {t} {a}, {divisor}") for name in ("sdiv", "srem"))
    signs = code.pure(f"xor {t} {rest}, {b}")
    rounded_up = code.all(truth(code, kind, rest), code.pure(f"icmp slt {t} {signs}, 0"))
    quotient = code.select(rounded_up, code.pure(f"sub {t} {whole}, 1"), whole, t)
    quotient = code.select(negates, code.pure(f"sub {t} 0, {a}"), quotient, t)
    remainder = code.select(rounded_up, code.pure(f"add {t} {rest}, {b}"), rest, t)
    return code.select(by_zero, 0, quotient, t), remainder


def _shift(name: str) -> Emitter:
    def emit(code: Code, kind: type, a: Word, b: Word) -> Word:
        t, bits = LLVM_TYPES[kind], 8 * SIZES[kind]
        beyond = code.pure(f"ashr {t} {a}, {bits - 1}") if name == "ashr" else 0
        within = code.pure(f"icmp ult {t} {b}, {bits}")
        return code.select(within, code.pure(f"{name} {t} {a}, {b}"), beyond, t)

    return emit


def _absolute(code: Code, kind: type, a: Word) -> Word:
    t = LLVM_TYPES[kind]
    return code.call(t, f"llvm.abs.{t}", (t, a), ("i1", 0))


def _ordering(test: str) -> dict[str, Emitter]:
    names = {"f": f"fcmp o{test}", "i": f"icmp s{test}", "ub": f"icmp u{test}"}
    return {sorts: _binary(name) for sorts, name in names.items()}


# By ufunc, and then by the sorts of operand that each emitter takes.
_EMITTERS: dict[np.ufunc, dict[str, Emitter]] = {
    np.add: {"f": _binary("fadd"), "iu": _binary("add"), "b": _binary("or")},
    np.subtract: {"f": _binary("fsub"), "iu": _binary("sub")},
    np.multiply: {"f": _binary("fmul"), "iu": _binary("mul"), "b": _binary("and")},
    np.divide: {"f": _binary("fdiv")},
    np.floor_divide: {"iu": lambda *args: floor_division(*args)[0]},
    np.remainder: {"iu": lambda *args: floor_division(*args)[1]},
    np.negative: {"fc": _instruction("fneg {t} {0}"), "iu": _instruction("sub {t} 0, {0}")},
    np.positive: {"fiuc": _same},
    np.absolute: {"f": _intrinsic("fabs"), "i": _absolute, "ub": _same},
    np.fabs: {"f": _intrinsic("fabs")},
    np.square: {"f": _instruction("fmul {t} {0}, {0}"), "iu": _instruction("mul {t} {0}, {0}")},
    np.reciprocal: {"f": _instruction("fdiv {t} 1.0, {0}")},
    np.sqrt: {"f": _intrinsic("sqrt")},
    np.floor: {"f": _intrinsic("floor")},
    np.ceil: {"f": _intrinsic("ceil")},
    np.trunc: {"f": _intrinsic("trunc")},
    np.rint: {"f": _intrinsic("rint")},
    np.copysign: {"f": _intrinsic("copysign")},
    np.isnan: {"f": _instruction("fcmp uno {t} {0}, {0}")},
    np.isinf: {"f": _magnitude_is("oeq")},
    np.isfinite: {"f": _magnitude_is("one")},
    np.maximum: {"i": _intrinsic("smax"), "u": _intrinsic("umax"), "b": _binary("or")},
    np.minimum: {"i": _intrinsic("smin"), "u": _intrinsic("umin"), "b": _binary("and")},
    np.equal: {"f": _binary("fcmp oeq"), "iub": _binary("icmp eq")},
    np.not_equal: {"f": _binary("fcmp une"), "iub": _binary("icmp ne")},
    np.less: _ordering("lt"),
    np.less_equal: _ordering("le"),
    np.greater: _ordering("gt"),
    np.greater_equal: _ordering("ge"),
    np.bitwise_and: {"iub": _binary("and")},
    np.bitwise_or: {"iub": _binary("or")},
    np.bitwise_xor: {"iub": _binary("xor")},
    np.invert: {"iu": _instruction("xor {t} {0}, -1"), "b": _instruction("xor i1 {0}, 1")},
    np.left_shift: {"iu": _shift("shl")},
    np.right_shift: {"i": _shift("ashr"), "u": _shift("lshr")},
    np.logical_and: {"fiub": _logical("and")},
    np.logical_or: {"fiub": _logical("or")},
    np.logical_xor: {"fiub": _logical("xor")},
    np.logical_not: {"fiub": lambda code, kind, a: code.negate(truth(code, kind, a))},
}
for _ufunc, _test in ((np.maximum, "ogt"), (np.minimum, "olt")):
    if _gives_second_zero(_ufunc):
        _EMITTERS[_ufunc]["f"] = _extreme(_test)


def find_emitter(ufunc: np.ufunc, kinds: Sequence[type]) -> Emitter | None:
    """For operands of these kinds."""
    emitters = _EMITTERS.get(ufunc, {}) if len(set(kinds)) == 1 else {}
    return next((emit for sorts, emit in emitters.items() if SORTS[kinds[0]] in sorts), None)


def compute(code: Code, ufunc: np.ufunc, operands: Sequence[Scalar], kind: type) -> Scalar:
    """The operands have the kinds of one of the ufunc's loops, and `kind` is its result's."""
    kinds = [operand.kind for operand in operands]
    if emit := find_emitter(ufunc, kinds):
        return Scalar(kind, emit(code, kinds[0], *(operand.word for operand in operands)))
    pointers = [*(spill(code, operand) for operand in operands), code.slot()]
    call_loop(code, ufunc, [*kinds, kind], pointers, [1], [0] * len(pointers))
    return Scalar(kind, read(code, pointers[-1], kind))


def halves(code: Code, kind: type, word: Word) -> list[Scalar]:
    """A complex number's real and imaginary parts."""
    words = (code.pure(f"extractelement {LLVM_TYPES[kind]} {word}, i32 {at}") for at in (0, 1))
    return [Scalar(HALVES[kind], half) for half in words]


def paired(code: Code, kind: type, real: Word, imaginary: Word) -> Word:
    whole, half = LLVM_TYPES[kind], LLVM_TYPES[HALVES[kind]]
    first = code.pure(f"insertelement {whole} poison, {half} {real}, i32 0")
    return code.pure(f"insertelement {whole} {first}, {half} {imaginary}, i32 1")


def multiply_add(code: Code, kind: type, a: Word, b: Word, c: Word) -> Word:
    """`a * b + c` for a product of matrices, which is fused as it is in BLAS."""
    if kind in HALVES:
        (real, imaginary), (x, y) = ([half.word for half in halves(code, kind, z)] for z in (a, b))
        minus = code.pure(f"fneg {LLVM_TYPES[HALVES[kind]]} {imaginary}")
        terms = [((real, real), (x, y)), ((minus, imaginary), (y, x))]
        for left, right in terms:
            c = code.intrinsic(
                "fmuladd",
                LLVM_TYPES[kind],
                paired(code, kind, *left),
                paired(code, kind, *right),
                c,
            )
        return c
    return code.intrinsic("fmuladd", LLVM_TYPES[kind], a, b, c)


def divided_by_real(code: Code, z: Scalar, divisor: Scalar) -> Word:
    """numpy's formula for a complex divisor, where its imaginary part is 0 and the other is not."""
    kind, half, (x, y) = z.kind, divisor.kind, halves(code, z.kind, z.word)
    ratio, scale = (
        compute(code, np.divide, [constant(code, half, n), divisor], half) for n in (0, 1)
    )
    parts = []
    for ufunc, own, other in ((np.add, x, y), (np.subtract, y, x)):
        top = compute(code, ufunc, [own, compute(code, np.multiply, [other, ratio], half)], half)
        parts.append(compute(code, np.multiply, [top, scale], half).word)
    return paired(code, kind, *parts)


def check_cast(source: type, kind: type) -> None:
    if source in HALVES and kind not in HALVES:
        raise Unsupported("it takes a complex number for a real one")


def truth(code: Code, kind: type, word: Word) -> Word:
    if SORTS[kind] == "b":
        return word
    if isinstance(word, int):
        return int(word != 0)
    t = LLVM_TYPES[kind]
    return code.pure(
        f"fcmp une {t} {word}, 0.0" if SORTS[kind] == "f" else f"icmp ne {t} {word}, 0"
    )


def cast(code: Code, source: type, word: Word, kind: type) -> Word:
    """As C casts. A float that becomes an integer must have been checked to fit."""
    old, new = LLVM_TYPES[source], LLVM_TYPES[kind]
    if old == new and (isinstance(word, str) or SORTS[source] == SORTS[kind]):
        return word
    check_cast(source, kind)
    if half := HALVES.get(kind):
        is_real = source not in HALVES
        parts = (
            [Scalar(source, word), constant(code, half, 0)]
            if is_real
            else halves(code, source, word)
        )
        return paired(code, kind, *(cast(code, part.kind, part.word, half) for part in parts))
    if SORTS[kind] == "b":
        return truth(code, source, word)
    if isinstance(word, int) and SORTS[kind] != "f":
        return int(np.array(word, source).astype(kind))
    signed, widens = SORTS[source] == "i", SIZES[kind] > SIZES[source] or old == "i1"
    if SORTS[source] == "f" and SORTS[kind] != "f":
        # Frozen, since a masked or stopped kernel may meet a value that was not checked.
        name = "fptosi" if SORTS[kind] == "i" else "fptoui"
        return code.pure(f"freeze {new} {code.pure(f'{name} {old} {word} to {new}')}")
    if SORTS[source] == "f":
        name = "fpext" if widens else "fptrunc"
    elif SORTS[kind] == "f":
        name = "sitofp" if signed else "uitofp"
    else:
        name = ("sext" if signed else "zext") if widens else "trunc"
    return code.pure(f"{name} {old} {word} to {new}")


def read(code: Code, pointer: str, kind: type, marks: str = "") -> Word:
    if SORTS[kind] == "b":
        return code.pure(f"icmp ne i8 {code.load(pointer, 'i8', marks)}, 0")
    return code.load(pointer, LLVM_TYPES[kind], marks)


def write(code: Code, pointer: str, kind: type, word: Word, marks: str = "") -> None:
    if SORTS[kind] == "b":
        kind, word = np.uint8, cast(code, kind, word, np.uint8)
    code.store(pointer, word, LLVM_TYPES[kind], marks)


def spill(code: Code, value: Scalar) -> str:
    write(code, pointer := code.slot(), value.kind, value.word)
    return pointer


def constant(code: Code, kind: type, number: float) -> Scalar:
    if SORTS[kind] in "biu":
        return Scalar(kind, int(number))
    return Scalar(kind, cast(code, float, double(number), kind))
