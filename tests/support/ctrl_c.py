"""Ctrl-C, pressed as a person would: again, if nothing happens."""

import gc
import signal
import threading
from contextlib import contextmanager

import pytest


@contextmanager
def ended_by_ctrl_c(after=0.1, raised=KeyboardInterrupt):
    """The block must end with `raised`, which SIGINT's handler raises once.

    Python misses a signal that comes between giving up its lock and falling asleep, which is just
    when a waiting thread gets to send one. It also drops what a handler raises in a collection.
    """
    has_begun, handled, main = False, threading.Event(), threading.get_ident()

    def handle(*_):
        if has_begun and not handled.is_set():
            handled.set()
            raise raised

    def press():
        while not handled.wait(after):
            signal.pthread_kill(main, signal.SIGINT)

    previous, presser = signal.signal(signal.SIGINT, handle), threading.Thread(target=press)
    gc.disable()
    try:
        with pytest.raises(raised):
            presser.start()
            has_begun = True
            yield
    finally:
        handled.set()
        presser.join()
        gc.enable()
        signal.signal(signal.SIGINT, previous)
