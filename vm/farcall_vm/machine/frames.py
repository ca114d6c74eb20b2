"""The call stack, kept on the heap so that recursion is bounded by a limit and not by Python.

A function that may recurse or yield is a generator, called as `run(context, results, *args)`. It
yields a callee's generator to call it, or a 1-tuple to stream a value, and appends what it returns
to `results`. Every other function is a plain `run(context, *args)`. In a machine that pauses, a
linked model is such a generator too, and first streams a `ModelCall`.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

from farcall_vm.context import CallContext
from farcall_vm.errors import ResourceExhausted
from farcall_vm.kernels.library.exceptions import caught

Frame: TypeAlias = Generator[Any, None, None]
_QUICK_TO_FREE = 50_000  # frames, in about 20 ms


class Entry(NamedTuple):
    """A callable entry of the function table."""

    name: str
    num_args: int
    suspends: bool
    run: Callable[..., Any]


class ModelCall:
    """A call of a linked model, before which its frames have paused.

    Whoever resumes them may first supply the `result`. Otherwise they run the model on `args`.
    """

    __slots__ = ("args", "name", "result")

    def __init__(self, name: str, args: Sequence[Any]) -> None:
        self.name = name
        self.args = args
        self.result: Any = None


class DepthLimit(NamedTuple):
    frames: int
    reason: str


def advance(stack: list[Frame], context: CallContext, limit: DepthLimit) -> tuple[Any] | None:
    """Run until a value is streamed, or until the stack is empty, which gives None."""
    max_frames = limit.frames
    while stack:
        if context.stopped is not None:
            raise context.stopped
        try:
            request = next(stack[-1], None)
        except Exception as error:
            request = _unwind(stack, error)
        if request is None:
            stack.pop()
        elif type(request) is tuple:
            return request
        elif len(stack) < max_frames:
            stack.append(request)
        else:
            raise ResourceExhausted(f"the call depth passed {max_frames:,} frames, {limit.reason}")
    return None


def guarded(frame: Frame) -> Frame:
    """A call whose caller catches its errors. It only marks that place in the stack."""
    yield frame


def _unwind(stack: list[Frame], error: Exception) -> Any:
    """Raise the error in the nearest frame that catches it. Gives what that one asks for next."""
    while True:
        places = (at for at in reversed(range(len(stack))) if stack[at].gi_code is guarded.__code__)  # type: ignore[attr-defined]
        if caught(error) is None or (place := next(places, None)) is None:
            raise error
        del stack[place:]
        try:
            return stack[-1].throw(error)
        except StopIteration:
            return None
        except Exception as later:
            error = later


def release(stack: list[Frame], context: CallContext) -> None:
    """Free the frames of a call that has ended. One that was stopped does not wait for many."""
    if context.stopped is None or len(stack) <= _QUICK_TO_FREE:
        stack.clear()
    else:
        threading.Thread(target=_drain, args=[stack], name="farcall-release", daemon=True).start()


def _drain(stack: list[Frame]) -> None:
    while stack:  # one by one, so that other threads get their turns
        stack.pop()


def yield_value(context: CallContext, results: list[Any], value: object) -> Frame:
    """`vm.yield` for a closure to call. A direct call is translated in place."""
    yield (value,)
    results.append(None)


def call_model(
    name: str, run: Callable[..., Any], context: CallContext, results: list[Any], *args: Any
) -> Frame:
    yield (call := ModelCall(name, args),)
    results.append(run(context, *call.args) if call.result is None else call.result)
    call.args, call.result = (), None  # Whoever still has the call must not keep its tensors.
