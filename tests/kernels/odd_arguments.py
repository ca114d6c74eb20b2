"""Calls every kernel with odd values. None may crash, touch the system or give out an object."""

import contextlib
import random
import sys
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import MappingView

import numpy as np

import farcall
from farcall_vm.kernels.library import LIBRARY, special
from farcall_vm.kernels.registry import find_packed
from farcall_vm.objects.records import Record
from farcall_vm.objects.values import ADT, Closure
from tests.support.machines import load

PLAIN = (np.generic, np.dtype, np.random.Generator, Closure, int, float, complex, str, bytes)
PLAIN += (Record, MappingView, np.random.RandomState, range, slice, type(None), type(...))
FORBIDDEN = ("open", "os.", "subprocess.", "ctypes.", "socket.", "mmap.", "pickle.", "exec")
# scipy's ufuncs are all called in one way, and some loop for ever on senseless numbers.
_ALIKE = {*" ".join(special.UFUNCS.values()).split()} - {"erf", "sici", "xlogy"}
SWEPT = {
    name: kernel
    for name, kernel in LIBRARY.items()
    if not (name.startswith(special.PREFIX) and name.removeprefix(special.PREFIX) in _ALIKE)
}


def nested(kind):
    value = kind()
    for _ in range(8_000):
        value = kind([value])
    return value


def check_result(name, result):
    seen, pending = {id(deep) for deep in DEEP}, [result]
    while pending:
        value = pending.pop()
        if id(value) not in seen and len(seen) < 100:
            seen.add(id(value))
            if isinstance(value, np.ndarray):
                pending += value.flat if value.dtype == object else ()
            elif isinstance(value, tuple | list | dict | set | frozenset | deque | ADT):
                pending += getattr(value, "fields", value)
            else:
                assert isinstance(value, PLAIN) or hasattr(value, "__next__"), (name, type(value))


def sweep(odd):
    usual = [np.eye(2), np.eye(2), np.array([1, 0]), 0, 1, None, "int8", (0,), (), {0: 1}, {0}]
    choose = random.Random(0)
    for name, kernel in SWEPT.items():
        print(name, flush=True)
        count = len(kernel.signature.parameters)
        # These walk the whole of a nested value, as test_safety checks.
        for _ in range(0 if name in ("op.own", "op.detach", "op.clone") else 60 * count):
            args = choose.choices(usual, k=choose.randint(1, count))
            args[choose.randrange(len(args))] = choose.choice(odd)
            result = None
            with contextlib.suppress(Exception):
                result = find_packed(name, np).call(*args)
            check_result(name, result)
            DEEP[1][:] = DEEP_LIST  # in case the kernel changed it


def nests(passed):
    """Each nest is freed when the next one starts."""
    for make in (deque, passed.copy, lambda: defaultdict(deque)[0], lambda: defaultdict(int)):
        outer = None
        for _ in range(20_000):
            inner, outer = outer, make()
            if isinstance(outer, deque):
                outer.append(inner)
            else:
                outer[0] = inner


def main():
    warnings.simplefilter("ignore")
    NESTS(deque())
    machine = load(farcall.assemble("function main()\n AllocClosure main, [] -> r0\n Ret r0"))
    odd = [sys.argv[1], "__class__", "{0.__class__}", "O", ADT(1), machine.invoke(), {1: 2}, {1}]
    odd += [np.dtype("f4"), np.random.default_rng(0), (DEEP[0], DEEP[0]), *DEEP]
    sweep(odd)  # This loads the parts that numpy imports on first use.
    events = []
    sys.addaudithook(lambda name, args: name.startswith(FORBIDDEN) and events.append((name, args)))
    sweep(odd)
    assert not events, events[:5]
    finished.set()


if __name__ == "__main__":
    NESTS = farcall.script(nests)
    DEEP = [nested(tuple), nested(list)]
    DEEP_LIST, finished = DEEP[1].copy(), threading.Event()
    # A small stack overflows at a depth that is quick to build.
    threading.stack_size(1 << 18)
    (thread := threading.Thread(target=main)).start()
    thread.join()
    sys.exit(not finished.is_set())
