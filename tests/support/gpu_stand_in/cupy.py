"""Takes CuPy's place in tests, with two "GPUs" whose memory is the host's.

It shows whether farcall keeps each tensor on the right side, since like CuPy it refuses to mix its
arrays with numpy's or with another device's. It shows nothing about CUDA or CuPy's arithmetic.
"""

import ctypes
import operator
import os
import threading
from types import SimpleNamespace

import numpy as np

_GPUS = [(8, 0, b"Stand-in 0"), (9, 0, b"Stand-in 1")]
_state = threading.local()
_started_in = None


def _start():
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise RuntimeError("cudaErrorInitializationError: CUDA was started before a fork")
    _started_in = os.getpid()


def _current():
    _start()
    return getattr(_state, "device", 0)


def _device_count():
    _start()
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return len(_visible())


def _visible():
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    return [_GPUS[int(index)] for index in chosen.split(",")]


def _properties(index):
    major, minor, name = _visible()[index]
    sizes = {"maxThreadsPerBlock": 1024, "warpSize": 32, "sharedMemPerBlock": 49152}
    sizes |= {"regsPerBlock": 65536, "l2CacheSize": 1 << 20}
    return {"major": major, "minor": minor, "name": name, **sizes}


class _Device:
    def __init__(self, index):
        self.id = index

    def use(self):
        _state.device = self.id

    def synchronize(self):
        _start()

    def __enter__(self):
        self._before = _current()
        self.use()

    def __exit__(self, *exception):
        _state.device = self._before


class _Memory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class _Pointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


cuda = SimpleNamespace(
    Device=_Device,
    MemoryPointer=_Pointer,
    UnownedMemory=_Memory,
    runtime=SimpleNamespace(getDeviceCount=_device_count, getDeviceProperties=_properties),
)


class ndarray:
    __cuda_array_interface__ = None
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        dtype = np.dtype(dtype)
        start = np.frombuffer((ctypes.c_char * 64).from_address(memptr.ptr or 256), dtype, 1)
        if strides is None:
            strides = [dtype.itemsize * int(np.prod(shape[i + 1 :])) for i in range(len(shape))]
        raw = np.lib.stride_tricks.as_strided(start.view(f"V{dtype.itemsize}"), shape, strides)
        self._host, self.data, self.base = raw.view(dtype), memptr, None

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "flags":
            return SimpleNamespace(c_contiguous=self._host.flags.c_contiguous)
        if callable(getattr(self._host, name)):
            runs_a_kernel = name not in ("view", "reshape", "item", "tolist")
            return _lifted(getattr(np.ndarray, name), runs_a_kernel).__get__(self)
        return _result(getattr(self._host, name), [self])

    def get(self):
        return self._host.copy()

    def set(self, host):
        assert (type(host), host.dtype, host.shape) == (np.ndarray, self.dtype, self.shape)
        assert host.flags.c_contiguous
        self._host[...] = host

    def __getitem__(self, key):
        return _result(self._host[_operand(key, [], allow_host=True)], [self])

    def __setitem__(self, key, value):
        _operand(self, [])[_operand(key, [], allow_host=True)] = _operand(value, [])

    def __iter__(self):
        return (self[index] for index in range(len(self._host)))


def _operand(value, found, allow_host=False, runs_a_kernel=True):
    if type(value) in (tuple, list):
        return type(value)(_operand(item, found, allow_host, runs_a_kernel) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError(f"Unsupported type {type(value)}")
    if not isinstance(value, ndarray):
        return value
    if runs_a_kernel and value.data.device_id != _current():
        raise ValueError("The device where the array resides is different from the current device")
    found.append(value)
    return value._host


def _result(value, operands):
    if isinstance(value, tuple | list):
        return type(value)(_result(item, operands) for item in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    value = np.asarray(value)
    address = value.ctypes.data
    for operand in operands:
        memory = operand.data.mem
        if np.may_share_memory(value, operand._host) or address == operand.data.ptr:
            view = ndarray(value.shape, value.dtype, _Pointer(memory, address - memory.ptr))
            view._host, view.base = value, operand if operand.base is None else operand.base
            return view
    block = np.empty(value.nbytes + 512, np.uint8)
    memory = _Memory(-(-block.ctypes.data // 512) * 512, value.nbytes, block, _current())
    fresh = ndarray(value.shape, value.dtype, _Pointer(memory, 0))
    fresh._host[...] = value
    return fresh


def _lifted(function, runs_a_kernel=True, allow_host=False):
    def call(*args, **options):
        found = []
        args = _operand(args, found, allow_host, runs_a_kernel)
        options = {name: _operand(value, found, allow_host) for name, value in options.items()}
        return _result(function(*args, **options), found)

    return call


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    _forward = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _lifted(_forward))
    setattr(ndarray, f"__r{_name}__", _lifted(lambda a, b, forward=_forward: forward(b, a)))
    setattr(ndarray, f"__i{_name}__", _lifted(getattr(operator, f"__i{_name}__")))
for _name in "eq ne lt le gt ge neg abs invert bool int float len".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))

array = _lifted(np.array, allow_host=True)
asarray = _lifted(lambda a, dtype=None: np.asarray(a, dtype), allow_host=True)
matmul = _lifted(lambda x1, x2, *, out=None: np.matmul(x1, x2, out=out))
linalg = SimpleNamespace(**{name: _lifted(getattr(np.linalg, name)) for name in np.linalg.__all__})


def zeros(shape, dtype=float):
    try:
        return _result(np.zeros(shape, dtype), [])
    except ValueError:
        raise MemoryError from None


def __getattr__(name):
    value = getattr(np, name) if not name.startswith("_") else object.__getattribute__(cuda, name)
    return _lifted(value) if callable(value) and not isinstance(value, type) else value
