"""Comparing a script with the plain function that it was compiled from."""

import copy
import dataclasses
import itertools
import linecache
import textwrap
import warnings

import numpy as np

from farcall_vm.script.decorator import script

_cells = itertools.count()


def assert_same(found, expected, where="the result"):
    """Equal nesting, types, dtypes, shapes and values."""
    if isinstance(expected, np.ndarray | np.generic):
        kind = np.ndarray if isinstance(expected, np.ndarray) else np.generic
        assert isinstance(found, kind), f"{where} is {found!r}"
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        np.testing.assert_array_equal(found, expected, err_msg=where)
    elif isinstance(expected, tuple | list):
        assert isinstance(found, tuple if isinstance(expected, tuple) else list), where
        assert len(found) == len(expected), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
        assert type(found) is type(expected) or type(expected).__module__.startswith("numpy"), where
    elif isinstance(expected, dict):
        assert type(found) is type(expected), where
        assert_same(list(found.items()), list(expected.items()), where)
    elif isinstance(expected, set | frozenset):
        assert (type(found), found) == (type(expected), expected), where
    elif dataclasses.is_dataclass(expected):
        assert type(found) is type(expected), where
        for field in dataclasses.fields(expected):
            assert_same(getattr(found, field.name), getattr(expected, field.name), where)
    elif hasattr(expected, "__dict__") and not isinstance(expected, type):
        assert type(found) is type(expected), where
        assert_same(getattr(found, "args", ()), getattr(expected, "args", ()), where)
        assert_same(sorted(vars(found).items()), sorted(vars(expected).items()), where)
    else:
        assert repr(found) == repr(expected), where


def run_plainly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return function(*copy.deepcopy(args), **copy.deepcopy(kwargs))


def agrees(function, *args, **kwargs):
    """Check that the script gives what Python gives, and leaves its arguments alone."""
    before = copy.deepcopy(args)
    assert_same(script(function)(*args, **kwargs), run_plainly(function, *args, **kwargs))
    assert_same(args, before, "the arguments")


def run_cell(text, namespace=None):
    """Run code as a notebook does: its source is in linecache, and in no file."""
    namespace = (
        {"np": np, "script": script, "__name__": "__main__"} if namespace is None else namespace
    )
    text, name = textwrap.dedent(text), f"<cell {next(_cells)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace
