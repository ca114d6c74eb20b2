"""The Targets that device tests run on. A GPU is real, or comes from gpu_emulator/."""

import functools
import importlib.util

import pytest

import farcall
from farcall_vm.target.gpus import list_gpus

HAS_CUPY = importlib.util.find_spec("cupy") is not None
EMULATED = HAS_CUPY and importlib.util.find_spec("emulated_cuda") is not None
TARGETS = ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)]

emulated_only = pytest.mark.skipif(not EMULATED, reason="`make test-emulated-gpu` runs it")
real_only = pytest.mark.skipif(EMULATED, reason="the emulator cannot run it")


@functools.cache
def why_no_gpu():
    try:
        list_gpus()
    except farcall.Unavailable as error:
        return str(error)
    return None


def available(kind):
    """The kind of Target, or else the test is skipped."""
    if kind == "cuda" and why_no_gpu():
        pytest.skip(f"no GPU: {why_no_gpu()}")
    return kind
