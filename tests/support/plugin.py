"""Packed functions that misbehave on request. The shared test server loads this file."""

import ctypes
import os
import time

import numpy as np

import farcall

_counts = {}
_hoard = []


def _count(key):
    _counts[key] = _counts.get(key, 0) + 1
    return _counts[key]


def _hoard_memory(megabytes):
    """Allocates as an engine does, behind the machine's own allocator."""
    for _ in range(megabytes // 8):
        _hoard.append(np.ones(8 << 20, np.uint8))
        time.sleep(0.002)
    return len(_hoard)


def _fail(text):
    raise RuntimeError(text)


for name, function in {
    "test.count": _count,
    "test.fail": _fail,
    "test.hold_lock": lambda seconds: ctypes.PyDLL(None).sleep(seconds),
    "test.hoard": _hoard_memory,
    "test.pid": os.getpid,
    "test.signal": lambda number: os.kill(os.getpid(), number),
    "test.sleep": lambda seconds: time.sleep(seconds) or seconds,
}.items():
    farcall.register_func(name, function, override=True)
