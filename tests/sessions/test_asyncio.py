import asyncio
import runpy
import uuid

import numpy as np
import pytest

import farcall
from tests.support.relay import Relay
from tests.support.servers import PLUGIN
from tests.support.workbench import WORKBENCH, holding

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["local", "remote"])
def run(request, server):
    """Runs `scenario(session, vm)` on an event loop."""
    runpy.run_path(PLUGIN)

    async def main(scenario):
        local = request.param == "local"
        async with farcall.aio.local() if local else farcall.aio.connect(server.address) as session:
            await scenario(session, await session.load(WORKBENCH))

    return lambda scenario: asyncio.run(main(scenario))


def test_calls(run):
    async def scenario(session, vm):
        assert await asyncio.gather(*(vm(n) for n in range(50))) == list(range(1, 51))
        assert await vm.invoke("sum", 1, b=2) == 3
        assert len((await vm.time_evaluator("main", repeat=2)(X)).results) == 2
        assert (await vm.profile("main", X)).compute > 0
        with pytest.raises(farcall.InvalidArgument):
            await vm()

    run(scenario)


def test_handles(run):
    async def scenario(session, vm):
        pair = await vm["with_shape"].options(keep=True)(await session.put(X))
        assert np.array_equal(await (await pair[0]).numpy(), X + 1)
        add = await vm["adder"](await session.empty(2))
        assert list(await add(4)) == [4, 4]

    run(scenario)


def test_cancelling_a_task_stops_its_call(run):
    async def scenario(session, vm):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(vm["spin"](), 0.05)
        with pytest.raises(farcall.Timeout):
            await vm["spin"].options(timeout=0.05)()
        assert await vm(1) == 2

    run(scenario)


def test_streams(run):
    async def scenario(session, vm):
        stream = vm["generate"].stream(uuid.uuid4().hex, 200)
        assert [value async for value in stream] == list(range(1, 201))
        assert await stream.result() == 200
        endless = vm["generate"].stream(uuid.uuid4().hex, -1)
        async for _ in endless:
            break
        while session._client.connection._pending:
            await asyncio.sleep(0.01)
        with pytest.raises(farcall.Cancelled):
            await endless.result()

    run(scenario)


def test_both_interfaces_have_the_same_operations():
    for name in ("Session", "Machine", "RemoteTensor", "RemoteTuple", "RemoteClosure", "Stream"):
        blocking, awaited = (set(dir(getattr(module, name))) for module in (farcall, farcall.aio))
        assert {member for member in blocking - awaited if not member.startswith("_")} == set()


def test_transfers_that_wait_behind_an_endless_call_can_be_cancelled_or_closed(run):
    async def scenario(session, vm):
        running = vm["spin"].submit()
        puts = [asyncio.create_task(session.put(X)) for _ in range(40)]
        await asyncio.sleep(0.1)
        waiting = list(session._client.connection._pending.values())[1:]
        for put in puts:
            put.cancel()
        async with asyncio.timeout(20):
            while not (waiting and all(pending.stopped for pending in waiting)):
                await asyncio.sleep(0.01)
            puts = asyncio.gather(*(session.put(X) for _ in range(40)), return_exceptions=True)
            await asyncio.sleep(0.1)
            await session.close()
        outcomes = [*await puts, *await asyncio.gather(running, return_exceptions=True)]
        assert {type(outcome) for outcome in outcomes} == {farcall.Unavailable}

    run(scenario)


@pytest.mark.slow
def test_cancelling_a_load_stops_its_upload(server):
    model = holding(np.full(8 << 20, 0.25))

    async def main(relay):
        async with farcall.aio.connect(relay.address) as session:
            loading = asyncio.create_task(session.load(model))
            while relay.total_bytes < 1 << 20:
                await asyncio.sleep(0.01)
            loading.cancel()
            sent = 0
            while sent != (sent := relay.total_bytes):
                await asyncio.sleep(0.3)
            assert sent < 48 << 20

    with Relay(server.address, rate=20 << 20) as relay:
        asyncio.run(main(relay))
