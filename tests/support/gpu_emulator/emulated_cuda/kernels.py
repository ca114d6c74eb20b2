"""Compiles CuPy's CUDA source for the host, and launches it."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import threading
from pathlib import Path

import platformdirs

INCLUDE = Path(__file__).parents[1] / "include"
_CUPY = Path(importlib.util.find_spec("cupy").origin).parent
_COMPILER = ["g++", "-std=c++17", "-pipe", "-fPIC", "-w", "-fpermissive", "-fwrapv"]
_COMPILER += ["-fno-exceptions", "-fno-threadsafe-statics"]
_FOLDERS = [f"-I{INCLUDE}", f"-I{_CUPY}/_core/include"]

_modules = []  # for each, its library and the names of its kernels
_functions = []  # for each, its address and whether its threads wait for each other


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _build(output, *arguments, source=""):
    from cupy.cuda.compiler import CompileException

    if not output.exists():
        draft = output.with_suffix(f".{threading.get_native_id()}")
        command = [*_COMPILER, *_FOLDERS, *arguments, "-o", draft]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            raise CompileException(done.stderr[:3000], source, "kernel.cu", (), "nvrtc")
        draft.rename(output)
    return output


@functools.cache
def _folder():
    """Holds the precompiled header and every kernel, for other processes and later runs."""
    headers = [*sorted(INCLUDE.rglob("*.*")), _CUPY / "_version.py"]
    name = _digest(str(_COMPILER) + "".join(path.read_text() for path in headers))
    folder = platformdirs.user_cache_path("farcall-tests") / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prelude.h").touch()
    _build(folder / "prelude.h.gch", "-x", "c++-header", INCLUDE / "device.h")
    return folder


@functools.cache
def _scheduler():
    path = _build(_folder() / "scheduler.so", "-O2", "-shared", INCLUDE / "scheduler.cc")
    return ctypes.PyDLL(path, os.RTLD_GLOBAL)  # With the GIL held, one kernel runs at a time.


def compile_module(source, options=(), *, name_expressions=None, **ignored):
    from cupy.cuda.function import Module

    names = list(name_expressions or re.findall(r'"C"\s+__global__\s+void\s+(\w+)', source))
    text = re.sub(r"extern __shared__ (.*?) (\w+)\[\];", r"\1* \2 = (\1*)emulated_shared;", source)
    text += "".join(f"\nEMULATED_ENTRY({n}, {name})" for n, name in enumerate(names))
    flags = [option for option in options if option.startswith("-D")]
    path = _folder() / f"{_digest(text + str(flags))}.so"
    flags += ["-include", _folder() / "prelude.h", "-fwhole-program", "-shared", "-nostdlib"]
    _scheduler()
    library = ctypes.CDLL(_build(path, *flags, "-x", "c++", "-", "-lgcc", source=text))
    _modules.append((library, names, "__sync" in source or "__shfl" in source))
    module = Module()
    module.load(b"%d" % len(_modules))
    module._set_mapping({name: name for name in names})
    return module


def load(image):
    return int(image)


def find(module, name):
    library, names, waits = _modules[module - 1]
    _functions.append((library[f"entry{names.index(name)}"], waits))
    return len(_functions)


def launch(function, *settings):
    *sizes, _, _, arguments, _ = settings
    entry, waits = _functions[function - 1]
    _scheduler().emulated_launch(entry, ctypes.c_void_p(arguments), *sizes, waits)


def has_trapped():
    return bool(_modules) and ctypes.c_bool.in_dll(_scheduler(), "emulated_trapped").value
