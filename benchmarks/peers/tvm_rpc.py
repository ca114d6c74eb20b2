"""Adding one over TVM RPC in its best form: a compiled kernel, on tensors allocated beforehand."""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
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

    def without_copies(self) -> None:
        self._kernel(self._x, self._y)


def _compile(size: int) -> tvm.runtime.Executable:
    x = te.placeholder((size,), "float32")
    y = te.compute((size,), lambda i: x[i] + 1)
    return tvm.compile(te.create_prim_func([x, y]), target="llvm")


def _serve() -> None:
    logging.disable()
    server = rpc.Server(host="127.0.0.1", port=19090, port_end=19190, silent=True)
    print(server.port, flush=True)
    sys.stdin.read()
    server.terminate()


if __name__ == "__main__":
    _serve()
