"""Mistakes get the same error in every kind of session, and the next call works."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import farcall
from farcall_session.failures import error_from, failure_from
from tests.support.workbench import WORKBENCH

X = np.ones((1, 2), np.float32)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X.astype(np.float64),), {}, r"float32\[n, 2\].*float64\[1, 2\]"),
        ((X.T,), {}, r"float32\[n, 2\].*float32\[2, 1\]"),
        ((), {}, "missing: x"),
        ((X, 1, 2), {}, r"takes 2 arguments \(x, scale\), but 3 came"),
        ((), {"y": X}, "none is named 'y'"),
        ((object(),), {}, "type object"),
        ((np.array(["2026"], "datetime64[Y]"),), {}, "datetime64"),
    ],
)
def test_wrong_arguments(vm, args, kwargs, message):
    with pytest.raises(farcall.InvalidArgument, match=message):
        vm["typed"](*args, **kwargs)
    assert vm(1) == 2


def test_wrong_names_and_options(session, vm):
    with pytest.raises(farcall.NotFound, match=r"'mian'.*main, echo"):
        vm["mian"]
    for options in ({"timeout": -1}, {"timeout": "soon"}, {"keep": "yes"}, {"keep": []}):
        with pytest.raises(farcall.InvalidArgument, match=next(iter(options))):
            vm.options(**options)
    with pytest.raises(farcall.InvalidArgument, match="float16"):
        session.load(WORKBENCH, precision="float16")
    with pytest.raises(farcall.InvalidArgument, match="function"):
        session.load(lambda x: x)
    with pytest.raises(farcall.NotFound, match=r"absent\.onnx"):
        session.load("absent.onnx")


def test_a_missing_target_lists_those_there_are(session):
    for ask in (lambda: session.load(WORKBENCH, "cuda"), lambda: session.put(X, "llvm:1")):
        with pytest.raises(farcall.NotFound, match="The Targets are llvm:0"):
            ask()
    assert session.load(WORKBENCH, session.targets[0]).targets[0] == session.targets[0]


def test_an_invalid_executable(session):
    with pytest.raises(farcall.InvalidExecutable, match="r1"):
        session.load(farcall.assemble("function main(x)\n Ret r1"))


def test_a_long_error_keeps_its_type(vm):
    with pytest.raises(farcall.ExecutionError, match="left out") as caught:
        vm["test.fail"]("é" * 1_000_000)
    assert len(str(caught.value)) < 2500
    assert vm(1) == 2


def test_use_after_closing(session, vm):
    function = vm["echo"]
    with session.load(WORKBENCH) as other:
        assert other(1) == 2
    with pytest.raises(farcall.NotFound, match="unloaded"):
        other(1)
    del vm
    gc.collect()
    assert function(1) == 1
    session.close()
    session.close()
    with pytest.raises(farcall.Unavailable, match="closed"):
        function(1)


def test_every_error_survives_the_wire():
    for error_class in farcall.Error.__subclasses__():
        failure = failure_from(error_class("why"))
        assert type(error_from(failure.kind, failure.message)) is error_class


def test_importing_loads_no_engine():
    engines = "{'onnx', 'onnxruntime', 'openvino', 'torch', 'tvm', 'cupy', 'docker', 'distributed'}"
    code = f"import sys, farcall; print({engines} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
