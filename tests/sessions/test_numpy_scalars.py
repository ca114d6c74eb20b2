"""A numpy scalar is accepted wherever a Python number is."""

import numpy as np
import pytest

import farcall
from farcall.launcher import command_line
from tests.support.onnx_models import parse

ONE, TWO, HALF = np.int64(1), np.uint8(2), np.float32(0.5)


@farcall.script(inputs={"x": "float32[]", "n": "int32[]"})
def scale(x, n):
    return x * n.astype("float32")


def test_as_an_argument_it_is_converted_like_a_number(session):
    vm = session.load(scale)
    assert vm(np.float64(0.25), np.int64(8)) == vm(ONE, np.float64(2)) == 2
    for number in np.int64(2**40), HALF:
        with pytest.raises(farcall.InvalidArgument, match="int32 cannot hold"):
            vm(1, number)
    with pytest.raises(farcall.InvalidArgument, match=r"but float64\[\] came"):
        vm(np.array(1.0), 1)


def test_as_a_key_of_a_map(session):
    graph = """g (map(int64, float) m) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer <int64_vocabulary = [1, 2]> (m) }"""
    vm = session.load(parse(graph, '"" : 21, "ai.onnx.ml" : 3'))
    assert vm({TWO: HALF}).tolist() == [[0, 0.5]]


def test_as_an_option(session):
    vm = session.load(scale, {"kind": "llvm", "num-cores": ONE, "fast-math": np.True_})
    assert vm.targets[0].get_attr("num-cores") == 1
    assert vm.options(timeout=np.float32(60)).submit(3, 2).result(np.float32(60)) == 6
    timings = vm.time_evaluator(number=ONE, repeat=TWO, min_repeat_ms=HALF)(3, 2)
    assert len(timings.results) == 2
    assert session.empty((ONE, TWO)).shape == (1, 2)


def test_as_a_flag_of_a_private_server():
    flags = {"max_sessions": TWO, "drain_time": HALF, "shared_memory": np.False_}
    assert list(command_line(flags)) == [
        "--max-sessions=2",
        "--drain-time=0.5",
        "--no-shared-memory",
    ]


def test_in_a_builder():
    def build(number):
        zero = number(0)
        builder = farcall.Builder([farcall.VirtualDevice(zero, zero)], zero)
        with builder.function("main", ["x"]) as main:
            pair = main.adt([main.constant({number(3): 4}, device_index=zero), zero], tag=number(1))
            main.emit(farcall.Instruction.Ret(number(main.field(pair, zero))))
        return builder.build(zero)

    assert build(np.int64)(0) == build(int)(0) == {3: 4}
    assert farcall.assemble(build(np.int64).text()) == build(np.int64)
