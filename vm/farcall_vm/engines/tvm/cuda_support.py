"""Shows TVM the CUDA that pip installed, where it looks only for the system's toolkit."""

import ctypes
import functools
import os
import shlex
from pathlib import Path
from typing import Any

from cuda import pathfinder

from farcall_vm.errors import Unavailable


@functools.cache
def enable_cuda(tvm: Any) -> None:
    try:
        pathfinder.load_nvidia_dynamic_lib("cudart")
        # TVM tried this as it was imported, and went on without it.
        ctypes.CDLL(str(Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"))
    except (OSError, RuntimeError) as error:
        raise Unavailable(f"TVM's CUDA runtime cannot be loaded: {error}") from None
    runtime, cccl = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
    if runtime and cccl and "CUDA_PATH" not in os.environ:
        os.environ["CUDA_PATH"] = str(Path(runtime).parent)
        options = os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")
        os.environ["TVM_CUDA_NVRTC_EXTRA_OPTS"] = f"{shlex.quote(f'-I{cccl}')} {options}"
