"""Refusals when compiling, and errors when running, both of which name the user's line."""

import functools
import importlib
import re
import sys

import numpy as np
import pytest

import farcall
from farcall import ExecutionError, InvalidArgument, InvalidExecutable, script
from tests.support.scripts import run_cell

CAPTURED = """
import enum, functools, os, random
RNG, OBJECT, DATES = np.random.default_rng(0), object(), np.array(["2020"], "M8[Y]")
MASKED, CYCLE = np.ma.zeros(2), []
CYCLE.append(CYCLE)
Colour, OPTIONS = enum.Enum("Colour", "RED", module="colours"), {"a": 1}
class Magic:
    def __getattr__(self, name): ...
class Table(dict): ...
class Plain:
    def __init__(self, a):
        self.a = a
PLAIN = Plain(1)
def options():
    return OPTIONS
def counter(n):
    yield n
"""

REFUSALS = [
    ("with x: pass", "takes only np.errstate"),
    ("with np.errstate(all='call'): pass", "only as a fixed"),
    ("class A: pass", "cannot define a class"),
    ("global y", "cannot use `global`"),
    ("from math import pie", "this import fails"),
    ("import no_such_module", "no_such_module"),
    ("return (v for v in x)", "a generator cannot leave"),
    ("return zip(x, x)", "wrap it in list"),
    ("return functools.partial(abs, x)", "return a lambda"),
    ("return 1, {1: x}.keys()", "view cannot leave"),
    ("np.vectorize(abs)(x)", "write a loop"),
    ("print(x, file=x)", "standard output"),
    ("return type(x)", "use isinstance"),
    ("return isinstance(x, x)", "name the classes"),
    ("return getattr(x, x)", "fixed when compiling"),
    ("return counter(x).send(1)", "can only be looped over"),
    ("return Colour.RED", "metaclass EnumType"),
    ("return Magic()", "Magic defines __getattr__"),
    ("return Table()", "Table derives from dict"),
    ("return Plain(1, 2)", r"Plain.__init__ takes \(self, a\)"),
    ("PLAIN.a = 2", "this changes PLAIN"),
    ("OPTIONS['a'] = 2", "this changes OPTIONS"),
    ("options()['a'] = 2", "this changes OPTIONS"),
    ("OPTIONS.update(b=2)", "this changes OPTIONS"),
    ("open(x)", "cannot call open"),
    ("os.system(x)", "cannot call os.system"),
    ("random.random()", "cannot call random.random"),
    ("np.load(x)", "cannot call np.load: .*pass the data in"),
    ("np.exp(x, where=x)", "needs out="),
    ("np.random.rand(3)", "default_rng"),
    ("np.add.resolve_dtypes(x)", "cannot call np.add.resolve_dtypes"),
    ("np.nope(x)", "np has no attribute 'nope'"),
    ("np.cumsum(x, into=x)", r"np.cumsum takes \(a, axis, dtype, out\): .*'into'"),
    ("x.cumsum(0, None, x, 1)", "too many positional"),
    ("x.astype(object)", "numeric"),
    ("x.astype('flaot32')", "'flaot32' is not a dtype"),
    ("x.tofile('a')", r"cannot call the method \.tofile"),
    ("return x.__class__", r"cannot use the attribute \.__class__"),
    ("x.shape = 3", "cannot set a tensor's .shape"),
    ("return x is np.pi", "`is` cannot tell"),
    ("return undefined", "'undefined' is not defined"),
    ("return RNG.random()", "RNG is a random generator"),
    ("return OBJECT", "OBJECT is of type object"),
    ("return DATES", "DATES cannot be a constant"),
    ("return MASKED", "MASKED is of type MaskedArray"),
    ("return CYCLE", "contains itself"),
    ("return np", "np cannot be used as a value"),
    ("yield from counter()", r"counter takes \(n\): missing"),
    ("raise np.pi", "needs an exception"),
]


@pytest.mark.parametrize(("line", "reason"), REFUSALS)
def test_a_refusal_gives_the_file_the_line_and_the_reason(line, reason):
    function = run_cell(f"def f(x):\n    x = x + 1\n    {line}", run_cell(CAPTURED))["f"]
    with pytest.raises(
        InvalidExecutable, match=rf'^File "<cell \d+>", line 3: .*{reason}'
    ) as error:
        script(function)
    assert str(error.value).endswith(line.splitlines()[0])


def test_all_refusals_come_at_once_at_the_users_own_lines():
    cell = """\
        import time
        from packaging.utils import canonicalize_version
        def helper(x):
            return id(x)
        def f(x):
            start = time.time()
            y = helper(x) + np.load(x)
            return canonicalize_version(y), start
    """
    with pytest.raises(InvalidExecutable) as refused:
        script(run_cell(cell)["f"])
    found = re.findall(
        r'^File "(.*?)", line (\d+): a script cannot call ([\w.]+)', str(refused.value), re.M
    )
    assert all(file.startswith("<cell") for file, _, _ in found)
    calls = [("4", "id"), ("6", "time.time"), ("7", "np.load"), ("8", "canonicalize_version")]
    assert [each[1:] for each in found] == calls
    assert "register_func" not in "".join(str(refused.value).splitlines()[:6])


def test_what_is_no_plain_function_is_refused():
    async def waits(): ...

    for function, reason in [
        (lambda *xs: xs, r"cannot take \*xs"),
        (waits, "async"),
        (eval("lambda x: x"), "define it in a file or a notebook cell"),
    ]:
        with pytest.raises(InvalidExecutable, match=reason):
            script(function)
    with pytest.raises(InvalidArgument, match="not a partial"):
        script(functools.partial(abs, 1))


def scaled(x, y):
    return (
        2,
        x @ y,
    )


def test_a_runtime_error_points_at_each_source_line(session):
    @script
    def outer(x, y):
        x = x + 1
        return scaled(x, y)

    with pytest.raises(ExecutionError) as error:
        session.load(outer)(np.ones(2), np.ones(3))
    message, line = str(error.value), outer.__wrapped__.__code__.co_firstlineno + 3
    assert "matmul" in message
    assert f'File "{__file__}", line {scaled.__code__.co_firstlineno + 3}\n' in message
    assert f'File "{__file__}", line {line}\n      return scaled(x, y)' in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assert n < 0, f'{n} is too large'", "AssertionError: 3 is too large"),
        ("assert n < 0", "AssertionError: n < 0"),
        ("raise ValueError('no ' + str(n))", "ValueError: no 3"),
        ("raise NotImplementedError", "NotImplementedError"),
        ("return n // 0", "ZeroDivisionError"),
        ("return x[n]", "IndexError"),
        ("return 1 if x else 0", "truth value of an array"),
        ("a, b, c = x", "not enough values to unpack"),
        ("return x.astype(np.int8) + 1000", "OverflowError"),
        ("return [y := 1 for _ in range(n - 3)], y", "'y' has no value"),
        ("del n; return n", "'n' has no value"),
        ("(lambda: y)(); y = 1", "'y' has no value"),
        ("return n(x)", "int is no function"),
        ("return (lambda a: a)(*x)", "takes 1 argument"),
    ],
)
def test_what_fails_in_python_fails_in_a_script(line, message):
    function = run_cell(f"def f(x, n):\n    {line}")["f"]
    with pytest.raises(Exception):  # noqa: B017
        function(np.ones(2), 3)
    with pytest.raises(farcall.Error, match=rf"(?s){message}.*line 2\n"):
        script(function)(np.ones(2), 3)


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": "float32[n, 3]", "y": "int64[n]"},
        {"y": " int64 [ n, ] ", "x": (np.float32, ["n", 3])},
        [("float32", ("n", 3)), (int, ("n",))],
    ],
)
def test_declared_inputs_are_shown_converted_and_checked(inputs):
    @script(inputs=inputs)
    def scale(x, y, k=2):
        return x * y[:, None].astype(x.dtype) * k

    assert str(scale.signatures["scale"]) == "(x: float32[n, 3], y: int64[n], k = 2)"
    assert scale([[1, 2, 3]], [2]).dtype == np.float32
    with pytest.raises(InvalidArgument, match=r"'x' must be float32\[n, 3\], but float64\[1, 3\]"):
        scale(np.ones((1, 3)), [2])
    with pytest.raises(InvalidArgument, match="n must have one size, but is 1 in x and 2 in y"):
        scale([[1, 2, 3]], [2, 2])


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"z": "float32"}, r"names 'z', but <lambda> takes \(x\)"),
        (["float32", "float32"], "has 2 entries"),
        ({"x": "flaot32"}, "'x': 'flaot32' is not a dtype"),
        ({"x": "float32[-2]"}, "a dimension is"),
        ({"x": (3, 4)}, "wanted a dtype"),
        ("float32", "a dict by parameter name or a list"),
    ],
)
def test_bad_declarations_are_refused(inputs, reason):
    with pytest.raises(InvalidArgument, match=reason):
        script(lambda x: x, inputs=inputs)


def test_a_notebook_cell_can_run_again():
    cell = "@script\ndef power(n):\n    return 1 if n == 0 else {} * power(n - 1)"
    namespace = run_cell(cell.format(2))
    earlier = namespace["power"]
    run_cell(cell.format(3), namespace)
    assert (earlier(3), namespace["power"](3)) == (8, 27)


def test_a_real_ipython_shell(tmp_path, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = shells.InteractiveShell()
    shell.run_cell("import farcall\ndef half(x):\n    return 6 // x").raise_error()
    shell.run_cell("\n%pwd\n@farcall.script\ndef f(x):\n    return half(x) + 1").raise_error()
    assert shell.user_ns["f"](2) == 4
    with pytest.raises(ExecutionError, match="line 3\n      return 6 // x"):
        shell.user_ns["f"](0)


def test_a_script_may_name_what_is_defined_further_down():
    namespace = run_cell("""
        @script
        def is_even(n):
            return n == 0 or is_odd(n - STEP)

        @script
        def is_odd(n):
            return n != 0 and is_even(n - STEP)

        @script
        def typo(n):
            return is_even(n) + unset

        STEP = 1
        if STEP > 1:
            unset = 0
    """)
    assert (namespace["is_even"](10), namespace["is_odd"](10)) == (True, False)
    with pytest.raises(InvalidExecutable, match="line 12: the name 'unset' is not defined"):
        namespace["typo"](1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_files_as_editors_save_them(encoding, tmp_path, monkeypatch):
    lines = ["# coding: latin-1" * (encoding == "latin-1"), "\f", "if True:", "\tdef f(größe):"]
    lines += ['\t\treturn größe + len("""', 'é""")']
    name = f"saved_{encoding.replace('-', '_')}"
    (tmp_path / f"{name}.py").write_bytes("\r\n".join(lines).encode(encoding))
    monkeypatch.syspath_prepend(tmp_path)
    assert script(importlib.import_module(name).f)(größe=1) == 3


def test_a_file_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "edited.py").write_text("def f(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited")
    path.write_text("def f(x):\n    return x + 100\n")
    with pytest.raises(InvalidExecutable, match="the file has changed since f was defined"):
        script(module.f)
    assert script(importlib.reload(module).f)(1) == 101


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda x: x + 1, lambda x: x * 5, lambda x: (lambda y: -y)(x), lambda x: 7]
    assert [script(function)(2) for function in functions] == [3, 10, -2, 7]


@pytest.mark.slow
def test_long_functions_compile():
    chain = "".join(f"    {'el' * bool(k)}if x == {k}: y = {k * k}\n" for k in range(300))
    text = f"def f(x):\n{chain}" + "    y = y + 1\n" * 2000 + f"    return {' + '.join('y' * 500)}"
    assert script(run_cell(text)["f"])(299) == (299**2 + 2000) * 500


def test_a_message_may_be_a_tuple_of_shapes():
    @script
    def same_shape(a, b):
        assert a.shape == b.shape, (a.shape, b.shape)

    with pytest.raises(ExecutionError, match=r"AssertionError: \(\(2,\), \(1, 3\)\)"):
        same_shape(np.zeros(2), np.zeros((1, 3)))
