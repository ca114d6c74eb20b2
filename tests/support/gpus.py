"""The Targets that device tests run on: the CPU, a real GPU, and a stand-in for CuPy."""

import functools
import importlib.util
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import farcall
from farcall_vm.target.gpus import list_gpus

STAND_IN = Path(__file__).with_name("gpu_stand_in")
HAS_CUPY = importlib.util.find_spec("cupy") is not None
REAL_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
GPUS = [REAL_GPU, "cuda stand-in"]
TARGETS = ["llvm", *GPUS]


@functools.cache
def why_no_gpu():
    try:
        list_gpus()
    except farcall.Unavailable as error:
        return str(error)
    return None


@functools.cache
def _stand_in_module():
    spec = importlib.util.spec_from_file_location("cupy", STAND_IN / "cupy.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def stand_in_path():
    """A PYTHONPATH with which child processes find the stand-in."""
    return os.pathsep.join([str(STAND_IN), *filter(None, [os.environ.get("PYTHONPATH")])])


@contextmanager
def available(name):
    """Gives the Target's kind, here and in child processes, or skips the test."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "cuda" and why_no_gpu():
            pytest.skip(f"no GPU: {why_no_gpu()}")
        if name == "cuda stand-in":
            if HAS_CUPY:
                pytest.skip("CuPy is installed, and one process cannot also hold its stand-in")
            patch.setitem(sys.modules, "cupy", _stand_in_module())
            patch.setenv("PYTHONPATH", stand_in_path())
        yield name.split()[0]
