"""Any kernel may be called with any values."""

import contextlib
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from farcall_vm.errors import Error, InvalidArgument, ResourceExhausted
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import find_packed
from farcall_vm.objects.values import ADT

ROOT = Path(__file__).parents[2]


def call(name, *args):
    return find_packed(name, np).call(*args)


def test_no_kernel_changes_a_read_only_tensor():
    choose = random.Random(0)
    originals = [np.array([2, 0, 1]), np.array([[3.0, 1], [0, 2]]), np.array(1), np.array([True])]
    tensors = [array.copy() for array in originals]
    for tensor in tensors:
        tensor.setflags(write=False)
    pool = [*tensors, *tensors, 0, 1, -1, 2.5, None, "int8", (0,), tuple(tensors[:1]), ADT(1)]
    succeeded = set()
    for name, kernel in LIBRARY.items():
        function = find_packed(name, np)
        for _ in range(60):
            args = choose.choices(pool, k=choose.randint(0, len(kernel.signature.parameters) + 1))
            for form in (function.call, function.fill):
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    result = form(*args)
                    succeeded.add(name)
                    result[...] = 7
        assert all(map(np.array_equal, tensors, originals)), name
    assert len(succeeded) > 0.8 * len(LIBRARY)


@pytest.mark.parametrize("dtype", ["O", "V8", "i4,O", "U5", "(2,)f4", "M8[s]", [("a", "O")], 3])
def test_only_numeric_dtypes_can_be_asked_for(dtype):
    for name, first in [("zeros", 2), ("astype", np.zeros(2)), ("array", [1]), ("cast", 1)]:
        with pytest.raises(InvalidArgument):
            call(name, first, dtype)


def test_objects_stay_out_of_tensors_and_text():
    with pytest.raises(InvalidArgument, match="holds numbers"):
        call("array", [ADT(1)])
    with pytest.raises(InvalidArgument, match="string tensor"):
        call("op.setitem", call("array", ["a"]), 0, ADT(1))
    with pytest.raises(InvalidArgument, match="cannot be formatted"):
        call("op.format", (call("random.default_rng", 0),))
    with pytest.raises(InvalidArgument, match="f-string"):
        call("op.mod", "%r", ADT(1))
    with pytest.raises(TypeError):
        call("op.cell_set", ADT(1), 1)


@pytest.mark.parametrize(
    "args", [("atleast_1d", slice(1)), ("full", 2, None), ("squeeze", [np.array("a", object)])]
)
def test_no_tensor_kernel_wraps_other_values_in_an_array(args):
    with pytest.raises(InvalidArgument, match="holds numbers"):
        call(*args)


@pytest.mark.parametrize(("name", "count"), [("op.iter", 1), ("op.reversed", 1), ("op.slice", 2)])
def test_objects_that_a_ufunc_put_in_an_array_cannot_be_wrapped_again(name, count):
    with pytest.raises(InvalidArgument, match="holds numbers"):
        call(name, *[call("logical_or", np.zeros(1), slice(1))] * count)


def test_unwritten_memory_cannot_be_asked_for():
    assert not {"empty", "empty_like", "ndarray", "view"} & LIBRARY.keys()
    with pytest.raises(InvalidArgument, match="mode"):
        call("pad", np.zeros(1), 1000, "empty")
    for out in (None, (None,), ...):
        with pytest.raises(InvalidArgument, match="needs `out`"):
            call("ufunc", "exp", (np.zeros(9),), out, None, np.zeros(9, bool))
    with pytest.raises(InvalidArgument, match="name of an elementwise kernel"):
        call("ufunc", "empty", (9,))


@pytest.mark.parametrize("name", ["op.pow", "op.ipow", "op.lshift", "op.ilshift"])
def test_a_huge_integer_is_refused_at_once(name):
    with pytest.raises(ResourceExhausted, match="bits"):
        call(name, 3, 10**12)


def test_deep_and_cyclic_values_do_not_crash():
    deep = np.zeros(1)
    for _ in range(50_000):
        deep = (deep,)
    assert call("op.own", deep, True, True) is not deep
    with pytest.raises(Error):
        call("op.getitem", {1: 2}, deep)
    cycle = []
    cycle.append(cycle)
    copy = call("op.own", cycle, True, True)
    assert copy is not cycle
    assert copy[0] is copy


@pytest.mark.slow
def test_no_kernel_reaches_files_processes_or_pythons_own_objects(tmp_path):
    """In a process of its own, since an audit hook stays and a stack overflow is fatal."""
    command = [sys.executable, "-m", "tests.kernels.odd_arguments", str(tmp_path / "file")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]
    assert not list(tmp_path.iterdir())
