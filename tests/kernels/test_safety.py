"""Any kernel may be called with any values."""

import contextlib
import copy
import itertools
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from farcall import Timeout, assemble, script
from farcall_vm.errors import Error, InvalidArgument, ResourceExhausted
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import find_packed
from farcall_vm.objects.values import ADT
from tests.kernels.odd_arguments import SWEPT
from tests.support.scripts import run_cell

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
    pool += [{0: tensors[0]}, {1}, [1], "text", "t", "x"]
    succeeded = set()
    for name, kernel in SWEPT.items():
        function = find_packed(name, np)
        for _ in range(60):
            args = choose.choices(pool, k=choose.randint(0, len(kernel.signature.parameters) + 1))
            for form in (function.call, function.fill):
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    result = form(*args)
                    succeeded.add(name)
                    result[...] = 7
        assert all(map(np.array_equal, tensors, originals)), name
    assert len(succeeded) > 0.8 * len(SWEPT)


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, np.ndarray) else []


def soil(sizes):
    """Leave a pattern in the blocks that numpy hands out next."""
    [np.full(size, 0xA5, np.uint8) for size in sizes for _ in range(8)]


def check_traits(kernel, args):
    """Whether the call succeeds. If so, it did what the compiler and a client are told."""
    given = copy.deepcopy(args)
    try:
        results = tensors_in(call(kernel.name, *given))
    except Exception:
        return False
    for position, (before, after) in enumerate(zip(args, given, strict=True)):
        if position != kernel.writes:
            assert repr(after) == repr(before), (kernel.name, args)
            if kernel.shares == "new" or (kernel.shares == "view" and position):
                pairs = itertools.product(results, tensors_in(after))
                assert not any(np.shares_memory(*pair) for pair in pairs), (kernel.name, args)
    given = copy.deepcopy(args)
    soil(result.nbytes for result in results)
    again = tensors_in(call(kernel.name, *given))
    first, second = (repr([a.tolist() for a in each]) for each in (results, again))
    assert first == second, (kernel.name, args)
    return True


@pytest.mark.slow
def test_kernels_share_and_change_only_what_they_declare_and_show_nothing_unwritten():
    choose, square = random.Random(0), np.array([[3.0, 1], [1, 2]])
    tensors = [square, square, square[0], np.array([1, 0]), np.uint8([[1, 2]]), np.array(2.0)]
    tensors += [np.zeros(0), np.zeros((2, 0)), np.zeros((0, 2), np.uint8), np.array([True, False])]
    pool = [*tensors, 0, 1, 2, 3, -1, 0.5, (), (0,), (square, square), [square[0]], "add"]
    kernels = [kernel for kernel in SWEPT.values() if kernel.outputs is not None]
    succeeded = set()
    for kernel in kernels:
        choose.seed(kernel.name)
        parameters = kernel.signature.parameters.values()
        for _ in range(150):
            args = [
                choose.choice(pool) if p.default is p.empty or choose.random() < 0.3 else p.default
                for p in parameters
            ]
            with warnings.catch_warnings(action="ignore"):
                if check_traits(kernel, [copy.deepcopy(arg) for arg in args]):
                    succeeded.add(kernel.name)
    assert len(succeeded) > 0.9 * len(kernels)


@pytest.mark.parametrize("name", ["irfft", "hfft", "irfft2", "irfftn"])
def test_an_empty_spectrum_shows_no_memory(name):
    sizes = [(2, 4), (0, 1)] if name[-1] in "2n" else [4]
    assert call(f"fft.{name}", np.zeros((2, 0), complex), *sizes).tolist() == [[0] * 4] * 2


@pytest.mark.parametrize("bounds", [(np.zeros(0, int), 5), (0, [])])
def test_a_draw_between_no_bounds_shows_no_memory(bounds):
    with pytest.raises(ValueError, match="empty"):
        call("random.integers", 0, *bounds, 1)


@pytest.mark.parametrize("name", ["r_", "c_"])
@pytest.mark.parametrize("key", ["np", "key, key; key, key", ("r", 1), ("c", 1)])
def test_no_variable_is_looked_up_by_name(name, key):
    with pytest.raises(InvalidArgument, match=r"np\.matrix"):
        call(name, key)


@pytest.mark.parametrize(
    "args", [("ufunc.at", "add", ..., 0, 1), ("ufunc.accumulate", "add", np.ones(2), 0, None, ...)]
)
def test_a_ufuncs_method_writes_to_no_constant_or_string(args):
    for target in (np.broadcast_to(np.zeros(2), 2), np.array(["a", "b"], object)):
        with pytest.raises((ValueError, InvalidArgument), match=r"read-only|string tensor"):
            call(*[target if arg is ... else arg for arg in args])


@pytest.mark.parametrize("name", ["cumsum", "numpy.cumprod", "nancumsum", "cumulative_sum"])
def test_a_scan_into_a_single_number_does_not_crash(name):
    with pytest.raises(ValueError, match="needs an axis"):
        call(name, np.ones(2), 0, None, np.zeros(()))


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (("repeat", np.ones(4), 2**62), "too big"),
        (("repeat", np.ones(4), [2**62] * 4), "too big"),
        (("repeat", np.ones((4, 0)), np.full(4, 2**62), 0), "too big"),
        (("tile", np.ones((2, 2, 2)), 2**62), "too big"),
        (("ufunc.at", "add", np.ones((1,) * 33), [0], 1), "32 axes"),
        (("ufunc.at", "add", np.ones(2), np.zeros((1,) * 33, int), 1), "32 axes"),
        (("ufunc.at", "add", np.ones(2), (*[None] * 33, [0]), 1), "32 axes"),
        (("cast", "text", "bfloat16"), "could not convert"),
        (("cast", b"text", "bfloat16"), "could not convert"),
        (("scipy.special.pro_ang1", 3, 3, [1, 199], 0.5), "c <= 190"),
        (("scipy.special.obl_cv", 1, 1, np.nan), "c <= 190"),
        (("scipy.special.pro_rad1_cv", 2, 2, -1000, 3, 2), "c >= 0"),
        (("scipy.special.obl_rad2_cv", 185, 185, 1, -2.5, 0), "m <= 100"),
        (("scipy.special.mathieu_cem", 40, 2**31, 2), "1e6"),
        (("scipy.special.mathieu_modsem1", 1e18, np.nan, 7), "1e6"),
    ],
)
def test_arguments_that_would_corrupt_memory_are_refused(args, reason):
    with pytest.raises((ValueError, InvalidArgument), match=reason):
        call(*args)


@pytest.mark.parametrize("indices", [[[1, 0], [0, 1]], ([[[1, 0]], [[0, 1]]],)])
def test_at_repeats_a_vector_for_each_row_of_indices_and_reads_no_further(indices):
    totals, memory = np.zeros(2), np.array([1.0, 2, 100, 100])
    call("ufunc.at", "add", totals, indices, memory[:2])
    assert totals.tolist() == [3, 3]


@pytest.mark.parametrize("mode", ["raise", "clip", "wrap"])
def test_choose_stays_inside_an_output_with_strides(mode):
    memory = np.zeros(6, int)
    out = memory[3:0:-2]
    assert call("choose", [1, 0], [5, 6], out, mode) is out
    assert memory.tolist() == [0, 5, 0, 6, 0, 0]


def test_vecmat_stays_inside_an_output_with_strides():
    x = np.array([[1j, 2], [3, 4]])
    for args in [("vecmat", x, x), ("ufunc", "vecmat", (x, x))]:
        memory = np.zeros((6, 2), complex)
        call(*args, memory[2:0:-1, ::-1])
        assert memory[2:0:-1, ::-1].tolist() == (x.conj() @ x).tolist()
        assert np.count_nonzero(memory) == 4


@pytest.mark.parametrize("args", [("factorial", 10**9), ("comb", 10**9, 10**8), ("perm", 10**9)])
def test_a_huge_product_is_refused_at_once(args):
    with pytest.raises(ResourceExhausted, match="bits"):
        call(f"math.{args[0]}", *args[1:])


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
    with pytest.raises(InvalidArgument, match="cannot be formatted"):
        call("op.mod", "%r", ADT(1))
    with pytest.raises(TypeError):
        call("op.cell_set", ADT(1), 1)


@pytest.mark.parametrize(
    "args",
    [
        *[("atleast_1d", slice(1)), ("full", 2, None), ("squeeze", [np.array("a", object)])],
        *[("meshgrid", [slice(1)]), ("split", [None], [1]), ("unique", slice(1), True)],
        ("broadcast_arrays", [None]),
    ],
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


def test_a_least_common_multiple_is_held_to_the_limit():
    with pytest.raises(ResourceExhausted, match="bits"):
        call("math.lcm", 2**600_000, 2**600_000 + 1)


@pytest.mark.parametrize(
    "text", ["= n * n", "= (n + 0) * n", "*= n", "<<= 500_000", "= prod([n, n])"]
)
def test_a_product_may_be_longer_than_a_power(text):
    function = run_cell(f"from math import *\ndef f(n):\n n {text}\n return n >> 1_099_990")["f"]
    assert script(function)(2**600_000) == function(2**600_000)


def test_a_scripts_ufunc_writes_only_to_numbers():
    adds = script(lambda x, out: np.add(x, x, out))
    with pytest.raises(InvalidArgument, match="string tensor"):
        adds(np.ones(1), np.array(["a"], object))
    with pytest.raises(InvalidArgument, match="list cannot be written to"):
        adds(np.ones(1), [0])


@pytest.mark.parametrize("name", ["add", "maximum", "logical_or", "clip"])
def test_no_ufunc_writes_to_a_string_tensor(name):
    strings = np.array(["a"], object)
    inputs = (np.ones(1),) * (3 if name == "clip" else 2)
    for args in [(name, *inputs, strings), ("ufunc", "add", inputs[:2], strings)]:
        with pytest.raises(InvalidArgument, match="string tensor"):
            call(*args)
    assert strings.tolist() == ["a"]


def test_nor_does_invoke_packed():
    text = (
        "function main(x, s)\n Invoke copy, [r1] -> r2\n InvokePacked add, 1, [r0, r0, r2]\n Ret r2"
    )
    with pytest.raises(InvalidArgument, match="string tensor"):
        assemble(f"{text}\npacked copy\npacked add")(np.ones(1), np.array(["a"], object))


def test_absurd_numbers_take_no_longer_than_others():
    far, target = np.array([2**62, -(2**62)]), np.zeros(3)
    assert call("take", np.arange(3), far, None, "wrap").tolist() == [1, 2]
    assert call("choose", far, [5, 6, 7], None, "wrap").tolist() == [6, 7]
    call("put", target, far.tolist(), [8, 9], "wrap")
    assert target.tolist() == [0, 8, 9]
    assert call("diff", np.ones((2, 3)), 2**62, 1, 0).shape == (2, 0)
    for args in [("random.zipf", 1025), ("random.vonmises", 0, [1, np.inf])]:
        with pytest.raises(InvalidArgument, match="never ends"):
            call(args[0], np.random.RandomState(0), *args[1:])


@pytest.mark.slow
def test_lapack_does_not_reach_the_log_and_a_timeout_ends_an_endless_kernel(server, capfd):
    def fits(x):
        for _ in range(100):  # enough to fill C's buffer
            try:
                return np.polyfit(x, x, 1)
            except np.linalg.LinAlgError:
                continue
        return None

    with server.connect() as session:
        assert session.load(script(fits))(np.zeros(2)) is None
        endless = session.load(script(lambda n: scipy.special.eval_legendre(n, 0.5)))
        with pytest.raises(Timeout):
            endless.options(timeout=0.1)(2**62)
        assert session.load(script(lambda: 1))() == 1
    assert "On entry" not in "".join(capfd.readouterr())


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
