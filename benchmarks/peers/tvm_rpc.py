"""Adding one over TVM RPC at its best: a compiled kernel, on tensors allocated beforehand.

The usual `copyfrom`, call and `numpy` take seven round trips. Tuned, it takes three: `copyto` does
not synchronise the device, and a server that states a packet size is asked for it only once.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import rpc, te


class AddOne:
    """A client with the kernel loaded. Calling it copies in, runs the kernel and copies out."""

    def __init__(self, address: str, size: int) -> None:
        host, port = address.split(":")
        self._remote = rpc.connect(host, int(port))
        with tempfile.TemporaryDirectory() as folder:
            _compile(size).export_library(library := str(Path(folder, "add_one.so")))
            self._remote.upload(library)
        self._kernel = self._remote.load_module("add_one.so")["main"]
        self._x, self._y = (tvm.runtime.empty([size], "float32", self._remote.cpu()) for _ in "xy")

    def __call__(self, array: np.ndarray) -> np.ndarray:
        self._x.copyfrom(array)
        self._kernel(self._x, self._y)
        return self._y.numpy()

    def tuned(self, array: np.ndarray) -> np.ndarray:
        tvm_ffi.from_dlpack(array).copyto(self._x)
        self._kernel(self._x, self._y)
        self._y.copyto(tvm_ffi.from_dlpack(result := np.empty_like(array)))
        return result

    def without_copies(self) -> None:
        self._kernel(self._x, self._y)


def _compile(size: int) -> tvm.runtime.Executable:
    x = te.placeholder((size,), "float32")
    y = te.compute((size,), lambda i: x[i] + 1)
    return tvm.compile(te.create_prim_func([x, y]), target="llvm")


def _serve(is_tuned: bool) -> None:
    def state_packet_size() -> None:
        tvm.register_global_func("tvm.rpc.server.GetCRTMaxPacketSize", lambda: 1 << 40)

    logging.disable()
    prepare = state_packet_size if is_tuned else None
    server = rpc.Server("127.0.0.1", 19090, 19190, silent=True, server_init_callback=prepare)
    print(server.port, flush=True)
    sys.stdin.read()
    server.terminate()


if __name__ == "__main__":
    _serve(is_tuned="tuned" in sys.argv)
