"""Adding one with the Relax VM, over TVM RPC."""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, rpc


class AddOne:
    def __init__(self, address: str, size: int) -> None:
        host, port = address.split(":")
        self._remote = rpc.connect(host, int(port))
        with tempfile.TemporaryDirectory() as folder:
            _compile(size).export_library(library := str(Path(folder, "add_one.so")))
            self._remote.upload(library)
        self._device = self._remote.cpu()
        self._vm = relax.VirtualMachine(self._remote.load_module("add_one.so"), self._device)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        self._vm.set_input("main", tvm.runtime.tensor(array, self._device))
        self._vm.invoke_stateful("main")
        return self._vm.get_outputs("main").numpy()


def _compile(size: int) -> tvm.runtime.Executable:
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([size], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.add(x, relax.const(1, "float32"))))
    return tvm.compile(builder.get(), target="llvm")


def _serve() -> None:
    logging.disable()
    server = rpc.Server(host="127.0.0.1", port=19090, port_end=19190, silent=True)
    print(server.port, flush=True)
    sys.stdin.read()
    server.terminate()


if __name__ == "__main__":
    _serve()
