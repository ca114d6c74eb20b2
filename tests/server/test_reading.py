"""A large gRPC message is copied on a thread, and a small one on the event loop."""

import asyncio
import mmap
import threading
from types import SimpleNamespace

import grpc
import pytest

from farcall_server.rpc.reading import read_message
from farcall_server.workers.space import LARGEST_KEPT_WARM


def touch(size):
    with mmap.mmap(-1, size) as pages:
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


@pytest.mark.parametrize(("size", "is_apart"), [(4096, False), (LARGEST_KEPT_WARM, True)])
@pytest.mark.parametrize("outcome", [b"", b"message", grpc.aio.EOF, ValueError("broken")])
def test_the_last_step_of_a_read(size, is_apart, outcome):
    async def read():
        await asyncio.to_thread(touch, size)
        threads.append(threading.current_thread())
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def check():
        try:
            return await read_message(SimpleNamespace(read=read))
        except ValueError as error:
            return error

    threads = []
    assert asyncio.run(check()) == (None if outcome is grpc.aio.EOF else outcome)
    assert (threads != [threading.current_thread()]) == is_apart


def test_a_read_hears_of_a_failed_wait_and_of_being_cancelled():
    async def check():
        async def read():
            try:
                await arrival
            except ConnectionError:
                return grpc.aio.EOF

        (arrival := asyncio.Future()).get_loop().call_soon(arrival.set_exception, ConnectionError)
        assert await read_message(SimpleNamespace(read=read)) is None
        arrival = asyncio.Future()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await read_message(SimpleNamespace(read=read))
        assert arrival.cancelled()

    asyncio.run(check())
