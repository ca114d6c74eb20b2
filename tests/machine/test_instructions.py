"""Each instruction's behaviour, and what it refuses when it runs."""

import numpy as np
import pytest

from farcall_vm.bytecode import instructions as op
from farcall_vm.errors import ExecutionError, ResourceExhausted
from farcall_vm.kernels.registry import register_func
from farcall_vm.objects import ADT, ShapeTuple
from tests.support.machines import INT64, emit, run, storage, tensor

UINT8 = np.dtype("uint8")


def assert_same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


def equality(f, a, b):
    otherwise = f.label()
    f.branch(a, b, None, otherwise)
    f.ret(f.constant(True))
    f.place(otherwise)
    return f.constant(False)


@pytest.mark.parametrize(
    ("value", "immediate", "equal"),
    [
        (np.array(True), 1, True),
        (np.array(False), 1, False),
        (True, 1, True),
        (False, 0, True),
        (np.True_, 1, True),
        (np.array(2), 1, False),  # an equality test, not one of truth
        (np.array([[7, 8]], np.int16), 7, True),  # the first element, whatever the rank
        (np.array(255, np.uint8), 255, True),  # TVM reads -1
        (np.array(2**32 + 1), 1, False),  # TVM cuts it to 32 bits
        (np.array(1.0, np.float32), 1, True),  # TVM reads the bit pattern
        (np.array(np.nan), 0, False),
        (np.array([-(2**31)], np.int32), -(2**31), True),
    ],
)
def test_if_compares_true_values(value, immediate, equal):
    assert run(lambda f, x: equality(f, x, f.integer(immediate)), value) is equal
    assert run(equality, np.array([immediate]), value) is equal


def test_immediates_tags_and_shapes_have_tvms_types():
    def body(f, adt, scalar):
        tags = [emit(f, op.GetTag, value) for value in (adt, f.adt([]))]
        shapes = [emit(f, op.ShapeOf, value) for value in (scalar, tensor(f, (2, 0, 3)))]
        return f.adt([f.integer(-5), *tags, *shapes])

    immediate, tag, tuple_tag, no_shape, shape = run(body, ADT(-(2**31)), np.array(1.5))
    assert_same(immediate, [-5], "int64")
    assert_same(tag, [-(2**31)], "int32")
    assert_same(tuple_tag, [0], "int32")
    assert_same(no_shape, [], "int64")
    assert_same(shape, [2, 0, 3], "int64")


def test_an_adt_holds_any_value_and_tag_zero_is_a_tuple():
    result = run(lambda f, x: f.adt([f.adt([]), f.field(x, 1), x], tag=3), ADT(0, [None, "text"]))
    assert (result.tag, result.fields) == (3, ((), "text", (None, "text")))


@pytest.mark.parametrize("offset", ["immediate", "argument"])
def test_tensors_view_their_storage_at_an_offset(offset):
    def body(f, x, eight):
        memory = storage(f, 32)
        start = f.integer(8) if offset == "immediate" else eight
        part = emit(f, op.AllocTensor, memory, start, (2,), INT64)
        whole = tensor(f, (4,), within=memory)
        f.kill(memory)
        f.fill("add", [x, x], [part])
        return whole

    assert_same(run(body, np.array([1, 2]), np.array(8)), [0, 2, 4, 0], "int64")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (np.array([2, 3], np.int32), (2, 3)),
        (np.array([0, 9]), (0, 9)),
        (np.array(77), ()),
        (ShapeTuple([6]), (6,)),
    ],
)
def test_a_shape_comes_from_a_register(shape, expected):
    def body(f, shape):
        return emit(f, op.AllocTensorReg, storage(f, 48), f.integer(0), shape, INT64)

    assert_same(run(body, shape), np.zeros(expected), "int64")


@pytest.mark.parametrize("alignment", [1, 64, 4096])
def test_storage_is_aligned(alignment):
    def body(f):
        memory = emit(f, op.AllocStorage, f.integer(5), alignment, UINT8, 0, ())
        return tensor(f, (5,), within=memory, dtype=UINT8)

    assert run(body).ctypes.data % alignment == 0


def test_storage_of_a_shape_has_exactly_its_size():
    def body(f, offset):
        memory = emit(f, op.AllocStorage, None, 0, np.dtype("float16"), 0, (2, 3))
        return emit(f, op.AllocTensor, memory, offset, (1,), UINT8)

    assert_same(run(body, 11), [0], "uint8")
    with pytest.raises(ExecutionError, match="1 bytes at offset 12, but the storage has 12"):
        run(body, 12)


def test_reshape_is_a_view_and_may_be_a_prefix():
    def body(f, x, shape):
        whole = tensor(f, (6,))
        f.fill("negative", [x], [emit(f, op.ReshapeTensor, whole, shape)])
        return whole

    result = run(body, np.array([[1, 2], [3, 4]]), np.array([2, 2]))
    assert_same(result, [-1, -2, -3, -4, 0, 0], "int64")


def test_invoke_packed_spreads_adts_one_level():
    def body(f, inputs):
        outputs = f.adt([tensor(f, (2,)), tensor(f, (2,))], tag=4)
        f.fill("test.divmod", [inputs], [outputs])
        return outputs

    register_func("test.divmod", np.divmod, override=True)
    a, b = np.array([7, 9]), np.array([2, 5])
    assert_same(run(body, (a, b)).fields, [[3, 1], [1, 4]], "int64")
    with pytest.raises(ExecutionError, match=r"must be runtime\.NDArray, but is runtime\.ADT"):
        run(body, ((a,), b))


def test_a_kernel_with_one_empty_output_is_not_called():
    calls = []
    register_func("test.record", lambda *operands: calls.append(len(operands)), override=True)

    def body(f):
        empty = tensor(f, (3, 0))
        f.fill("test.record", [], [empty])
        f.fill("test.record", [], [empty, empty])
        return empty

    assert run(body).shape == (3, 0)
    assert calls == [2]


def sized(f, size):
    return emit(f, op.AllocStorage, size, 64, INT64, 0, ())


def at_offset(f, offset):
    return emit(f, op.AllocTensor, storage(f, 16), offset, (2,), INT64)


def of_shape(f, shape):
    return emit(f, op.AllocTensorReg, storage(f, 16), f.integer(0), shape, INT64)


def reshaped(f, shape):
    return emit(f, op.ReshapeTensor, tensor(f), shape)


def added(f, x):
    f.fill("add", [x, x], [out := tensor(f)])
    return out


@pytest.mark.parametrize(
    ("body", "value", "message"),
    [
        (lambda f, x: f.field(x, 0), np.zeros(2), r"ADT, but is runtime.NDArray float64\[2\]"),
        (lambda f, x: f.field(x, 0), ShapeTuple([1]), "ADT, but is runtime.ShapeTuple"),
        (lambda f, x: f.field(x, 2), (1, 2), "no field 2 in an ADT of 2 fields"),
        (lambda f, x: emit(f, op.GetTag, x), "text", "ADT, but is runtime.String"),
        (lambda f, x: emit(f, op.ShapeOf, x), [1], "NDArray, but is Array"),
        (lambda f, x: emit(f, op.DeviceCopy, x, 0, 0), (), "NDArray, but is runtime.ADT"),
        (lambda f, x: f.invoke_closure(x, []), None, "vm.Closure, but is runtime.None"),
        (lambda f, x: tensor(f, within=x), np.zeros(32, UINT8), "vm.Storage, but is runtime.ND"),
        (lambda f, x: equality(f, x, x), np.zeros(0), r"numeric tensor .* float64\[0\]"),
        (lambda f, x: equality(f, x, f.integer(1)), (1,), "numeric tensor .* runtime.ADT"),
        (sized, -1, "the size must be from 0 to"),
        (sized, np.array(2.5), "the size must be an integer, but is 2.5"),
        (at_offset, -8, "the offset must be from 0 to"),
        (at_offset, 1, "takes 16 bytes at offset 1, but the storage has 16"),
        (of_shape, np.array([-1, -2]), "no tensor can have the shape"),
        (of_shape, np.array([2**62, 2**62]), "but the storage has 16"),
        (of_shape, np.array([2**62, 2**62, 0]), "no tensor can have the shape"),
        (of_shape, np.ones(65, int), "at most 64 dimensions"),
        (of_shape, np.array([2.0]), "vector of int32 or int64"),
        (reshaped, np.array([4], np.int32), "vector of int64"),
        (reshaped, np.array([-1]), "no tensor can have the shape"),
        (reshaped, np.array([5]), "needs 5 elements"),
        (added, 1, "an input must be runtime.NDArray, but is runtime.Number"),
        (added, np.zeros(3, int), "could not be broadcast"),
    ],
)
def test_a_wrong_value_is_an_execution_error(body, value, message):
    with pytest.raises(ExecutionError, match=rf"^main, instruction \d+ .*{message}"):
        run(body, value)


def test_more_storage_than_exists_is_refused():
    with pytest.raises(ResourceExhausted, match="cannot allocate"):
        run(sized, 2**62)


def test_arithmetic_overflows_without_a_warning_or_a_trace():
    with np.errstate(all="raise"):
        assert run(lambda f, x: f.call("op.mul", [x, x]), np.array([1e200])) == np.inf
        assert np.geterr()["over"] == "raise"


def test_in_place_operators_change_the_object():
    def body(f, x):
        first = f.call("op.mul", [x, x])
        second = f.move(first)
        f.call("op.iadd", [second, x], dst=second)
        return first

    assert (run(body, np.array([3])), run(body, 3)) == ([12], 9)
