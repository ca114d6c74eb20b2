"""A GPU's memory goes back when it is idle, and a lost context ends its worker."""

import subprocess
import sys

import numpy as np
import pytest

import farcall
from farcall_vm.devices import idleness
from tests.support.gpus import available
from tests.support.servers import Server, wait_until
from tests.support.tvm_libraries import import_tvm

pytestmark = pytest.mark.gpu

TRAP = """
import farcall

def trap():
    import cupy

    cupy.ElementwiseKernel("", "int8 y", "__trap()")(cupy.zeros(1, "int8"))
    cupy.cuda.runtime.deviceSynchronize()

farcall.register_func("test.trap", trap)
farcall.register_func("test.pid", __import__("os").getpid)
"""


def test_an_idle_session_gives_back_all_but_its_handles(monkeypatch):
    monkeypatch.setattr(idleness, "IDLE_SECONDS", 0.1)

    @farcall.script
    def wasteful(x):
        return (np.zeros(1 << 22, np.float32) + x[0])[:2].copy()

    with farcall.local(available("cuda")) as session:
        import cupy

        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        kept = session.put(np.float32([3]))
        assert session.load(wasteful)(np.ones(1 << 22, np.float32)).tolist() == [1, 1]
        wait_until(lambda: pool.total_bytes() - before < 1 << 20)
        assert kept.numpy().tolist() == [3]


def test_a_worker_whose_context_is_lost_is_replaced(tmp_path):
    (plugin := tmp_path / "trap.py").write_text(TRAP)
    trap, pid = farcall.packed("test.trap"), farcall.packed("test.pid")

    @farcall.script
    def main(x, traps):
        if traps:
            trap()
        return x[2], pid()

    with Server(plugin=plugin, target=available("cuda")) as server, server.connect() as session:
        vm, x = session.load(main), np.arange(3)
        _, first = vm(x, False)
        with pytest.raises(farcall.ExecutionError, match="out of bounds"):
            vm(x[:1], False)
        assert vm(x, False) == (2, first)
        with pytest.raises(farcall.Error, match="cudaError"):
            vm(x, True)
        value, second = vm(x, False)
        assert value == 2 and second != first


def test_tvm_compiles_a_kernel_with_the_cuda_that_pip_installed(tmp_path, monkeypatch):
    available("cuda")
    import_tvm()
    monkeypatch.delenv("CUDA_PATH", raising=False)
    command = [sys.executable, "-m", "tests.devices.compile_with_tvm", tmp_path / "libcuda.so.1"]
    subprocess.run(command, check=True)
