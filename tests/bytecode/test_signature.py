import re

import numpy as np
import pytest

from farcall_vm.bytecode.signature import bind
from farcall_vm.errors import InvalidArgument
from farcall_vm.formats.fasm import assemble
from tests.support.same_value import assert_same


def binder(params, inputs):
    exe = assemble(f"function f({params})\nsignature ({inputs})\nFatal")
    return lambda *args, **kwargs: bind(exe.functions[0], exe.signatures["f"], args, kwargs)


@pytest.mark.parametrize(
    ("spec", "given", "wanted"),
    [
        ("float32[n, 2]", [[1, 0.1]], np.float32([[1, 0.1]])),
        ("float32[]", np.float32(2), np.float32(2)),
        ("float32[?]", [], np.zeros(0, np.float32)),
        ("float32[1]", np.array([3], ">f4"), np.float32([3])),
        ("int8[2]", [2.0, True], np.int8([2, 1])),
        ("uint64[2]", [2**63 + 1, 1], np.array([2**63 + 1, 1], np.uint64)),
        ("int64[2]", [2**60 + 1, 2.0], np.int64([2**60 + 1, 2])),
        ("string[1]", ["a\0"], np.array(["a\0"], object)),
        ("optional int8[]", None, None),
        ("sequence of int8[1]", ([1], [2]), [np.int8([1]), np.int8([2])]),
        ("any", (1, "a"), (1, "a")),
    ],
)
def test_python_data_is_converted_without_loss(spec, given, wanted):
    assert_same(binder("x", f"x: {spec}")(given), [wanted])


@pytest.mark.parametrize(
    ("spec", "given", "words"),
    [
        ("float32[2]", np.zeros(2), "must be float32[2], but float64[2] came"),
        ("float32[n, 2]", np.zeros(2, np.float32), "must be float32[n, 2], but float32[2] came"),
        ("float32[]", None, "but None came"),
        ("float32[]", 1e300, "float32 cannot hold 1e+300"),
        ("float32[]", 1j, "complex128"),
        ("float32[]", "1", "other than numbers"),
        ("float32[2, ?]", [[1], [2, 3]], "inhomogeneous"),
        ("int8[]", 1.5, "int8 cannot hold 1.5"),
        ("int8[]", float("nan"), "NaN"),
        ("uint8[]", -1, "uint8 cannot hold -1"),
        ("uint64[]", -1, "uint64 cannot hold -1"),
        ("bool[]", 2, "bool cannot hold 2"),
        ("string[2]", ["a", 1], "mixes strings"),
        ("map", [], "must be map"),
    ],
)
def test_a_refusal_says_what_was_wanted_and_what_came(spec, given, words):
    with pytest.raises(InvalidArgument, match=f"f: input 'x' .*{re.escape(words)}"):
        binder("x", f"x: {spec}")(given)


def test_arguments_go_by_position_name_or_default():
    call = binder("a, b, c", "a, b = 2, c = 3")
    assert (call(1), call(1, c=9), call(b=8, a=7)) == ([1, 2, 3], [1, 2, 9], [7, 8, 3])


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((), {"b": 1}, "missing: a"),
        ((1, 2, 3), {}, "but 3 came"),
        ((1,), {"z": 1}, "none is named 'z'"),
        ((1,), {"a": 1}, "both by position and by name"),
    ],
)
def test_wrong_arguments_are_refused_with_the_parameters(args, kwargs, words):
    with pytest.raises(InvalidArgument, match=rf"f takes 2 arguments \(a, b\).*{words}"):
        binder("a, b", "a, b = 2")(*args, **kwargs)
