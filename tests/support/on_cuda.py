"""With `pytest -p tests.support.on_cuda`, the script and kernel suites run on the cuda Target."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from farcall_vm import local
from farcall_vm.devices import open_device
from farcall_vm.devices.access import frozen, on_host
from farcall_vm.kernels.registry import find_packed
from farcall_vm.objects.nested import rebuild
from farcall_vm.target.gpus import list_gpus
from tests.support.gpus import EMULATED

_assert_equal = np.testing.assert_array_equal
_NOT_ON_A_GPU = {
    "bfloat16_rounds_as_in_numpy": "a GPU adds bfloat16 in single precision",
    "reuses_the_memory": "it measures the host's memory",
    "copy=False, sparse=True)[0].fill": "a view that numpy made of a copy refuses writes",
    "np.asarray(m.flat).fill": "a view that numpy made of a copy refuses writes",
}


@functools.cache
def gpu():
    return open_device(list_gpus()[0])


def through_gpu(function):
    """The function for numpy arrays, which it may write to."""

    def call(*args):
        moved = []

        def upload(array):
            moved.append((array, copy := gpu().to_device(array)))
            return copy if array.flags.writeable else frozen(copy)

        result = function(*rebuild(args, upload))
        for array, copy in moved:
            if array.flags.writeable:
                array[...] = on_host(copy)
        return rebuild(result, on_host)

    return call


def kernel_on_gpu(name, xp=None):
    packed = find_packed(name, gpu().xp)
    return SimpleNamespace(call=through_gpu(packed.call), fill=through_gpu(packed.fill))


def assert_close(found, expected, **options):
    """A GPU adds in another order, and has its own sines."""
    dtype = np.asarray(expected).dtype
    if dtype.kind not in "fc":
        return _assert_equal(found, expected, **options)
    tolerance = min(64 * np.finfo(dtype).eps, 1e-2)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, **options)


@pytest.fixture(autouse=True)
def _on_cuda(request, monkeypatch):
    if request.path.parent.name == "devices":  # These choose their own Target.
        return
    if reason := next(
        (why for name, why in _NOT_ON_A_GPU.items() if name in request.node.name), ""
    ):
        pytest.skip(reason)
    monkeypatch.setattr(local, "open_device", lambda target: gpu())
    monkeypatch.setattr(local, "_owned", lambda array: on_host(array).copy())
    monkeypatch.setattr(np.testing, "assert_array_equal", assert_close)
    if hasattr(request.module, "find_packed"):
        monkeypatch.setattr(request.module, "find_packed", kernel_on_gpu)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if EMULATED and "ImportError" in str(error) and ".so" in str(error):
            pytest.skip("the emulator has no cuSOLVER or cuFFT")
        raise
