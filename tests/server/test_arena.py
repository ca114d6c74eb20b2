"""Shared memory is mapped only as far as it is used."""

import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest

import farcall
from farcall_server.workers import memory
from farcall_server.workers.memory import bytes_in_use
from farcall_server.workers.space import LARGE_PAYLOAD, FrontSpace
from farcall_session.arena import ARENA_SIZE, FRONT_HALF, Arena
from farcall_vm.memory_files import create_memory_file, fix_size, unmap_pages
from tests.support.servers import wait_until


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
