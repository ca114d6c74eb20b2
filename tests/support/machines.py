"""Small pieces for tests that build bytecode and run it on a VirtualMachine."""

import operator

import numpy as np

from farcall_vm.building.builder import Builder
from farcall_vm.bytecode import instructions as op
from farcall_vm.bytecode.blobs import Blob
from farcall_vm.bytecode.executable import CompiledKernel, VirtualDevice
from farcall_vm.devices import MemoryBudget, open_device
from farcall_vm.kernels.registry import register_func
from farcall_vm.limits import DEFAULT_LIMITS
from farcall_vm.machine import VirtualMachine
from farcall_vm.target.target import Target

INT64 = np.dtype("int64")

for _name in ("add", "sub", "lt", "mod"):
    register_func(f"test.{_name}", getattr(operator, _name), override=True)
register_func("test.ufunc_add", np.add, override=True)
register_func("test.ufunc_xor", np.bitwise_xor, override=True)
register_func("test.plugin_add", lambda a, b, out: np.add(a, b, out=out), override=True)
register_func("test.direct_add", np.add, override=True)  # for the reference interpreter


class DirectAdd:
    """Stands for a compiled kernel whose engine has its own tensors, here lists of one array."""

    def __init__(self, *_):
        self.shared = self.direct = self.checked = 0

    def share(self, array):
        self.shared += 1
        return [array] if array.ctypes.data % 16 == 0 else None

    def direct_fill(self, a, b, out):
        self.direct += 1
        np.add(*a, *b, *out)

    def fill(self, inputs, outputs, context):
        self.checked += 1
        np.add(*inputs, *outputs)


def declare_direct_add(builder):
    """Loading it needs `engines.prepare` replaced by DirectAdd."""
    return builder.add_kernel("test.direct_add", CompiledKernel("tvm", Blob(b"x"), (), "add"), None)


def load(executable, limits=DEFAULT_LIMITS, devices=1):
    if isinstance(executable, Builder):
        executable = executable.build()
    budget = MemoryBudget(limits.max_memory)
    cpus = [open_device(Target("llvm"), index, budget) for index in range(devices)]
    return VirtualMachine(executable, cpus, limits)


def machine_of(body, num_args=0, **options):
    """A machine whose `main` returns `body(function_builder, *parameters)`."""
    builder = Builder()
    main = builder.function("main", [f"p{i}" for i in range(num_args)])
    main.ret(body(main, *main.params))
    return load(builder, **options)


def run(body, *args):
    return machine_of(body, len(args)).invoke("main", args)


def emit(f, opcode, *operands, dst=None):
    dst = f.register() if dst is None else dst
    f.emit(opcode(*operands, dst))
    return dst


def storage(f, size, device=0):
    return emit(f, op.AllocStorage, f.integer(size), 64, INT64, device, ())


def tensor(f, shape=(4,), within=None, offset=0, dtype=INT64, dst=None):
    if within is None:
        within = storage(f, int(np.prod(shape)) * dtype.itemsize)
    return emit(f, op.AllocTensor, within, f.integer(offset), shape, dtype, dst=dst)


def plus(f, a, b, kernel="test.ufunc_add", shape=(4,)):
    out = tensor(f, shape)
    f.fill(kernel, [a, b], [out])
    return out


def across_devices(source=0):
    """Doubles x on device 0, and copies that from `source` to device 1."""
    builder = Builder([VirtualDevice(1), VirtualDevice(1, 1)])
    f = builder.function("main", ["x"], param_device_indexes=[0])
    doubled = plus(f, 0, 0, "add")
    f.ret(f.adt([doubled, emit(f, op.DeviceCopy, doubled, source, 1)]))
    return builder


def countdown(at_bottom=lambda f: f.constant(0)):
    """`main(n)` is `main(n - 1) + 1`, and `main(0)` is `at_bottom`."""
    builder = Builder()
    f = builder.function("main", ["n"])
    bottom = f.label()
    f.branch(0, f.constant(0), bottom, None)
    below = f.invoke("main", [f.call("test.sub", [0, f.constant(1)])])
    f.ret(f.call("test.add", [below, f.constant(1)]))
    f.place(bottom)
    f.ret(at_bottom(f))
    return builder
