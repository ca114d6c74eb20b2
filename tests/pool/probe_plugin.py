"""Packed functions that tell a test where and when a call ran."""

import os
import signal
import time

import farcall


def nap(value, seconds):
    start = time.monotonic()
    time.sleep(seconds)
    return value, os.getppid(), start, time.monotonic()


def crash_on(value, fatal):
    if value == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return value


farcall.register_func("probe.stamp", lambda size: (bytes(size), time.monotonic()))
farcall.register_func("probe.nap", nap)
farcall.register_func("probe.crash_on", crash_on)
