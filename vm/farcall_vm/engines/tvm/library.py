"""Loads a library into this process, once for all of its functions."""

import ctypes
import importlib
import os
import platform
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from farcall_vm.bytecode.blobs import Blob
from farcall_vm.devices.base import Device
from farcall_vm.engines.tvm.contents import Contents, read_contents
from farcall_vm.errors import InvalidExecutable, Unavailable
from farcall_vm.memory_files import create_memory_file
from farcall_vm.target.detect import usable_cores
from farcall_vm.target.kinds import CUDA
from farcall_vm.target.processors import architecture_of

# TVM's pool keeps a buffer of every size that it has ever seen, so it is emptied this often.
MAX_POOLED_SHAPES = 16

_open: weakref.WeakValueDictionary[tuple[str, int, int], "Library"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def import_tvm() -> Any:
    # Left alone, TVM ignores CPU quotas and pins every process's threads to the same first cores.
    os.environ.setdefault("TVM_NUM_THREADS", str(usable_cores()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    try:
        return importlib.import_module("tvm")
    except ImportError as error:
        raise Unavailable(
            f"a compiled library runs on TVM, which cannot be imported where it is to run "
            f"({error}); install farcall there with the extra 'tvm'"
        ) from None


def preload() -> None:
    """Import TVM, if it is there, for forked workers to share. This makes no CUDA call."""
    # TVM imports PyTorch wherever it is installed, which costs seconds and asks it about GPUs.
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    with suppress(Unavailable):
        import_tvm()
    if hidden:
        del sys.modules["torch"]


def open_library(code: Blob, device: Device) -> "Library":
    key = code.digest, device.device_type, device.index
    with _opening:
        library = _open.get(key)
        if library is None:
            library = _open[key] = Library(code, device)
        return library


class Library:
    def __init__(self, code: Blob, device: Device) -> None:
        self.contents = read_contents(code.data)
        _check_fit(self.contents, device)
        self.tvm = tvm = import_tvm()
        # The Relax VM keeps its frames and program counter in itself.
        self.lock = threading.Lock()
        self._shapes: set[object] = set()
        self._empty_pool = tvm.get_global_func("vm.builtin.memory_manager.clear")
        on_gpu = device.device_type == CUDA
        if on_gpu:
            from farcall_vm.engines.tvm.cuda_support import enable_cuda

            enable_cuda(tvm)
        try:
            self.module = _load(code)
            if self.contents.is_relax:
                place = tvm.cuda(device.index) if on_gpu else tvm.cpu()
                self.module = tvm.runtime.vm.VirtualMachine(self.module, place).module
                weakref.finalize(self, self._empty_pool).atexit = False
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            raise InvalidExecutable(
                f"TVM {tvm.__version__} cannot load the library, "
                f"which may be from another TVM version: {str(error).strip()}"
            ) from None

    def note_shapes(self, shapes: object) -> None:
        if shapes not in self._shapes:
            if len(self._shapes) >= MAX_POOLED_SHAPES:
                self._shapes.clear()
                self._empty_pool()
            self._shapes.add(shapes)


def _check_fit(contents: Contents, device: Device) -> None:
    here = architecture_of(platform.machine())
    if sys.platform != "linux" or architecture_of(contents.architecture) != here:
        raise InvalidExecutable(
            f"the library is for the {contents.architecture} architecture on linux, "
            f"but this machine is {here} on {sys.platform}"
        )
    if contents.for_cuda != (device.device_type == CUDA):
        wanted = "cuda" if contents.for_cuda else "llvm"
        raise InvalidExecutable(
            f"the library cannot run on {device}: it was compiled for {wanted}, "
            f"so load it with target={wanted!r}"
        )


def _load(code: Blob) -> Any:
    """From memory, since a container's temporary folder often forbids running code."""
    import tvm_ffi

    with (
        open(create_memory_file("tvm-library"), "wb") as file,
        tempfile.TemporaryDirectory(prefix="farcall-") as folder,
    ):
        file.write(code.data)
        file.flush()
        # TVM goes by the suffix, and the system's loader takes one name for one library.
        link = Path(folder, "library.so")
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            # TVM binds symbols lazily, so a missing one would end the process in a later call.
            probe = ctypes.CDLL(str(link), os.RTLD_NOW)
        except OSError as error:
            raise OSError(str(error).removeprefix(f"{link}: ")) from None
        try:
            return tvm_ffi.load_module(link, keep_module_alive=False)
        finally:
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(probe._handle))
