"""A user's program, in the first release's names alone. Its arguments say where to connect."""

import asyncio
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import farcall

WORKBENCH = Path(__file__).with_name("workbench.fasm")
SMALL, LARGE = np.arange(3.0), np.arange(3e6)


@farcall.script
def doubled(x):
    return 2 * x


@farcall.script
def total(x, steps):
    found = 0.0
    for step in range(steps):
        found += x[step % len(x)] * step
    return found


@farcall.script
def counting(count):
    for number in range(count):  # noqa: UP028
        yield number


def use_values(session, vm):
    for x in (SMALL, LARGE):
        for number in range(8):
            assert np.array_equal(vm(x + number), x + number + 1)
        assert np.array_equal(vm.options(keep=True)(session.put(x)).numpy(), x + 1)
    assert [f.result()[0] for f in [vm.submit(SMALL + n) for n in range(50)]] == [*range(1, 51)]
    assert vm["echo"]({"a": [1, "b", None]}) == {"a": [1, "b", None]}
    assert vm["adder"](2)(3) == 5
    assert list(vm["generate"].stream("key", 200)) == [*range(1, 201)]
    assert session.load(total)(SMALL, 3000) == sum(n % 3 * n for n in range(3000))
    assert vm.time_evaluator(number=2)(SMALL).mean > 0
    assert "op.add" in str(vm.profile("main", SMALL))


def meet_failures(session, vm):
    handle = session.put(SMALL)
    with pytest.raises(farcall.ExecutionError, match="on purpose"):
        vm["test.fail"]("on purpose")
    with pytest.raises(farcall.Timeout):
        vm["spin"].options(timeout=0.1)()
    assert vm["spin"].submit().cancel()
    assert vm(handle)[0] == 1
    with pytest.raises(farcall.Unavailable):
        vm["test.signal"](int(signal.SIGKILL))
    assert vm(1) == 2
    with pytest.raises(farcall.NotFound):
        vm(handle)


async def use_asyncio(address):
    async with farcall.aio.connect(address) as session:
        assert await (await session.load(doubled))(21) == 42


def main(address, memory):
    with farcall.connect(address, shared_memory=memory == "shared") as session:
        assert session.shares_memory == (memory == "shared")
        vm = session.load(WORKBENCH)
        use_values(session, vm)
        meet_failures(session, vm)
        session.publish("doubled", doubled, max_batch=4)
        assert np.array_equal(session.model("doubled")(SMALL), 2 * SMALL)
        session.publish("counting", counting)
        assert list(session.model("counting").stream(200)) == [*range(200)]
    with farcall.replicas(address) as replicas:
        vm = replicas.load(doubled)
        for x in [SMALL] * 5 + [LARGE]:
            assert np.array_equal(vm(x), 2 * x)
            assert np.array_equal(replicas.model("doubled")(SMALL), 2 * SMALL)
    asyncio.run(use_asyncio(address))


if __name__ == "__main__":
    main(*sys.argv[1:])
