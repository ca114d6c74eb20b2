"""The names of a script's results, and what its code shows of those that have none."""

import numpy as np
import pytest

import farcall
from farcall_vm.bytecode.results import entry_outputs
from farcall_vm.importers.onnx_model import import_model
from tests.support.onnx_models import parse

TWO = import_model(
    parse("g (float[N] x) => (float[N] a, int64[1] b) { a = Neg(x) \n b = Shape(x) }")
)


def pair(x):
    return x, -x


def through_a_variable(x):
    result = x, x, x
    for _ in range(3):
        x = x + 1
    return result


def through_a_call(x):
    return pair(x + 1)


def either(x):
    if x > 0:
        return x
    return x, x


def recursive(n):
    return (n, n) if n < 1 else recursive(n - 1)


def yields_pairs(n):
    for i in range(n):
        yield i, 2 * i
    return n, n, n


def a_model(x):
    return TWO(x)


def negated(x):
    return -x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (negated, ["any"]),
        (pair, ["any"] * 2),
        (through_a_variable, ["any"] * 3),
        (through_a_call, ["any"] * 2),
        (either, ["any"] * 2),
        (recursive, ["any"] * 2),
        (yields_pairs, ["any"] * 2),
        (a_model, ["float32[N]", "int64[1]"]),
    ],
)
def test_unnamed_outputs_are_found_in_the_code(function, expected):
    assert list(map(str, entry_outputs(farcall.script(function)))) == expected


def test_names_and_types_are_stored_and_change_no_result(tmp_path):
    named = farcall.script(pair, outputs={"same": "float64[n]", "the opposite": None})
    for suffix in ("fcx", "fasm"):
        named.save(tmp_path / f"pair.{suffix}")
        loaded = farcall.load(tmp_path / f"pair.{suffix}")
        assert str(loaded.signatures["pair"]) == "(x) -> (same: float64[n], the opposite)"
        np.testing.assert_array_equal(loaded(np.ones(1)), [[1], [-1]])
    assert [spec.name for spec in entry_outputs(farcall.script(negated, outputs="y"))] == ["y"]


@farcall.script(outputs=["first", "second"])
def early(x):
    return defined_later(x)


def defined_later(x):
    return x, x


def test_a_script_that_is_compiled_late_keeps_its_names():
    assert [spec.name for spec in entry_outputs(early)] == ["first", "second"]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["a"], r"outputs names 1 \(a\), but pair gives 2"),
        (["a", "b", "c"], "but pair gives 2"),
        (["a", "a"], "a name twice"),
        (["a", ""], "a list of names"),
        ({"a", "b"}, "a list of names"),
        ({"a": "float99", "b": None}, "the output 'a': 'float99' is not a dtype"),
    ],
)
def test_bad_outputs_are_refused(outputs, message):
    with pytest.raises(farcall.InvalidArgument, match=message):
        farcall.script(pair, outputs=outputs)
