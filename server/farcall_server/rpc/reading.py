"""Reads a gRPC call's messages, so that a large one holds up other clients as little as it can."""

import asyncio
import mmap
import resource
import types
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import grpc

from farcall_server.workers.memory import trim_heap
from farcall_server.workers.space import LARGE_PAYLOAD, LARGEST_KEPT_WARM
from farcall_vm.errors import InvalidArgument, Timeout

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]

FIRST_MESSAGE_WAIT = 30.0
# An upload holds room in the store, so one that stalls must end.
CHUNK_WAIT = 120.0

_MANY_PAGES = LARGEST_KEPT_WARM // mmap.PAGESIZE
# Enough that a small message, which came at the same time as a large one, waits for none.
_threads = ThreadPoolExecutor(32, "farcall-read")


async def next_message(context: Context, seconds: float) -> bytes | None:
    try:
        async with asyncio.timeout(seconds):
            return await read_message(context)
    except TimeoutError:
        raise Timeout(f"the client sent nothing for {seconds:g} s") from None


async def only_message(context: Context) -> bytes:
    if (message := await read_message(context)) is None:
        raise InvalidArgument("the call ended without a request")
    return message


@types.coroutine
def read_message(context: Context) -> Generator[Any, None, bytes | None]:
    """`await context.read()`, but None at the stream's end.

    Once a message has come, the last step of `read` copies it twice, and the second time without
    the interpreter's lock. So for a large one a thread takes that step. Its size is not told
    until afterwards, but it shows in the pages that this process has taken meanwhile.
    """
    steps, pages = context.read().__await__(), _pages_taken()
    outcome = _step(steps)
    while not isinstance(outcome, bytes) and outcome is not grpc.aio.EOF:
        try:
            yield outcome
        except BaseException as error:
            outcome = _step(steps, error)
            continue
        if _pages_taken() - pages < _MANY_PAGES:
            outcome = _step(steps)
        else:
            stepping = asyncio.wrap_future(_threads.submit(_step_and_trim, steps))
            outcome = yield from asyncio.shield(stepping)  # Only that step frees the message.
    return outcome if isinstance(outcome, bytes) else None


def _step(steps: Generator[Any, None, Any], error: BaseException | None = None) -> Any:
    """The future that a coroutine waits for next, or its result."""
    try:
        return next(steps) if error is None else steps.throw(error)
    except StopIteration as end:
        return end.value
    finally:
        del error  # Its traceback has this frame, so all its callers' would be in a cycle.


def _step_and_trim(steps: Generator[Any, None, Any]) -> Any:
    if not isinstance(outcome := _step(steps), bytes) or len(outcome) >= LARGE_PAYLOAD:
        trim_heap()  # gRPC has held the message in small pieces, even one that was cut short.
    return outcome


def _pages_taken() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
