"""Shared memory is mapped only as far as it is used."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import farcall
from farcall_server.workers import memory
from farcall_server.workers.space import LARGE_PAYLOAD, FrontSpace, Leftovers
from farcall_session.arena import ARENA_SIZE, FRONT_HALF, Arena
from farcall_vm.memory_files import (
    bytes_in_use,
    create_memory_file,
    discard_pages,
    fix_size,
    unmap_pages,
)
from tests.support.servers import wait_until
from tests.support.workbench import WORKBENCH

STEP = 1 << 20


@pytest.fixture
def descriptor():
    with open(create_memory_file("arena-test"), "rb") as file:
        fix_size(file.fileno(), ARENA_SIZE)
        yield file.fileno()


def mapped():
    return sum(m.size for m in psutil.Process().memory_maps() if "arena-test" in m.path)


@pytest.mark.parametrize("start", [0, FRONT_HALF.start])
def test_a_view_outlives_growth_and_closing(descriptor, start):
    arena = Arena(descriptor)
    near = arena.view(start + 8, 2)
    arena.view(start + (3 << 30), 2)[:] = b"up"
    arena.view(start + 8, 2)[:] = b"ok"
    assert os.pread(descriptor, 2, start + (3 << 30)) == b"up"
    arena.close()
    assert (near.tobytes(), mapped()) == (b"ok", 16 << 20)
    del near
    assert mapped() == 0


def test_discarded_pages_go_back(descriptor):
    arena = Arena(descriptor)
    arena.view(0, 1)[0] = arena.view(FRONT_HALF.start, 1)[0] = 1
    arena.discard(0, ARENA_SIZE)
    assert os.fstat(descriptor).st_blocks == 0


@pytest.mark.parametrize(("stays_warm", "left"), [(True, 4096), (False, 0)])
def test_the_front_frees_in_turns_and_spares_what_comes_meanwhile(descriptor, stays_warm, left):
    async def check():
        space, size = FrontSpace(arena := Arena(descriptor), 4096), LARGE_PAYLOAD + 4096
        arena.view(first := space.allocate(size), size)[:] = bytes(size)
        space.free(first, stays_warm)
        await asyncio.sleep(0)
        assert space.used == 0 and size // 2 < bytes_in_use(descriptor) < size
        (second := arena.view(space.allocate(4096), 4096))[-2:] = b"ok"
        await asyncio.wait(space.freeing)
        assert (second[-2:], space.used, bytes_in_use(descriptor)) == (b"ok", 4096, 4096 + left)
        assert space.allocate(size) == first

    asyncio.run(check())


@pytest.fixture
def filled(descriptor, monkeypatch):
    """An arena with eight steps of pages in use."""
    monkeypatch.setattr("farcall_session.arena._STEP", STEP)
    (arena := Arena(descriptor)).view(0, 8 * STEP)[:] = b"x" * (8 * STEP)
    return arena


def test_many_pages_go_back_in_steps_and_a_hole_at_once(descriptor, filled, monkeypatch):
    def discard(*args):
        left.append(bytes_in_use(descriptor) // STEP)
        discard_pages(*args)

    left = []
    monkeypatch.setattr("farcall_session.arena.discard_pages", discard)
    filled.discard(0, ARENA_SIZE)
    assert (left, bytes_in_use(descriptor)) == ([8, 7, 6, 5, 4, 3, 2, 1], 0)


@pytest.mark.parametrize(("is_stopped", "left"), [(False, 1), (True, 7)])
def test_leftovers_go_in_turns_until_the_next_worker(descriptor, filled, is_stopped, left):
    async def check():
        (leftovers := Leftovers(filled)).discard_all_but([(0, STEP)])
        await asyncio.sleep(0)
        assert bytes_in_use(descriptor) == 7 * STEP
        if is_stopped:
            leftovers.stop()
        for _ in range(20):
            await asyncio.sleep(0)
        assert bytes_in_use(descriptor) == left * STEP and filled.view(0, STEP) == b"x" * STEP

    asyncio.run(check())


def test_many_small_leftovers_take_a_turn_each(descriptor, filled):
    async def check():
        leftovers = Leftovers(filled)
        for start in range(0, 8 * STEP, STEP):
            leftovers.discard(start, start + STEP)
        for left in reversed(range(8)):
            await asyncio.sleep(0)
            assert bytes_in_use(descriptor) == left * STEP

    asyncio.run(check())


@pytest.mark.parametrize(("is_closed", "left"), [(False, 3), (True, 7)])
def test_warm_pages_go_in_turns_but_for_those_in_use(descriptor, monkeypatch, is_closed, left):
    async def check():
        space = FrontSpace(arena := Arena(descriptor), 8 * STEP)
        arena.view(FRONT_HALF.start, 8 * STEP)[:] = bytes(8 * STEP)
        space.discard_free_pages()
        await asyncio.sleep(0)
        assert bytes_in_use(descriptor) == 7 * STEP
        if is_closed:
            space.close()
        else:
            (taken := arena.view(space.allocate(3 * STEP), 3 * STEP))[:] = b"x" * (3 * STEP)
        for _ in range(20):
            await asyncio.sleep(0)
        assert bytes_in_use(descriptor) == left * STEP and (is_closed or taken == b"x" * 3 * STEP)

    monkeypatch.setattr("farcall_session.arena._STEP", STEP)
    asyncio.run(check())


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["grpc", "unix"], indirect=True)
def test_a_dead_workers_pages_go_back(server, remote):
    vm, large = remote.load(WORKBENCH), np.arange(20e6)
    for _ in range(2):
        assert np.array_equal(vm(large), large + 1) and server.status_of(vm).memory > 300e6
        with pytest.raises(farcall.Unavailable):
            vm["test.signal"](int(signal.SIGKILL))
        assert vm(1) == 2
        wait_until(lambda: server.status_of(vm).memory < 260e6)


def test_the_front_unmaps_much_memory_on_another_thread(monkeypatch):
    def unmap(address, size):
        unmap_pages(address, size)
        sizes.setdefault(threading.get_ident(), []).append(size)

    sizes = {}
    monkeypatch.setattr(memory, "unmap_pages", unmap)
    descriptors, (arena,) = memory.create_arenas("unmapped")
    view = arena.view(0, 1 << 30)
    memory.close_arenas(descriptors, [arena])
    del view
    wait_until(lambda: "farcall-unmapped" not in Path("/proc/self/maps").read_text())
    assert sizes and threading.get_ident() not in sizes


def test_no_holder_can_shrink_it_or_look_past_a_half(descriptor):
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)
    for offset in (FRONT_HALF.start - 1, ARENA_SIZE - 1, 2**64):
        with pytest.raises(farcall.InvalidArgument, match="outside shared memory"):
            Arena(descriptor).view(offset, 2)
