"""Running a script natively, by the translation, and as plain Python, to compare the three."""

from contextlib import contextmanager

import numpy as np

from farcall_vm.bytecode.executable import Executable
from farcall_vm.context import CallContext
from farcall_vm.devices import MemoryBudget, open_device
from farcall_vm.errors import Error
from farcall_vm.machine import VirtualMachine
from farcall_vm.machine.hot.regions import Jit
from farcall_vm.script.decorator import script
from farcall_vm.target.target import Target
from tests.support.scripts import run_cell, run_plainly


@contextmanager
def compiling_everything():
    before, Jit.forced = Jit.forced, True
    try:
        yield
    finally:
        Jit.forced = before


def machine_for(function, *, jit=True, memory=None, target="llvm"):
    device = open_device(Target(target), 0, MemoryBudget(memory))
    executable = function if isinstance(function, Executable) else script(function)
    return VirtualMachine(executable, [device], jit=jit)


def spans_of(machine, *args):
    """The result of a profiled call, and what it recorded."""
    spans = []
    return machine.invoke("", args, context=CallContext(spans.append)), spans


def names(spans, kind):
    return [span.name for span in spans if span.kind == kind]


def assert_identical(found, expected, where="the result"):
    """Equal types and bits, but for the bits of a NaN."""
    assert type(found) is type(expected), f"{where} is {found!r}, not {expected!r}"
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_identical(*pair, f"{where}[{position}]")
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(found, expected, err_msg=where, strict=True)
        if expected.dtype.kind == "c":
            assert_identical((found.real, found.imag), (expected.real, expected.imag), where)
        if expected.dtype.kind == "f":
            signs = [np.signbit(each) & (each == 0) for each in (found, expected)]
            np.testing.assert_array_equal(*signs, err_msg=f"the signs of zeros in {where}")
    else:
        assert repr(found) == repr(expected), where


class Trio:
    """One function in its three forms."""

    def __init__(self, function, **options):
        self.function = function
        self.native = machine_for(function, **options)
        self.translated = machine_for(function, jit=False)

    def check(self, *args, same=assert_identical):
        """Gives the kernels that Python ran beside native code, or None if the function raises."""
        try:
            translated = self.translated.invoke("", args)
        except Error as error:
            translated = error
        with compiling_everything():
            try:
                found, spans = spans_of(self.native, *args)
            except Error as error:
                assert (type(error), str(error)) == (type(translated), str(translated))
                found = None
        if isinstance(translated, Error):
            assert found is None, f"native code gave {found!r}, and missed {translated}"
            try:
                run_plainly(self.function, *args)
            except Exception:
                return None
            raise translated
        same(found, translated)
        same(found, run_plainly(self.function, *args))
        self.ran_natively = bool(names(spans, "native"))
        return [name for name in names(spans, "kernel") if name not in _SETTING_UP]


_SETTING_UP = {
    *("op.own", "op.iter", "op.range", "op.slice", "op.ellipsis", "op.reversed", "dtype"),
    *("op.check_bound", "op.check_has", "op.own_all"),
}


def assert_native(function, *args, same=assert_identical, **options):
    """The three agree, and native code does all of the work."""
    trio = Trio(function, **options)
    assert trio.check(*args, same=same) == []
    assert trio.ran_natively


def looped(body):
    """A function of `a` and `b` that does this twice, and gives `r` and both of them."""
    lines = "".join(f"        {line}\n" for line in body.split("\n"))
    text = f"def f(a, b):\n    r = 0\n    for i in range(2):\n{lines}    return r, a, b"
    return run_cell(text)["f"]
