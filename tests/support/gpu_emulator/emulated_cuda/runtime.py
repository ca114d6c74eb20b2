"""CUDA's runtime and driver, put in place of the functions that CuPy's modules share."""

import ctypes
import os
import threading

from cupy_backends.cuda.api import driver, runtime

from emulated_cuda import kernels

_GPUS = [(8, b"Emulated 0"), (9, b"Emulated 1")]
_COMPUTE_MAJOR, _COMPUTE_MINOR, _WARP_SIZE = 75, 76, 10
_NOT_INITIALISED, _NO_DEVICE, _FAILED_ASSERTION = 3, 100, 710
_DEVICE_TO_HOST = 2

allocations = {}  # sizes, by address
downloads = []  # the size of each copy to the host

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = [ctypes.c_size_t] * 2
_thread = threading.local()
_started_in = None


def _visible():
    return [_GPUS[int(n)] for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if n]


def _count_devices():
    global _started_in
    if _started_in not in (None, os.getpid()):  # CUDA does not survive a fork.
        raise runtime.CUDARuntimeError(_NOT_INITIALISED)
    _started_in = os.getpid()
    if not _visible():
        raise runtime.CUDARuntimeError(_NO_DEVICE)
    return len(_visible())


def _properties(index):
    major, name = _visible()[index]
    sizes = {"maxThreadsPerBlock": 1024, "warpSize": 32, "sharedMemPerBlock": 49152}
    sizes |= {"regsPerBlock": 65536, "l2CacheSize": 1 << 20}
    return {"major": major, "minor": 0, "name": name, **sizes}


def _attribute(which, index):
    return {_COMPUTE_MAJOR: _visible()[index][0], _COMPUTE_MINOR: 0, _WARP_SIZE: 32}.get(
        which, 1024
    )


def _allocate(size, flags=None):
    address = _libc.aligned_alloc(512, size + -size % 512)
    ctypes.memset(address, 0xA5, size)  # CUDA does not clear memory either.
    if flags is None:
        allocations[address] = size
    return address


def _free(address):
    allocations.pop(address, None)
    _libc.free(ctypes.c_void_p(address))


def _copy(destination, source, size, kind, stream=None):
    if kind == _DEVICE_TO_HOST:
        downloads.append(size)
    if abs(destination - source) < size:  # undefined in CUDA
        ctypes.memset(destination, 0xA5, size)
    else:
        ctypes.memmove(destination, source, size)


def _set(address, byte, size, stream=None):
    ctypes.memset(address, byte, size)


def _synchronize():
    if kernels.has_trapped():
        raise runtime.CUDARuntimeError(_FAILED_ASSERTION)


def _replace(module, name, function):
    """Cython modules that are imported later find `function` in the capsule, without its errors."""
    setattr(module, name, function)
    capsule, api = ctypes.py_object(module.__pyx_capi__[name]), ctypes.pythonapi
    api.PyCapsule_GetName.restype = ctypes.c_char_p
    result, _, parameters = api.PyCapsule_GetName(capsule).decode().rstrip(")").partition("(")
    declared = [each.strip() for each in parameters.split(",") if each not in ("void", "")]
    count = sum("skip_dispatch" not in each for each in declared)
    prototype = ctypes.PYFUNCTYPE(*map(_c_type, [result.strip(), *declared]))
    callback = prototype(lambda *args: function(*args[:count]))
    api.Py_IncRef(ctypes.py_object(callback))  # CuPy frees memory until the very end.
    api.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))


def _c_type(declaration):
    if declaration.startswith("PyObject"):
        return ctypes.py_object
    return ctypes.c_int if "int" in declaration.split() else ctypes.c_ssize_t


def _giving(value):
    return lambda *args: value


def install():
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is compiled for GPUs only.
    os.environ["CUPY_GPU_MEMORY_LIMIT"] = str(4 << 30)
    for names, function in {
        "getDeviceCount": _count_devices,
        "getDeviceProperties": _properties,
        "deviceGetAttribute": _attribute,
        "getDevice": lambda: getattr(_thread, "device", 0),
        "setDevice": lambda index: setattr(_thread, "device", index),
        "malloc hostAlloc": _allocate,
        "free freeHost": _free,
        "memcpy memcpyAsync": _copy,
        "memset memsetAsync": _set,
        "deviceSynchronize": _synchronize,
        "runtimeGetVersion driverGetVersion": _giving(13000),
        "eventCreate eventCreateWithFlags": _giving(1),
        "eventQuery streamIsCapturing pointerGetMemoryType deviceCanAccessPeer": _giving(0),
        "eventRecord eventDestroy eventSynchronize streamSynchronize": _giving(None),
        "streamWaitEvent _ensure_context": _giving(None),
    }.items():
        for name in names.split():
            _replace(runtime, name, function)
    for name, function in {
        "ctxGetCurrent": _giving(1),
        "funcGetAttribute": _giving(1024),
        "moduleLoadData": kernels.load,
        "moduleUnload": _giving(None),
        "moduleGetFunction": kernels.find,
        "launchKernel": kernels.launch,
    }.items():
        _replace(driver, name, function)
