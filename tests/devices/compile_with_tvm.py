"""Loads TVM's CUDA runtime, and has it compile a kernel with NVRTC. Neither takes a GPU."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import tvm

from farcall_vm.engines.tvm.cuda_support import enable_cuda
from tests.support.tvm_libraries import ADD_ONE_ON_GPU, parse

try:
    ctypes.CDLL("libcuda.so.1")
except OSError:  # TVM's runtime needs only to find the names of the driver's functions.
    runtime = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
    names = subprocess.check_output(["nm", "-Du", runtime], text=True).split()
    drivers = [name for name in names if name.startswith("cu") and "@" not in name]
    source = "".join(f"int {name}() {{ return 100; }}" for name in drivers)
    command = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", sys.argv[1]]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(sys.argv[1])
target = tvm.target.Target({"kind": "cuda", "arch": "sm_80", "host": "llvm"})
enable_cuda(tvm)
assert tvm.runtime.enabled("cuda")
assert os.environ["CUDA_PATH"].startswith(sys.prefix)
with target:
    kernel = tvm.compile(parse(ADD_ONE_ON_GPU), target).mod.imports[0].inspect_source()
    assert tvm.get_global_func("tvm_callback_cuda_compile")(kernel)[:4] == b"\x7fELF"
