"""Moves the elements under a mask to a vector, and back. It reads the mask 64 places at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from farcall_vm.native import fusion
from farcall_vm.native.ir import Word
from farcall_vm.native.path import Path, is_dense
from farcall_vm.native.values import SIZES, Array, Lazy

_BLOCK = 64
_BYTES = f"<{_BLOCK} x i8>"


def read(path: Path, array: Array, mask: Array | Lazy) -> Array:
    """`array[mask]`, where the two have one shape."""
    flags, stride = _flags(path, mask), _stride(path, array)
    vector = path.allocate(array.kind, (_count(path, flags),))
    _move(path, flags, array, stride, vector, is_read=True)
    return vector


def write(path: Path, array: Array, mask: Array | Lazy, value: Array | Lazy) -> None:
    """`array[mask] = value`, for a vector of the array's kind that lies apart from it."""
    code = path.code
    flags, stride, vector = _flags(path, mask), _stride(path, array), fusion.force(path, value)
    path.require(code.compare("ne", array.writable, 0), otherwise="it writes to a read-only tensor")
    path.require(code.compare("eq", _count(path, flags), vector.shape[0]))
    fusion.force_all(path, path.lasting)
    _move(path, flags, array, stride, vector, is_read=False)
    path.wrote = True


def _flags(path: Path, mask: Array | Lazy) -> Array:
    flags = fusion.force(path, mask)
    path.require(is_dense(path.code, flags), otherwise="its mask is not dense")
    return flags


def _stride(path: Path, array: Array) -> Word:
    if len(array.shape) == 1:
        return array.strides[0]
    path.require(is_dense(path.code, array), otherwise="its tensor is not dense")
    return SIZES[array.kind]


@contextmanager
def _blocks(path: Path, flags: Array) -> Iterator[tuple[Word, Word, Word]]:
    """A loop that gives each block's first place, its flags as bits, and how many are set."""
    code, size = path.code, path.size(flags.shape)
    tail, whole = code.stack("i8", _BLOCK), code.sub(size, code.remainder(size, _BLOCK))
    start = code.pointer(flags.address)
    code.store(tail, "zeroinitializer", _BYTES)
    rest = ("ptr", code.offset(start, whole)), ("i64", code.sub(size, whole)), ("i1", 0)
    code.call("void", "llvm.memcpy.p0.p0.i64", ("ptr", tail), *rest)
    with code.loop(0, size, _BLOCK) as first:
        path.poll()
        place = code.select(
            code.compare("slt", first, whole), code.offset(start, first), tail, "ptr"
        )
        tests = code.value(f"icmp ne {_BYTES} {code.load(str(place), _BYTES)}, zeroinitializer")
        bits = code.value(f"bitcast <{_BLOCK} x i1> {tests} to i64")
        yield first, bits, code.intrinsic("ctpop", "i64", bits)


def _count(path: Path, flags: Array) -> Word:
    code = path.code
    total = code.table([("i64", 0)])
    with _blocks(path, flags) as (_, _, count):
        code.store(total, code.add(code.load(total), count))
    return code.load(total)


def _move(
    path: Path, flags: Array, array: Array, stride: Word, vector: Array, *, is_read: bool
) -> None:
    code, size = path.code, SIZES[array.kind]

    def copy(at: Word, index: Word, count: int) -> None:
        apart = "ptr", code.offset(code.pointer(array.address), code.mul(at, stride))
        packed = (
            "ptr",
            code.offset(code.pointer(vector.address), code.mul(index, vector.strides[0])),
        )
        ends = (packed, apart) if is_read else (apart, packed)
        code.call("void", "llvm.memcpy.p0.p0.i64", *ends, ("i64", count * size), ("i1", 0))

    are_dense = code.all(*(code.compare("eq", each, size) for each in (stride, *vector.strides)))
    done, left = code.table([("i64", 0)]), code.stack("i64")
    with _blocks(path, flags) as (first, bits, count):
        start = code.load(done)
        # A mask in shared memory may have changed since it was counted.
        code.store(done, stop := code.least(code.add(start, count), vector.shape[0]))
        is_full = code.all(are_dense, code.compare("eq", code.sub(stop, start), _BLOCK))
        with code.when(is_full):
            copy(first, start, _BLOCK)
        code.store(left, bits)
        with code.loop(code.select(is_full, stop, start), stop) as index:
            rest = code.load(left)
            code.store(left, code.value(f"and i64 {rest}, {code.sub(rest, 1)}"))
            copy(
                code.add(first, code.call("i64", "llvm.cttz.i64", ("i64", rest), ("i1", 1))),
                index,
                1,
            )
    path.credit(400)
    path.credit(code.quotient(path.size(flags.shape), 8))
