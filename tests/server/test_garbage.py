"""The front lets go of what is large without a collection of garbage, which may be far off."""

import asyncio
import gc
import weakref
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import grpc
import psutil
import pytest

from farcall_protos.v1.session_pb2 import Load, Request
from farcall_server.models.calls import ModelCall
from farcall_server.rpc.reading import read_message
from farcall_server.state import ServerState
from farcall_vm.errors import Cancelled
from tests.support.raw_session import RawSession
from tests.support.servers import Server, wait_until
from tests.support.workbench import WORKBENCH


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_failed_model_call_leaves_no_cycle(no_collections):
    async def fail():
        call = ModelCall(mock.Mock(), Request(), None)
        calls.add(call)
        call.cancel(Cancelled("stop"))
        await call.run((), None)

    async def check():
        with suppress(Cancelled):
            await fail()
        assert not calls

    calls = weakref.WeakSet()
    asyncio.run(check())


def test_a_cancelled_read_leaves_no_cycle(no_collections):
    async def upload():
        chunks.add(chunk := memoryview(b"the first"))
        return chunk, await read_message(SimpleNamespace(read=asyncio.Event().wait))

    async def check():
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await upload()
        await asyncio.sleep(0)
        assert not chunks

    chunks = weakref.WeakSet()
    asyncio.run(check())


def test_full_collections_are_rare_only_while_queues_are_long():
    async def check():
        supervisor = mock.Mock()
        watching = asyncio.create_task(ServerState._watch(mock.Mock(supervisors=[supervisor])))
        for queued in (50_000, 10):
            supervisor.backlog.jobs, watched = range(queued), asyncio.Event()
            supervisor.watch = watched.set
            await watched.wait()
            seen.append(gc.get_threshold())
        watching.cancel()

    usual, seen = gc.get_threshold(), []
    asyncio.run(check())
    assert seen == [(*usual[:2], 1000), usual]


@pytest.mark.slow
def test_a_closed_session_keeps_no_unacknowledged_replies():
    size = 40 << 20  # malloc gives this much straight back.
    call = {"function": "echo", "arguments": {"table": [{"text": "x" * size}]}}
    with (
        Server() as server,
        grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel,
    ):
        with server.connect() as session:
            session.load(WORKBENCH)
        front = psutil.Process(server.process.pid)
        before = front.memory_info().rss
        for _ in range(4):
            with RawSession(channel, restore=[Load(digest=WORKBENCH.digest)]) as raw:
                assert raw.ask(id=1, call=call).ByteSize() > size
        wait_until(lambda: front.memory_info().rss < before + size, 10)
