"""Libraries that TVM compiled, as executables. Importing one needs no TVM and never loads it."""

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, Executable
from farcall_vm.bytecode.signature import Signature
from farcall_vm.engines.tvm.contents import read_contents


def import_library(data: memoryview) -> Executable:
    """An executable with the library's Relax functions or, if it has none, its kernels."""
    # A copy, since the next export_library may rewrite a mapped file in place.
    code = Blob(bytes(data))
    builder = Builder()
    for name, parameters in read_contents(code.data).functions.items():
        kernel = CompiledKernel("tvm", code, symbol=name)
        if parameters is None:
            builder.add_kernel(name, kernel, None)
        else:
            specs = tuple(parameter.spec for parameter in parameters)
            builder.add_kernel(name, kernel, [spec.name for spec in specs], Signature(specs))
    return builder.build()
