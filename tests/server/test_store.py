"""Uploads on disk."""

import asyncio
import errno
import hashlib
import os
import resource
import shutil
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import farcall
from farcall.transport.channels import method_of
from farcall_protos.v1 import service_pb2 as pb
from farcall_server.store import Store
from farcall_vm.wire.values import decode_values, encode_values
from tests.support.servers import Server, wait_until
from tests.support.workbench import holding

# Written by format version 1, with one executable that adds 0 to 9,999 to its argument.
FROZEN = Path(__file__).with_name("frozen-store-1")
FROZEN_DIGEST = "709e7c2e5c7b59bcb872e07d19e9fef8b3abe0b4cf7677693ff53be39721367d"
FROZEN_WEIGHTS = "9140e019602b8628f6f4a6aac3658bf206e332a92943eb113fb2b465fecc55d6"
MIB = 1 << 20


async def added(store, data):
    async def chunks():
        yield data

    await store.add(digest := hashlib.sha256(data).hexdigest(), len(data), chunks())
    return digest


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_a_frozen_store_opens_and_is_locked(tmp_path):
    store = shutil.copytree(FROZEN, tmp_path / "store")
    with Server(store=store) as server, grpc.insecure_channel(server.address) as channel:
        request = pb.InvokeRequest(executable={"digest": FROZEN_DIGEST, "blobs": [FROZEN_WEIGHTS]})
        encode_values([1], request.arguments)
        (result,) = decode_values(method_of(channel, "Invoke")(request).result)
        assert np.array_equal(result, np.arange(1, 10_001))
        with pytest.raises(farcall.Unavailable, match="another server uses the store"):
            Store(store, MIB, MIB)


def test_a_newer_store_is_refused_and_left_alone(tmp_path):
    store = shutil.copytree(FROZEN, tmp_path / "store")
    (store / "farcall-store").write_text("2\n")
    with pytest.raises(farcall.InvalidArgument, match=r"version 2.*version 1"):
        Store(store, MIB, MIB)
    assert files_in(store) == files_in(FROZEN)


@pytest.mark.slow
def test_kill_during_an_upload_damage_and_a_full_disk(tmp_path):
    data, stalled = bytes(4 * MIB), threading.Event()
    blob = {"digest": hashlib.sha256(data).hexdigest(), "size": len(data)}
    model = holding(np.arange(10_000))

    def half_an_upload():
        yield pb.UploadBlobRequest(blob=blob, chunk=data[: 2 * MIB])
        stalled.wait()

    with Server(store=tmp_path) as server, grpc.insecure_channel(server.address) as channel:
        with server.connect() as session:
            session.load(model)
        whole = files_in(tmp_path)
        upload = method_of(channel, "UploadBlob").future(half_an_upload())
        wait_until(lambda: files_in(tmp_path) != whole)
        server.process.kill()
        assert upload.exception() is not None
        stalled.set()

    weights = max((tmp_path / "blobs").iterdir(), key=lambda path: path.stat().st_size)
    weights.write_bytes(bytes(weights.stat().st_size))
    with Server(store=tmp_path) as server, server.connect() as session:
        assert files_in(tmp_path) == whole
        assert session.load(model)(0)[-1] == 9999
        # To the server, a limit on the size of its files is as a full disk.
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(farcall.ResourceExhausted, match="disk"):
            session.load(holding(np.zeros(MIB)))
        wait_until(lambda: not os.listdir(tmp_path / "partial-uploads"))
        assert all(path.stat().st_size < MIB for path in tmp_path.rglob("*"))
        assert session.load(model)(1)[-1] == 10_000


def test_unused_blobs_make_way_on_a_disk_smaller_than_the_limit(tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(free=2500 - sum(p.stat().st_size for p in tmp_path.glob("blobs/*")))

    def reserve(descriptor, start, size):
        if size > usage(tmp_path).free:
            raise OSError(errno.ENOSPC, "No space left on device")

    def add(data):
        return asyncio.run(added(store, data))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(os, "posix_fallocate", reserve)
    with closing(Store(tmp_path, MIB, MIB)) as store:
        store.hold([held := add(b"a" * 1000)])
        add(b"b" * 1000)
        kept = sorted([held, add(b"c" * 1000)])
        assert files_in(tmp_path / "blobs") == kept
        with pytest.raises(farcall.ResourceExhausted, match="No space left"):
            add(bytes(2000))
        assert files_in(tmp_path / "blobs") == kept


def test_eviction_waits_for_no_disk_and_spares_a_blob_that_comes_again(tmp_path, monkeypatch):
    def slow_unlink(path):
        assert go_on.wait(20)
        os.unlink(path)

    async def check():
        digest = await added(store, b"a" * 1000)
        monkeypatch.setattr(Path, "unlink", slow_unlink)

        async def chunks():
            assert store.make_room(1500)
            assert await store.find_missing({digest: 1000}) == [digest]
            assert files_in(store.blob_folder) == [digest]
            asyncio.get_running_loop().call_later(0.1, go_on.set)
            yield b"a" * 1000

        await store.add(digest, 1000, chunks())
        return digest

    go_on = threading.Event()
    with closing(Store(tmp_path, 3000, MIB)) as store:
        digest = asyncio.run(check())
    assert (files_in(tmp_path), store.size) == (sorted([digest, "farcall-store"]), 1000)


def test_evicting_a_link_spares_what_it_points_to(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "precious").write_bytes(bytes(1000))
    with closing(Store(tmp_path / "store", 1, MIB)) as store:
        (store.cache_folder / "link").symlink_to(elsewhere)
        assert store.make_room()
    assert (files_in(elsewhere), os.listdir(store.cache_folder)) == (["precious"], [])


def test_a_cancelled_upload_reserves_room_in_no_other_file(tmp_path, monkeypatch):
    def slow_reserve(descriptor, offset, size):
        """As glibc does it, block by block, where the file system has no such call."""
        begun.set()
        assert go_on.wait(20)
        os.pwrite(descriptor, bytes(size), offset)

    async def check():
        upload = asyncio.create_task(added(store, b"a" * 1000))
        assert await asyncio.to_thread(begun.wait, 20)
        upload.cancel()
        await asyncio.wait([upload])
        for _ in range(20):
            stack.enter_context(other.open("wb"))
        go_on.set()

    begun, go_on, other = threading.Event(), threading.Event(), tmp_path / "other"
    monkeypatch.setattr(os, "posix_fallocate", slow_reserve)
    with closing(Store(tmp_path / "store", 3000, MIB)) as store, ExitStack() as stack:
        asyncio.run(check())
    assert other.read_bytes() == b""


def test_prepared_kernels_are_walked_once_and_the_oldest_goes_first(tmp_path, monkeypatch):
    def prepare(name, used_at):
        (entry := store.cache_folder / name).mkdir(exist_ok=True)
        (entry / "model").write_bytes(bytes(MIB))
        os.utime(entry, (used_at, used_at))

    walked, walk = [], Path.rglob
    monkeypatch.setattr(Path, "rglob", lambda path, *a: walked.append(path.name) or walk(path, *a))
    with closing(Store(tmp_path, 7 * MIB // 2, MIB)) as store:
        (store.cache_folder / "draft-1").mkdir()
        for used_at, name in enumerate("abc"):
            prepare(name, used_at)
            assert store.make_room()
        os.utime(store.cache_folder / "a", (5, 5))
        prepare("draft-1", 9)
        assert store.make_room()
        assert sorted(os.listdir(store.cache_folder)) == ["a", "c", "draft-1"]
    assert [name for name in walked if name != "draft-1"] == ["a", "b", "c"]


def test_the_least_recently_used_blob_goes_first(strict):
    a, b, c = (holding(np.full(7 * MIB, n, np.uint8)) for n in (4, 5, 6))
    with strict.connect() as session, grpc.insecure_channel(strict.address) as channel:
        for model in (a, b, a, c):
            session.load(model).close()
            session.empty(1)  # so that the release has been answered
        find = method_of(channel, "FindMissingBlobs")
        missing = [
            find(pb.FindMissingBlobsRequest(blobs=[{"digest": d} for d in m.blobs()])).digests
            for m in (a, b, c)
        ]
    assert [bool(digests) for digests in missing] == [False, True, False]
