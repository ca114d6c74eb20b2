"""How the front reads gRPC's messages and wake-ups without holding up its clients."""

import asyncio
import mmap
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest
import uvloop

from farcall_server.rpc.reading import read_message
from farcall_server.rpc.wake_ups import reading_all_wake_ups
from farcall_server.workers.space import LARGE_PAYLOAD, LARGEST_KEPT_WARM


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


@pytest.mark.parametrize(("size", "trims"), [(100, 0), (LARGE_PAYLOAD, 1)])
def test_only_a_large_message_waits_for_the_heap_to_be_trimmed(size, trims):
    async def read():
        await asyncio.to_thread(touch, LARGEST_KEPT_WARM)  # as another client's request would
        return bytes(size)

    async def check():
        return await read_message(SimpleNamespace(read=read))

    with mock.patch("farcall_server.rpc.reading.trim_heap") as trim:
        assert (len(asyncio.run(check())), trim.call_count) == (size, trims)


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


def test_a_reader_takes_all_of_its_wake_ups_in_one_turn():
    async def check():
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        with ours, theirs:
            with reading_all_wake_ups():
                loop.add_reader(ours, lambda: taken.append(ours.recv(1)))
            theirs.sendall(b"1" * 100)
            while not taken:
                await asyncio.sleep(0)
            loop.remove_reader(ours)

    taken = []
    uvloop.run(check())
    assert len(taken) == 100
